"""Start, talk to and stop rank processes.

- In the parent: `pool` has `launch` and `Ranks`, which own a `world` of `process` handles. A `job` watches
  one call, keeps each rank's `state`, shows its `output` and a `live` dashboard, and ends in `results` or in
  the message that `failures` writes.
- In each rank: `worker` runs the calls and `cells`, with help from `garbage` and `bars`. `blocking` says
  what it may be waiting for.
- Between them: `forkserver` makes the processes. `messages`, `pickling` and `journal` carry what they say.
"""

from zmoe_lab.ranks.bars import progress
from zmoe_lab.ranks.pool import Ranks, launch
from zmoe_lab.ranks.results import RankError, Run

__all__ = ["RankError", "Ranks", "Run", "launch", "progress"]
