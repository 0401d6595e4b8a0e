"""Each scenario runs on two ranks and asserts there."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from zmoe_lab.device import current, select
from zmoe_lab.events import CollectiveStarted, CollectiveTimed, HostWaited


@contextmanager
def listening():
    events = []
    unsubscribe = current().hooks.subscribe(events.append)
    try:
        yield lambda kind: [event for event in events if isinstance(event, kind)]
    finally:
        unsubscribe()


def every_call(device, group=None):
    rank = dist.get_rank()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):

        def mine(dtype=dtype):
            return torch.arange(4, dtype=dtype, device=device) + 10 * rank

        dist.all_reduce(x := mine(), group=group)
        assert x.tolist() == [10, 12, 14, 16]
        dist.all_reduce(x := mine(), dist.ReduceOp.MAX, group, async_op=True).wait()
        assert x.tolist() == [10, 11, 12, 13]
        dist.broadcast(x := mine(), 1, group)
        assert x.tolist() == [10, 11, 12, 13]
        dist.reduce(x := mine(), 0, group=group)
        assert (rank and device == "cpu") or x.tolist() == [[10, 12, 14, 16], [10, 11, 12, 13]][rank]
        dist.all_gather_single(x := mine(), x.view(2, 2)[rank], group)
        assert x.tolist() == [0, 1, 12, 13]
        dist.all_gather(parts := [mine(), mine()], mine(), group)
        assert [part[0].item() for part in parts] == [0, 10]
        x = mine()
        dist.reduce_scatter_single(row := x.view(2, 2)[rank], x, group=group)
        assert row.tolist() == [[10, 12], [14, 16]][rank]
        x = mine().new_empty([2, 6][rank])
        dist.all_to_all_single(x, mine(), [[1, 1], [3, 3]][rank], [1, 3], group)
        assert x.tolist() == [[0, 10], [1, 2, 3, 11, 12, 13]][rank]
        dist.gather(mine(), parts := None if rank else [mine(), mine()], 0, group)
        assert rank or parts[1].tolist() == [10, 11, 12, 13]
        dist.scatter(x := mine(), None if rank else [mine() + 1, mine() + 2], 0, group)
        assert x.tolist() == [[1, 2, 3, 4], [2, 3, 4, 5]][rank]
        x = mine()
        assert dist.recv(x, group=group) == 0 if rank else dist.send(x, 1, group) is None
        assert x.tolist() == [0, 1, 2, 3]
    swap = [dist.P2POp(dist.irecv, x, 1 - rank, group), dist.P2POp(dist.isend, mine(), 1 - rank, group)]
    for work in reversed(dist.batch_isend_irecv(swap)):
        work.wait()
    assert x[0].item() == 10 * (1 - rank)
    dist.all_gather_object(objects := [None, None], {"rank": rank}, group)
    assert objects == [{"rank": 0}, {"rank": 1}]
    dist.barrier(group)


def lab_tensors_work_on_any_group():
    for group in (None, dist.new_group([0, 1]), dist.new_group(backend="gloo")):
        every_call("lab", group)


def every_call_is_announced_on_any_device():
    try:
        for device, group in (("lab", None), ("cpu", dist.new_group(backend="gloo", group_desc="mine"))):
            with select(device).label("test"), listening() as heard:
                every_call(device, group)
            started = heard(CollectiveStarted)
            assert [(e.op, e.numel) for e in started[:11]] == [
                *[("all_reduce", 4), ("all_reduce", 4), ("broadcast", 4), ("reduce", 4), ("all_gather", 4)],
                *[("all_gather", 8), ("reduce_scatter", 4), ("all_to_all", 4), ("gather", 8), ("scatter", 8)],
                ("recv" if dist.get_rank() else "send", 4),
            ]
            assert started[-1].op == "barrier"
            facts = {(e.group, e.group_ranks, e.label, e.device, e.site.split(":")[0]) for e in started}
            assert facts == {("mine" if group else "world", (0, 1), "test", device, __file__)}
            assert sorted(e.id for e in heard(CollectiveTimed)) == [e.id for e in started]
    finally:
        select("lab")


def the_rules_are_nccls():
    for group in (None, dist.new_group([0, 1]), dist.new_group(backend=current().backend)):
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(1), group=group)
    grid = torch.ones(2, 2, device="lab")
    with pytest.raises(ValueError, match="must be contiguous"):
        dist.all_reduce(grid[:, 0])
    dist.all_reduce(grid.t())
    assert grid.sum().item() == 8


def waiting_holds_the_stream_and_not_the_host():
    dist.barrier()
    lab, x = current(), torch.ones(100_000, device="lab")
    with listening() as heard:
        work = dist.all_reduce(x, async_op=True)
        host_us, stream_us = lab.now_us(), lab.stream_us()
        work.wait()
        (timed,) = heard(CollectiveTimed)
        assert stream_us == timed.start_us
        assert (lab.now_us(), lab.stream_us(), heard(HostWaited)) == (host_us, timed.end_us, [])
        assert timed.end_us - timed.start_us == pytest.approx(
            lab.profile.collective_time("all_reduce", 4e5, 2)
        )
        dist.barrier()
        assert [event.op for event in heard(HostWaited)] == ["barrier"]


def control_traffic_holds_the_host_and_not_the_device():
    lab, control = current(), dist.new_group(backend="gloo", group_desc="control")
    dist.barrier(control)
    torch.ones(10_000_000, device="lab")
    host_us, device_us = lab.now_us(), lab.stream_us()
    dist.all_reduce(torch.ones(1000), group=control)
    dist.barrier(control)
    assert lab.now_us() == pytest.approx(host_us + 2 * lab.profile.message_us)
    assert lab.stream_us() == device_us


def strict_mode_guards_the_buffer():
    lab, x, other = current(), torch.ones(8, device="lab"), dist.new_group([0, 1])
    work = dist.all_reduce(x[:4], async_op=True)
    x[4:].sum().item()
    for touch in (
        x.sum,
        x.cpu,
        lambda: x.untyped_storage().resize_(0),
        lambda: dist.all_reduce(x, group=other),
        lambda: lab.copy_async(lab.host_empty(8, x.dtype), x),
    ):
        with pytest.raises(RuntimeError, match=r"(?s)unfinished all_reduce.*async_op=True"):
            touch()
    work.wait()
    assert x.sum().item() == 12


def a_later_wait_covers_earlier_collectives():
    x, half = torch.ones(200_000, device="lab"), torch.zeros(100_000, device="lab")
    first = dist.reduce_scatter_single(half, x, async_op=True)
    dist.all_reduce(half, async_op=True)
    dist.all_gather_single(x, half, async_op=True).wait()
    first.wait()
    assert x.unique().tolist() == half.unique().tolist() == [4]
    dist.all_reduce(x, async_op=True)
    current().synchronize()
    assert x.unique().tolist() == [8]


def a_buffer_stays_allocated_until_the_wait():
    lab = current()
    before = lab.allocated_bytes()
    work = dist.all_reduce(torch.ones(100, device="lab"), async_op=True)
    assert lab.allocated_bytes() == before + 400
    work.wait()
    del work
    assert lab.allocated_bytes() == before


def ddp_trains():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2, device="lab")
    reference, wrapped = copy.deepcopy(model), torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(3):
        wrapped(torch.full((2,), float(dist.get_rank()), device="lab")).sum().backward()
        reference(torch.full((2,), 0.5, device="lab")).sum().backward()
    assert model.weight.grad.tolist() == reference.weight.grad.tolist()


def sync_batch_norm_is_batch_norm_over_all_ranks():
    torch.manual_seed(0)
    x, pull = torch.randn(2, 5, 3, 4).cumsum(dim=1)
    mine = [slice(2), slice(2, 5)][dist.get_rank()]
    plain = torch.nn.BatchNorm1d(3)
    plain.weight.data.normal_(), plain.bias.data.normal_()
    synced = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).to("lab")

    def outcome(layer, x, pull):
        y = layer(x.requires_grad_())
        return y, *torch.autograd.grad(y, [x, layer.weight, layer.bias], pull), *layer.buffers()

    y, grad, *rest = outcome(synced, x[mine].to("lab"), pull[mine].to("lab"))
    for part in rest[:2]:
        dist.all_reduce(part)
    whole = outcome(plain, x, pull)
    expected = [whole[0][mine], whole[1][mine], *whole[2:]]
    torch.testing.assert_close([tensor.cpu() for tensor in (y, grad, *rest)], expected)


@pytest.mark.parametrize(
    "scenario",
    [
        lab_tensors_work_on_any_group,
        every_call_is_announced_on_any_device,
        the_rules_are_nccls,
        waiting_holds_the_stream_and_not_the_host,
        control_traffic_holds_the_host_and_not_the_device,
        strict_mode_guards_the_buffer,
        a_later_wait_covers_earlier_collectives,
        a_buffer_stays_allocated_until_the_wait,
        ddp_trains,
        sync_batch_norm_is_batch_norm_over_all_ranks,
    ],
)
def test_on_two_ranks(ranks, scenario):
    ranks(2).run(scenario)
