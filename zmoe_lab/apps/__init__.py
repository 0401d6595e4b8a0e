"""Tools made of everything else: the planner and the playground."""

from zmoe_lab.apps.knobs import playground
from zmoe_lab.apps.planner import plan

__all__ = ["plan", "playground"]
