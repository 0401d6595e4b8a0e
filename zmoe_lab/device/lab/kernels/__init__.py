"""What runs when an operator gets a device tensor.

`operators` hands it to the host's kernel, and `rules` says what it costs and whether the host waits.
`copies`, `composites` and `batch_norm` have the operators that need more, and `autocast` picks the dtypes.
"""
