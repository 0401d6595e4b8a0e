"""The optimizer step on one rank's chunks.

Any element-wise optimizer works unchanged. It is handed the fp32 masters of this rank's chunks in place of
the parameters. It makes its state to match them, so that state is sharded too, and on the host under offload.

Under offload the step is a pipeline. While the host updates one batch of parameters, the batch before it is
uploaded and gathered:

    host           | Adam 0 | Adam 1 | Adam 2 |
    copies                  | up 0 | | up 1 | | up 2 |
    communication                  | gather 0 | gather 1 | gather 2 |
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.optim import Optimizer

from zmoe_lab.device import Accelerator
from zmoe_lab.optim import CPUAdam
from zmoe_lab.optim.cpu_adam import Update
from zmoe_lab.zero.core.shard import Shard, copy_of
from zmoe_lab.zero.settings import ZeroSettings

# For `lab`'s modelled clock: how often Adam reads or writes an fp32 array. A fused kernel reads the weight,
# the gradient and two moments and writes three of them; torch's default makes a pass for each operation.
_FUSED_PASSES, _UNFUSED_PASSES = 7, 22
# Only the last batch's upload and gather are not hidden, but each batch costs some launches.
_BATCHES, _SMALLEST_BATCH = 12, 1 << 17


class Updater:
    def __init__(
        self,
        optimizer: Optimizer,
        shard_of: dict[int, Shard],
        settings: ZeroSettings,
        accelerator: Accelerator,
    ) -> None:
        self.optimizer, self._accelerator = optimizer, accelerator
        self._on_host = settings.offload_optimizer and accelerator.device.type != "cpu"
        self.masters: dict[Shard, Tensor] = {}
        for group in optimizer.param_groups:
            shards = [shard_of[id(param)] for param in group["params"]]
            if "param_names" in group:
                group["param_names"] = [shard.name for shard in shards if shard.param.requires_grad]
            group["params"] = [self._make_master(shard) for shard in shards if shard.param.requires_grad]
            for shard in shards:  # a frozen one may have left full-sized initial state behind
                optimizer.state.pop(shard.param, None)
        self._batches = _split(
            [s for s in shard_of.values() if s in self.masters], settings.reduce_bucket_size
        )

    def _make_master(self, shard: Shard) -> Tensor:
        def chunk_as(dtype: torch.dtype) -> Tensor:
            """The chunk in this dtype, where the optimizer runs. It is a copy only if it has to be."""
            on_cpu = self._on_host or self._accelerator.device.type == "cpu"
            if (shard.sharded.is_cpu, shard.dtype) == (on_cpu, dtype):
                return shard.sharded
            return copy_of(shard.sharded, dtype, self._on_host, self._accelerator)

        master = self.masters[shard] = shard.master = chunk_as(torch.float32)
        if shard.dtype != torch.float32:
            shard.rounded = chunk_as(shard.dtype)
        for key, value in self.optimizer.state.pop(shard.param, {}).items():  # Adagrad starts with some
            if _is_per_element(key, value, shard.shape):
                value = shard.padded(value)[shard.index].to(master, copy=True)
            self.optimizer.state[master][key] = value
        return master

    def step(
        self, shards: Sequence[Shard], grad_scale: float, hand_out: Callable[[Sequence[Shard]], None]
    ) -> None:
        """Update the masters of `shards` with `grad_scale` times their gradients, and round them.

        `hand_out` is called with each batch of them as soon as it is done.
        """
        grads = {self.masters[shard]: shard.grad for shard in shards if shard.grad is not None}
        rounded = {master: s.rounded for s, master in self.masters.items() if s.rounded is not None}
        if self._on_host:
            self._accelerator.check_host_access([*grads, *grads.values(), *rounded.values()], write=True)
        if not (self._on_host and type(self.optimizer) is CPUAdam):  # others take their step all at once
            with self._timed(grads):
                self._apply(grads, grad_scale, rounded)
            hand_out(shards)
            return

        batches = [[shard for shard in batch if self.masters[shard] in grads] for batch in self._batches]
        # A hook may still change the weights after the step. Other ranks may have no hook, so the
        # weights are handed out in the same batches.
        if self.optimizer._optimizer_step_post_hooks:
            with self._timed(grads):
                self._apply(grads, grad_scale, rounded)
            for batch in batches:
                hand_out(batch)
            return

        def in_batches(update: Update) -> None:
            for batch in batches:
                masters = [self.masters[shard] for shard in batch]
                with self._timed(masters):
                    update(masters)
                hand_out(batch)

        self.optimizer.step(grads=grads, grad_scale=grad_scale, copies=rounded, in_batches=in_batches)

    @contextmanager
    def _timed(self, masters: Iterable[Tensor]) -> Iterator[None]:
        """Under offload the host does the work, and `lab`'s clock must be told how much that is."""
        fused = isinstance(self.optimizer, CPUAdam) or self.optimizer.defaults.get("fused")
        nbytes = (_FUSED_PASSES if fused else _UNFUSED_PASSES) * sum(master.nbytes for master in masters)
        name = type(self.optimizer).__name__
        with self._accelerator.host_work(name, nbytes) if self._on_host and nbytes else nullcontext():
            yield

    def _apply(self, grads: dict[Tensor, Tensor], grad_scale: float, rounded: dict[Tensor, Tensor]) -> None:
        """This is where gradients are clipped and applied: `grad_scale` holds the clip factor."""
        if isinstance(self.optimizer, CPUAdam):  # its kernel does all of the below in one pass
            self.optimizer.step(grads=grads, grad_scale=grad_scale, copies=rounded)
            return
        in_fp32 = [grad.float() for grad in grads.values()]
        if in_fp32 and grad_scale != 1:
            torch._foreach_mul_(in_fp32, grad_scale)
        for master, grad in zip(grads, in_fp32, strict=True):
            master.grad = grad
        self.optimizer.step()
        for master in grads:
            master.grad = None
        if rounded:
            torch._foreach_copy_(list(rounded.values()), list(rounded))

    def chunked_state(self, shard: Shard) -> dict[str, Tensor]:
        """The optimizer's state that has a value per element of this rank's chunk."""
        master = self.masters[shard]
        state = self.optimizer.state.get(master, {})
        return {key: value for key, value in state.items() if _is_per_element(key, value, master.shape)}


def _split(shards: list[Shard], bucket_size: int) -> list[list[Shard]]:
    """The pipeline's batches. They depend only on the parameters' sizes, so all ranks make the same ones."""
    size = min(bucket_size, max(sum(shard.numel for shard in shards) // _BATCHES, _SMALLEST_BATCH))
    batches: list[list[Shard]] = []
    filled = 0
    for shard in shards:
        if not batches or filled + shard.numel > size:
            batches.append([])
            filled = 0
        batches[-1].append(shard)
        filled += shard.numel
    return batches


def _is_per_element(key: str, value: object, shape: torch.Size) -> bool:
    """True of Adam's moments. The step count is not, although it has the shape of a scalar parameter."""
    return isinstance(value, Tensor) and key != "step" and value.shape == shape


def copy_to_working_weights(shards: Sequence[Shard], accelerator: Accelerator) -> None:
    """With offload, new weights must cross between host and device. Otherwise they are in place already."""
    last_copy = None
    for shard in shards:
        source = shard.weights if shard.rounded is None else shard.rounded
        if source is not shard.sharded:
            last_copy = accelerator.copy_async(shard.sharded, source)
    if last_copy is not None:
        last_copy.wait()
