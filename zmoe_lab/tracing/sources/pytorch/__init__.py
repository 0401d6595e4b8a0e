"""The source for a loop with no engine: plain PyTorch, DDP or FSDP2.

`source` follows forward and backward, and `update` the optimizer's step, with `scaler` and `clipping` for
what comes before it. `window` measures what the loop itself does to `.grad`. `layout` says where a plain
model keeps things, and `ddp` and `fsdp` each add what their framework does.
"""

from zmoe_lab.tracing.sources.pytorch.source import PyTorchSource

__all__ = ["PyTorchSource"]
