"""Pretrained models, unmodified, against plain PyTorch."""

from functools import partial

import pytest
import torch

import zmoe_lab as zl
from tests import peers
from tests.engine import harness

MODEL, STEPS, LR = "distilbert/distilgpt2", 3, 1e-4
WATCHED = ["transformer.wte.weight", "transformer.h.0.attn.c_attn.weight", "transformer.ln_f.bias"]


def pretrained():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL)  # in eval mode, so with no dropout


def fine_tune(batches, folder):
    offload = {"device": "cpu"}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": LR, "weight_decay": 0.01}},
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": offload,
            "offload_param": offload,
            "reduce_bucket_size": "auto",
            "stage3_prefetch_bucket_size": "auto",
            "stage3_param_persistence_threshold": "auto",
            "stage3_max_reuse_distance": 0,
        },
    }
    engine = zl.initialize(model=pretrained(), config=config)[0]
    history, grads = [], None
    for ids in batches[:, engine.global_rank, None].to(engine.device):
        loss = engine(ids, labels=ids).loss
        engine.backward(loss)
        grads = grads or [zl.safe_get_full_grad(engine.module.get_parameter(name))[:2000] for name in WATCHED]
        engine.step()
        history.append((loss.item(), engine.get_global_grad_norm()))
    engine.save_checkpoint(folder)
    generated = engine.generate(batches[0, :1, :8].to(engine.device), max_new_tokens=2, min_new_tokens=2)
    return history, [grad.clone() for grad in grads], generated


@pytest.mark.peer
def test_fine_tuning_matches_and_the_export_loads_back(shared_data, tmp_path):
    from transformers import AutoTokenizer

    text = (shared_data / "text" / "tinyshakespeare.txt").read_text()[:2000]
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids)
    batches, held_out = ids[: STEPS * 64].view(STEPS, 2, 32), ids[None, -32:]
    plain = pretrained()
    run = zl.launch(fine_tune, batches, tmp_path, ranks=2, device=zl.Lab(strict=True), timeout=200)

    before = plain(held_out).logits.detach()
    optimizer = torch.optim.AdamW(plain.parameters(), LR, weight_decay=0.01, fused=True)
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        for rank, row in enumerate(batch):
            loss = plain(row[None], labels=row[None]).loss
            (loss / 2).backward()
            assert run[rank][0][step][0] == pytest.approx(loss.item(), abs=1e-4)
        for name, ours in zip(WATCHED, run[0][1], strict=True) if step == 0 else ():
            expected = plain.get_parameter(name).grad[:2000]
            assert (ours - expected).norm() <= 1e-5 * expected.norm()
        # In float64, because one fp32 sum over 39M squares loses digits.
        norm = torch.stack([param.grad.double().norm() for param in plain.parameters()]).norm()
        assert run[0][0][step][1] == pytest.approx(norm.item(), rel=1e-4)
        torch.nn.utils.clip_grads_with_norm_(plain.parameters(), 1.0, norm.float())
        optimizer.step()

    exported = pretrained()
    exported.load_state_dict(zl.get_fp32_state_dict_from_zero_checkpoint(tmp_path))
    with torch.no_grad():
        ours, expected = exported(held_out).logits, plain(held_out).logits
    assert (ours - expected).norm() <= 1e-3 * (expected - before).norm()
    assert torch.equal(run[0][2], plain.generate(batches[0, :1, :8], max_new_tokens=2, min_new_tokens=2))


def small_llama(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def load_without_dropout(source):
    from transformers import AutoModelForCausalLM

    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0) if source == MODEL else {}
    return AutoModelForCausalLM.from_pretrained(source, **no_dropout)


def late_positions(ids):
    """Near the end of the context, where rounded rotary frequencies are furthest off."""
    return {"input_ids": ids, "labels": ids, "position_ids": 1000 + torch.arange(16, device=ids.device)[None]}


def fine_tune_in_bf16(source, stage, batches, folder):
    config = harness.config(stage, precision="bf16", bucket=10**7, allgather_bucket_size=10**7)
    config |= {"gradient_clipping": 1.0, "optimizer": {"type": "AdamW", "params": {"lr": LR}}}
    engine = zl.initialize(model=load_without_dropout(source), config=config)[0]
    engine.train()
    for step, ids in enumerate(batches[:, engine.global_rank, None].to(engine.device)):
        loss = engine(**late_positions(ids)).loss
        engine.backward(loss)
        if step == len(batches) - 1:  # by now, the weights are the engine's own work
            masters = engine.full_state_dict(rank=0)
            grads = {
                name: zl.safe_get_full_grad(p)[:1000].clone() for name, p in engine.module.named_parameters()
            }
        engine.step()
    engine.eval()
    generated = engine.generate(batches[0, :1, :8].to(engine.device), max_new_tokens=2, min_new_tokens=2)
    with zl.GatheredParameters(engine.module.parameters()):
        engine.module.save_pretrained(folder / "export", is_main_process=engine.global_rank == 0)
    return loss.item(), grads if engine.global_rank == 0 else None, generated, masters


def with_bf16_parameters(model):
    for param in model.parameters():
        param.data = param.data.bfloat16()
    return model


@pytest.mark.peer
@pytest.mark.parametrize(("name", "stage"), [("llama", 2), ("llama", 3), ("distilgpt2", 3)])
def test_a_pretrained_model_fine_tunes_generates_and_exports_in_bf16(ranks, request, tmp_path, name, stage):
    source = small_llama(tmp_path / "llama") if name == "llama" else MODEL
    batches = torch.randint(1000, (2, 2, 16), generator=torch.Generator().manual_seed(0))
    run = ranks(2).run(fine_tune_in_bf16, source, stage, batches, tmp_path)

    # How a product is split over threads changes its rounding, so use as many as the ranks do.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(ranks(2).run(torch.get_num_threads)[0])
    # Mixed precision in plain PyTorch: a bf16 model, and fp32 masters in the optimizer.
    plain = with_bf16_parameters(load_without_dropout(source)).train()
    masters = [param.detach().float() for param in plain.parameters()]
    optimizer = torch.optim.AdamW(masters, LR, weight_decay=0.0, fused=True)

    def gradients(batch):
        losses = [plain(**late_positions(row[None])).loss for row in batch]
        by_rank = [torch.autograd.grad(loss, list(plain.parameters())) for loss in losses]
        return losses, [(first + second).float() / 2 for first, second in zip(*by_rank, strict=True)]

    for master, grad in zip(masters, gradients(batches[0])[1], strict=True):
        master.grad = grad
    torch.nn.utils.clip_grad_norm_(masters, 1.0)
    optimizer.step()
    ours = run[0][3]
    for (key, param), master in zip(plain.named_parameters(), masters, strict=True):
        assert (ours[key] - master).norm() <= 1e-3 * (master - param).norm(), key

    plain.load_state_dict(ours)
    losses, grads = gradients(batches[1])
    assert [loss for loss, *_ in run] == pytest.approx([loss.item() for loss in losses], rel=1e-6)
    relative, _ = harness.tolerance("bf16", 4)
    for (key, grad), expected in zip(run[0][1].items(), grads, strict=True):
        assert (grad - expected[:1000]).norm() <= relative * expected[:1000].norm(), key

    exported = load_without_dropout(tmp_path / "export")
    assert not torch.equal(exported.lm_head.weight, plain.lm_head.weight)
    assert torch.equal(run[0][2], exported.generate(batches[0, :1, :8], max_new_tokens=2, min_new_tokens=2))


def train_without_an_engine(source):
    model = load_without_dropout(source).to("lab").train()
    return model(**late_positions(torch.arange(16, device="lab")[None])).loss.item()


@pytest.mark.peer
def test_a_pretrained_model_trains_on_lab_without_an_engine(ranks, tmp_path):
    expected = load_without_dropout(small_llama(tmp_path))(**late_positions(torch.arange(16)[None])).loss
    assert ranks(2).run(train_without_an_engine, tmp_path)[0] == pytest.approx(expected.item(), rel=1e-6)


def meet_deepspeeds_parameters():
    deepspeed = peers.import_deepspeed()
    deepspeed.init_distributed("gloo")
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = torch.nn.Linear(8, 8)
    uses = [
        lambda: zl.safe_get_shape(model.weight),
        lambda: zl.safe_get_full_fp32_param(model.weight),
        lambda: zl.safe_get_full_grad(model.weight),
        lambda: zl.GatheredParameters(model.weight).__enter__(),
        lambda: zl.Init(module=model),
        lambda: zl.initialize(model=model, config=config),
    ]
    for use in uses:
        with pytest.raises(ValueError, match="managed by DeepSpeed"):
            use()
    assert zl.plan(model, ranks=2).table.equals(zl.plan(torch.nn.Linear(8, 8), ranks=2).table)


@pytest.mark.peer
def test_a_parameter_that_deepspeed_has_sharded_is_not_taken_for_an_empty_one():
    peers.deepspeed_path()
    zl.launch(meet_deepspeeds_parameters, ranks=1, device="cpu")
