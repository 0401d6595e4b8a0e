"""Two jobs save into one folder. The second save is put at each point of the first, so nothing is chance."""

import os
from unittest import mock

import torch

import zmoe_lab as zl
from tests.files import runs
from tests.storage.samples import assert_same, sample
from zmoe_lab.tables import storage


def filled(value):
    model = torch.nn.Linear(4, 4, bias=False)
    torch.nn.init.constant_(model.weight, value)
    return runs.start(model)


def interleave(first, second, moment):
    """Run `second` just before rename number `moment` of `first`. False if it has not that many."""
    replace, renames = os.replace, []

    def interrupted(*paths):
        renames.append(paths)
        if len(renames) == moment + 1:
            second()
        replace(*paths)

    with mock.patch("os.replace", interrupted):
        first()
    return len(renames) > moment


def save_twice(root, other_tag):
    ours, theirs, winners = filled(1), filled(2), []
    for moment in range(3):  # the shard file, the manifest and `latest`
        folder = root / str(moment)
        assert interleave(
            lambda folder=folder: ours.save_checkpoint(folder, "last"),
            lambda folder=folder: theirs.save_checkpoint(folder, other_tag),
            moment,
        )
        states = [zl.get_fp32_state_dict_from_zero_checkpoint(folder, tag) for tag in (None, other_tag)]
        winners.append([state["weight"].unique().item() for state in states])
        assert len(os.listdir(folder / "last")) == 2  # the manifest and one folder of shards
    return winners


def test_under_one_tag_both_saves_succeed_and_the_last_manifest_counts(ranks, tmp_path):
    assert ranks(1, "cpu").run(save_twice, tmp_path, "last")[0] == [[1, 1], [1, 1], [2, 2]]


def test_under_two_tags_both_load_and_latest_names_one(ranks, tmp_path):
    assert ranks(1, "cpu").run(save_twice, tmp_path, "best")[0] == [[1, 2]] * 3


def test_two_runs_that_finish_their_traces_together_do_not_remove_each_other(tmp_path):
    storage.save(sample([0], 2, "a"), tmp_path)
    storage.save(sample([1], 2, "b"), tmp_path)
    tidy, waiting = storage._remove_replaced, []
    with mock.patch.object(storage, "_remove_replaced", waiting.append):
        storage.save(sample([1], 2, "a"), tmp_path)
        storage.save(sample([0], 2, "b"), tmp_path)
    for file in waiting:
        tidy(file)
    assert_same(storage.load(tmp_path), sample(range(2), 2, "a"))
    assert len(os.listdir(tmp_path)) == 2


def test_a_run_that_lost_a_part_does_not_take_one_from_the_run_that_replaced_it(tmp_path):
    storage.save(sample([0], 2, "b"), tmp_path)
    storage.save(sample([1], 2, "a"), tmp_path)
    assert interleave(
        lambda: storage.save(sample([1], 2, "b"), tmp_path),
        lambda: storage.save(sample([0], 2, "a"), tmp_path),
        moment=0,
    )
    assert_same(storage.load(next(tmp_path.glob("*rank0*"))), sample(range(2), 2, "a"))
