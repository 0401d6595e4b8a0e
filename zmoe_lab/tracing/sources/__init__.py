"""A source adapts one kind of engine to the recorder. Only it knows that engine's insides.

`Source` in the recorder says what one must provide. `native` is the source for this package's engine,
`deepspeed` the one for DeepSpeed's, and `pytorch` the one for a loop with no engine. `search` finds the
engine or model of a script that does not hand it over.
"""

from typing import Any

from torch import nn

from zmoe_lab.tracing.recorder import Source


def _ancestors(engine: Any) -> set[tuple[str, str]]:
    return {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(engine).__mro__}


def is_engine(module: nn.Module) -> bool:
    return not _ancestors(module).isdisjoint([("deepspeed", "DeepSpeedEngine"), ("zmoe_lab", "Engine")])


def source_for(engine: Any, optimizer: Any = None) -> Source:
    """Each source is imported only when its engine turns up. DeepSpeed is known by its class names."""
    ancestors = _ancestors(engine)
    if ("deepspeed", "PipelineEngine") in ancestors:
        raise TypeError("trace() cannot follow DeepSpeed's pipeline engine: its ranks hold different layers.")
    if ("deepspeed", "DeepSpeedEngine") in ancestors:
        from zmoe_lab.tracing.sources.deepspeed import DeepSpeedSource

        return DeepSpeedSource(engine)
    from zmoe_lab.engine import Engine
    from zmoe_lab.tracing.sources.native import NativeSource

    if isinstance(engine, Engine):
        return NativeSource(engine)
    if isinstance(engine, nn.Module):
        from zmoe_lab.tracing.sources.pytorch import PyTorchSource

        return PyTorchSource(engine, optimizer)
    hint = (
        " That is the whole result of `initialize`: pass its first item." if isinstance(engine, tuple) else ""
    )
    raise TypeError(
        "trace() takes a model and its `optimizer=`, or the engine from `zl.initialize` or "
        f"`deepspeed.initialize`, not a {type(engine).__name__}.{hint}"
    )
