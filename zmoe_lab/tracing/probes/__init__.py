"""The probes measure a run. They know no engine: a source tells them where and when to look.

- `sampling` picks a few elements of each parameter to watch, and reads them without making the host wait.
- `autograd` records the gradient that each backward pass produces at those elements.
- `optimizer` records the gradient that the optimizer gets there, and what its state and the weights then do.
- `timeline` records events: phases, buckets, collectives, host waits, routing and memory.
"""
