"""Start, talk to and stop rank processes."""

from zmoe_lab.ranks.bars import progress
from zmoe_lab.ranks.pool import Ranks, launch
from zmoe_lab.ranks.results import RankError, Run

__all__ = ["RankError", "Ranks", "Run", "launch", "progress"]
