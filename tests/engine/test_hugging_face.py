"""distilgpt2, unmodified, under ZeRO-3 with everything offloaded, against plain PyTorch."""

import pytest
import torch

import zmoe_lab as zl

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
