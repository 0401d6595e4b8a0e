"""CPUAdam as a torch optimizer: groups, state dicts, refusals, and life without the C code."""

import copy
import importlib.util
import io
import sys

import pytest
import torch

from zmoe_lab.optim import CPUAdam, cpu_adam, kernels, squared_norm


def make_groups():
    torch.manual_seed(0)
    a, b, c, d = (torch.nn.Parameter(torch.randn(shape)) for shape in [(4, 5), (), (0, 3), (33,)])
    return [{"params": [a, b, c]}, {"params": [d], "lr": 0.03, "betas": (0.5, 0.9), "weight_decay": 0.0}]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for index, param in enumerate(params_of(optimizer)):
            grad = torch.randn_like(param)
            param.grad = None if (step, index) == (1, 0) else grad  # one parameter falls a step behind
        optimizer.step()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    ("theirs", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.Adam, {"adamw_mode": False}),
        (torch.optim.AdamW, {"amsgrad": True}),
    ],
)
def test_state_moves_to_torch_and_back(theirs, options):
    shared = {"lr": 0.1, "weight_decay": 0.2}
    reference = theirs(make_groups(), amsgrad=options.get("amsgrad", False), **shared)
    train(reference, range(9))

    first = CPUAdam(make_groups(), **shared, **options)
    train(first, range(3))
    groups = [{"params": group["params"]} for group in first.param_groups]
    second = theirs(copy.deepcopy(groups))
    second.load_state_dict(through_a_file(first.state_dict()))
    train(second, range(3, 6))
    third = CPUAdam([{"params": group["params"]} for group in second.param_groups])
    third.load_state_dict(through_a_file(second.state_dict()))
    train(third, range(6, 9))

    torch.testing.assert_close(params_of(third), params_of(reference), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(third.state_dict()["state"], reference.state_dict()["state"])


def test_loads_whole_number_steps_and_maximize():
    reference = torch.optim.AdamW(make_groups(), maximize=True)
    train(reference, range(2))
    ours = CPUAdam([{"params": copy.deepcopy(group["params"])} for group in reference.param_groups])
    state = through_a_file(reference.state_dict())
    for entry in state["state"].values():
        entry["step"] = int(entry["step"])  # as DeepSpeed counts
    ours.load_state_dict(state)
    for optimizer in (ours, reference):
        train(optimizer, range(2, 5))
    torch.testing.assert_close(params_of(ours), params_of(reference), rtol=1e-6, atol=1e-6)


def test_works_with_a_closure_a_scheduler_and_deepcopy():
    param = torch.nn.Parameter(torch.ones(3))
    optimizer = CPUAdam([param], lr=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)

    def closure():
        optimizer.zero_grad()
        (loss := param.sum()).backward()
        return loss

    assert optimizer.step(closure).item() == 3
    scheduler.step()
    optimizer.step(closure)
    torch.testing.assert_close(param.detach(), torch.full((3,), 0.25))
    assert copy.deepcopy(optimizer).kernel == optimizer.kernel


def test_autograd_notices_the_write():
    param = torch.nn.Parameter(torch.ones(3))
    loss = param.square().sum()
    CPUAdam([param]).step(grads={param: torch.ones(3)})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_TENSORS = {
    "float64": lambda: torch.ones(4, dtype=torch.float64),
    "int32": lambda: torch.ones(4, dtype=torch.int32),
    "on the CPU": lambda: torch.ones(4, device="meta"),
    "dense": lambda: torch.ones(4).to_sparse(),
    "contiguous": lambda: torch.ones(1).expand(4),
    "no memory": freed,
}


@pytest.mark.parametrize("role", ["parameter", "gradient", "copy", "exp_avg"])
@pytest.mark.parametrize("problem", BAD_TENSORS)
def test_a_bad_tensor_is_refused_before_anything_changes(role, problem):
    tensors = {name: torch.ones(4) for name in ("parameter", "gradient", "copy", "exp_avg")}
    tensors[role] = BAD_TENSORS[problem]()
    good, param = torch.ones(4), tensors["parameter"]
    optimizer = CPUAdam([good, param])
    optimizer.state[param]["exp_avg"] = tensors["exp_avg"]
    with pytest.raises((TypeError, ValueError), match=f"parameter 1 of group 0: (the )?{role} .*{problem}"):
        optimizer.step(
            grads={good: torch.ones(4), param: tensors["gradient"]}, copies={param: tensors["copy"]}
        )
    assert torch.equal(good, torch.ones(4))
    assert optimizer.state[good]["step"] == 0


@pytest.mark.parametrize("problem", BAD_TENSORS)
def test_the_norm_refuses_a_bad_tensor(problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        squared_norm([BAD_TENSORS[problem]()])


def test_after_a_refusal_mended_parameters_train():
    params = [torch.ones(3, 2).T.requires_grad_() for _ in range(2)]
    optimizer = CPUAdam(params)
    with pytest.raises(ValueError, match="contiguous"):
        optimizer.step(grads={param: torch.ones(2, 3) for param in params})
    for param in params:
        param.data = param.data.contiguous()
    optimizer.step(grads={param: torch.ones(2, 3) for param in params})
    assert all((param < 1).all() for param in params)


def test_a_wrong_length_is_refused():
    param = torch.ones(4)
    with pytest.raises(ValueError, match="gradient has 3 elements, but its parameter has 4"):
        CPUAdam([param]).step(grads={param: torch.ones(3)})
    with pytest.raises(ValueError, match="copy has 5 elements"):
        CPUAdam([param]).step(grads={param: torch.ones(4)}, copies={param: torch.ones(5)})


@pytest.mark.parametrize(
    "bad", [{"lr": -1}, {"eps": float("nan")}, {"betas": (0.9, 1)}, {"weight_decay": -1}]
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        CPUAdam([torch.ones(1)], **bad)
    with pytest.raises(ValueError, match=next(iter(bad))):
        CPUAdam([{"params": [torch.ones(1)], **bad}])


def test_an_unknown_kernel_is_refused():
    with pytest.raises(ValueError, match="this machine has"):
        CPUAdam([torch.ones(1)]).kernel = "sse"


def test_without_the_c_code_it_warns_once_and_trains_alike(monkeypatch):
    reference = CPUAdam(make_groups())
    train(reference, range(3))

    monkeypatch.setitem(sys.modules, "zmoe_lab.optim._native", None)  # makes the import fail
    bare = importlib.util.module_from_spec(kernels.__spec__)
    kernels.__spec__.loader.exec_module(bare)
    monkeypatch.setattr(cpu_adam, "kernels", bare)
    with pytest.warns(RuntimeWarning, match="install a C compiler") as caught:
        optimizers = [CPUAdam(make_groups()) for _ in range(2)]
    assert len(caught) == 1
    train(optimizers[0], range(3))
    assert optimizers[0].kernel == "torch"
    torch.testing.assert_close(params_of(optimizers[0]), params_of(reference))
    assert bare.squared_norm([torch.full((3,), 2.0)]) == 12
