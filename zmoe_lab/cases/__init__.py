"""Real bugs from public trackers, each planted in a healthy run from outside and run beside its fix."""

from zmoe_lab.cases.case import Case
from zmoe_lab.cases.catalog import gallery, get
from zmoe_lab.cases.running import Mystery, Result, mystery, run

__all__ = ["Case", "Mystery", "Result", "gallery", "get", "mystery", "run"]
