"""Pictures of a trace. Each view answers one question, and returns a matplotlib figure.

- The views: `buckets`, `scaling`, `norms`, `timeline`, `footprint`, `tokens`, `sparsity` and `comparison`.
  `catalog` lists those that the dashboard shows, and `selection` picks their step and rank.
- Drawing: `sheet`, `plot`, `lettering`, `style` and `picture`.
- Widgets and pages: `board`, `panels`, `controls`, `still`, `findings` and `report`.
- The rest serve one or two views: `bucket_details`, `lanes`, `replay` and `intervals`.
"""

from zmoe_lab.views.board import dashboard
from zmoe_lab.views.buckets import bucket_flushes
from zmoe_lab.views.comparison import compare
from zmoe_lab.views.footprint import memory
from zmoe_lab.views.norms import norm_averaging
from zmoe_lab.views.panels import widget
from zmoe_lab.views.report import to_html
from zmoe_lab.views.scaling import gradient_scaling
from zmoe_lab.views.sparsity import pruning
from zmoe_lab.views.timeline import sync_timeline
from zmoe_lab.views.tokens import routing

__all__ = [
    "bucket_flushes",
    "compare",
    "dashboard",
    "gradient_scaling",
    "memory",
    "norm_averaging",
    "pruning",
    "routing",
    "sync_timeline",
    "to_html",
    "widget",
]
