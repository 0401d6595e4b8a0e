"""Properties of the shard layout and of bucket packing, for any sizes and any number of ranks."""

import math
from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from zmoe_lab.comm import Group
from zmoe_lab.device import Accelerator
from zmoe_lab.zero.core import shard as shard_module
from zmoe_lab.zero.core.buckets import BucketBuffer, bucket_rule, plan_buckets
from zmoe_lab.zero.settings import ZeroSettings

shapes = st.lists(st.integers(0, 7), max_size=3)


class OneOfMany:
    """The layout that rank `index` of `size` would have, with no job behind it."""

    def __init__(self, kind, size, index):
        self.kind, self._group = kind, Group(tuple(range(size)), size, index, None)

    def dp_group(self, purpose):
        return self._group


def make_shard(shape, layout, first_value=1):
    value = torch.arange(first_value, first_value + math.prod(shape), dtype=torch.float32).view(shape)
    silent = SimpleNamespace(broadcast=lambda *args: None)
    real, shard_module.collectives = shard_module.collectives, silent
    try:
        return shard_module.Shard(
            "p", nn.Parameter(value), value, layout, ZeroSettings(stage=2), Accelerator()
        )
    finally:
        shard_module.collectives = real


@given(shapes, st.integers(1, 17))
def test_chunks_tile_the_parameter(shape, size):
    shards = [make_shard(shape, OneOfMany("dense", size, index)) for index in range(size)]
    owned = torch.cat([shard.sharded[: shard.stop - shard.start] for shard in shards])
    assert torch.equal(owned, shards[0].param.detach().flatten())
    assert all(len(shard.sharded) == math.ceil(shard.numel / size) for shard in shards)
    assert not any(shard.sharded[shard.stop - shard.start :].any() for shard in shards)


@given(
    st.lists(st.tuples(shapes, st.booleans()), min_size=1, max_size=12),
    st.integers(1, 200),
    st.integers(1, 5),
)
def test_packing(parameters, capacity, size):
    layouts = [OneOfMany(kind, size, size - 1) for kind in ("dense", "expert")]
    shards = [
        make_shard(shape, layouts[expert], 1000 * n + 1) for n, (shape, expert) in enumerate(parameters)
    ]
    queues = plan_buckets(shards, capacity, bucket_rule)
    assert sum(len(bucket.columns) for queue in queues for bucket in queue) == len(shards)
    for queue in queues:
        assert [s for bucket in queue for s in bucket.columns] == [
            s for s in shards if s.kind == queue[0].kind
        ]
        for bucket, following in zip(queue, [*queue[1:], None], strict=True):
            assert bucket.numel <= capacity or len(bucket.columns) == 1
            assert following is None or bucket.numel + next(iter(following.columns)).numel > capacity

            # Whatever the memory held before, no padding or leftover reaches a neighbour.
            buffer = BucketBuffer(bucket, torch.full((size, bucket.width), torch.nan))
            used = list(bucket.columns)[::2]
            for shard in used:
                buffer.add(shard, shard.param.detach(), divisor=2)
            buffer.zero_unwritten(bucket.columns)
            for shard, columns in bucket.columns.items():
                assert torch.equal(buffer.matrix[:, columns], shard.unsharded / 2 * (shard in used))
