"""The default suite runs only a sample of each matrix. That sample must still catch every known fault.

Each fault of the gallery and of tests/checks/faults.py is planted in every engine that a test of the
default suite builds. That test must then fail, for the right reason.
"""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import zmoe_lab as zl
from tests.checks import faults
from tests.engine import test_awkward_models, test_device_use, test_parity, test_precision
from tests.prune import test_masks
from tests.state import test_accessors, test_editing
from zmoe_lab.cases import gradients
from zmoe_lab.cases.case import nothing, replace_method
from zmoe_lab.cases.catalog import CASES


def parity(**wanted):
    """The first cell of the default suite with these settings, untraced so that `diagnose` cannot help."""
    cells = [cell for cell in test_parity.DEFAULT if cell._replace(**wanted) == cell]
    assert cells, f"the default suite has no cell with {wanted}"
    return partial(test_parity.test_parity, cell=cells[0]._replace(traced=False))


def default(test, **arguments):
    """A call of `test` that the default suite makes too."""
    offered = {}
    for mark in getattr(test, "pytestmark", ()):
        assert mark.name == "parametrize", f"{test.__name__} is not in the default suite"
        names, rows = mark.args
        names, rows = ((names,), [(row,) for row in rows]) if isinstance(names, str) else (names, rows)
        offered[names] = rows  # a row with marks is a `pytest.param`, and so equals no tuple of values
    for names, rows in offered.items():
        assert tuple(arguments[name] for name in names) in rows, f"{test.__name__} does not run {arguments}"
    return partial(test, **arguments)


GRID = parity(layout=(4, 2), stage=2, offload="optimizer", precision="fp32")
REPLICAS = parity(layout=(4, 2), stage=0)
PLAIN = parity(layout=(2, 2), stage=2, offload="", precision="fp32")
WINDOW = parity(stage=2, offload="optimizer", accumulation=3)
SMALL_BUCKETS = parity(stage=3, bucket=test_parity.SEVERAL)
BF16 = parity(layout=(2, 2), stage=2, precision="bf16")
FP16 = parity(stage=2, precision="fp16")
ON_CPU = parity(layout=(2, 2), stage=2, precision="fp32", device="cpu")
OVERFLOW = default(
    test_precision.test_all_ranks_skip_a_step_that_one_rank_spoiled,
    world=4,
    settings={"stage": 2, "precision": "fp16", "offload": "optimizer"},
)
ORDER = default(test_awkward_models.test_gradients_may_arrive_in_another_order_on_each_rank, stage=2)
IDLE_EXPERT = default(test_parity.test_experts_that_get_no_token, stage=3, ep=1)
TOP_3 = default(test_parity.test_every_gate_with_unequal_token_counts, stage=1, k=3, drop_tokens=True)
WAITS = default(test_device_use.test_forward_waits_only_where_the_model_copies_its_counts)
LOADING = default(test_editing.test_load_state_dict_reaches_the_masters, stage=0, offload="")
WORKING_COPY = default(
    test_accessors.test_local_accessors, world=2, ep=1, stage=0, offload="", precision="bf16"
)
PRUNING = default(test_masks.test_ties_and_tiles_across_three_shards)

GRADIENT, NORM, UPDATE = (rf"the {what} at step" for what in (r"gradient of \S+", "norm", r"update of \S+"))
EXPERTS = r"the gradient of \S+experts\S+ at step 0"
NOT_SKIPPED = "the spoiled step was not skipped"
SCRAMBLED = r"the padding of \S+ is not zero"

# fault: (the test that catches it, words of its failure)
CAUGHT_BY = {
    "4957": (GRID, EXPERTS),
    "6546": (GRID, EXPERTS),
    "7967": (WINDOW, GRADIENT),
    "7839": (PLAIN, GRADIENT + " 1"),
    "7418": (SMALL_BUCKETS, "buckets leave half empty"),
    "2343": (ORDER, GRADIENT),
    "5606": (parity(layout=(3, 1), stage=2, offload="", bucket=test_parity.SEVERAL), SCRAMBLED),
    "5220": (GRID, "No backend type associated with device type cpu"),
    "8475": (REPLICAS, NORM),
    "3816": (REPLICAS, "the ranks' norms differ"),
    "5150": (PLAIN, UPDATE),
    "5241": (OVERFLOW, NOT_SKIPPED),
    "7580": (OVERFLOW, "never joined|out of step"),
    "5578": (WAITS, r"(?s)raised AssertionError.*exp_counts\.device\.type"),
    "7986": (TOP_3, GRADIENT),
    "4966": (IDLE_EXPERT, GRADIENT),
    "1492": (PRUNING, r"'magnitude', .* 'conv\.weight'"),
    "503": (GRID, UPDATE),
    "5104": (PLAIN, "changed before step 0"),
    "5156": (WORKING_COPY, r"gate\.weight"),
    "4141": (LOADING, "raised AssertionError: between"),
    "divided twice": (GRID, GRADIENT),
    "divided twice, bf16": (BF16, GRADIENT),
    "experts divided by their holders": (GRID, EXPERTS),
    "a thousandth off": (GRID, GRADIENT + r" 0: off by (1\.00e-03|9\.99e-04)"),
    "norms averaged": (GRID, NORM),
    "own experts only": (REPLICAS, "the ranks' norms differ"),
    "norm never unscaled": (FP16, NORM),
    "middle micro-batches lost": (WINDOW, GRADIENT),
    "never cleared": (PLAIN, GRADIENT + " 1"),
    "never cleared, bf16": (BF16, GRADIENT + " 1"),
    "a rank's gradient lost": (PLAIN, GRADIENT),
    "never summed": (PLAIN, GRADIENT),
    "bucket overwritten": (PLAIN, SCRAMBLED),
    "clipped by the maximum": (PLAIN, UPDATE),
    "non-finite applied": (OVERFLOW, NOT_SKIPPED),
    "router cut off": (BF16, GRADIENT),
    "top-k drops tokens": (TOP_3, GRADIENT),
    "fill counter never reset": (SMALL_BUCKETS, "buckets leave half empty"),
    "bucket order differs": (PLAIN, SCRAMBLED),
    "wrong tail": (PLAIN, UPDATE),
    "shifted bias correction": (PLAIN, UPDATE),
    "wrong beta2": (PLAIN, UPDATE),
    "no decay": (PLAIN, UPDATE),
    "optimizer does nothing": (PLAIN, UPDATE),
    "stale replica": (GRID, GRADIENT + " 1"),
    "router collapsed": (ON_CPU, GRADIENT),
    "host norm in a collective": (GRID, "No backend type associated with device type cpu"),
}
# These are in the user's model or loop. Where the engine can have the same fault, the gallery has it.
NOT_THE_ENGINES = {"crash", "tensors hoarded", "stale masters", "counts copied to the host"}


def load_into_the_working_copy(engine):
    def load(state, **options):
        for name, param in engine.module.named_parameters():
            param.data.copy_(state[name])

    replace_method(engine.module, "load_state_dict", load)


def race_for_one_buffer(engine):
    gradients.make_the_network_slow(engine)
    gradients.share_one_buffer(engine)


def score_what_the_module_shows(pruner, shard):
    """At stage 3 a parameter shows no values, so all of them look equally unimportant."""
    return shard.weights.new_zeros(shard.chunk_size).float()


# The gallery plants these two as something that the user does, and the race only together with its delay.
IN_THE_ENGINE = {"4141": load_into_the_working_copy, "1492": nothing, "5606": race_for_one_buffer}


def with_fault(name, function, *args):
    """Runs on every rank. The ranks are shared, so the patches end with the call."""
    if name in CASES:
        parts, plant = CASES[name].parts, IN_THE_ENGINE.get(name, CASES[name].plant)
    else:
        scenario = (faults.ON_CPU | faults.ON_LAB)[name][0]
        parts, plant = lambda: scenario.engine.get("parts"), scenario.plant
    healthy = zl.initialize

    def initialize(*args, **options):
        made = healthy(*args, **options, parts=parts())
        plant(made[0])
        return made

    with ExitStack() as patches:
        patches.enter_context(patch.object(zl, "initialize", initialize))
        if name == "1492":
            patches.enter_context(patch.object(zl.Pruner, "_scores", score_what_the_module_shows))
        return function(*args)


def test_no_known_fault_is_left_out():
    known = {name for name, case in CASES.items() if case.check and not case.broken_script} | {
        *faults.ON_CPU,
        *faults.ON_LAB,
    }
    assert CAUGHT_BY.keys() == known - NOT_THE_ENGINES


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CAUGHT_BY)
def test_the_default_suite_catches(ranks, name):
    def faulty_ranks(*args, **options):
        return SimpleNamespace(run=partial(ranks(*args, **options).run, with_fault, name))

    test, words = CAUGHT_BY[name]
    with pytest.raises((AssertionError, zl.RankError), match=words):
        test(faulty_ranks)
