"""The source for DeepSpeed's engine. It wraps methods on instances, and never imports DeepSpeed itself.

`source` follows forward, backward and step, with the help of `patching`. `layout` finds each parameter's
shard. `buckets`, `gates`, `memory` and `outputs` each watch one more part of the engine.
"""

from zmoe_lab.tracing.sources.deepspeed.source import DeepSpeedSource

__all__ = ["DeepSpeedSource"]
