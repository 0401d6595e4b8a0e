"""Models that do what real models do, against plain PyTorch."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import zmoe_lab as zl
from tests.engine import harness, reference
from tests.engine.reference import VOCABULARY, WIDTH
from zmoe_lab.events import BucketFlushed, ParameterGathered


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.a, self.b = reference.feed_forward(), reference.feed_forward()
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def body(self, x, rank):
        return self.b(self.a(x))

    def forward(self, tokens, rank):
        return nn.functional.cross_entropy(self.head(self.body(self.embed(tokens[:-1]), rank)), tokens[1:])


class Tied(Base):
    def __init__(self):
        super().__init__()
        self.head.weight = self.embed.weight


class Frozen(Base):
    def __init__(self):
        super().__init__()
        self.b.requires_grad_(False)
        self.a[0].bias.requires_grad_(False)


class NeverCalled(Base):
    def body(self, x, rank):
        return self.a(x)


class CalledTwice(Base):
    def body(self, x, rank):
        return self.a(self.b(self.a(x)))


class IgnoredOnOneRank(Base):
    def body(self, x, rank):
        extra = self.a(x)
        return self.b(x if rank == 1 else x + extra)


class Borrowing(Base):
    """Uses parameters without calling their module."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2)
        self.scales = nn.ParameterList([nn.Parameter(torch.ones(WIDTH))])

    def body(self, x, rank):
        assert self.a[0].weight.shape == (7, WIDTH)
        x = x + self.attention(x, x, x)[0] * self.scales[0]
        return self.b(nn.functional.linear(x, self.a[0].weight) @ self.a[2].weight.T)


@dataclass
class Wrapped:
    view: torch.Tensor


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(20, WIDTH))

    def forward(self, length):
        return {"in": Wrapped(self.table[:length])}


class ReturnsAView(Base):
    def __init__(self):
        super().__init__()
        self.positions = Positions()

    def body(self, x, rank):
        return self.b(self.a(x * self.positions(len(x))["in"].view))


class TwoPassesWithABorrowedHead(Base):
    def forward(self, tokens, rank):
        hidden = [self.a(self.embed(part)) for part in (tokens[:5], tokens[5:])]
        return sum(nn.functional.linear(part, self.embed.weight).logsumexp(dim=1).mean() for part in hidden)


class Stashing(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        self.penalty = (y @ self.weight).square().mean()  # computed after the output, and not returned
        return y


class SideOutput(Base):
    def __init__(self):
        super().__init__()
        self.a = Stashing(WIDTH, WIDTH)

    def forward(self, tokens, rank):
        return super().forward(tokens, rank) + self.a.penalty


class KeepsViews(nn.Linear):
    def forward(self, x):
        self.flipped, self.rows = self.weight.T, {"first": self.weight[0]}
        return x @ self.flipped


class UsesStoredViews(Base):
    def __init__(self):
        super().__init__()
        self.a = KeepsViews(WIDTH, WIDTH, bias=False)

    def body(self, x, rank):
        return self.b(self.a(x)) @ self.a.flipped * self.a.rows["first"]


class SparseGradient(Base):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH, sparse=True)


class OddShapes(Base):
    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.tensor(1.0))
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.transposed = nn.Parameter(torch.zeros(WIDTH, WIDTH).T)

    def body(self, x, rank):
        return self.b(self.a(x @ self.transposed)) * self.scalar + self.empty.sum()


class Checkpointed(Base):
    """`b` is used in two checkpoints, so the reentrant kind delivers a gradient after its bucket has left."""

    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def body(self, x, rank):
        for layer in (self.b, self.a, self.b):
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


def inputs(rank, step, micro):
    return reference.batch(rank, step, micro), rank


def scenario(model, steps=harness.STEPS, **settings):
    return harness.Scenario(harness.config(**{"bucket": 80, **settings}), model, model, inputs, steps=steps)


MODELS = [
    Tied,
    Frozen,
    NeverCalled,
    CalledTwice,
    IgnoredOnOneRank,
    Borrowing,
    ReturnsAView,
    SideOutput,
    UsesStoredViews,
    OddShapes,
    TwoPassesWithABorrowedHead,
]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("stage", [1, 3])
def test_parity(ranks, model, stage):
    harness.check(ranks(2), scenario(model, steps=2, stage=stage), traced=False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", MODELS)
def test_parity_when_some_parameters_stay_gathered(ranks, model):
    harness.check(
        ranks(3, device="cpu"), scenario(model, steps=2, stage=3, stage3_max_reuse_distance=500), traced=False
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("settings", [{"stage": 1}, {"stage": 3, "stage3_max_reuse_distance": 500}], ids=str)
def test_parity_and_no_false_error_when_traced(ranks, model, settings):
    harness.check(ranks(3), scenario(model, **settings))


def read_a_stored_view():
    engine = harness.start(scenario(UsesStoredViews, stage=3))
    engine(*inputs(0, 0, 0))
    layer = engine.module.a
    assert layer.flipped.shape == (WIDTH, WIDTH)
    for use in (layer.flipped.sum, lambda: torch.ones(WIDTH) + layer.rows["first"]):
        with pytest.raises(RuntimeError, match=r"a\.weight.*safe_get_full_fp32_param"):
            use()
    with zl.GatheredParameters(layer.weight):
        assert torch.equal(layer.flipped, layer.weight.T)


def test_a_stored_view_does_not_read_freed_memory(ranks):
    ranks(2, device="cpu").run(read_a_stored_view)


def test_sparse_gradients(ranks):
    harness.check(ranks(2, device="cpu"), scenario(SparseGradient))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("stage", "offload"), [(0, ""), (1, "optimizer"), (2, ""), (3, "optimizer+param")])
def test_activation_checkpointing(ranks, stage, offload, reentrant):
    model = partial(Checkpointed, reentrant)
    case = scenario(model, steps=2, stage=stage, offload=offload, accumulation=2)
    results, _ = harness.check(ranks(2), case, traced=reentrant and stage >= 2)
    reasons = {flush.reason for flush in harness.of_type(results[0], BucketFlushed)}
    assert ("late gradient" in reasons) == reentrant


class CheckpointedMoE(reference.Net):
    def __init__(self, make_moe, reentrant):
        super().__init__(make_moe)
        self.reentrant = reentrant

    def _residual(self, layer, x):
        return checkpoint(partial(reference.Net._residual, layer), x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("world", [2, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_moe_layers_under_activation_checkpointing(ranks, world, stage, reentrant):
    case = harness.moe_scenario(2, stage=stage)
    case.ours = partial(CheckpointedMoE, harness.our_moe(2), reentrant)
    harness.check(ranks(world), case, traced=world == 4)


@pytest.mark.parametrize(("distance", "gathers_per_pass"), [(0, 2), (10**9, 1)])
def test_a_long_reuse_distance_saves_the_second_gather(ranks, distance, gathers_per_pass):
    case = scenario(Base, stage=3, stage3_max_reuse_distance=distance)
    results, _ = harness.check(ranks(2), case, traced=False)
    gathers = [g for g in harness.of_type(results[0], ParameterGathered) if g.parameter == "a.0.weight"]
    assert len(gathers) == gathers_per_pass * harness.STEPS


class OrderDependsOnRank(Base):
    def body(self, x, rank):
        return self.b(self.a(x)) if rank == 0 else self.a(self.b(x))


@pytest.mark.parametrize("stage", [0, 2])
def test_gradients_may_arrive_in_another_order_on_each_rank(ranks, stage):
    results, _ = harness.check(ranks(2), scenario(OrderDependsOnRank, stage=stage, overlap_comm=False))
    first, second = ([flush.parameters for flush in harness.of_type(r, BucketFlushed)] for r in results)
    assert first == second


def two_graphs_at_once(stage):
    engine = harness.start(scenario(Base, stage=stage))
    batches = [reference.batch(dist.get_rank(), 0, micro).to(engine.device) for micro in range(2)]
    losses = [engine(batch, 0) for batch in batches]
    engine.backward(losses[0] / 4, retain_graph=True)
    engine.backward(losses[1] / 2)
    engine.backward(losses[0] / 4)
    engine.zero.reducer.wait_for_offload()
    return harness.pieces(engine, "grad")


@pytest.mark.parametrize("stage", range(4))
def test_several_backward_passes_before_one_step_add_up(ranks, stage):
    grads = harness.assemble(ranks(2).run(two_graphs_at_once, stage))
    plain = Base()
    everything = [inputs(rank, 0, micro) for rank in range(2) for micro in range(2)]
    for name, expected in reference.gradients(plain, reference.distinct_weights(plain), everything).items():
        assert (grads[name] - expected).norm() <= 1e-5 * expected.norm()


class CheckpointedWithAnUnusedTail(Base):
    def __init__(self):
        super().__init__()
        self.pooler = nn.Linear(WIDTH, WIDTH)

    def body(self, x, rank):
        return checkpoint(self.b, checkpoint(self.a, x, use_reentrant=True), use_reentrant=True)


def test_an_unused_parameter_in_a_hidden_graph_holds_buckets_back_only_once(ranks):
    results, _ = harness.check(ranks(2), scenario(CheckpointedWithAnUnusedTail))
    first = [flush.reason for flush in harness.of_type(results[0], BucketFlushed) if flush.bucket == 0]
    assert first == ["end of backward", "full", "full"]


def generator_and_critic():
    generator, critic = (harness.start(scenario(Base)) for _ in range(2))
    tokens = reference.batch(0, 0, 0).to(critic.device)
    generator.backward(critic.module.b(generator.module.embed(tokens)).sum())
    generator.step()
    harness.micro_step(critic, (tokens, 0))
    alone = harness.start(scenario(Base))
    harness.micro_step(alone, (tokens, 0))
    return generator.get_global_grad_norm(), critic.get_global_grad_norm(), alone.get_global_grad_norm()


def test_one_engines_backward_may_pass_through_another(ranks):
    generator, critic, alone = ranks(1).run(generator_and_critic)[0]
    assert generator > 0
    assert critic == alone
