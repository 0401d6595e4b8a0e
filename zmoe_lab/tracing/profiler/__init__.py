"""Read what `torch.profiler` recorded on NVIDIA or AMD GPUs into a trace's tables.

`stream` parses a file, `spans` sorts its events, `rows`, `comms` and `phases` turn them into tables,
and `folder` puts the ranks together.
"""

from zmoe_lab.tracing.profiler.folder import from_events, read_profiles

__all__ = ["from_events", "read_profiles"]
