"""How many bytes of model state a rank holds, read off its tensors."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from zmoe_lab.zero.model import ShardedModel


@dataclass
class ModelState:
    """Bytes in one place. Activations are not the engine's, so they are not here."""

    parameters: int = 0  # the working weights, with whatever stage 3 has gathered right now
    gradients: int = 0
    optimizer: int = 0  # fp32 masters that are not the working weights themselves, and moments
    buffers: int = 0  # bucket buffers, staging copies of offloaded weights, and the module's own buffers


class MemoryMeter:
    """Counts each storage once. What lasts from step to step is cached, so asking often is cheap."""

    def __init__(self, model: ShardedModel) -> None:
        self._model = model
        self._version: object = None
        self._counted: set[int] = set()
        self._steady: dict[str, ModelState] = {}

    def read(self) -> dict[str, ModelState]:
        model = self._model
        version = (
            len(model.reducer.buckets),
            model.updater and sum(map(len, model.updater.optimizer.state.values())),
        )
        if version != self._version:
            self._version = version
            self._count_steady()
        now = {place: replace(state) for place, state in self._steady.items()}
        now["device"].parameters += model.gathered_bytes()
        storages = (matrix.untyped_storage() for matrix in model.reducer.matrices())
        now["device"].buffers += sum(s.nbytes() for s in storages if s._cdata not in self._counted)
        return now

    def _count_steady(self) -> None:
        model, updater = self._model, self._model.updater
        self._counted, self._steady = set(), {"device": ModelState(), "host": ModelState()}
        self._count("parameters", (shard.sharded for shard in model.shards.values()))
        self._count("gradients", (t for b in model.reducer.buckets for t in (b.kept_matrix, b.reduced)))
        self._count("buffers", model.module.buffers())
        if updater is not None:
            self._count("optimizer", updater.masters.values())
            self._count(
                "optimizer", (value for state in updater.optimizer.state.values() for value in state.values())
            )
            self._count("buffers", (shard.rounded for shard in model.trained))

    def _count(self, kind: str, values: Iterable[object]) -> None:
        for tensor in values:
            if (
                isinstance(tensor, Tensor)
                and (storage := tensor.untyped_storage())._cdata not in self._counted
            ):
                self._counted.add(storage._cdata)
                on_device = tensor.device.type == self._model.accelerator.device.type
                state = self._steady["device" if on_device else "host"]
                setattr(state, kind, getattr(state, kind) + storage.nbytes())
