"""Work out a collective's operation, size and group from its kernel and the frames around its launch."""

import math
import re
from typing import Any

import torch

from zmoe_lab.tables.schema import dtype_name, rank_text
from zmoe_lab.tracing.profiler.spans import Span, clean_text, whole_number

# Matched against an event's name, ignoring case and underscores. A name comes before those that it contains.
_OPS = (
    "all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "barrier", "reduce", "gather",
    "scatter", "send_recv", "send", "recv",
)  # fmt: skip
_DTYPES = {
    "float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16,
    "long": torch.int64, "long int": torch.int64, "int": torch.int32, "short": torch.int16,
    "short int": torch.int16, "char": torch.int8, "signed char": torch.int8, "byte": torch.uint8,
    "unsigned char": torch.uint8, "bool": torch.bool, "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e5m2": torch.float8_e5m2,
}  # fmt: skip
_LARGEST_LISTED_GROUP = 1024  # a group's ranks are repeated in every row, so a larger one is left blank


def listed_groups(distributed_info: dict[str, Any]) -> dict[str, str]:
    """The ranks of each process group, by its name."""
    configs = distributed_info.get("pg_config")
    return {
        clean_text(config.get("pg_name")): _ranks_cell(config.get("ranks"))
        for config in (configs if isinstance(configs, list) else [])
        if isinstance(config, dict)
    }


def describe(kernel: Span, stack: list[Span], groups: dict[str, str]) -> dict[str, Any]:
    """The columns of `collectives` that say what was sent and among whom."""
    inward_out = [kernel, *reversed(stack)]
    # In recent files the kernel or `record_param_comms` has everything. Older ones have an annotation.
    record = next((span.args for span in inward_out if "Collective name" in span.args), {})
    annotation = next((span for span in inward_out if span.name.startswith(("nccl:", "gloo:"))), None)
    operator = next((span for span in inward_out if span.name.startswith("c10d::")), None)

    # NCCL runs an all-to-all as SendRecv, and RCCL calls everything Generic, so the kernel's name is last.
    names = [record.get("Collective name"), *(span.name for span in (annotation, operator, kernel) if span)]
    op = next((op for name in names for op in _OPS if op.replace("_", "") in _plain(name)), "unknown")

    numel = _numel(op, record, annotation, operator)
    types = annotation.args.get("Input type") if annotation else None
    type_name = record.get("dtype") or (types[0] if isinstance(types, list) and types else "")
    dtype = _DTYPES.get(clean_text(type_name).lower().removeprefix("c10::"))
    name = clean_text(record.get("Process Group Name"))
    purpose = clean_text(record.get("Process Group Description"))
    return {
        "op": op,
        "numel": numel,
        "bytes": whole_number(numel * dtype.itemsize) if dtype else -1,
        "dtype": dtype_name(dtype) if dtype else "",
        "group": name and (f"group {name}" if purpose in ("", "undefined") else f"{purpose} {name}"),
        "group_ranks": (name and groups.get(name)) or _recorded_ranks(record),
    }


def _plain(name: object) -> str:
    return clean_text(name).lower().replace("_", "")


def _numel(op: str, record: dict[str, Any], annotation: Span | None, operator: Span | None) -> int:
    """Of the whole tensor: a reduce-scatter's input, an all-gather's output."""
    if record:
        return whole_number(record.get("Out msg nelems" if op == "all_gather" else "In msg nelems"))
    if op == "all_gather":  # the annotation has only the input, but the operator takes the output first
        return _first_numel(operator)
    return _first_numel(annotation)


def _first_numel(span: Span | None) -> int:
    shapes = span.args.get("Input Dims") if span else None
    if not (isinstance(shapes, list) and shapes and isinstance(shapes[0], list) and 0 < len(shapes[0]) < 65):
        return -1
    sizes = [whole_number(size) for size in shapes[0]]
    return whole_number(math.prod(sizes)) if min(sizes) >= 0 else -1


def _recorded_ranks(record: dict[str, Any]) -> str:
    listed = clean_text(record.get("Process Group Ranks"))
    if re.fullmatch(r"\[[0-9, ]+\]", listed):  # a long list is cut short with "..."
        return _ranks_cell(re.findall("[0-9]+", listed))
    start, stride, size = (
        whole_number(record.get(key)) for key in ("Global rank start", "Global rank stride", "Group size")
    )
    if start >= 0 and stride > 0 and size <= _LARGEST_LISTED_GROUP:
        return _ranks_cell([start + stride * index for index in range(size)])
    return ""


def _ranks_cell(ranks: object) -> str:
    if not isinstance(ranks, list) or len(ranks) > _LARGEST_LISTED_GROUP:
        return ""
    numbers = [whole_number(rank) for rank in ranks]
    return "" if -1 in numbers else rank_text(numbers)
