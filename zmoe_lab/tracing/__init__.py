"""Record a run, and open a saved one.

`recording` has `trace()`, `data` has `Trace`, and `loading` has `load_trace`. On each rank:

1. A source from `sources/` hooks into the engine. It says where the engine keeps things, and when it acts.
2. The `recorder` follows the steps, and runs the probes in `probes/`, which measure.
3. `assembly/` packs each step's rows, and merges those of all ranks into the tables of a `Trace`.
4. `live/` saves the steps as they finish, and where the rank is, in case the job hangs or is killed.

`profiler/` makes the same tables from the files of `torch.profiler`. On CUDA, `gpu_times` uses it to add the
GPU's times to a recording.
"""

from zmoe_lab.tracing.assembly.builder import TraceBuilder
from zmoe_lab.tracing.data import Trace
from zmoe_lab.tracing.loading import load_trace
from zmoe_lab.tracing.recording import trace

__all__ = ["Trace", "TraceBuilder", "load_trace", "trace"]
