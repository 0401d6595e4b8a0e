"""ZeRO: cut the model's state into shards, and move what a rank needs when it needs it."""

from zmoe_lab.zero.construction import Init
from zmoe_lab.zero.gathered import GatheredParameters

__all__ = ["GatheredParameters", "Init"]
