"""Run a training script that knows nothing of this package, and trace it.

- In the parent: `launching` has `run_script`, `devices` reads its `device`, and `collecting` makes one trace
  of what the ranks send.
- In each rank: `torchrun` starts the script as that launcher would. `watching` finds what it trains, traces
  it, stops it and tells the parent its `progress`.
- `in_place` is for a process that a cluster's own launcher has already made one rank.
"""

from zmoe_lab.scripts.launching import run_script

__all__ = ["run_script"]
