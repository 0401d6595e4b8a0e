"""These run in ranks, because `lab` may have displaced CUDA in the process of the tests."""

import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from zmoe_lab.device import current
from zmoe_lab.events import CollectiveStarted, CollectiveTimed

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def copies_follow_compute_and_survive_a_dropped_source():
    gpu, size = current(), 4096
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
    gpu.take_peak_bytes()
    before = gpu.allocated_bytes()
    torch.empty(2**20, dtype=torch.uint8, device=gpu.device)
    assert (gpu.take_peak_bytes(), gpu.take_peak_bytes()) == (before + 2**20, before)


def each_rank_has_its_gpu_and_nccl_is_watched():
    gpu, events = current(), []
    gpu.hooks.subscribe(events.append)
    dist.all_reduce(x := torch.ones(1, device=gpu.device))
    assert (gpu.device.index, dist.get_backend(), x.item()) == (
        dist.get_rank(),
        "nccl",
        dist.get_world_size(),
    )
    assert [type(event) for event in events] == [CollectiveStarted, CollectiveTimed]


@pytest.mark.parametrize(
    "scenario",
    [
        copies_follow_compute_and_survive_a_dropped_source,
        memory_is_counted,
        each_rank_has_its_gpu_and_nccl_is_watched,
    ],
)
def test_on_gpus(scenario):
    zl.launch(scenario, ranks=min(2, torch.cuda.device_count()), device="cuda")
