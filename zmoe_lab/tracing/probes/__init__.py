"""The probes measure a run. They know no engine: a source tells them where and when to look.

- `sampling` picks a few elements of each parameter to watch, and reads them without making the host wait.
- `autograd` records the gradient that each backward pass produces at those elements.
- `loss_terms` takes that pass's loss apart, and `batches` hashes the inputs that led to it.
- `arrivals` counts which parameters get a gradient at all, and `auxiliary` asks the same of balance losses.
- `optimizer` records the gradient that the optimizer gets there, and what its state and the weights then do.
- `schedule` reads the learning rate that was set up or scheduled.
- `timeline` records events: phases, buckets, collectives, host waits, routing and memory.
- The `dispatch` files read tokens on both sides of an MoE layer's exchanges.

`calls` sees the modules' calls, and `wrapping` stands in for a function where there is no hook.
"""
