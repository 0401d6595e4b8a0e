"""A virtual accelerator backed by host memory. Importing this package registers nothing.

- Becoming a device of torch: `register`, with `identity`, `module`, `standins`, `guard` and `hub_kernels`.
- `memory` holds its bytes, `kernels/` runs its operators, and `distributed/` its collectives.
- Modelled time: `machine`.
- Strict mode: `races` and `watched`.
- What the engine sees: `accelerator`.
"""
