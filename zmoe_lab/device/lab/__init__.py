"""A virtual accelerator backed by host memory. Importing this package registers nothing.

- Becoming a device of torch: `register`, with `identity`, `module`, `standins`, `guard` and `hub_kernels`.
- Memory and operators: `memory`, `operators`, `copies`, `composites`, `batch_norm` and `autocast`.
- Collectives: `backend`, `gloo`, `flights`, `arrivals` and `from_cpp`.
- Modelled time: `machine`, with `rules` for what each operator costs.
- Strict mode: `races` and `watched`.
- What the engine sees: `accelerator`.
"""
