"""The loader of a stream has a length exactly when the stream has one."""

import pytest
import torch
from torch.utils.data import IterableDataset

import zmoe_lab as zl


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(21))


class SizedStream(Stream):
    def __len__(self):
        return 21


def lengths(stream, drop_last):
    config = {"train_micro_batch_size_per_gpu": 4, "dataloader_drop_last": drop_last}
    loader = zl.initialize(model=torch.nn.Linear(1, 1), config=config, training_data=stream)[2]
    return len(loader), sum(1 for _ in loader)


@pytest.mark.parametrize(("drop_last", "batches"), [(False, 3), (True, 2)])
def test_the_length_is_the_number_of_batches_that_a_rank_gets(ranks, drop_last, batches):
    assert list(ranks(2).run(lengths, SizedStream(), drop_last)) == [(batches, batches)] * 2


def test_a_stream_of_unknown_length_has_none(ranks):
    with pytest.raises(zl.RankError, match="has no len"):
        ranks(2).run(lengths, Stream(), False)
