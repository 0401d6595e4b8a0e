"""Real runs of the teaching model, for the tests, the benchmark and the README's picture."""

import torch

import zmoe_lab as zl
from zmoe_lab.models import GPT, GPTConfig, Text


def copy_counts_to_host(module, inputs, output):
    output[2].to("cpu")  # exp_counts


def forget_the_all_to_all(world_size, ep_size, accumulation_steps, is_expert):
    return world_size // (ep_size if is_expert else 1) * accumulation_steps


def train(
    steps=3, stage=2, offload=True, overlap=True, micros=2, stall=False, broken=False, bucket=40_000,
    after_step=lambda done: None, **model,
):  # fmt: skip
    torch.manual_seed(0)
    text = Text()
    gpt = GPT(GPTConfig(text.vocab_size, **model))
    for layer in gpt.modules():
        if stall and isinstance(layer, zl.MoE):
            layer.register_forward_hook(copy_counts_to_host)
    zero = {"stage": stage, "reduce_bucket_size": bucket, "overlap_comm": overlap}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        zero |= {"stage3_prefetch_bucket_size": bucket}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": micros,
        "gradient_clipping": 0.5,
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
        "zero_optimization": zero | ({"offload_optimizer": {"device": "cpu"}} if offload else {}),
    }
    parts = zl.Parts(divisor=forget_the_all_to_all) if broken else zl.Parts()
    engine, *_ = zl.initialize(model=gpt, config=config, parts=parts)
    with zl.trace(engine):
        for batch in text.batches(steps * micros, size=4, context=gpt.config.context):
            engine.backward(engine(batch.to(engine.device, non_blocking=True)))
            engine.step()
            after_step(engine.global_steps)


def traced(ranks=4, device="lab", **options):
    return zl.launch(lambda: train(**options), ranks=ranks, device=device).trace
