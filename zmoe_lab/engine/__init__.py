"""The engine: a config in, a training step out."""

from zmoe_lab.comm import init_distributed
from zmoe_lab.engine.engine import Engine
from zmoe_lab.engine.initialize import add_config_arguments, initialize
from zmoe_lab.engine.parts import Parts

__all__ = ["Engine", "Parts", "add_config_arguments", "init_distributed", "initialize"]
