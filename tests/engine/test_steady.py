"""A steady loop sends few messages between hosts, and a loop that stops being steady is still right."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import zmoe_lab as zl
from tests.engine import harness, reference
from zmoe_lab.events import CONTROL_GROUP, LATE_CHECK, BucketFlushed

STEADY = 4  # the first step that follows a record in every setting here
slow = partial(pytest.param, marks=pytest.mark.exhaustive)


class Changing(reference.Net):
    """`change` names what this batch does differently."""

    checkpointed = False

    def forward(self, tokens, change=""):
        x = self.embed(tokens[:-1])
        x, balance = self._call(self.first, x * self.between if change == "uses it earlier" else x)
        extra = self.middle(x if change in ("skips it", "uses it earlier") else x * self.between)
        x = x if change == "ignores a module" else x + extra
        if change == "raises":
            raise MemoryError
        keep = {"fewer tokens later": 6, "more tokens later": len(x)}.get(change, 10)
        x, more = (x[:keep], 0) if change == "skips a layer" else self._call(self.second, x[:keep])
        loss = nn.functional.cross_entropy(self.head(x).float(), tokens[1 : keep + 1])
        return balance if change == "drops the output" else loss + 0.1 * (balance + more)

    def _call(self, layer, x):
        if self.checkpointed:
            return checkpoint(self._residual, layer, x, use_reentrant=False)
        return self._residual(layer, x)


class Checkpointed(Changing):
    checkpointed = True


def inputs_with(change, on_ranks, rank, step, micro):
    if step != STEADY or rank not in on_ranks:
        return reference.batch(rank, step, micro), ""
    tokens = {"longer batch": 20, "shorter batch": 11}.get(change, reference.TOKENS)
    return reference.batch(rank, step, micro, tokens), change


def scenario(stage, moe=True, change="", on_ranks=(), kind=Changing, static=None, **settings):
    return harness.Scenario(
        harness.config(stage=stage, **settings),
        partial(kind, harness.our_moe(2) if moe else None),
        partial(kind, reference.PlainMoE if moe else None),
        partial(inputs_with, change, on_ranks),
        options={"static": static},
        steps=STEADY + 2,
    )


def messages_per_pass(pool, case):
    """In the last step, those that rank 0 waits for and those that it reads later. Parity must hold."""
    run = pool.run(harness.train, case)
    harness.assert_parity(case, list(run))
    calls = run.trace.collectives.query(
        f"rank == 0 and step == {case.steps - 1} and group == '{CONTROL_GROUP}'"
    )
    late = Counter(calls["label"] == LATE_CHECK)
    return late[False] / case.accumulation, late[True] / case.accumulation


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"stage": 0, "moe": False}, (1, 0)),
        ({"stage": 3, "kind": Checkpointed}, (1, 1)),
        ({"stage": 3, "static": True, "accumulation": 2}, (0, 0)),
        slow({"stage": 1, "accumulation": 3}, (1, 1)),
        slow({"stage": 2, "offload": "optimizer"}, (1, 1)),
        slow({"stage": 2, "kind": Checkpointed}, (1, 1)),
        slow({"stage": 3, "moe": False, "accumulation": 2}, (1, 1)),
        slow({"stage": 0, "moe": False, "static": True, "accumulation": 2}, (0, 0)),
        slow({"stage": 2, "kind": Checkpointed, "static": True}, (0, 0)),
        slow({"stage": 2, "static": False}, (4, 0)),
    ],
    ids=str,
)
def test_messages_of_a_steady_step(ranks, settings, expected):
    assert messages_per_pass(ranks(2), scenario(**settings)) == expected


ON_ONE_RANK = [
    "skips it",
    "uses it earlier",
    "ignores a module",
    "longer batch",
    "shorter batch",
    "fewer tokens later",
]
ON_ALL_RANKS = [*ON_ONE_RANK, "skips a layer", "more tokens later", "drops the output"]
QUICK = [("uses it earlier", (1,), 2), ("ignores a module", (1,), 3), ("skips a layer", (0, 1), 3)]
CHANGES = [
    (change, on_ranks, stage)
    for on_ranks, changes in (((1,), ON_ONE_RANK), ((0, 1), ON_ALL_RANKS))
    for change in changes
    for stage in (1, 2, 3)
]


@pytest.mark.parametrize(
    ("change", "on_ranks", "stage"), [one if one in QUICK else slow(*one) for one in CHANGES]
)
def test_a_change_after_steady_steps_keeps_parity(ranks, change, on_ranks, stage):
    case = scenario(stage, change=change, on_ranks=on_ranks, accumulation=2 if stage == 1 else 1)
    results, _ = harness.check(ranks(2), case, traced=False)
    if (change, on_ranks) == ("uses it earlier", (1,)):
        reasons = [{event.reason for event in harness.of_type(result, BucketFlushed)} for result in results]
        assert "full on other ranks" in reasons[1] - reasons[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("device", "change"),
    [
        *((None, change) for change in ("skips it", "uses it earlier", "fewer tokens later")),
        ("cpu", "skips it"),
        (zl.Lab(strict=True, cuda=True), "fewer tokens later"),
    ],
    ids=str,
)
def test_the_same_on_four_ranks_with_checkpointing(ranks, device, change):
    case = scenario(2, change=change, on_ranks=(1, 2), kind=Checkpointed, offload="optimizer")
    harness.check(ranks(4, device), case, traced=False)


def warmed_up(case):
    engine = harness.start(case)
    for step in range(STEADY):
        harness.micro_step(engine, case.inputs(dist.get_rank(), step, 0))
    return engine


def mistake(stage, what):
    """Rank 1 goes its own way. No weight may change, and afterwards the ranks can train again."""
    engine, is_odd = warmed_up(scenario(stage)), dist.get_rank() == 1
    before, tokens = harness.pieces(engine, "master"), reference.batch(0, 0, 0).to(engine.device)

    def step():
        if is_odd and what == "has run out of batches":
            zl.safe_get_full_fp32_param(engine.module.head.weight)
        if is_odd and what == "changes the rate":
            engine.optimizer.param_groups[0]["lr"] = 0.5
        try:
            loss = engine(tokens, what if is_odd else "")
        except MemoryError:
            loss = engine(tokens, "")
        if is_odd and what == "skips backward":
            engine(tokens, "")
        engine.backward(loss)
        engine.step()

    with pytest.raises(zl.RankMismatchError) as caught:
        step()
    assert all(
        torch.equal(piece[2], before[name][2]) for name, piece in harness.pieces(engine, "master").items()
    )
    warmed_up(scenario(stage))
    return str(caught.value)


MISTAKES = {
    "skips a layer": "rank 1: .*earlier passes: .*second",
    "more tokens later": "rank 1: calls the MoE layer second, with more tokens than before",
    "drops the output": "rank 1: starts backward through 0 all-to-alls",
    "has run out of batches": "rank 1: reads the weights of head.weight",
    "skips backward": "rank 0: starts backward.*\n  rank 1: (calls the MoE layer first|gathers between)",
    "raises": "rank 0: starts backward.*\n  rank 1: (calls the MoE layer first|gathers between)",
    "changes the rate": "The ranks differ in lr",
}


@pytest.mark.parametrize("stage", [slow(2), 3])
@pytest.mark.parametrize("what", [what if what.startswith("skips") else slow(what) for what in MISTAKES])
def test_a_mismatch_after_steady_steps_is_named_on_all_ranks(ranks, stage, what):
    first, second = ranks(2).run(mistake, stage, what)
    assert first == second
    with pytest.raises(zl.RankMismatchError, match=MISTAKES[what]):
        raise zl.RankMismatchError(first)


def test_ranks_that_all_catch_an_error_in_forward_train_on(ranks):
    def train(fails):
        engine = warmed_up(case := scenario(2))
        if fails:
            with pytest.raises(MemoryError):
                engine(reference.batch(0, 0, 0).to(engine.device), "raises")
        harness.micro_step(engine, case.inputs(dist.get_rank(), 0, 0))
        return [param.tolist() for param in engine.parameters()]

    assert list(ranks(2).run(train, True)) == list(ranks(2).run(train, False))


def broken_promise(change):
    case = scenario(2, change=change, on_ranks=(0, 1), static=True)
    engine = warmed_up(case)
    with pytest.raises(zl.RankMismatchError, match="initialize got static=True, but this pass differs"):
        harness.micro_step(engine, case.inputs(dist.get_rank(), STEADY, 0))
    engine.accelerator.synchronize()


@pytest.mark.parametrize("change", ["longer batch", slow("skips it"), slow("skips a layer")])
def test_a_static_loop_that_changes_is_refused(ranks, change):
    ranks(2).run(broken_promise, change)


@pytest.mark.exhaustive
def test_a_static_loop_may_end_on_a_short_batch(ranks):
    harness.check(ranks(2), scenario(2, change="shorter batch", on_ranks=(1,), static=True), traced=False)


def masked(rank, step, micro):
    changes = {1: "fewer tokens later", STEADY + 1: "more tokens later"}
    return reference.batch(rank, step, micro), changes.get(step, "") if rank == 1 else ""


@pytest.mark.exhaustive
def test_sizes_that_have_depended_on_the_data_are_always_sent(ranks):
    case = scenario(2)
    case.inputs = masked
    assert messages_per_pass(ranks(2), case)[0] >= 3


def late_host():
    engine = warmed_up(scenario(0, moe=False))
    with zl.trace(engine):
        with engine.accelerator.host_work("slow loader", 4_000_000 * dist.get_rank() * 50):
            pass
        harness.micro_step(engine, (reference.batch(0, 0, 0),))


def test_on_lab_a_message_holds_every_host_until_the_last_has_come(ranks):
    calls = ranks(2).run(late_host).trace.collectives.query(f"group == '{CONTROL_GROUP}'")
    early, late = (calls["end_us"] - calls["start_us"]).tolist()
    assert late == pytest.approx(zl.Lab().hardware.message_us)
    assert early == pytest.approx(late + 50_000, rel=0.02)
