import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zmoe_lab.device import Lab, select
from zmoe_lab.device.lab.races import RaceError, overlap


@pytest.fixture
def buffers(lab):
    return torch.arange(8.0, device="lab"), lab.host_empty(8, torch.float32).zero_()


def test_the_error_names_both_lines(lab, buffers):
    device, host = buffers
    lab.copy_async(device, host)
    with pytest.raises(RaceError) as caught:
        device.sum()
    what, started, touched = str(caught.value).splitlines()
    assert "sum reads memory that an unfinished copy to device is still using" in what
    assert started.endswith("lab.copy_async(device, host)")
    assert touched.endswith("device.sum()")
    assert __file__ in started


def test_only_the_bytes_in_flight_are_guarded(lab, buffers):
    device, host = buffers
    marker = lab.copy_async(host[:2], device[:2])
    device.sum()
    device[2:].zero_()
    device.view(2, 4)[:, 2:].zero_()
    host[2:].add_(1)
    for overwrite in (device[1:3].zero_, device.view(2, 4)[:, 1].zero_, lambda: device.copy_(device + 1)):
        with pytest.raises(RaceError, match="overwrites"):
            overwrite()
    marker.wait()
    device.zero_()


HOST_READS = [
    lambda host: host.sum(),
    lambda host: host[3].item(),
    lambda host: host.tolist(),
    lambda host: host.numpy(),
    lambda host: torch.zeros(8).copy_(host),
    repr,
]


@pytest.mark.parametrize("read", HOST_READS)
def test_the_host_may_not_read_a_download_early(lab, buffers, read):
    device, host = buffers
    marker = lab.copy_async(host[:4], device[:4])
    marker.wait()  # holds back the device, not the host
    with pytest.raises(RaceError, match="unfinished copy to host"):
        read(host)
    marker.synchronize()
    assert type(host) is torch.Tensor
    read(host)


def test_the_host_may_read_but_not_overwrite_an_upload(lab, buffers):
    device, host = buffers
    earlier_view = host[:2]
    device.copy_(host, non_blocking=True)
    host.sum()
    lab.check_host_access([earlier_view], write=False)
    with pytest.raises(RaceError):
        host.zero_()
    with pytest.raises(RaceError):
        lab.check_host_access([earlier_view], write=True)


def test_an_upload_from_pageable_memory_is_staged(lab):
    host = torch.ones(4)
    device = host.to("lab", non_blocking=True)
    host.zero_()
    assert device.sum().item() == 4


def test_copies_run_in_order_so_a_later_marker_covers_earlier_ones(lab, buffers):
    device, host = buffers
    other = torch.empty_like(device)
    first = lab.copy_async(host, device)
    second = lab.copy_async(other, host)
    first.synchronize()
    with pytest.raises(RaceError):
        other.sum()
    lab.copy_async(host, other).synchronize()
    assert other.tolist() == host.tolist() == list(range(8))
    second.wait()


def test_a_host_wait_settles_only_what_it_covers(lab, buffers):
    device, host = buffers
    marker = lab.copy_async(host, device)
    device.sum().item()  # the compute stream has not waited for the copy
    with pytest.raises(RaceError):
        host.sum()
    marker.wait()
    device.sum().item()
    assert host.sum() == 28
    lab.copy_async(host, device)
    lab.synchronize()
    assert host.sum() == 28


def test_a_source_may_be_dropped_at_once(lab, buffers):
    _, host = buffers
    before = lab.allocated_bytes()
    source = torch.ones(8, device="lab")
    marker = lab.copy_async(host, source)
    source.untyped_storage().resize_(0)
    assert lab.allocated_bytes() == before
    torch.zeros(8, device="lab")
    marker.synchronize()
    assert host.sum() == 8


def test_a_tracer_neither_trips_nor_settles(lab, buffers):
    device, host = buffers
    lab.copy_async(host, device)
    with lab.unobserved():
        assert host.sum() == device.sum().item()
        lab.synchronize()
    with pytest.raises(RaceError):
        host.sum()
    select(Lab())
    assert host.sum() == 28


ranges = st.tuples(st.integers(0, 5), st.integers(0, 6), st.integers(1, 3)).map(lambda r: slice(*r))


@given(ranges, ranges, ranges, ranges)
def test_overlap_is_exact(rows_a, columns_a, rows_b, columns_b):
    grid = torch.arange(36).view(6, 6)
    a, b = grid[rows_a, columns_a], grid[rows_b, columns_b]
    assert overlap(a, b.t()) == bool(torch.isin(a, b).any())
