"""What every stage uses. In the order of a step: shard, buckets, reducer, norm, update, all_gather."""
