"""Streams and events on virtual CUDA: their modelled times, and the races that strict mode finds."""

import pytest
import torch

from tests.device.test_collectives import listening
from tests.device.test_virtual_cuda import VIRTUAL, ones
from tests.gpus import needs_virtual_cuda
from zmoe_lab.events import HostWaited, Worked

pytestmark = needs_virtual_cuda


def races(*words):
    return pytest.raises(RuntimeError, match="(?s)strict mode.*" + ".*".join(words))


def a_prefetched_batch_needs_a_wait():
    side, host = torch.cuda.Stream(), torch.ones(4).pin_memory()
    with torch.cuda.stream(side):
        batch = host.to("cuda", non_blocking=True)
    with races("sum reads", "unfinished copy to device", "wait_stream", "host.to", r"batch\.sum"):
        batch.sum()
    torch.cuda.current_stream().wait_stream(side)
    assert batch.sum().item() == 4


def a_side_stream_must_wait_for_its_inputs():
    x, side = ones(), torch.cuda.Stream()
    with side, races("neg reads", "the default stream"):
        x.neg()
    side.wait_stream(torch.cuda.current_stream())
    with side:
        x.neg()
    x.sum()  # two reads do not conflict
    with races("overwrites", "unfinished neg"):
        x.zero_()


def an_event_covers_only_the_work_before_it():
    x, side = ones(4), torch.cuda.Stream()
    torch.cuda.synchronize()
    with side:
        x[:2].zero_()
        event = side.record_event()
        x[2:].zero_()
    event.wait()
    x[:2].sum()
    with races():
        x.sum()


def order_passes_through_other_streams_and_the_host():
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with first:
        x = ones()
    second.wait_stream(first)
    torch.cuda.current_stream().wait_stream(second)
    x.sum()
    with first:
        y = ones()
    first.synchronize()
    with second:
        y.sum()


def the_host_must_wait_for_a_download():
    host = ones(50_000).to("cpu", non_blocking=True)
    (event := torch.cuda.Event()).record()
    assert not event.query()
    with races("the host's tolist", "unfinished copy to host"):
        host.tolist()
    with races("the host, for mul", "unfinished copy to host"):
        ones() * host[0]
    with races("__format__"):
        f"{host[0]:.2f}"
    while not event.query():
        pass
    assert host.sum() == 50_000


def a_collective_follows_the_current_stream_only():
    side = torch.cuda.Stream()
    with side:
        x = ones()
    with races("all_reduce overwrites"):
        torch.distributed.all_reduce(x)
    with side:
        torch.distributed.all_reduce(x)
    with races():
        x.sum()
    torch.cuda.synchronize()
    assert x.tolist() == [2, 2]


def backward_runs_on_the_stream_of_its_forward():
    x, side = ones().requires_grad_(), torch.cuda.Stream()
    scaled = x * 3
    side.wait_stream(torch.cuda.current_stream())
    with side:
        wave = scaled.sin()
    torch.cuda.current_stream().wait_stream(side)
    with listening() as heard:
        wave.sum().backward()
    kernels = heard(Worked)
    aside = [kernel for kernel in kernels if kernel.stream != "compute"]
    assert [kernel.name for kernel in aside] == ["cos", "mul"]
    assert kernels[-1].start_us >= aside[-1].end_us
    assert x.grad.tolist() == (3 * torch.full((2,), 3.0).cos()).tolist()  # and autograd's own waits count


def ddp_can_be_built_on_a_side_stream_as_lightning_does():
    layer = torch.nn.Linear(2, 2).cuda()
    torch.nn.init.ones_(layer.weight)
    with torch.cuda.Stream():
        model = torch.nn.parallel.DistributedDataParallel(layer)
    assert model(ones()).equal(layer.bias + 2)


def streams_overlap_and_events_time_them():
    x, side = ones(512, 512), torch.cuda.Stream()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    with listening() as heard:
        start.record()
        x @ x
        end.record()
        with side:
            x @ x
        with pytest.raises(RuntimeError, match="must be completed"):
            start.elapsed_time(end)
        end.synchronize()
    first, second = heard(Worked)
    assert second.start_us < first.end_us
    assert start.elapsed_time(end) * 1000 == pytest.approx(first.end_us - first.issue_us)
    assert [(wait.op, wait.code) for wait in heard(HostWaited)] == [
        ("event synchronize", "end.synchronize()")
    ]


@pytest.mark.parametrize(
    "scenario",
    [
        a_prefetched_batch_needs_a_wait,
        a_side_stream_must_wait_for_its_inputs,
        an_event_covers_only_the_work_before_it,
        order_passes_through_other_streams_and_the_host,
        the_host_must_wait_for_a_download,
        a_collective_follows_the_current_stream_only,
        backward_runs_on_the_stream_of_its_forward,
        ddp_can_be_built_on_a_side_stream_as_lightning_does,
        streams_overlap_and_events_time_them,
    ],
)
def test_on_two_ranks(ranks, scenario):
    ranks(2, VIRTUAL).run(scenario)
