"""Held-out loss of distilgpt2 after pruning half of its blocks' weights at once, under ZeRO-3 on 2 ranks.

python -m tests.benchmarks.pruning TEXT_FILE
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

import zmoe_lab as zl

MODEL = "distilbert/distilgpt2"
CONTEXT, SEQUENCES, HELD_OUT_BATCHES, MOMENTUM_STEPS = 128, 4, 4, 4
CONFIG = {
    "train_micro_batch_size_per_gpu": SEQUENCES,
    "optimizer": {"type": "SGD", "params": {"lr": 0.0}},  # steps give gradients, and train nothing
    "zero_optimization": {"stage": 3, "stage3_max_reuse_distance": 0, "reduce_bucket_size": 1e7},
}


def start():
    from transformers import AutoModelForCausalLM

    return zl.initialize(model=AutoModelForCausalLM.from_pretrained(MODEL).eval(), config=CONFIG)[0]


def batches(text, count):
    """This rank's, from evenly spaced places."""
    from transformers import AutoTokenizer

    tokenizer, ranks = AutoTokenizer.from_pretrained(MODEL), dist.get_world_size()
    starts = range(0, len(text), len(text) // (count * ranks * SEQUENCES))[: count * ranks * SEQUENCES]
    rows = [tokenizer(text[start : start + 6 * CONTEXT]).input_ids[:CONTEXT] for start in starts]
    return torch.tensor(rows).view(count, ranks, SEQUENCES, CONTEXT)[:, dist.get_rank()]


def measure(text):
    engine, split = start(), len(text) * 9 // 10
    training, held_out = batches(text[:split], MOMENTUM_STEPS), batches(text[split:], HELD_OUT_BATCHES)
    layers = [engine.module.get_parameter(name) for name in zl.Pruner(engine).sparsity()]
    originals = [zl.safe_get_local_fp32_param(layer) for layer in layers]

    def report(method):
        with torch.no_grad():
            loss = sum(engine(ids, labels=ids).loss for ids in held_out) / len(held_out)
        dist.all_reduce(loss)
        if dist.get_rank() == 0:
            print(f"| {method} | {loss.item() / dist.get_world_size():.2f} |", flush=True)

    def set_weights(change):
        for layer, original in zip(layers, originals, strict=True):
            zl.safe_set_local_fp32_param(layer, change(original))

    report("dense")
    torch.manual_seed(dist.get_rank())
    set_weights(lambda weights: weights * (torch.rand_like(weights) < 0.5))
    report("random")
    for criterion, steps in (("magnitude", 0), ("snip", 1), ("snip_momentum", MOMENTUM_STEPS)):
        for scope in ("global", "layer"):
            set_weights(lambda weights: weights)
            pruner = zl.Pruner(engine, 0.5, criterion, scope=scope)
            for ids in training[:steps]:
                engine.backward(engine(ids, labels=ids).loss)
                engine.step()
            pruner.prune()
            report(f"{criterion}, {scope}")
            pruner.remove()


if __name__ == "__main__":
    zl.launch(measure, Path(sys.argv[1]).read_text(), ranks=2, device="cpu", timeout=1800)
