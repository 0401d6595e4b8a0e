"""What DeepSpeed's optimizer and schedules take and refuse, ours do too."""

import pytest
import torch

import zmoe_lab as zl
from tests.files import runs
from zmoe_lab.optim import kernels
from zmoe_lab.optim.schedules import OneCycle, WarmupLR


@pytest.mark.parametrize("kernel", [kernels.AVAILABLE[0], kernels.FALLBACK])
@pytest.mark.parametrize("fp32_states", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cpu_adam_updates_16_bit_parameters_in_fp32_and_rounds_what_it_stores(dtype, fp32_states, kernel):
    torch.manual_seed(0)
    param = torch.randn(37).to(dtype)
    wide = param.float()
    settings = {"lr": 0.1, "weight_decay": 0.1, "amsgrad": True}
    ours = zl.CPUAdam([param], fp32_optimizer_states=fp32_states, **settings)
    ours.kernel = kernel
    reference = torch.optim.AdamW([wide], **settings)
    state_dtype = torch.float32 if fp32_states else dtype
    for _ in range(3):
        param.grad = torch.randn(37).to(dtype)
        wide.grad = param.grad.float()
        ours.step()
        reference.step()
        torch.testing.assert_close(param, wide.to(dtype))
        wide.copy_(param)
        for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
            torch.testing.assert_close(ours.state[param][name], reference.state[wide][name].to(state_dtype))
            reference.state[wide][name].copy_(ours.state[param][name])

    resumed = zl.CPUAdam([param])
    resumed.load_state_dict(ours.state_dict())
    torch.testing.assert_close(resumed.state[param], ours.state[param], rtol=0, atol=0)


def train_with_a_tensor_rate(folder):
    rate, model = torch.tensor(0.5), torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    schedule = WarmupLR(optimizer, warmup_num_steps=4, warmup_type="linear")
    engine = zl.initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config={})[0]
    rates = []
    for step in range(4):
        runs.step(engine)
        rates.append(rate.item())
        if step == 1:
            engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    return [*rates, rate.item()], optimizer.param_groups[0]["lr"] is rate


def test_a_tensor_learning_rate_stays_the_same_tensor_through_a_schedule_and_a_load(ranks, tmp_path):
    assert ranks(2).run(train_with_a_tensor_rate, tmp_path)[0] == ([0, 0.125, 0.25, 0.375, 0.125], True)


def test_groups_that_share_a_tensor_still_get_their_own_rates():
    optimizer = torch.optim.Adam([{"params": [torch.zeros(1)]} for _ in range(2)], lr=torch.tensor(1.0))
    WarmupLR(optimizer, warmup_max_lr=[0.5, 0.25], warmup_num_steps=2).step(2)
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.5, 0.25]


@pytest.mark.parametrize("name", ["cycle_first_step_size", "cycle_second_step_size", "decay_step_size"])
def test_one_cycle_refuses_a_negative_step_size_before_it_sets_a_rate(name):
    optimizer = torch.optim.Adam([torch.zeros(1)], lr=0.5)
    with pytest.raises(ValueError, match=f"{name} must be . or more, not -1"):
        OneCycle(optimizer, 0.1, 0.2, **{name: -1})
    assert optimizer.param_groups[0]["lr"] == 0.5
