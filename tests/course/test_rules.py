"""Every rule under a lesson's "What to keep", held against a run.

`@holds(lesson, words)` ties a test to the rule that begins with those words.
"""

import re
from functools import partial

import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from notebooks.src import build
from tests.course.test_hints import capstone_script
from tests.gpus import needs_virtual_cuda
from zmoe_lab.cases import catalog
from zmoe_lab.course import bench
from zmoe_lab.models import GPT, GPTConfig
from zmoe_lab.views.catalog import VIEWS

pytestmark = pytest.mark.notebook

HELD = []
MOE = {"experts": 4, "ep_size": 2}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
BF16 = {"bf16": {"enabled": True}}


def holds(lesson, words):
    HELD.append((lesson, words))
    return lambda test: test


def test_every_rule_has_a_test():
    for number, lesson in enumerate(build.lessons(), 1):
        rules = re.findall(r"^# - (.*)", lesson.read_text().partition("## What to keep")[2], re.MULTILINE)
        held = [words for one, words in HELD if one == number]
        assert [rule for rule in rules if not rule.startswith(tuple(held))] == []
        assert len(held) == len(rules), lesson.name


def train(stage=2, model=None, zero=None, config=None, steps=1, **parts):
    engine = bench.tiny_engine(stage, model, zero, config, **parts)
    with zl.trace(engine):
        for window in range(steps):
            bench.backward(engine, window)
            engine.step()
    return torch.cat([zl.safe_get_full_fp32_param(p).flatten() for p in engine.module.parameters()]).cpu()


def train_wide(zero, config=None):
    """Large enough for padding and latency to be small change."""
    torch.manual_seed(0)
    model = GPT(GPTConfig(context=24, width=80, layers=4))
    parameters = sum(p.numel() for p in model.parameters())
    settings = {"train_micro_batch_size_per_gpu": 8, "optimizer": {"type": "AdamW"}, **(config or {})}
    engine, *_ = zl.initialize(model=model, config=settings | {"zero_optimization": zero})
    with zl.trace(engine):
        engine.backward(engine(torch.randint(128, (8, 25)).to(engine.device)))
        engine.step()
    return parameters, engine.memory()["device"]


def losses(run):
    return run.trace.steps.groupby("step")["loss"].mean()


def ratios(run, kind):
    return run.trace.scaling.query(f"kind == '{kind}'")["ratio"].tolist()


def duration(run, phase):
    row = run.trace.phases.query(f"rank == 0 and phase == '{phase}'").iloc[0]
    sent = run.trace.buckets.query("rank == 0")["end_us"].max() if phase == "backward" else 0
    return max(row["device_end_us"], sent) - row["device_start_us"]


@holds(2, "Ranks share nothing")
@holds(2, "All-reduce = reduce-scatter + all-gather")
def test_values_cross_ranks_only_in_collectives(ranks):
    kept = []

    def job():
        kept.append(dist.get_rank())
        x, chunk, halves = torch.arange(4.0) * (kept[0] + 1), torch.empty(2), torch.empty(4)
        dist.reduce_scatter_single(chunk, x)
        dist.all_gather_single(halves, chunk)
        dist.all_reduce(x)
        return kept, x.tolist(), halves.tolist()

    assert list(ranks(2, "cpu").run(job)) == [([rank], [0, 3, 6, 9], [0, 3, 6, 9]) for rank in (0, 1)]
    assert kept == []


@holds(2, "A missing collective on **all** ranks")
def test_a_missing_collective(ranks):
    def job(callers):
        x = torch.tensor(dist.get_rank() + 1)
        if dist.get_rank() in callers:
            dist.all_reduce(x)
        return x.item()

    assert list(ranks(2, "cpu").run(job, [])) == [1, 2]
    with pytest.raises(zl.RankError, match="never joined"):
        zl.launch(job, [0], ranks=2, device="cpu", timeout=1)


SHARD_ALL = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}


@holds(3, "Adam with 16-bit weights needs 16 bytes")
@holds(3, "Without accumulation, stages 1 and 2")  # DeepSpeed's part is in tests/differences/test_table.py
@holds(3, "ZeRO shrinks the model's state")
def test_bytes_held_and_sent(ranks):
    runs = [ranks(2).run(train_wide, {"stage": stage, **SHARD_ALL}, BF16) for stage in range(4)]
    parameters, state = runs[0][0]
    assert state.parameters + state.gradients == 4 * parameters
    assert state.optimizer == 12 * parameters + 53 * 4  # and a count of steps for each tensor
    sent, activations = [], []
    for run in runs:
        calls = run.trace.collectives.query("rank == 0 and group != 'control'")
        sent.append((calls["numel"] * (1 + (calls["op"] == "all_reduce"))).sum())
        memory = run.trace.memory.query("rank == 0 and place == 'device'")
        activations.append(memory.query("moment == 'after forward'")["activations"].iloc[0])
    assert sent == pytest.approx([sent[0] * times for times in (1, 1, 1, 1.5)], rel=0.01)
    assert activations == pytest.approx([activations[0]] * 4, rel=0.01)
    assert runs[2].trace.memory["buffers"].max() >= 2 * parameters  # a default bucket has the whole gradient


@holds(4, "Bucket size changes time and memory")
def test_buckets_change_no_result(ranks):
    sgd = {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}
    runs = [ranks(4).run(train, 2, MOE, {"reduce_bucket_size": size}, sgd) for size in (1, 10**6)]
    torch.testing.assert_close(runs[0][0], runs[1][0])
    assert runs[0].trace.memory["buffers"].max() < runs[1].trace.memory["buffers"].max()


@holds(4, "One large bucket cannot overlap")
@holds(4, "`overlap_comm` is off by default")
def test_the_best_bucket_is_neither_whole_nor_tiny(ranks):
    def backward(size, **zero):
        return duration(
            ranks(4).run(train_wide, {"stage": 2, "reduce_bucket_size": size, **zero}), "backward"
        )

    tiny, several, whole = (backward(size, overlap_comm=True) for size in (1, 120_000, 10**9))
    assert several < min(tiny, whole)
    assert backward(120_000) == backward(120_000, overlap_comm=False) > several


@holds(5, "The router learns through the probability")
def test_the_routers_two_gradients():
    torch.manual_seed(0)
    layer = zl.MoE(8, torch.nn.Linear(8, 8), num_experts=4, k=1)
    output, balance_loss, counts = layer(torch.randn(16, 8))
    for loss in (output.sum(), balance_loss):
        assert torch.autograd.grad(loss, layer.gate.weight, retain_graph=True)[0].any()
    assert not counts.requires_grad


@holds(5, "Capacity trades dropped tokens")
def test_capacity(ranks):
    runs = [ranks(2).run(partial(train, steps=8), 2, MOE | {"capacity_factor": f}) for f in (0.5, 2)]
    tight, roomy = (run.trace.routing.eval("empty = capacity - kept").sum(numeric_only=True) for run in runs)
    assert tight["dropped"] > 0.4 * tight["routed"] > roomy["dropped"]
    assert tight["empty"] < roomy["empty"]

    def learn_by_heart():
        engine = bench.tiny_engine(2, MOE | {"capacity_factor": 0.5})
        return [(bench.backward(engine).item(), engine.step())[0] for _ in range(15)]

    curve = ranks(2).run(learn_by_heart)[0]
    assert curve[-1] < 0.9 * curve[0]


@holds(5, "Tokens travel within an expert-parallel group")
@holds(6, "Divide by the number of **losses**")
@holds(14, "A shared expert is a dense parameter")
def test_groups_and_divisors(ranks):
    run = ranks(4).run(train, 2, MOE | {"shared_experts": 1}, None, {"gradient_accumulation_steps": 3})

    def groups(table, rows, column="group_ranks"):
        return {tuple(re.findall(r"\d", one)) for one in table.query(f"rank == 0 and {rows}")[column]}

    assert groups(run.trace.collectives, "op == 'all_to_all'") == {("0", "1")}
    assert groups(run.trace.buckets, "kind == 'expert'") == {("0", "2")}
    assert groups(run.trace.buckets, "members.str.contains('shared')") == {("0", "1", "2", "3")}
    assert set(run.trace.scaling["kind"]) == {"dense", "expert"}
    assert run.trace.scaling["measured"].to_numpy() == pytest.approx(1 / 12, rel=1e-4)


def slip(by_the_holders, divided_twice):
    def divisor(world_size, ep_size, accumulation_steps, is_expert):
        holders = world_size / ep_size
        if not is_expert:
            return world_size * accumulation_steps
        return accumulation_steps * (holders if by_the_holders else world_size) * holders**divided_twice

    return divisor


@holds(6, "Adam cancels a constant factor")
def test_adam_hides_a_factor(ranks):
    healthy = ranks(4).run(partial(train, steps=5), 2, MOE)
    broken = ranks(4).run(partial(train, steps=5, divisor=slip(True, False)), 2, MOE)
    assert set(map(round, ratios(broken, "expert"))) == {2}
    assert (losses(healthy) - losses(broken)).abs().max() < 0.001


@holds(6, "A wrong divisor can be right in one layout")
@holds(11, "The size of an error is a clue")
@pytest.mark.parametrize(
    ("slips", "factors"),
    [((True, False), (1, 2, 4)), ((False, True), (1 / 4, 1 / 2, 1)), ((True, True), (1 / 4, 1, 4))],
)
def test_each_slip_has_a_layout_that_hides_it(ranks, slips, factors):
    for ep_size, factor in zip((1, 2, 4), factors, strict=True):
        run = ranks(4).run(partial(train, divisor=slip(*slips)), 2, MOE | {"ep_size": ep_size})
        assert ratios(run, "expert") == pytest.approx([factor] * len(ratios(run, "expert")), rel=1e-4)
        assert ratios(run, "expert")
        assert bool(zl.diagnose(run.trace).errors) == (factor != 1)


def whole_gradient(stage):
    engine = bench.tiny_engine(stage, MOE)
    bench.backward(engine)
    grads = {name: zl.safe_get_full_grad(p).cpu() for name, p in engine.module.named_parameters()}
    engine.step()
    return grads, engine.get_global_grad_norm()


@holds(7, "Add squares, count each element once")
@pytest.mark.parametrize("stage", [0, 2])
def test_the_norm_is_that_of_the_whole_gradient(ranks, stage):
    run = ranks(4).run(whole_gradient, stage)
    once = {name: grad for grads, _ in run for name, grad in grads.items()}
    whole = torch.cat([grad.flatten() for grad in once.values()]).norm().item()
    assert [norm for _, norm in run] == pytest.approx([whole] * 4, rel=1e-5)


@holds(7, "All ranks must clip by the same factor")
def test_unequal_factors_turn_the_gradient(ranks):
    def cosine(clip):
        sgd = {"optimizer": {"type": "SGD", "params": {"lr": 1}}, "gradient_clipping": 1}
        start = ranks(2).run(partial(train, steps=0), 2)[0]
        moves = [
            ranks(2).run(partial(train, clip=c), 2, None, None, sgd)[0] - start
            for c in (lambda *_: 1.0, clip)
        ]
        return torch.cosine_similarity(*moves, dim=0).item()

    assert cosine(lambda *_: 0.3) == pytest.approx(1, abs=1e-5)
    assert cosine(lambda *_: 0.3 + 0.6 * dist.get_rank()) < 0.99


@holds(7, "With offload, ask of every tensor where it lives")
def test_a_host_tensor_in_a_collective(ranks):
    def summed(shares, device):
        dist.all_reduce(total := sum(share.squared for share in shares))
        return total.sqrt()

    ranks(2).run(partial(train, norm=summed), 2)
    with pytest.raises(zl.RankError, match="No backend type"):
        zl.launch(partial(train, norm=summed), 2, None, OFFLOAD, ranks=2, device="lab")


@holds(8, "Compute in 16 bits, and update in 32")
def test_small_updates_need_the_master(ranks):
    def job():
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(model.weight)
        config = {"train_batch_size": 1, "optimizer": {"type": "SGD", "params": {"lr": 0.001}}, **BF16}
        engine, *_ = zl.initialize(model=model, config=config | {"zero_optimization": {"stage": 1}})
        alone = torch.ones((), dtype=torch.bfloat16)
        for _ in range(100):
            engine.backward(-engine(torch.ones(1, 1, dtype=torch.bfloat16)).sum())
            engine.step()
            alone += 0.001
        return model.weight.dtype, model.weight.item(), alone.item()

    assert ranks(1, "cpu").run(job)[0] == (torch.bfloat16, pytest.approx(1.1, abs=0.005), 1)


@holds(8, "An occasional overflow is harmless")
def test_one_ranks_overflow_is_skipped_by_all(ranks):
    def job(overflows):
        engine = bench.tiny_engine(2)
        if overflows:
            engine.backward(engine(bench.batch()) * (torch.inf if dist.get_rank() else 1))
            engine.step()
        bench.backward(engine)
        engine.step()
        return engine.skipped_steps, [p.tolist() for p in engine.module.parameters()]

    assert list(ranks(2).run(job, True)) == [(1, ranks(2).run(job, False)[0][1])] * 2


@holds(8, "Offload buys device memory with time")  # `make bench` has Adam beside the memory's own speed
def test_offload_saves_memory_and_costs_time(ranks):
    def job(zero):  # one large tensor, since with small ones the time goes on launching kernels
        config = {"train_batch_size": 2, "optimizer": {"type": "AdamW"}, "zero_optimization": zero}
        engine, *_ = zl.initialize(model=torch.nn.Linear(2000, 2000, bias=False), config=config)
        with zl.trace(engine):
            engine.backward(engine(torch.ones(1, 2000, device=engine.device)).sum())
            engine.step()
        return engine.memory()["device"].optimizer

    plain, offloaded = (
        ranks(2, zl.Lab(profile="a100")).run(job, {"stage": 2, **zero}) for zero in ({}, OFFLOAD)
    )
    assert plain[0] > 16e6
    assert offloaded[0] == 0
    assert duration(offloaded, "step") > duration(plain, "step")


def waits_of(compute):
    engine, heard = bench.tiny_engine(), []
    x = bench.to_device(torch.arange(-3.0, 5.0))
    stop = engine.subscribe(heard.append)
    value = compute(x)
    stop()
    return sum(isinstance(event, zl.events.HostWaited) for event in heard), float(value)


@holds(9, "A sync changes no result")
@holds(9, "Keep shapes fixed and values on the device")
@holds(9, "For logging, add up on the device")
def test_the_same_number_with_fewer_waits(ranks):
    def waits(compute):
        return ranks(1).run(waits_of, compute)[0]

    assert waits(lambda x: x[x > 0].mean()) == (1, 2.5)
    assert waits(lambda x: (x * (x > 0)).sum() / (x > 0).sum()) == (0, 2.5)
    assert waits(lambda x: sum(one.item() for one in x)) == (8, 4)
    assert waits(lambda x: sum(x).item()) == (1, 4)


@holds(10, "At stage 3, a weight is unsharded only")
@pytest.mark.parametrize(
    "setting",
    [None, "stage3_param_persistence_threshold", "stage3_prefetch_bucket_size", "stage3_max_reuse_distance"],
)
def test_what_is_whole_outside_its_module(ranks, setting):
    def job():
        zero = {"stage3_prefetch_bucket_size": 0} | ({setting: 10**6} if setting else {})
        engine, heard = bench.tiny_engine(3, zero=zero), []
        bench.backward(engine)  # the first step learns the order
        engine.step()
        block = engine.module.blocks[0]
        block.mlp.up.register_forward_hook(lambda *_: heard.append(engine.memory()["device"]))
        engine(bench.batch()).item()
        return heard[0].parameters + heard[0].buffers

    def shards():
        state = bench.tiny_engine(3).memory()["device"]
        return state.parameters + state.buffers

    assert (ranks(2).run(job)[0] > ranks(2).run(shards)[0]) == bool(setting)


@holds(10, "Calling a module is therefore a collective")
def test_a_module_that_one_rank_calls():
    def job(stage):
        engine = bench.tiny_engine(stage)
        if dist.get_rank() == 0:
            engine.module.blocks[0].mlp(torch.ones(1, 10))

    zl.launch(job, 2, ranks=2, device="cpu", timeout=1)
    with pytest.raises(zl.RankError, match="never joined"):
        zl.launch(job, 3, ranks=2, device="cpu", timeout=1)


@holds(10, "Read and write through the accessors")
def test_a_getter_gives_a_copy(ranks):
    def job():
        weight = bench.tiny_engine(3).module.blocks[0].mlp.up.weight
        zeros = zl.safe_get_full_fp32_param(weight).zero_()
        before = zl.safe_get_full_fp32_param(weight).any().item()
        zl.safe_set_full_fp32_param(weight, zeros)
        return before, zl.safe_get_full_fp32_param(weight).any().item()

    assert list(ranks(2).run(job)) == [(True, False)] * 2


@holds(11, "Ask what must hold, and measure it")
@holds(11, "Go in the gradient's own order")
@pytest.mark.parametrize("name", catalog.SUSPECTS)
def test_a_mysterys_first_finding_is_its_cause_and_has_a_tab(monkeypatch, name):
    seed = next(seed for seed in range(500) if planted(seed, monkeypatch) == name)
    mystery = zl.cases.mystery(seed)
    first = zl.diagnose(mystery.trace).findings[0]
    assert first.check == mystery.case.check
    assert first.view in VIEWS


def planted(seed, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("zmoe_lab.cases.running.launch", lambda *_, **__: type("Run", (), {"trace": None}))
        return zl.cases.mystery(seed).case.name


@holds(13, "Every stage makes the same update")
@holds(13, "Stage 1 is a reduce-scatter")
def test_the_stages_move_collectives_and_not_the_result(ranks):
    sgd = {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}
    runs = [ranks(2).run(train, stage, None, None, sgd) for stage in range(4)]
    for run in runs[1:]:
        torch.testing.assert_close(run[0], runs[0][0])

    def phases(stage, op):
        return set(runs[stage].trace.collectives.query(f"op == '{op}' and group != 'control'")["phase"])

    assert phases(1, "all_gather") == phases(2, "all_gather") == {"step"}
    assert phases(1, "reduce_scatter")
    assert phases(2, "reduce_scatter") == phases(3, "reduce_scatter") == {"backward"}
    assert phases(3, "all_gather") == {"forward", "backward"}


def weight_given_to_each_expert(bias):
    """Expert e's output is 1 in column e, so the layer's output is its weights."""
    torch.manual_seed(0)
    settings = {"k": 2, "drop_tokens": False, "top2_2nd_expert_sampling": False}
    layer = zl.MoE(4, torch.nn.Linear(4, 4), 4, score_func="sigmoid", bias_update_rate=0.1, **settings)
    tokens = torch.randn(32, 4)
    with torch.no_grad():
        for index, expert in enumerate(layer.experts.children()):
            expert.weight.zero_()
            expert.bias.copy_(torch.eye(4)[index])
        layer.balancer.bias.copy_(bias)
        return layer(tokens)[0], layer.gate(tokens).sigmoid()


@holds(14, "With several experts for a token")
@holds(14, "The bias chooses and never weighs")
def test_the_bias(ranks):
    weights, scores = weight_given_to_each_expert(torch.tensor([5.0, 5.0, 0, 0]))
    torch.testing.assert_close(weights[:, :2], scores[:, :2] / scores[:, :2].sum(dim=1, keepdim=True))
    assert not weights[:, 2:].any()
    run = ranks(2).run(partial(train, steps=2), 2, MOE | {"bias_update_rate": 0.1, "drop_tokens": False})
    loads = run.trace.routing.query("step == 0").pivot(index="expert", columns="rank", values="routed")
    biases = run.trace.routing.query("step == 1").pivot(index="expert", columns="rank", values="bias")
    total = loads.sum(axis=1)
    assert loads[0].tolist() != loads[1].tolist()
    assert biases[0].tolist() == biases[1].tolist()
    assert biases[0][total < total.mean()].min() > biases[0][total > total.mean()].max()


@needs_virtual_cuda
@holds(15, "A script that runs and learns")
@holds(15, "Try a script on two ranks")
def test_the_capstones_faults(tmp_path):
    (tmp_path / "train.py").write_text(capstone_script(solved=False))
    for ranks, found in ((1, {"loss_scaling", "syncs"}), (2, {"loss_scaling", "syncs", "same_data"})):
        run = zl.run_script(tmp_path / "train.py", ranks=ranks, steps=8)
        assert losses(run).iloc[-1] < 0.9 * losses(run).iloc[0]
        assert {one.check for one in zl.diagnose(run.trace).findings if one.severity != "note"} == found
