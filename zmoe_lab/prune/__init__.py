"""Prune a sharded model: score the weights, group them by a pattern, and zero the lowest."""

from zmoe_lab.prune.pruner import Pruner
from zmoe_lab.prune.report import PruningReport

__all__ = ["Pruner", "PruningReport"]
