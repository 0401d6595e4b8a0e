"""The engine's own lines for an idea, read at run time so that a lesson never shows stale code."""

import inspect
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

_PACKAGE = Path(__file__).resolve().parents[1]

# Lessons name a topic, so the code behind it is free to move.
TOPICS = {
    "step": ("engine.engine:Engine._apply_gradients",),
    "backward": ("engine.engine:Engine.backward",),
    "all_reduce": ("comm.collectives:all_reduce",),
    "chunks": ("zero.core.shard:Shard.padded",),
    "gradient_hook": ("zero.model:_on_gradient",),
    "bucket_plan": ("zero.core.buckets:plan_buckets",),
    "bucket_flush": ("zero.core.reducer:Reducer.flush",),
    "balance_loss": ("moe.gate:balance_loss",),
    "all_to_all": ("comm.all_to_all:AllToAll",),
    "division": ("zero.core.buckets:BucketBuffer.add",),
    "norm_share": ("zero.core.norm:NormShare",),
    "norm": ("zero.core.norm:global_norm", "zero.core.norm:clip_factor"),
    "adam_kernel": ("kernel.h:adam_lanes",),
    "engine_wait": ("engine.engine:Engine._global_norm",),
    "gather": ("zero.stage3.gatherer:Gatherer.start", "zero.stage3.gatherer:Gatherer._free"),
    "first_step": ("first_reading:step",),
    "bias": ("moe.bias:ExpertBias.update",),
}


@dataclass(frozen=True, repr=False)
class Excerpt:
    pieces: tuple[tuple[str, str], ...]  # each one's "path:line", and its code

    def __repr__(self) -> str:
        return "\n\n".join(f"{place}\n{code}" for place, code in self.pieces)

    def _repr_markdown_(self) -> str:
        return "\n\n".join(
            f"From `{place}`:\n```{'python' if '.py:' in place else 'c'}\n{code}\n```"
            for place, code in self.pieces
        )


def source(topic: str) -> Excerpt:
    """The installed engine's code for `topic`. It displays with its file and line."""
    if topic not in TOPICS:
        raise ValueError(f"There is no topic {topic!r}. Choose from {', '.join(TOPICS)}.")
    return Excerpt(tuple(_c_function(name) if ".h:" in name else _python(name) for name in TOPICS[topic]))


def _python(name: str) -> tuple[str, str]:
    target = inspect.unwrap(resolve_name(f"zmoe_lab.{name}"))
    lines, first = inspect.getsourcelines(target)
    path = Path(inspect.getfile(target)).resolve().relative_to(_PACKAGE.parent)
    return f"{path.as_posix()}:{first}", textwrap.dedent("".join(lines)).rstrip()


def _c_function(name: str) -> tuple[str, str]:
    """From the comment above the function to the first brace in column 0."""
    file, function = name.split(":")
    text = _c_file(file).read_text(encoding="utf-8")
    found = re.search(rf"^(/\*.*\n( \*.*\n)*)?\w.* {function}\((?s:.*?)^}}", text, re.MULTILINE)
    if found is None:
        raise LookupError(f"csrc/{file} has no function {function}.")
    line = text.count("\n", 0, found.start()) + 1
    return f"csrc/{file}:{line}", found[0]


def _c_file(file: str) -> Path:
    """A clone's own, or the copy that pip put under the prefix that holds this package."""
    for root in (_PACKAGE.parent, *(parent / "share" / "zmoe-lab" for parent in _PACKAGE.parents)):
        if (path := root / "csrc" / file).is_file():
            return path
    raise FileNotFoundError(f"csrc/{file} is missing from this installation. Reinstall zmoe-lab.")
