"""What the lessons import: prose with the run's numbers, the engine's own source, and exercise checks."""

from zmoe_lab.course.checking import check
from zmoe_lab.course.excerpts import source
from zmoe_lab.course.prose import say

__all__ = ["check", "say", "source"]
