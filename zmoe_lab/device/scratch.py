"""Large buffers whose old contents do not matter, such as a bucket's matrix."""

import math
import weakref
from collections import deque

import numpy
import torch
from torch import Tensor

_LARGE_BYTES, _CACHE_LINE = 4 << 20, 64
_MOST_KEPT_BYTES = 32 << 20  # in one block
_freed: deque[numpy.ndarray] = deque(maxlen=3)  # as many as a reducer has buckets in use


def scratch(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, without the page faults that fresh host memory costs every 4 KiB.

    An accelerator's allocator keeps freed memory for the next caller. The host's gives large blocks back to
    the system, so each step would fault them in anew. So the last few blocks are kept here. New ones come
    from NumPy, which asks for huge pages.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or nbytes < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = _block(nbytes + _CACHE_LINE)
    aligned = memory[-memory.ctypes.data % _CACHE_LINE :][:nbytes]
    if len(memory) <= _MOST_KEPT_BYTES:
        weakref.finalize(aligned, _freed.append, memory)  # the tensor's storage holds `aligned`
    return torch.from_numpy(aligned).view(dtype).view(shape)


def _block(nbytes: int) -> numpy.ndarray:
    for _ in range(len(_freed)):
        if nbytes <= len(block := _freed.popleft()) <= 2 * nbytes:
            return block
        _freed.append(block)
    return numpy.empty(nbytes, numpy.uint8)
