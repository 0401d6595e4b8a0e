"""Pictures of a student's own run, to step through. Each is plain HTML, so it outlives its kernel."""

from zmoe_lab.course.diagrams.exchange import collective
from zmoe_lab.course.diagrams.gathering import gathers
from zmoe_lab.course.diagrams.launching import queue
from zmoe_lab.course.diagrams.state import holdings
from zmoe_lab.course.diagrams.tokens import token_path

__all__ = ["collective", "gathers", "holdings", "queue", "token_path"]
