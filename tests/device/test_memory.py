import pytest
import torch
from torch import nn

from zmoe_lab.device import Lab, select


@pytest.fixture
def used(lab):
    before = lab.allocated_bytes()
    return lambda: lab.allocated_bytes() - before


def test_a_storage_counts_once_until_its_last_view_dies(used):
    x = torch.ones(100, device="lab")
    view = x[10:20].view(torch.int16)
    x.add_(1)
    del x
    assert used() == 400
    del view
    assert used() == 0


def test_training_leaves_only_weights_and_gradients(used):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).to("lab")
    weights = sum(parameter.nbytes for parameter in model.parameters())
    loss = model(torch.ones(64, 8, device="lab")).sum()
    assert used() > weights + 3 * 64 * 8 * 4
    loss.backward()
    del loss
    assert used() == 2 * weights


def test_the_peak_is_since_the_last_look(lab):
    lab.take_peak_bytes()
    before = lab.allocated_bytes()
    torch.ones(100, device="lab").neg()
    assert (lab.take_peak_bytes(), lab.take_peak_bytes()) == (before + 800, before)


def test_a_tracer_leaves_the_users_peak_alone(lab):
    torch.accelerator.reset_peak_memory_stats()
    torch.ones(100, device="lab")
    lab.take_peak_bytes()
    assert torch.lab.max_memory_allocated() == torch.accelerator.memory_reserved() + 400


def test_memory_first_used_in_inference_mode_stays_writable(lab):
    x = torch.zeros(2, device="lab").view(torch.int32)
    with torch.inference_mode():
        x.sum()
    lab.copy_async(x, torch.ones(2, dtype=torch.int32)).wait()
    assert x.tolist() == [1, 1]


def test_freeing_a_storage_frees_what_autograd_saved(used):
    weight, x = nn.Parameter(torch.ones(100, device="lab")), torch.ones(1, device="lab", requires_grad=True)
    loss = (weight * x).sum()
    storage, before = weight.untyped_storage(), used()
    storage.resize_(0)
    assert (storage.nbytes(), used()) == (0, before - 400)
    with pytest.raises(RuntimeError, match="after its storage was freed"):
        weight.sum()
    storage.resize_(400)
    weight.data.fill_(2)
    assert used() == before
    loss.backward()
    assert x.grad.item() == 200


def test_resizing_keeps_the_contents_and_the_views(used):
    x = torch.arange(4.0, device="lab")
    head = x[:2]
    x.untyped_storage().resize_(32)
    x.resize_(16)[0].fill_(7)
    assert (head.tolist(), used()) == ([7, 1], 64)
    del head
    x.set_()
    assert used() == 0


def test_a_parameter_can_move_into_a_flat_buffer(lab):
    flat, weight = torch.zeros(6, device="lab"), nn.Parameter(torch.ones(2, 2, device="lab"))
    weight.data = flat[2:].view(2, 2)
    flat.fill_(3)
    assert weight.sum().item() == 12


def test_moving_a_model_keeps_its_parameters_and_their_ties(used):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    weight = model[1].weight = model[0].weight
    for device, nbytes in (("lab", 32), ("cpu", 0), ("lab", 32)):
        model.to(device)(torch.ones(2, device=device)).sum().backward()
        assert model[0].weight is model[1].weight is weight
        assert (weight.device.type, weight.grad.device.type, used()) == (device, device, nbytes)


def test_bare_storages_are_counted(used):
    storage = torch.UntypedStorage(12, device="lab").fill_(1)
    twin = storage.clone()
    assert (twin.device.type, twin.cpu().tolist(), used()) == ("lab", [1] * 12, 24)


def test_capacity_is_exact_and_an_overflow_loses_nothing(lab, used):
    select(Lab(capacity=lab.allocated_bytes() + 1000))
    x = torch.ones(200, device="lab")
    for too_much in (x.neg, lambda: torch.ones(51).to("lab"), lambda: x.untyped_storage().resize_(1001)):
        with pytest.raises(torch.OutOfMemoryError, match="lab out of memory"):
            too_much()
    assert (used(), x.sum().item()) == (800, 200)
    assert torch.ones(50, device="lab").nbytes == 200


def test_an_allocation_too_large_for_the_host_is_out_of_memory(lab):
    select(Lab(capacity=10**9))
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros(2**58, device="lab")


def test_backward_can_run_out_of_memory(lab):
    x = torch.ones(1000, device="lab", requires_grad=True)
    loss = x.sin().sum()
    select(Lab(capacity=lab.allocated_bytes() + 100))
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()


def test_unobserved_work_leaves_no_mark(lab, heard, used):
    select(Lab(capacity=lab.allocated_bytes() + 1, strict=True))
    times = lab.now_us(), lab.stream_us()
    with lab.unobserved():
        x = torch.ones(100, device="lab")
        assert x.sum().item() == x.cpu().sum() == 100
    assert (used(), heard, (lab.now_us(), lab.stream_us())) == (0, [], times)
    del x
    assert used() == 0
