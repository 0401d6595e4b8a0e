"""Record a run, and open a saved one.

An adapter (`native`, `deepspeed`) says where an engine keeps things and when it acts. `timeline` writes
down its events, and the two probes measure gradients and updates at the elements that `sampling` picks.
`recorder` packs each step into a chunk, and `builder` merges the ranks' chunks into a `Trace`.
"""

from zmoe_lab.tracing.assembly.builder import TraceBuilder
from zmoe_lab.tracing.data import Trace, load_trace
from zmoe_lab.tracing.recording import trace

__all__ = ["Trace", "TraceBuilder", "load_trace", "trace"]
