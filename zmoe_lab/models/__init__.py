"""The teaching model and its text."""

from zmoe_lab.models.gpt import GPT, GPTConfig
from zmoe_lab.models.text import Text

__all__ = ["GPT", "GPTConfig", "Text"]
