"""Large buffers whose old contents do not matter, such as a bucket's matrix."""

import math

import numpy
import torch
from torch import Tensor

_LARGE_BYTES, _CACHE_LINE = 4 << 20, 64


def scratch(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, without the page faults that fresh host memory costs every 4 KiB.

    An accelerator's allocator keeps freed memory for the next caller. The host's gives large blocks back to
    the system, so each step would fault them in anew. NumPy asks for huge pages, which fault every 2 MiB.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or nbytes < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = numpy.empty(nbytes + _CACHE_LINE, numpy.uint8)
    aligned = memory[-memory.ctypes.data % _CACHE_LINE :][:nbytes]
    return torch.from_numpy(aligned).view(dtype).view(shape)
