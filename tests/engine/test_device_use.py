"""What the engine costs the device: host waits and memory, as `lab` measures them."""

import gc
import linecache

import pytest
import torch

import zmoe_lab as zl
from tests.engine import harness
from zmoe_lab import events
from zmoe_lab.models import GPT, GPTConfig


def gpt_engine(model, **settings):
    torch.manual_seed(0)
    engine = zl.initialize(model=GPT(model), config=harness.config(**{"bucket": 3000, **settings}))[0]
    return engine, torch.randint(model.vocab_size, (2, 9)).to(engine.device)


def small(**options):
    return GPTConfig(**{"vocab_size": 16, "context": 8, "width": 16, "heads": 2, **options})


def waits_per_step(model, settings):
    engine, batch = gpt_engine(model, accumulation=2, **settings)
    counts, seen = [], []
    unsubscribe = engine.subscribe(seen.append)
    for _ in range(2):
        for _ in range(2):
            engine.backward(engine(batch))
            engine.step()
        counts.append(sum(isinstance(event, events.HostWaited) for event in seen))
        seen.clear()
    unsubscribe()
    return counts


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize(
    ("settings", "waits"),
    [
        ({"stage": 0}, 1),
        ({"stage": 2, "precision": "fp16"}, 1),
        ({"stage": 3}, 1),
        ({"stage": 1, "offload": "optimizer"}, 2),
        ({"stage": 3, "offload": "optimizer+param", "precision": "bf16"}, 2),
    ],
    ids=str,
)
def test_host_waits_do_not_grow_with_the_model(ranks, layers, settings, waits):
    model = small(layers=layers, experts=2, ep_size=2)
    assert list(ranks(2).run(waits_per_step, model, settings)) == [[waits, waits]] * 2


def test_dropless_routing_waits_once_per_layer_and_micro_batch(ranks):
    model = small(layers=3, experts=2, ep_size=2, drop_tokens=False)
    assert ranks(2).run(waits_per_step, model, {})[0] == [1 + 3 * 2] * 2


def waits_in_forward(copy_counts):
    def log_counts(layer, args, output):
        exp_counts = output[2]
        assert exp_counts.device.type == "lab"
        if copy_counts:
            exp_counts.to("cpu")

    engine, batch = gpt_engine(small(layers=3, experts=4, ep_size=2))
    for block in engine.module.blocks:
        block.mlp.register_forward_hook(log_counts)
    seen = []
    unsubscribe = engine.subscribe(seen.append)
    engine(batch)
    unsubscribe()
    return [event.site for event in seen if isinstance(event, events.HostWaited)]


def test_forward_waits_only_where_the_model_copies_its_counts(ranks):
    assert ranks(2).run(waits_in_forward, False)[0] == []
    sites = ranks(2).run(waits_in_forward, True)[0]
    assert len(sites) == 3
    for site in sites:
        path, line = site.rsplit(":", 1)
        assert __file__.endswith(path)
        assert linecache.getline(__file__, int(line)).strip() == 'exp_counts.to("cpu")'


def live_after_forward(checkpointing, stage):
    gc.collect()
    accelerator = zl.init_distributed()
    before = accelerator.allocated_bytes()
    model = GPTConfig(vocab_size=16, context=8, width=256, layers=2, checkpointing=checkpointing)
    sizes = {"stage3_param_persistence_threshold": 5000, "stage3_prefetch_bucket_size": 70_000}
    engine, _ = gpt_engine(model, stage=stage, offload="optimizer", bucket=10**5, **sizes)
    batch = torch.zeros(1, 2, dtype=torch.long).to(engine.device)  # one token: next to no activations
    for _ in range(2):
        loss = engine(batch)
        live = accelerator.allocated_bytes() - before
        engine.backward(loss)
        engine.step()
    sizes = [4 * shard.numel for shard in engine.shards.values()]
    return live, sum(size if size <= 4 * 5000 else size / 2 for size in sizes) + 4 * 70_000


@pytest.mark.parametrize("checkpointing", [False, True])
def test_stage_3_really_frees_parameters_after_forward(ranks, checkpointing):
    live, allowed = ranks(2).run(live_after_forward, checkpointing, 3)[0]
    assert live <= allowed
    assert ranks(2).run(live_after_forward, checkpointing, 2)[0][0] > 1.5 * allowed


def train_within(capacity, stage):
    gc.collect()
    accelerator = zl.init_distributed()
    zl.init_distributed(device=zl.Lab(capacity=accelerator.allocated_bytes() + capacity, strict=True))
    try:
        model = GPTConfig(vocab_size=16, context=8, width=128, layers=6)
        engine, batch = gpt_engine(model, stage=stage, precision="bf16", bucket=70_000)
        losses = []
        for _ in range(2):
            losses.append(engine.backward(engine(batch)).item())
            engine.step()
        return losses
    except torch.OutOfMemoryError:
        return "out of memory"
    finally:
        zl.init_distributed(device=zl.Lab(strict=True))


@pytest.mark.exhaustive
def test_a_model_too_large_for_stage_1_trains_at_stage_3(ranks):
    parameters = sum(
        p.numel() for p in GPT(GPTConfig(vocab_size=16, context=8, width=128, layers=6)).parameters()
    )
    capacity = int(6.5 * parameters)  # stage 1 needs 4 + 12/4 = 7 bytes each, and stage 3 16/4
    assert list(ranks(4).run(train_within, capacity, 1)) == ["out of memory"] * 4
    unlimited = ranks(4).run(train_within, 100 * capacity, 1)[0]
    assert ranks(4).run(train_within, capacity, 3)[0] == unlimited


def test_a_huge_bucket_size_allocates_only_what_the_model_needs(ranks):
    def peak():
        gc.collect()
        accelerator = zl.init_distributed()
        before = accelerator.allocated_bytes()
        accelerator.take_peak_bytes()
        engine, batch = gpt_engine(small(width=64), bucket=5e8, allgather_bucket_size=5e8)
        engine.backward(engine(batch))
        engine.step()
        return (accelerator.take_peak_bytes() - before) / sum(shard.numel for shard in engine.shards.values())

    assert ranks(2).run(peak)[0] < 16  # bytes per parameter: what plain Adam needs with no sharding


def bytes_left_behind(stage):
    gc.collect()
    accelerator = zl.init_distributed()
    before = accelerator.allocated_bytes()
    engine, batch = gpt_engine(small(experts=2, ep_size=2), stage=stage)
    zl.Pruner(engine)
    with zl.trace(engine):
        engine.backward(engine(batch))
        engine.step()
    del engine, batch
    gc.collect()
    return accelerator.allocated_bytes() - before


@pytest.mark.parametrize("stage", [1, 3])
def test_an_engine_that_nobody_holds_is_freed(ranks, stage):
    assert ranks(2).run(bytes_left_behind, stage)[0] == 0
