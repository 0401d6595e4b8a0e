"""Whatever is done between steps works as in plain PyTorch, or is refused before a weight changes."""

import re
import warnings
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st

import zmoe_lab as zl
from tests.engine import habits, harness
from tests.engine.habits import HABITS

# Only with offload on `lab` is an fp32 master a tensor apart from the working weights.
PLACES = [(2, "optimizer", None)]
MORE_PLACES = [(0, "", "cpu"), (1, "", "cpu"), (3, "", "cpu")]
MORE_PLACES += [(0, "optimizer", None), (3, "optimizer+param", None)]
PLACES += [pytest.param(*place, marks=pytest.mark.exhaustive) for place in MORE_PLACES]

IMPOSSIBLE = "plain PyTorch cannot run this either"


@dataclass(frozen=True)
class Script:
    stage: int
    offload: str
    changes: tuple  # for each step, the names of the habits that come with it
    bodies: tuple = ("linear",)
    optimizer: str = "SGD"
    accumulation: int = 1
    clipping: float = 0.0
    loop: str = "counted"
    bucket: int = 50


def start(script):
    config = harness.config(
        script.stage, script.offload, script.accumulation, script.bucket, stage3_param_persistence_threshold=0
    )
    model = habits.Model(script.bodies)
    optimizer = habits.make_optimizer(script.optimizer, model)
    return zl.initialize(None, model, optimizer, config=config | {"gradient_clipping": script.clipping})[0]


def engine_step(engine, script, step, after_backward):
    for micro in range(script.accumulation):
        last = micro == script.accumulation - 1
        if script.loop != "counted":
            engine.set_gradient_accumulation_boundary(last)
        with engine.no_sync() if script.loop == "no_sync" and not last else nullcontext():
            engine.backward(engine(habits.batch(dist.get_rank(), step, micro).to(engine.device)))
        if last:
            after_backward()
        if last or script.loop == "counted":
            engine.step()


def applier(names, after_backward, model, optimizer, device):
    chosen = [HABITS[name] for name in names if HABITS[name].after_backward == after_backward]
    return lambda: [habit.apply(model, optimizer, device) for habit in chosen]


def follow(script):
    """Run the script on the engine and on a plain model. Returns the refusal, or None after full parity."""
    engine, plain = start(script), habits.Model(script.bodies)
    optimizer, updates = habits.make_optimizer(script.optimizer, plain), []
    engine.hooks.subscribe(
        lambda event: isinstance(event, zl.events.WeightsUpdated) and updates.append(event)
    )
    ours, theirs = (engine.module, engine.optimizer, engine.device), (plain, optimizer, "cpu")
    for step, names in enumerate(script.changes):
        try:
            applier(names, False, *theirs)()
        except (RuntimeError, TypeError, KeyError):  # such as hooking a bias that another habit has frozen
            return IMPOSSIBLE
        try:
            with warnings.catch_warnings(action="ignore"):
                applier(names, False, *ours)()
                engine_step(engine, script, step, applier(names, True, *ours))
        except (RuntimeError, ValueError) as error:
            assert engine.global_steps == len(updates) == step
            return " ".join([str(error), *getattr(error, "__notes__", [])])
        ranks, micros = range(dist.get_world_size()), range(script.accumulation)
        batches = [habits.batch(rank, step, micro) for rank in ranks for micro in micros]
        habits.plain_step(plain, optimizer, batches, script.clipping, applier(names, True, *theirs))
        weights = {name: zl.safe_get_full_fp32_param(p).cpu() for name, p in engine.module.named_parameters()}
        torch.testing.assert_close(
            weights, dict(plain.named_parameters()), msg=lambda text: f"{script}\n{text}"
        )
    return None


def follow_each(stage, offload, names):
    return {name: follow(Script(stage, offload, ((), (name,), ()))) for name in names}


def assert_each_works_or_is_refused(pool, stage, offload, names):
    wrong = {}
    for name, refusal in pool.run(follow_each, stage, offload, names)[0].items():
        expected = HABITS[name].refusal(stage)
        if bool(expected) != bool(refusal) or not re.search(expected, refusal or ""):
            wrong[name] = refusal
    assert wrong == {}


@pytest.mark.parametrize(("stage", "offload", "device"), PLACES)
def test_each_habit_works_or_is_refused_with_its_remedy(ranks, stage, offload, device):
    assert_each_works_or_is_refused(ranks(2, device), stage, offload, list(HABITS))


@st.composite
def scripts(draw):
    stage = draw(st.sampled_from(range(4)))
    # A refusal ends a run, so such habits are drawn for the last step only. Each is drawn once.
    working = [name for name, habit in HABITS.items() if not habit.refusal(stage)]
    working = [name for name in working if name != "torch's pruning"]  # after it, tying fails in PyTorch too
    names = draw(st.lists(st.sampled_from(working), min_size=3, max_size=6, unique=True))
    last = draw(st.lists(st.sampled_from([name for name in HABITS if name not in names]), max_size=1))
    return Script(
        stage,
        draw(st.sampled_from(["", "optimizer", *["param", "optimizer+param"] * (stage == 3)])),
        (*(tuple(names[step::3]) for step in range(3)), tuple(last)),
        tuple(draw(st.lists(st.sampled_from(list(habits.BODIES)), min_size=1, max_size=2))),
        draw(st.sampled_from(["SGD", "AdamW"])),
        draw(st.integers(1, 2)),
        draw(st.sampled_from([0.0, 0.3])),
        draw(st.sampled_from(["counted", "own boundaries", "no_sync"])),
        draw(st.sampled_from([1, 50, 10**6])),
    )


def assert_parity_or_refusal(pool, script):
    if (refusal := pool.run(follow, script)[0]) not in (None, IMPOSSIBLE):
        expected = [HABITS[name].refusal(script.stage) for names in script.changes for name in names]
        assert any(text and re.search(text, refusal) for text in expected), refusal


@settings(max_examples=8)
@example(Script(2, "optimizer", (("swap data", "load a state dict"), ())))
@given(scripts())
def test_drawn_models_loops_and_changes_never_differ_silently(ranks, script):
    assert_parity_or_refusal(ranks(2), script)


@pytest.mark.exhaustive
@settings(max_examples=50)
@given(scripts())
def test_more_drawn_scripts_on_three_ranks(ranks, script):
    assert_parity_or_refusal(ranks(3, device="cpu"), script)
