"""The adapter for our own engine, which announces nearly everything."""

from dataclasses import replace
from typing import Any

import torch

from zmoe_lab import __version__, events
from zmoe_lab.moe import MoE
from zmoe_lab.tables.data import RunInfo
from zmoe_lab.tables.schema import dtype_name
from zmoe_lab.tracing.probes.experts import ForeignExperts
from zmoe_lab.tracing.probes.sampling import TracedShard
from zmoe_lab.tracing.probes.schedule import ScheduleProbe
from zmoe_lab.tracing.recorder import Recorder, Source
from zmoe_lab.zero.core.shard import Shard


class NativeSource(Source):
    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._engine = engine
        self.accelerator = engine.accelerator
        self.info, self.model = _describe(engine), engine.module
        optimizers = [] if engine.optimizer is None else [engine.optimizer]
        self.schedule = ScheduleProbe(optimizers, engine.lr_scheduler, search=False)
        shards = [_traced(shard) for shard in engine.shards.values()]
        self.foreign = ForeignExperts(self.model, shards)
        self.shards = self.foreign.label(shards, self.info)
        self.step = engine.global_steps
        self.fresh = engine.global_steps == engine.skipped_steps
        self.mid_window = engine.micro > 0 or not engine.zero.reducer.is_empty
        self._last_backward: int | None = None  # the engine's micro-batch at the time
        self._uncounted = 0  # micro-batches of this window that no `step` followed

    def memory(self) -> dict[str, dict[str, int]]:
        return {place: vars(state) for place, state in self._engine.memory().items()}

    def attach(self, recorder: Recorder) -> None:
        self._recorder = recorder
        with recorder.reading():
            self._wait_for_downloads()  # of the step before the trace
        self.undo.append(self._engine.subscribe(self._on_event))
        if self._engine.optimizer is not None:
            self.undo.append(self._engine.optimizer.register_step_pre_hook(self._before_update).remove)

    def _on_event(self, event: events.Event) -> None:
        recorder, engine = self._recorder, self._engine
        if type(event) is events.Worked and recorder.running:  # most events are kernels, so take a short cut
            recorder.timeline.record(event)
            return
        if isinstance(event, events.PhaseStarted | events.PhaseEnded):
            event = self._numbered(event)
        if isinstance(event, events.PhaseStarted) and event.phase == "backward":
            if engine.zero.reducer.is_empty:  # loading a checkpoint starts the window again
                recorder.autograd.discard_window()
        elif isinstance(event, events.NormComputed):
            claims = recorder.claims
            claims.norm, claims.limit, claims.loss_scale = event.norm, event.limit, event.loss_scale
            recorder.reduced(
                ((one, engine.shards[one.name].grad) for one in self.shards), 1 / event.loss_scale
            )
            with recorder.reading() as probe:
                frozen = [shard for shard in engine.zero.trained if shard not in engine.zero.with_gradient]
                probe.read_before(engine.optimizer, skipped={id(shard.master) for shard in frozen})
        elif isinstance(event, events.WeightsUpdated | events.StepSkipped):
            recorder.claims.skipped = isinstance(event, events.StepSkipped)
            with recorder.reading() as probe:
                self._wait_for_downloads()
                probe.read_after()
                probe.read_working("after")
        recorder.on_event(event)

    def _numbered(self, event: events.PhaseStarted | events.PhaseEnded) -> events.Event:
        """The engine counts micro-batches in `step`. Accelerate calls that only at the end of a window."""
        engine = self._engine
        if isinstance(event, events.PhaseStarted) and event.phase != "step":
            if engine.zero.reducer.is_empty:
                self._last_backward, self._uncounted = None, 0
            if event.phase == "backward":
                self._last_backward = None if engine._forced_boundary is None else event.micro
            elif self._last_backward == event.micro and torch.is_grad_enabled():
                self._last_backward, self._uncounted = None, self._uncounted + 1
        return replace(event, micro=event.micro + self._uncounted) if self._uncounted else event

    def _wait_for_downloads(self) -> None:
        """With `offload_param`, new weights travel to the host. The engine never reads them there, so it does
        not wait for them, but the tracer does. Copies run in order, so wait for one more.
        """
        if self.info.offload_param and self.accelerator.name != "cpu":
            on_device = torch.empty(1, device=self.accelerator.device)
            on_host = self.accelerator.host_empty(1, on_device.dtype)
            self.accelerator.copy_async(on_device, on_host).synchronize()

    def _before_update(self, *_: object) -> None:
        with self._recorder.reading() as probe:
            probe.read_handed()


def _traced(shard: Shard) -> TracedShard:
    return TracedShard(
        shard.name, shard.param, shard.kind, tuple(shard.shape), shard.numel, shard.dtype, shard.group.ranks,
        working=lambda: shard.param if shard.persistent else shard.sharded,
        working_is_shard=not shard.persistent,
        cuts=tuple(shard.chunk_size * index for index in range(1, shard.num_chunks)),
        start=shard.start, stop=shard.stop, copies=shard.copies, master=shard.master,
    )  # fmt: skip


def _describe(engine: Any) -> RunInfo:
    settings, accelerator = engine.settings, engine.accelerator
    weights = [shard.dtype for shard in engine.shards.values() if shard.dtype.is_floating_point]
    dtypes = [*weights, settings.communication_dtype, settings.accumulation_dtype]
    return RunInfo(
        source_version=__version__,
        device=accelerator.name,
        clock=accelerator.clock,
        stage=settings.zero.stage,
        ep_size=max((one.ep_size for one in engine.module.modules() if isinstance(one, MoE)), default=None),
        accumulation_steps=settings.accumulation_steps,
        dtype=dtype_name(settings.dtype or next(iter(weights), "")),
        gradient_dtypes=",".join(sorted({dtype_name(dtype) for dtype in dtypes if dtype})),
        offload_optimizer=settings.zero.offload_optimizer,
        offload_param=settings.zero.offload_param,
        overlap_comm=settings.zero.overlap_comm,
        optimizer="" if engine.optimizer is None else type(engine.optimizer).__name__,
    )
