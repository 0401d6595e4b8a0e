"""The adapter for DeepSpeed's engine. It wraps methods on instances, and never imports DeepSpeed itself."""

from zmoe_lab.tracing.sources.deepspeed.source import DeepSpeedSource

__all__ = ["DeepSpeedSource"]
