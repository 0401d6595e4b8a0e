"""A virtual accelerator backed by host memory. Importing this package registers nothing.

- Becoming a device of torch: `register`, with `module`, `standins`, `guard` and `hub_kernels`.
- Memory and operators: `memory`, `operators`, `copies`, `composites`, `batch_norm` and `autocast`.
- Collectives: `backend` and `from_cpp`.
- Modelled time: `machine`, with `rules` for what each operator costs.
- Strict mode, which finds races: `flights` and `watched`.
- What the engine sees: `accelerator`.
"""
