"""Every view, with the controls that its widget gets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from zmoe_lab.views import style
from zmoe_lab.views.buckets import backward_pass, bucket_flushes, micro_batches
from zmoe_lab.views.footprint import memory
from zmoe_lab.views.norms import norm_averaging
from zmoe_lab.views.picture import Picture
from zmoe_lab.views.scaling import gradient_scaling
from zmoe_lab.views.selection import Selection, choose, where
from zmoe_lab.views.timeline import shown_timelines, sites_of, sync_timeline
from zmoe_lab.views.tokens import layers_of, routing

Options = list[tuple[str, Any]]  # what each is called, and its value
Chosen = dict[str, Any]


@dataclass(frozen=True)
class Control:
    """Sets the view's keyword `argument`. Left alone, it passes None."""

    argument: str
    label: str
    kind: Literal["menu", "player", "range"]
    # Given the selection and the earlier controls' values, returns a menu's options or a slider's maximum.
    extent: Callable[[Selection, Chosen], Any]


@dataclass(frozen=True)
class View:
    title: str
    draw: Callable[..., Picture]
    table: str  # the table that it needs rows in
    controls: tuple[Control, ...] = ()


def _menu(default: str, values: list[Any], word: Callable[[Any], str] = str) -> Options:
    return [(default, None), *((word(value), value) for value in values)]


def _micros(at: Selection, _: Chosen) -> Options:
    return _menu("last", micro_batches(at))


def _gradients(at: Selection, chosen: Chosen) -> int:
    return len(backward_pass(at, chosen["micro"]).fills)


def _buckets(at: Selection, chosen: Chosen) -> Options:
    return _menu("follow", backward_pass(at, chosen["micro"]).flushes.bucket.unique().tolist())


def _parameters(kind: str) -> Callable[[Selection, Chosen], Options]:
    return lambda at, _: _menu("the worst", where(at.all_ranks("scaling"), kind=kind).parameter.tolist())


def _milliseconds(at: Selection, _: Chosen) -> float:
    return max((timeline.finish / 1e3 for timeline, _ in shown_timelines(at).values()), default=0)


def _sites(at: Selection, _: Chosen) -> Options:
    sites = sites_of(at).index.tolist()
    return _menu("nothing", sites, lambda site: f"#{sites.index(site) + 1} {style.short_site(site)}")


def _layers(at: Selection, _: Chosen) -> Options:
    return _menu("most drops", layers_of(at))


VIEWS = {
    "bucket_flushes": View("Bucket flushes", bucket_flushes, "buckets", (
        Control("micro", "Micro-batch", "menu", _micros),
        Control("upto", "Gradient", "player", _gradients),
        Control("bucket", "Bucket", "menu", _buckets),
    )),
    "gradient_scaling": View("Gradient scaling", gradient_scaling, "scaling", (
        Control("dense", "Dense", "menu", _parameters("dense")),
        Control("expert", "Expert", "menu", _parameters("expert")),
    )),
    "norm_averaging": View("Norm averaging", norm_averaging, "norms"),
    "sync_timeline": View("Sync timeline", sync_timeline, "kernels", (
        Control("zoom", "Zoom (ms)", "range", _milliseconds),
        Control("without", "Replay without", "menu", _sites),
    )),
    "memory": View("Memory", memory, "memory"),
    "routing": View("Routing", routing, "routing", (Control("layer", "Layer", "menu", _layers),)),
}  # fmt: skip


def name_of(view: str | Callable[..., Picture]) -> str:
    """The name of a view, given as its name or as its function."""
    return choose("view", getattr(view, "__name__", view), list(VIEWS), "")
