"""`TraceCallback`, which traces a few steps of Hugging Face's Trainer and writes the report."""

import inspect
import os
import warnings
from typing import Any

import torch.distributed as dist

from zmoe_lab import atomic
from zmoe_lab.checks import diagnose
from zmoe_lab.tracing.loading import load_trace
from zmoe_lab.tracing.recording import Recording, record
from zmoe_lab.tracing.sources import source_for

REPORT = "report.html"


class TraceCallback:
    """Pass it in Trainer's `callbacks`. It traces the first `steps` optimizer steps into `folder`.

    Then it prints the findings and writes `report.html` there, and training goes on untraced. The model may
    be plain or under DDP, FSDP2 or DeepSpeed.
    """

    # It does not derive from `TrainerCallback`, so that importing zmoe_lab never needs transformers.

    def __init__(self, folder: str | os.PathLike[str], steps: int = 8) -> None:
        if isinstance(steps, bool) or not isinstance(steps, int) or steps < 1:
            raise ValueError(f"steps must be a whole number of optimizer steps, at least 1, not {steps!r}.")
        self.folder, self.steps = atomic.expand(folder), steps
        self._recording: Recording | None = None
        self._last_step = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("on_"):  # Trainer calls every callback for every event
            return lambda *args, **kwargs: None
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._recording is not None:  # the last `train` raised, as it does in a search for a batch size
            self._recording.stop()
        source = source_for(_wrapped_model(given["model"]), given["optimizer"])
        source.step = state.global_step  # so that a resume which lost the optimizer's state shows
        self._recording = record(source, self.folder)
        self._last_step = state.global_step + self.steps

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= self._last_step:
            self._finish()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._finish()

    def _finish(self) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            return
        recording.stop()
        if dist.is_initialized():
            dist.barrier()  # every rank's part must be in the folder before the report reads it
            if dist.get_rank():
                return
        try:
            whole = load_trace(self.folder)
            whole.to_html(self.folder / REPORT)
            print(f"\n{diagnose(whole)}\n\nThe report is in {self.folder / REPORT}.", flush=True)
        except Exception as error:  # neither a full disk nor a fault of ours may end the training
            warnings.warn(f"zmoe_lab could not write its report: {error!r}", stacklevel=1)


def _wrapped_model(model: Any) -> Any:
    """A callback is given the bare model. Only the Trainer that calls it has DeepSpeed's engine."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if any(kind.__name__ == "Trainer" for kind in type(caller).__mro__):
            return getattr(caller, "deepspeed", None) or model
        frame = frame.f_back
    return model
