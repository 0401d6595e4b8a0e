import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zmoe_lab.device import PROFILES, Lab, Profile, select
from zmoe_lab.device.clock import Clock
from zmoe_lab.events import HostWaited, Transferred, Worked


def test_the_host_runs_ahead_and_pays_at_the_wait():
    clock = Clock(latency_us=1)
    assert clock.launch("compute", 10) == (1, 11)
    clock.spend(2)
    assert clock.launch("compute", 10) == (11, 21)
    assert clock.launch("comm", 5, after_us=11) == (11, 16)
    assert (clock.wait("comm"), clock.wait(), clock.wait()) == (14, 5, 0)


def test_holding_a_stream_leaves_the_host_alone():
    clock = Clock()
    clock.hold("compute", 50)
    assert (clock.launch("compute", 1), clock.now_us) == ((50, 51), 0)


def test_a_full_queue_blocks_the_host():
    clock = Clock(queue_depth=2)
    for _ in range(5):
        clock.launch("compute", 10)
    assert clock.now_us == 30


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 20), st.booleans()), max_size=30))
def test_waits_never_make_a_program_quicker(program):
    def duration(with_waits):
        clock = Clock()
        for host_us, kernel_us, waits in program:
            clock.spend(host_us)
            clock.launch("compute", kernel_us)
            if waits and with_waits:
                clock.wait()
        clock.wait()
        return clock.now_us

    host_us, device_us = sum(step[0] for step in program), sum(step[1] for step in program)
    assert max(host_us, device_us) <= duration(False) <= duration(True) <= host_us + device_us


ROUND = Profile("round", 1, 4, 1, 1, 1, 1, launch_us=1, kernel_us=0, hop_us=0, copy_us=0)


def test_collective_costs_follow_the_ring():
    costs = [ROUND.collective_time(op, 4000, 4) for op in ("all_reduce", "reduce_scatter", "send")]
    assert costs == [6, 3, 4]
    assert ROUND.collective_time("all_reduce", 4000, 1) == 0


@pytest.mark.parametrize(("dtype", "product_us"), [(torch.float32, 2000), (torch.bfloat16, 500)])
def test_kernels_follow_the_roofline(heard, dtype, product_us):
    select(Lab(ROUND))
    x = torch.empty(100, 100, device="lab", dtype=dtype)
    (x @ x).neg()
    durations = [event.end_us - event.start_us for event in heard.of(Worked)]
    assert durations == pytest.approx([product_us, 2 * x.nbytes / 1000])


def test_an_async_copy_overlaps_later_kernels_and_follows_earlier_ones(lab, heard):
    select(Lab(ROUND))
    x = torch.ones(10_000, device="lab")
    marker = lab.copy_async(lab.host_empty(10_000, x.dtype), x)
    x[:100].neg()
    host_us = lab.now_us()
    marker.wait()
    assert lab.now_us() == host_us
    x.neg()
    (transfer,), (before, during, after) = heard.of(Transferred), heard.of(Worked)
    assert before.end_us == transfer.start_us == during.start_us
    assert during.end_us < transfer.end_us == after.start_us
    assert not heard.of(HostWaited)


def test_host_work_is_modelled(lab, heard):
    select(Lab(ROUND))
    with lab.host_work("adam", 5000):
        pass
    (event,) = heard
    assert (event.name, event.stream, event.end_us - event.start_us) == ("adam", "host", pytest.approx(5))


def test_time_repeats_and_the_teaching_device_is_the_bottleneck(lab):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True, device="lab")

    def step():
        layer.zero_grad()
        lab.synchronize()
        start_us = lab.now_us()
        layer(torch.randn(8, 64, 64, device="lab")).sum().backward()
        return lab.now_us() - start_us, lab.stream_us() - start_us

    host_us, device_us = step()
    assert step() == pytest.approx((host_us, device_us), abs=1e-3)
    assert 2 * host_us < device_us < 10 * host_us


def test_options_are_checked_and_can_be_sent():
    for name in PROFILES:
        assert pickle.loads(pickle.dumps(Lab(name, 1e6, True))).hardware is PROFILES[name]
    with pytest.raises(ValueError, match=r"'a1000'.*teaching"):
        Lab("a1000")
    with pytest.raises(ValueError, match="capacity"):
        Lab(capacity="2GB")
    with pytest.raises(ValueError, match="link_gbps"):
        Profile("broken", 1, 1, 1, 0, 1, 1)
