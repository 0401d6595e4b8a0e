"""Tell from a rank's stack what it may be blocked in. The parent decides, from how long it stays there."""

import linecache
import re

from zmoe_lab.ranks.messages import Frame, Waiting

_NEEDS_THE_GPU = re.compile(r"\.(item|tolist|cpu)\(\)|ynchronize\(")


def waiting_in(stack: tuple[Frame, ...], uses_nccl: bool) -> Waiting:
    if not stack:
        return ""
    file, number, function = stack[-1]
    line = linecache.getline(file, number)
    # A `wait` written in Python, such as a thread's or a subprocess's, would have a frame of its own.
    if ".wait(" in line or any(file.endswith("distributed_c10d.py") for file, _, _ in stack):
        return "collective"
    in_backward = function == "_engine_run_backward"  # DDP waits for its buckets there, in C++
    # NCCL only enqueues a collective. If that never ends, the host blocks when it next waits for the GPU.
    if uses_nccl and (in_backward or _NEEDS_THE_GPU.search(line)):
        return "device"
    return "backward" if in_backward else ""
