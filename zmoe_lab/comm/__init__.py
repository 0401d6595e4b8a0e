"""Who talks to whom, and how: process groups, collectives and the host-side control channel."""

from zmoe_lab.comm.control import RankMismatchError
from zmoe_lab.comm.groups import Group
from zmoe_lab.comm.layout import ExpertContainer, Layout
from zmoe_lab.comm.world import init_distributed

__all__ = ["ExpertContainer", "Group", "Layout", "RankMismatchError", "init_distributed"]
