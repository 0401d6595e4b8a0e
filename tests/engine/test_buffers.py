"""16-bit training leaves buffers as they are, and the models that have them still run."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import zmoe_lab as zl
from tests.engine import habits, harness

BODIES = ("batch norm", "attention", "recurrent")


def train(stage, buffer_dtype):
    model, config = habits.Model(BODIES), harness.config(stage, precision="bf16")
    model.register_buffer("wide", torch.rand(3, dtype=torch.float64), persistent=False)
    config["data_types"] = {"buffer_dtype": buffer_dtype} if buffer_dtype else {}
    engine = zl.initialize(model=model, config=config)[0]
    loss = engine(habits.batch(0, 0, 0).to(engine.device, torch.bfloat16))
    engine.backward(loss)
    engine.step()
    return loss.item(), dict(model.named_buffers()), model.head.weight.dtype


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("buffer_dtype", [None, "bf16", "fp32"])
def test_buffers_keep_their_type_unless_the_config_names_one(ranks, stage, buffer_dtype):
    loss, buffers, weight_dtype = ranks(2).run(train, stage, buffer_dtype)[0]
    plain, dtype = habits.Model(BODIES), harness.DTYPES.get(buffer_dtype)
    assert weight_dtype == torch.bfloat16
    assert loss == pytest.approx(plain(habits.batch(0, 0, 0)).item(), rel=8 * torch.finfo(weight_dtype).eps)
    assert torch.equal(buffers["shift"], plain.shift.to(dtype))
    assert {name: buffer.dtype for name, buffer in buffers.items() if "var" not in name} == {
        "shift": dtype or torch.float32,
        "wide": dtype or torch.float64,
        "body.0.running_mean": dtype or torch.float32,
        "body.0.num_batches_tracked": torch.int64,
    }


def torchs_own_layers():
    norms = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm
    model = habits.Model(["batch norm"])
    model.first = nn.Sequential(nn.PReLU(), *(norm(nn.Linear(6, 6)) for norm in norms))
    engine = zl.initialize(model=model, config=harness.config(precision="bf16"))[0]
    model.bfloat16()
    model.shift = model.shift.float()
    engine.backward(engine(habits.batch(0, 0, 0).bfloat16()))
    engine.step()
    return engine.was_step_applied(), model.body[0].running_mean.dtype


def test_spectral_norm_and_a_needless_cast_work_in_bf16(ranks):
    assert ranks(2, "cpu").run(torchs_own_layers)[0] == (True, torch.float32)


class Projection(nn.Linear):
    def forward(self, x):
        return super().forward(x) @ self.basis


def mix_types():
    model = Projection(2, 2)
    model.register_buffer("basis", torch.eye(2))
    engine = zl.initialize(model=model, config=harness.config(precision="bf16"))[0]
    with pytest.raises(RuntimeError, match=r"Buffers such as basis keep their type.*buffer_dtype"):
        engine(torch.ones(1, 2, dtype=torch.bfloat16))


def test_a_clash_of_types_names_the_remedy(ranks):
    ranks(2, "cpu").run(mix_types)


def save_state(file):
    engine = zl.initialize(model=habits.Model(), config=harness.config())[0]
    if engine.global_rank == 0:
        torch.save(engine.module.state_dict(), file)


def test_a_state_dict_saved_on_lab_loads_in_plain_torch(ranks, tmp_path):
    ranks(2).run(save_state, tmp_path / "state.pt")
    code = "import sys, torch; print(torch.load(sys.argv[1])['head.bias'])"
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "state.pt"], text=True)
    assert printed.strip() == str(habits.Model().head.bias.detach())


def activation_gradient(activation, device):
    x = torch.linspace(-4, 4, 99).bfloat16().to(device).requires_grad_()
    return torch.autograd.grad(activation(x), x, x.detach())[0].cpu()


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.Mish()], ids=str)
def test_lab_rounds_an_activations_gradient_once_as_the_host_does(ranks, activation):
    on_lab = ranks(2).run(activation_gradient, activation, "lab")[0]
    assert torch.equal(on_lab, activation_gradient(activation, "cpu"))
