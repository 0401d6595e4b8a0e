"""All ranks share one modelled clock: a collective ends only after its last member has arrived."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zmoe_lab as zl
from tests.device.test_collectives import listening
from tests.device.test_virtual_cuda import VIRTUAL
from tests.gpus import needs_virtual_cuda
from zmoe_lab.device import current
from zmoe_lab.events import CollectiveTimed

CALLS = {
    "all_reduce": lambda x: dist.all_reduce(x),
    "broadcast": lambda x: dist.broadcast(x, 0),
    "all_to_all": lambda x: dist.all_to_all_single(torch.empty_like(x), x),
    "send": lambda x: dist.recv(x, 0) if dist.get_rank() else dist.send(x, 1),
    "recv from any": lambda x: dist.send(x, 0) if dist.get_rank() else dist.recv(x),
    "gather": lambda x: dist.gather(x, None if dist.get_rank() else [x + 0, x + 0], 0),
    "barrier": lambda x: dist.barrier(),
}
DEVICES = [pytest.param(None, id="lab"), pytest.param(VIRTUAL, id="virtual", marks=needs_virtual_cuda)]
LATE_US = 50_000


def span_when_rank_1_is_late(name):
    lab = current()
    x = torch.ones(8, device=lab.device)
    with lab.host_work("loading", LATE_US * lab.profile.host_gbps * 1e3 * dist.get_rank()):
        pass
    with listening() as heard:
        CALLS[name](x)
    (timed,) = heard(CollectiveTimed)
    assert lab.stream_us() >= timed.end_us
    return timed.start_us, timed.end_us


@pytest.mark.parametrize("name", CALLS)
def test_a_collective_ends_after_its_last_member_arrives(ranks, name):
    (early, end), (late, same_end) = ranks(2).run(span_when_rank_1_is_late, name)
    assert late - early == pytest.approx(LATE_US, rel=0.01)
    assert late < end == same_end < late + 1000


def train_ddp(rows_of_rank_1, sleeper=None):
    where = current().device
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(6))).to(where)
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with zl.trace(model, optimizer=optimizer):
        for _ in range(3):
            time.sleep(0.02 * (dist.get_rank() == sleeper))
            model(
                torch.randn(rows_of_rank_1 if dist.get_rank() else 1024, 128, device=where)
            ).sum().backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("device", DEVICES)
def test_a_rank_with_twice_the_work_is_waited_for(ranks, device):
    def last_step(rows):
        trace = ranks(2, device).run(train_ddp, rows).trace
        tables = (trace.collectives, trace.kernels, trace.phases)
        return [[table.query(f"step == 2 and rank == {rank}") for table in tables] for rank in (0, 1)]

    def length(phases):
        return phases["device_end_us"].max() - phases["device_start_us"].min()

    (_, even_kernels, even_phases), _ = last_step(1024)
    (mine, my_kernels, my_phases), (theirs, _, their_phases) = last_step(2048)
    assert mine["end_us"].tolist() == theirs["end_us"].tolist()
    assert mine["start_us"].iloc[0] < theirs["start_us"].iloc[0] - 1000
    assert length(my_phases) == pytest.approx(length(their_phases), rel=0.01)
    assert length(my_phases) > 1.5 * length(even_phases)
    busy = [(rows["end_us"] - rows["start_us"]).sum() for rows in (my_kernels, even_kernels)]
    assert busy[0] == pytest.approx(busy[1])  # so all of the extra time is waiting


@pytest.mark.parametrize("device", DEVICES)
def test_ddps_reductions_overlap_backward_and_end_before_the_update(ranks, device):
    trace = ranks(2, device).run(train_ddp, 1024).trace
    reductions, kernels, phases = (
        table.query("step == 2 and rank == 0") for table in (trace.collectives, trace.kernels, trace.phases)
    )
    first, products = reductions.iloc[0], kernels.query("name == 'mm'")
    assert len(reductions) > 1
    assert ((products["start_us"] < first["end_us"]) & (products["end_us"] > first["start_us"])).any()
    assert phases.query("phase == 'step'")["device_start_us"].item() >= reductions["end_us"].max()


def test_real_time_does_not_change_modelled_time(ranks):
    first, second = (ranks(2).run(train_ddp, 2048, sleeper).trace.collectives for sleeper in (0, 1))
    for column in ("issue_us", "start_us", "end_us"):
        assert first[column].tolist() == pytest.approx(second[column].tolist(), abs=1e-3)


def a_sender_does_not_wait_for_the_receivers_wait():
    x = torch.full((2,), dist.get_rank(), device="lab")
    work = dist.send(x, 0) if dist.get_rank() else dist.irecv(x)
    dist.barrier()
    while work is not None and not work.is_completed():
        pass
    assert x.tolist() == [1, 1]


def a_wait_can_time_out_and_be_repeated():
    x, y, host = torch.ones(1, device="lab"), torch.ones(1, device="lab"), dist.new_group(backend="gloo")
    if dist.get_rank():
        dist.barrier(host)
    works = [dist.all_reduce(one, async_op=True) for one in (x, y)]
    if not dist.get_rank():
        with pytest.raises(RuntimeError, match="timed out"):
            works[1].wait(timedelta(milliseconds=20))
        dist.barrier(host)
    works[1].wait()
    assert (x.item(), y.item()) == (2, 2)


def ddp_on_the_host_can_join():
    layer = nn.Linear(1, 1)
    group = dist.new_group(backend="gloo")
    model = nn.parallel.DistributedDataParallel(layer, process_group=group, find_unused_parameters=True)
    with model.join():
        for _ in range(1 + dist.get_rank()):
            model(torch.ones(1)).backward()
    assert layer.bias.grad.item() == 1


def a_gather_involves_only_the_root():
    rank, x = dist.get_rank(), torch.ones(1, device="lab")
    if rank == 2:
        dist.recv(x, 1)
    dist.gather(x, parts := None if rank else [x * 0 for _ in range(3)], 0)
    if rank == 1:
        dist.send(x * 5, 2)
    assert rank or torch.cat(parts).tolist() == [1, 1, 5]


@pytest.mark.parametrize(
    ("scenario", "size"),
    [
        (a_sender_does_not_wait_for_the_receivers_wait, 2),
        (a_wait_can_time_out_and_be_repeated, 2),
        (ddp_on_the_host_can_join, 2),
        (a_gather_involves_only_the_root, 3),
    ],
)
def test_the_shared_clock_adds_no_hang(ranks, scenario, size):
    ranks(size).run(scenario)
