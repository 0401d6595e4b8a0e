"""Lessons and teachers name a mystery by its seed, so each seed keeps its answer."""

from types import SimpleNamespace

import pytest

import zmoe_lab as zl
from zmoe_lab.cases import running

# Both were recorded from the released code, at commit 895698a.
SUSPECTS = {
    "4957": "Expert gradients divided twice",
    "6546": "Experts averaged over their holders",
    "7967": "Offload loses the middle micro-batches",
    "7839": "Gradients are never cleared",
    "7418": "One collective per parameter",
    "2343": "Ranks pack their buckets in different orders",
    "5606": "A bucket is rewritten in flight",
    "8475": "Norms averaged over ranks with different experts",
    "3816": "Each rank clips by its own norm",
    "5150": "Clipping takes the maximum",
    "5241": "An infinite gradient behind a sane norm",
    "5578": "The gate copies its counts to the host",
    "7986": "Padding outranks real tokens",
    "1492": "Pruning sees empty parameters",
    "503": "The kernel's tail uses another formula",
    "5104": "A dummy step shifts the bias correction",
    "5156": "The router never learns",
    "4141": "Old masters overwrite loaded weights",
}
ANSWERS = {
    0: "7986", 1: "7418", 2: "6546", 3: "8475", 4: "8475", 5: "3816", 6: "7967", 7: "5241",
    8: "8475", 9: "503", 10: "6546", 11: "503", 2024: "5104", -1: "7418", 1099511627776: "7839",
}  # fmt: skip


@pytest.fixture(autouse=True)
def no_training(monkeypatch):
    """In place of a trace, a mystery holds the case that it would have trained, and which twin."""
    monkeypatch.setattr(running, "launch", lambda train, *twin, **options: SimpleNamespace(trace=twin))


def test_the_suspects_keep_their_titles_and_order():
    assert list(zl.cases.mystery(0).suspects.items()) == list(SUSPECTS.items())


def test_each_seed_keeps_its_answer():
    for seed, name in ANSWERS.items():
        mystery = zl.cases.mystery(seed)
        assert mystery.case.name == name, seed
        assert mystery.trace == (mystery.case, True)
