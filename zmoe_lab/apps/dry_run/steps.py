"""In the dry run's process: build the engine, take steps, and find the largest micro-batch that fits."""

import gc
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace

from zmoe_lab import device
from zmoe_lab.apps.dry_run import model as models
from zmoe_lab.apps.dry_run.batches import Batches
from zmoe_lab.apps.dry_run.ledger import Ledger, Usage
from zmoe_lab.apps.dry_run.recording import DryRecording
from zmoe_lab.apps.dry_run.setups import Cluster, DryResult, DrySetup
from zmoe_lab.device.dry.accelerator import DryAccelerator
from zmoe_lab.device.dry.host import DryRunError, refusal
from zmoe_lab.device.lab.memory import account
from zmoe_lab.device.observer import is_engine, is_plumbing
from zmoe_lab.engine import Engine, Parts, optimizers, spreading
from zmoe_lab.engine.config import read_config
from zmoe_lab.engine.settings import Choice
from zmoe_lab.optim import kernels
from zmoe_lab.tables.words import short_site
from zmoe_lab.zero.consistency.backward import inspect_graph
from zmoe_lab.zero.formulas import KINDS, PLACES

# The search for the largest micro-batch ends here, since token ids and masks are really computed.
MOST_SAMPLES, MOST_TOKENS = 4096, 2**21


def start(cluster: Cluster) -> None:
    """Once for each process."""
    device.select_dry_run(cluster.ranks, cluster.expert_skew)
    # CPUAdam's C code would write through a hollow tensor's address, and so fill the memory after all.
    kernels.lib = SimpleNamespace(zl_adam=lambda *_: 0, zl_squared_norm=lambda *_: 0)


def dry_run(cluster: Cluster, setup: DrySetup, up_to: int | None) -> DryResult:
    """`up_to` is the largest micro-batch that is of interest."""
    try:
        return DryRun(cluster, setup).outcome(up_to)
    except DryRunError:
        raise
    except Exception as error:
        raise _explain(error) from error
    finally:
        account.on_charge = None
        gc.collect()


def _explain(error: Exception) -> Exception:
    """Name the model's line that failed. An error outside the model speaks for itself."""
    frames = traceback.extract_tb(error.__traceback__)
    called = [number for number, frame in enumerate(frames) if frame.name == "_wrapped_call_impl"]
    inside = [frame for frame in frames[called[0] :] if not is_plumbing(frame.filename)] if called else []
    own = [frame for frame in inside if not is_engine(frame.filename)]
    if not own:
        return error
    first_line = str(error).strip().partition("\n")[0].partition(" This could be because")[0]
    return refusal(f"a {type(error).__name__}", first_line, f"{own[-1].filename}:{own[-1].lineno}")


class DryRun:
    def __init__(self, cluster: Cluster, setup: DrySetup) -> None:
        self._cluster, self._setup = cluster, setup
        accelerator = device.current()
        assert isinstance(accelerator, DryAccelerator)
        self._host = accelerator.host
        self._host.guessed_at.clear()
        self._ledger, self._keeps_scores = Ledger(), False
        account.on_charge = self._ledger.on_charge

        settings = setup.settings
        with self._host.following_host_operators():
            model = models.unpack(cluster.model, cluster.ep_size, setup.checkpointing)
            self._batches = Batches(model, cluster.sequence, cluster.example)
            self._ledger.watch(model, self._batches.head)
            choice, on_host = settings.optimizer or Choice("AdamW"), settings.zero.offload_optimizer
            optimizer = optimizers.from_config(choice, list(model.parameters()), on_host, None)
            optimizers.check(optimizer, model, on_host)
            blocks = spreading.take_in_later_changes(model, optimizer)
            self._engine = Engine(model, optimizer, None, read_config({}), settings, Parts(), accelerator)
            spreading.attach(blocks, self._engine.hooks)

    def outcome(self, up_to: int | None) -> DryResult:
        setup, engine, room = self._setup, self._engine, self._cluster.room
        # The first step has no optimizer state yet, and stage 3 knows no order to prefetch in.
        self._step(setup.micro_batch, is_first=True)
        recording = DryRecording(engine)
        usage = self._step(setup.micro_batch)
        notes = self._notes()
        log = recording.finish(notes)
        state = {(place, kind): getattr(engine.memory()[place], kind) for place in PLACES for kind in KINDS}

        tried = {setup.micro_batch: usage}
        most = max(setup.micro_batch, min(MOST_SAMPLES, MOST_TOKENS // (self._cluster.sequence or 1)))
        largest = None if room is None else largest_micro_batch(self._step, tried, room, up_to or most)
        peaks = {size: one.peak for size, one in tried.items()}
        traffic = recording.traffic()
        return DryResult(
            setup, peaks, usage.saved_bytes, state, traffic, largest, largest == most, notes, log
        )

    def _step(self, size: int, is_first: bool = False) -> Usage:
        """A window's micro-batches are alike after the first, so two stand for any number."""
        engine, ledger, host = self._engine, self._ledger, self._host
        count = min(1 if is_first else 2, engine.settings.accumulation_steps)
        for micro in range(count):
            engine.set_gradient_accumulation_boundary(micro == count - 1)
            ledger.begin("forward")
            args, kwargs = self._batches.make(size, engine.device, engine.settings.dtype)
            loss = self._batches.loss(engine(*args, **kwargs))
            if is_first:  # only torch's unfused attention has this node
                self._keeps_scores = any("SafeSoftmax" in one.name() for one in inspect_graph(loss, []).nodes)
            ledger.begin("backward")
            engine.backward(loss)
            ledger.begin("optimizer step")
            offloads = engine.settings.zero.offload_optimizer or engine.settings.zero.offload_param
            with host.following_host_operators() if offloads else nullcontext():
                engine.step()
            del args, kwargs, loss
        return ledger.close_step()

    def _notes(self) -> list[str]:
        host, skew, notes = self._host, self._cluster.expert_skew, []
        if host.has_chosen and skew == 1:
            notes.append("Routing is taken to be even; expert_skew= loads one expert more.")
        elif host.has_chosen:
            notes.append(f"One expert of each layer is taken to get {skew:g} times its even share.")
        if sites := [short_site(site) for site in host.guessed_at]:
            notes.append(f"The model reads computed values at {', '.join(sites[:3])}, and was given zeros.")
        if self._batches.guessed_loss:
            notes.append("The model returns no loss, so a plain one in fp32 stands in.")
        if self._keeps_scores:
            notes.append("Attention runs unfused here, as with dropout, so a GPU may need less.")
        return notes


def largest_micro_batch(step: Callable[[int], Usage], tried: dict[int, Usage], room: float, most: int) -> int:
    """Try sizes until one fits and the next does not. Each goes into `tried`.

    The peak grows along a few straight lines, so the line through the last two tries mostly finds the size.
    """
    ((size, usage),) = tried.items()
    # The first line starts from no samples, where the peak would lack what they take.
    scaled = max(usage.saved_bytes, usage.passes.parts["activations"] + usage.passes.parts["logits"])
    points = [(0, usage.passes.nbytes - scaled), (size, usage.passes.nbytes)]
    while True:
        fails = min((size for size, one in tried.items() if one.peak.nbytes > room), default=most + 1)
        fits = max((size for size in tried if size < fails), default=0)
        if fails - fits <= 1:
            return fits
        (x0, y0), (x1, y1) = points[-2:]
        slope = (y1 - y0) / (x1 - x0)
        guess = x1 + (room - y1) / slope if slope > 0 and len(points) < 8 else (fits + fails) / 2
        size = min(max(int(guess), fits + 1), fails - 1)
        tried[size] = step(size)
        points.append((size, tried[size].passes.nbytes))
