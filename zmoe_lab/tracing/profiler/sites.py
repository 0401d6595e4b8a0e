"""Name the place in the user's program that made a call."""

import re
from typing import Any

from zmoe_lab.tracing.profiler.spans import Span

_PYTHON_FRAME = re.compile(r"(?P<path>.+)\((?P<line>[0-9]+)\): (?P<function>.+)")
_PLUMBING = re.compile(
    r"(^|[/\\])((torch|zmoe_lab[/\\](device|tracing)|deepspeed[/\\]accelerator)[/\\]|typing_extensions\.py)"
)
_BACKWARD_NODE = "autograd::engine::evaluate_function"
_PROFILER = re.compile(r"(^|[/\\])torch[/\\](autograd|profiler)[/\\]profiler\.py")
_ENGINE = re.compile(r"(^|[/\\])(deepspeed|zmoe_lab[/\\](engine|zero|moe|optim|comm))[/\\]")


def locate(call: Span, stack: list[Span]) -> dict[str, Any]:
    """`site`, `code` and `by_engine`, from the frames around `call`, outermost first."""
    python = [(index, match) for index, frame in enumerate(stack) if (match := _python_frame(frame))]
    # The profiler waits for the GPU as it stops. That is not the program's doing.
    callers = [pair for pair in python if _PROFILER.search(pair[1]["path"])]
    # What runs inside a backward formula is the model's doing, and not that of whoever started backward.
    nodes = [index for index, frame in enumerate(stack) if frame.name.startswith(_BACKWARD_NODE)]
    inside = [pair for pair in python if pair[0] > max(nodes, default=-1)]
    callers = callers or [pair for pair in inside if not _PLUMBING.search(pair[1]["path"])]
    if callers:
        index, frame = callers[-1]
        return {
            "site": f"{frame['path']}:{frame['line']}",
            "code": f"{_operators(stack[index:]) or call.name} in {frame['function']}()",
            "by_engine": bool(_ENGINE.search(frame["path"])),
        }

    operators = _operators(stack)
    what = operators.split(" > ")[0] or call.name
    around = [
        frame.name
        for frame in stack
        if not frame.name.startswith(("aten::", "c10d::", "ProfilerStep#", "nccl:", "record_param_comms"))
        and frame.kind != "python"
    ]
    return {"site": f"{what} in {around[-1]}" if around else what, "code": operators, "by_engine": False}


def _python_frame(frame: Span) -> re.Match[str] | None:
    return _PYTHON_FRAME.fullmatch(frame.name) if frame.kind == "python" else None


def _operators(stack: list[Span]) -> str:
    """Such as "aten::is_nonzero > aten::item"."""
    names = [frame.name for frame in stack if frame.name.startswith(("aten::", "c10d::"))]
    return " > ".join(list(dict.fromkeys(names))[:4])
