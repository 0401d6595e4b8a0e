"""`trace(engine)`, which picks the source for an engine, and the `Recording` that it returns."""

from types import TracebackType
from typing import Any, Self

import pandas as pd

from zmoe_lab.tables.data import RunInfo
from zmoe_lab.tracing.assembly.builder import merge
from zmoe_lab.tracing.data import Trace
from zmoe_lab.tracing.recorder import Recorder, Source

DEFAULT_MAX_BYTES = 32 * 2**20


class Recording(Trace):
    """A trace of this rank that grows by a step at a time until it is stopped."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder: Recorder | None = recorder
        self._log = recorder.log
        self._built: tuple[int, Trace] | None = None

    def _current(self) -> Trace:
        if self._built is None or self._built[0] != len(self._log):
            self._built = len(self._log), merge([self._log])
        return self._built[1]

    @property
    def info(self) -> RunInfo:  # type: ignore[override]
        return self._current().info

    @property
    def tables(self) -> dict[str, pd.DataFrame]:  # type: ignore[override]
        return self._current().tables

    def stop(self) -> None:
        """End the recording and leave the engine as it was. Stopping twice does no harm."""
        self._stop(None)

    def _stop(self, error: BaseException | None) -> None:
        recorder, self._recorder = self._recorder, None  # so that a kept trace does not keep the model
        if recorder is not None:
            recorder.stop(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stop(error)


def trace(engine: Any, *, max_bytes: int = DEFAULT_MAX_BYTES) -> Recording:
    """Start recording `engine`, ours or DeepSpeed's, on this rank. Results stay the same to the bit.

    Use it in a `with` block or call `stop()`. Past `max_bytes` of detail, older steps are thinned out.
    """
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, int | float) or not max_bytes > 0:
        raise ValueError(f"max_bytes must be a positive number of bytes, not {max_bytes!r}.")
    return Recording(Recorder(_source_for(engine), max_bytes))


def _source_for(engine: Any) -> Source:
    """Each source is imported only when its engine turns up. DeepSpeed is known by its class names."""
    ancestors = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(engine).__mro__}
    if ("deepspeed", "PipelineEngine") in ancestors:
        raise TypeError("trace() cannot follow DeepSpeed's pipeline engine: its ranks hold different layers.")
    if ("deepspeed", "DeepSpeedEngine") in ancestors:
        from zmoe_lab.tracing.sources.deepspeed import DeepSpeedSource

        return DeepSpeedSource(engine)
    from zmoe_lab.engine import Engine
    from zmoe_lab.tracing.sources.native import NativeSource

    if isinstance(engine, Engine):
        return NativeSource(engine)
    hint = (
        " That is the whole result of `initialize`: pass its first item." if isinstance(engine, tuple) else ""
    )
    raise TypeError(
        f"trace() takes the engine from `zl.initialize` or `deepspeed.initialize`, not a "
        f"{type(engine).__name__}.{hint}"
    )
