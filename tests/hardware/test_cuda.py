"""The table says what a GPU does. On virtual CUDA this only tests the comparison itself."""

import gc
import warnings

import pytest
import torch

from tests.hardware.expected import LINES, PEAK_BYTES, UNFLAGGED_WAITS, names_for, raises
from zmoe_lab.device import current

pytestmark = pytest.mark.cuda

BLOCK_BYTES = 512  # the allocator rounds every request up to a multiple of this


def observe(line):
    """Whether torch flags a wait, and whether the work that was queued before the line is over after it."""
    gpu = current()
    if raises(line, names_for(line, gpu.device)):  # a first run also waits to load kernels and to pin memory
        return "raises", "raises"
    torch.cuda.synchronize()
    names, busy = names_for(line, gpu.device), torch.cuda.Event()
    torch.cuda._sleep(300_000_000)  # cycles: about 0.2 s, far longer than the host needs for any line
    busy.record()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            exec(line, names)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    drained = busy.query()
    torch.cuda.synchronize()
    flagged = any("called a synchronizing CUDA operation" in str(one.message) for one in caught)
    return tuple("waits" if waited else "goes on" for waited in (flagged, drained))


def test_waits(gpu_ranks):
    seen = gpu_ranks(1).run(lambda: {line: observe(line) for line in LINES})[0]
    wrong = [
        f"{line}: lab {LINES[line]}; by set_sync_debug_mode it {flagged}, and by the queue it {drained}"
        for line, (flagged, drained) in seen.items()
        if drained != LINES[line] or (flagged != LINES[line] and line not in UNFLAGGED_WAITS)
    ]
    assert not wrong, "\n".join(wrong)


def measure(workload):
    """The peak in bytes and in blocks, above what was there before."""
    device = current().device
    workload(device)  # cuBLAS allocates a workspace at its first use on each thread, and keeps it
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()
    workload(device)
    after = torch.cuda.memory_stats()
    return [
        after.get(f"{name}.all.peak", 0) - before.get(f"{name}.all.current", 0)
        for name in ("allocated_bytes", "allocation")
    ]


def test_peak_bytes(gpu_ranks):
    seen = gpu_ranks(1).run(lambda: [measure(workload) for workload in PEAK_BYTES])[0]
    wrong = [
        f"{workload.__name__}: {expected:,} bytes on lab, but {peak:,} in {blocks} blocks"
        for (workload, expected), (peak, blocks) in zip(PEAK_BYTES.items(), seen, strict=True)
        if not 0 <= peak - expected <= blocks * (BLOCK_BYTES - 1)
    ]
    assert not wrong, "\n".join(wrong)
