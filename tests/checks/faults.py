"""Faults planted from outside, by swapping one part or method of a healthy engine."""

import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.tracing.runs import Scenario, make_config, train
from zmoe_lab.cases.case import replace_method
from zmoe_lab.engine.plain_adam import adam_step
from zmoe_lab.moe.gate import top_k_gate
from zmoe_lab.zero.core.buckets import Bucket
from zmoe_lab.zero.core.norm import global_norm


def with_part(config=None, k=2, **parts):
    return Scenario(config or make_config(), {"parts": zl.Parts(**parts), "k": k})


def own_experts_norm(shares, device):
    total = 0
    for share in shares:
        squared = (share.squared / share.copies).to(device)
        if share.group is not None:
            dist.all_reduce(squared, group=share.group)
        total = total + squared
    return total.sqrt()


def averaged_norm(shares, device):
    norm = own_experts_norm(shares, device) / dist.get_world_size()
    dist.all_reduce(norm)
    return norm


def scaled_norm(shares, device):
    return 256 * global_norm(shares, device)


def host_norm(shares, device):
    dist.all_reduce(shares[-1].squared, group=shares[-1].group)


def bad_tail(weight, *others):
    before = weight[-1:].clone()
    adam_step(weight, *others)
    weight[-1:] = before + 0.5 * (weight[-1:] - before)


def shifted_count(weight, grad, m, v, step, *settings):
    adam_step(weight, grad, m, v, step + 1, *settings)


def wrong_beta2(weight, grad, m, v, step, lr, betas, *settings):
    adam_step(weight, grad, m, v, step, lr, (betas[0], 0.99), *settings)


def no_decay(*arguments):
    adam_step(*arguments[:-1], 0.0)


def drops_negative_logits(logits, k, capacity):
    experts, weights, kept = top_k_gate(logits, k, capacity)
    kept = kept & (logits.gather(1, experts) > 0)
    return experts, weights * kept, kept


def lose_middle_micro_batches(engine):
    wait = engine.zero.reducer._wait
    replace_method(
        engine.zero.reducer, "_wait", lambda one: wait(one) if engine.micro in (0, 3) else one.pending.wait()
    )


def never_clear(engine):
    reducer, flush = engine.zero.reducer, engine.zero.reducer.flush

    def add_to_the_old_sum(bucket, reason):
        if engine.global_steps > 0:
            bucket.was_sent = bucket.holds_sum = True
        flush(bucket, reason)

    replace_method(reducer, "flush", add_to_the_old_sum)


def before_send(change):
    def plant(engine):
        reduce = engine.zero.reducer._reduce

        def changed(buffer):
            change(buffer, engine)
            return reduce(buffer)

        replace_method(engine.zero.reducer, "_reduce", changed)

    return plant


def lose_rank_1(buffer, engine):
    if engine.global_rank == 1:
        buffer.matrix.zero_()


def never_sum(buffer, engine):
    own = buffer.matrix[buffer.bucket.own_row].clone()
    buffer.matrix.zero_()[buffer.bucket.own_row] = own


def overwrite_bucket(buffer, engine):
    if engine.global_steps == 1 and buffer.bucket.number == 0:
        buffer.matrix.copy_(buffer.matrix.flip(1))


def poison(ranks):
    def loop(engine):
        def between(engine):
            if engine.global_steps == 1 and engine.global_rank in ranks:
                engine.shards["first.weight"].grad[7] = float("inf")

        train(engine, 2, between)

    return loop


def hide_non_finite(shares, device):
    return global_norm(shares, device).nan_to_num(1.0, 1.0)


def reorder_bucket(engine):
    set_buckets = engine.zero.reducer.set_buckets

    def reversed_on_rank_1(queues):
        old = queues[0][0]
        if engine.global_rank == 1:
            new = queues[0][0] = Bucket(old.number, next(iter(old.columns)))
            for shard in reversed(old.columns):
                new.append(shard)
        set_buckets(queues)

    engine.zero.reducer.set_buckets = reversed_on_rank_1


def cut_off_router(engine):
    router = next(shard.param for name, shard in engine.shards.items() if "gate" in name)
    router.data = router.data.clone()
    # The engine would otherwise notice, and mend it.
    replace_method(engine.zero.changes, "absorb_edits", lambda shards=None: None)


def load_into_working_copy(engine):
    engine.shards["last.weight"].unsharded.add_(0.5)


def stale_peer(engine):
    """Rank 3 loses the new weights of a chunk that another rank owns."""
    weight, update = engine.shards["embed.weight"].unsharded.view(-1), engine.zero.update

    def forgetful(grad_scale):
        before = weight[:10].clone()
        update(grad_scale)
        if engine.global_rank == 3:
            weight[:10] = before

    engine.zero.update = forgetful


def read_counts(engine):
    engine.module.moe.register_forward_hook(
        lambda module, inputs, output: output[2].to("cpu") is None or None
    )


def hoard(engine):
    kept = []
    train(engine, 7, lambda engine: kept.append(torch.empty(10_000, device=engine.device)))


def collapse(logits, k, capacity):
    return top_k_gate(logits + torch.tensor([50.0, 50.0, 0, 0]), k, capacity)


def crash(engine):
    train(engine, 1)
    raise OSError("the disk is full")


BF16 = make_config(dtype="bf16")
FP16 = make_config(fp16={"enabled": True, "loss_scale": 256})
TWICE = {"divisor": lambda world, ep, steps, expert: world * world * steps}

# name: (scenario, the leading check, its step, words of its message)
ON_CPU = {
    "divided twice": (with_part(**TWICE), "gradient_scale", 0, "0.25 times"),
    "divided twice, bf16": (with_part(BF16, **TWICE), "gradient_scale", 0, "0.25 times"),
    "experts divided by their holders": (
        with_part(divisor=lambda world, ep, steps, expert: world // ep if expert else world),
        "gradient_scale",
        0,
        "All expert gradients are 2 times",
    ),
    "a thousandth off": (with_part(divisor=lambda *_: 4.004), "gradient_scale", 0, "0.999 times"),
    "norms averaged": (with_part(norm=averaged_norm), "norm", 0, "the mean of the ranks' norms"),
    "own experts only": (
        with_part(make_config(stage=0), norm=own_experts_norm),
        "norm",
        0,
        "only its own experts",
    ),
    "norm never unscaled": (with_part(FP16, norm=scaled_norm), "norm", 0, "still has the loss scale in it"),
    "middle micro-batches lost": (
        Scenario(make_config(accumulation=4), plant=lose_middle_micro_batches),
        "accumulation",
        0,
        "1, 0, 0, 1",
    ),
    "never cleared": (Scenario(plant=never_clear), "accumulation", 1, "1 times that of step 0"),
    "never cleared, bf16": (Scenario(BF16, plant=never_clear), "accumulation", 1, "times that of step 0"),
    "a rank's gradient lost": (
        Scenario(plant=before_send(lose_rank_1)),
        "gradient_direction",
        0,
        "1, 0, 1, 1",
    ),
    "never summed": (Scenario(plant=before_send(never_sum)), "gradient_direction", 0, "own gradient alone"),
    "bucket overwritten": (Scenario(plant=before_send(overwrite_bucket)), "gradient_direction", 1, "last."),
    "clipped by the maximum": (
        with_part(clip=lambda norm, limit: max(1, limit / norm)),
        "clipping",
        0,
        "the larger of",
    ),
    "non-finite applied": (
        Scenario(BF16, {"parts": zl.Parts(norm=hide_non_finite)}, loop=poison([2])),
        "non_finite",
        1,
        "on rank 2",
    ),
    "router cut off": (Scenario(BF16, plant=cut_off_router), "frozen", 0, "gate"),
    "top-k drops tokens": (with_part(k=3, gate=drops_negative_logits), "tokens", 0, "where there was room"),
    "fill counter never reset": (
        with_part(make_config(stage=3), bucket_rule=lambda *_: True),
        "bucket_fill",
        0,
        "of 150",
    ),
    "bucket order differs": (Scenario(plant=reorder_bucket), "bucket_contents", 0, "on rank 1"),
    "wrong tail": (with_part(adam_step=bad_tail), "update", 0, "the kernel's tail"),
    "shifted bias correction": (
        with_part(adam_step=shifted_count),
        "update",
        0,
        "that of step 2, but this is update 1",
    ),
    "wrong beta2": (with_part(adam_step=wrong_beta2), "update", 0, "second moment"),
    "no decay": (with_part(adam_step=no_decay), "update", 0, "decay is missing"),
    "optimizer does nothing": (with_part(adam_step=lambda *_: None), "frozen", 0, "unchanged"),
    "stale masters": (
        Scenario(BF16, plant=load_into_working_copy),
        "master_weights",
        0,
        "last.weight, by up to 0.5",
    ),
    "stale replica": (Scenario(plant=stale_peer), "replicas", 0, "rank 3"),
    "router collapsed": (
        Scenario(engine={"parts": zl.Parts(gate=collapse)}, loop=lambda engine: train(engine, 10)),
        "expert_load",
        7,
        "expert 2 and 3",
    ),
    "crash": (Scenario(loop=crash, raises=(OSError,)), "unfinished", 1, "the disk is full"),
}

# These do not fit the rule of one fault, one error.
OTHERS = {
    "norm only reported scaled": with_part(
        FP16, norm=scaled_norm, clip=lambda norm, limit: min(1, limit / (norm / 256 + 1e-6))
    ),
    "norm only reported halved": with_part(
        norm=lambda *given: global_norm(*given) / 2,
        clip=lambda norm, limit: min(1, limit / (2 * norm + 1e-6)),
    ),
    "two faults": Scenario(
        engine={"parts": zl.Parts(divisor=lambda world, ep, steps, expert: 2 * world if expert else world)},
        plant=before_send(
            lambda buffer, engine: buffer.bucket.kind == "dense" and lose_rank_1(buffer, engine)
        ),
    ),
}

ON_LAB = {
    "counts copied to the host": (Scenario(plant=read_counts), "syncs", 0, "faults.py"),
    "tensors hoarded": (Scenario(loop=hoard), "memory_growth", 2, "39 KiB a step"),
    "host norm in a collective": (
        Scenario(
            make_config(offload=True), {"parts": zl.Parts(norm=host_norm), "ep": 0}, raises=(RuntimeError,)
        ),
        "placement",
        0,
        "for the norm",
    ),
}
