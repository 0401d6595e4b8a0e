"""These run in ranks, because `lab` may have displaced CUDA in the process of the tests."""

import pytest
import torch
import torch.distributed as dist

from zmoe_lab.device import current
from zmoe_lab.events import CollectiveStarted, CollectiveTimed, Worked

pytestmark = pytest.mark.cuda


def copies_follow_compute_and_survive_a_dropped_source():
    gpu = current()
    size = 4096 if gpu.clock == "measured" else 256  # the product must outlast the calls that follow it
    host = gpu.host_empty(size * size, torch.float32)
    ones = torch.ones(size, size, device=gpu.device)
    marker = gpu.copy_async(host, (ones @ ones).flatten())
    torch.zeros(size, size, device=gpu.device)  # would take the source's memory, were that free
    marker.synchronize()
    assert host.is_pinned()
    assert host.unique().tolist() == [size]
    gpu.copy_async(ones.flatten(), host).wait()
    assert ones.min().item() == size


def memory_is_counted():
    gpu = current()
    torch.empty(1, device=gpu.device)
    torch.cuda.reset_peak_memory_stats()
    gpu.take_peak_bytes()
    before = gpu.allocated_bytes()
    torch.empty(2**20, dtype=torch.uint8, device=gpu.device)
    assert (gpu.take_peak_bytes(), gpu.take_peak_bytes()) == (before + 2**20, before)
    assert torch.cuda.max_memory_allocated() == before + 2**20  # the job's own peak is left alone


def each_rank_has_its_gpu_and_nccl_is_watched():
    gpu, events = current(), []
    unsubscribe = gpu.hooks.subscribe(events.append)
    dist.all_reduce(x := torch.ones(1, device=gpu.device))
    unsubscribe()
    assert gpu.device == x.device == torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
    assert (dist.get_backend(), x.item()) == ("nccl", dist.get_world_size())
    calls = [type(event) for event in events if not isinstance(event, Worked)]  # virtual CUDA's kernels
    assert calls == [CollectiveStarted, CollectiveTimed]


@pytest.mark.parametrize(
    "scenario",
    [
        copies_follow_compute_and_survive_a_dropped_source,
        memory_is_counted,
        each_rank_has_its_gpu_and_nccl_is_watched,
    ],
)
def test_on_gpus(gpu_ranks, scenario):
    gpu_ranks(2).run(scenario)
