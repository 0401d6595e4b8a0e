"""The optimizer step on one rank's chunks.

Any element-wise optimizer works unchanged: it is simply handed the fp32 masters of this rank's chunks
in place of the parameters, so its state is sharded, or on the host, without its knowing.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zmoe_lab.device import Accelerator
from zmoe_lab.optim import CPUAdam
from zmoe_lab.zero.shard import Shard, place

# For the modelled clock: how often Adam reads or writes an fp32 array. A fused kernel reads the weight,
# the gradient and two moments and writes three of them; torch's default sweeps once per operation.
_FUSED_SWEEPS, _UNFUSED_SWEEPS = 7, 22


class Updater:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        shard_of: dict[int, Shard],
        offload: bool,
        accelerator: Accelerator,
    ) -> None:
        self.optimizer, self._accelerator = optimizer, accelerator
        self._on_host = offload and accelerator.device.type != "cpu"
        self.masters: dict[Shard, Tensor] = {}
        # The new weights in the working type, next to the master: the piece itself, or its stopover.
        self.outputs: dict[Shard, Tensor] = {}
        for group in optimizer.param_groups:
            shards = [shard_of[id(param)] for param in group["params"]]
            if "param_names" in group:
                group["param_names"] = [shard.name for shard in shards if shard.param.requires_grad]
            group["params"] = [self._adopt(shard) for shard in shards if shard.param.requires_grad]
            for shard in shards:  # a frozen one may have left whole tensors of initial state behind
                optimizer.state.pop(shard.param, None)
        # Which elements the state belongs to. A saved state dict carries this, so that a load can check it.
        spans = sorted({(s.layout.ep_size, s.holders[0], s.pieces, s.index) for s in self.masters})
        optimizer.register_state_dict_post_hook(partial(_sign_state, spans))
        optimizer.register_load_state_dict_pre_hook(partial(_check_state, spans))

    def _adopt(self, shard: Shard) -> Tensor:
        piece, accelerator = shard.piece, self._accelerator
        beside_piece = piece.is_cpu == (self._on_host or accelerator.device.type == "cpu")
        is_fp32 = shard.dtype == torch.float32
        master = (
            piece if is_fp32 and beside_piece else place(piece, torch.float32, self._on_host, accelerator)
        )
        if not is_fp32:
            self.outputs[shard] = (
                piece if beside_piece else place(piece, shard.dtype, self._on_host, accelerator)
            )
        self.masters[shard] = shard.master = master

        for key, value in self.optimizer.state.pop(shard.param, {}).items():  # Adagrad starts with some
            if isinstance(value, Tensor) and key != "step" and value.shape == shard.shape:
                value = shard.padded(value)[shard.index].to(master, copy=True)
            self.optimizer.state[master][key] = value
        return master

    def chunked_state(self, shard: Shard) -> dict[str, Tensor]:
        """The optimizer's state that has a value per element: the moments, but not the step count."""
        master = self.masters[shard]
        return {
            key: value
            for key, value in self.optimizer.state.get(master, {}).items()
            if isinstance(value, Tensor) and key != "step" and value.shape == master.shape
        }

    def step(self, shards: Sequence[Shard], grad_scale: float) -> None:
        """Update these masters from `grad_scale` times the gradients, and round them into the outputs."""
        grads = {self.masters[shard]: shard.grad for shard in shards if shard.grad is not None}
        if not self._on_host:
            self._step(grads, grad_scale)
            return
        self._accelerator.check_host_access([*grads, *grads.values(), *self.outputs.values()], write=True)
        fused = isinstance(self.optimizer, CPUAdam) or self.optimizer.defaults.get("fused")
        nbytes = (_FUSED_SWEEPS if fused else _UNFUSED_SWEEPS) * sum(master.nbytes for master in grads)
        with self._accelerator.host_work(type(self.optimizer).__name__, nbytes):
            self._step(grads, grad_scale)

    def _step(self, grads: dict[Tensor, Tensor], grad_scale: float) -> None:
        copies = {self.masters[shard]: output for shard, output in self.outputs.items()}
        if isinstance(self.optimizer, CPUAdam):  # its kernel does all of the below in one pass
            self.optimizer.step(grads=grads, grad_scale=grad_scale, copies=copies)
            return
        widened = [grad.float() for grad in grads.values()]
        if widened and grad_scale != 1:
            torch._foreach_mul_(widened, grad_scale)
        for master, grad in zip(grads, widened, strict=True):
            master.grad = grad
        self.optimizer.step()
        for master in grads:
            master.grad = None
        if copies:
            torch._foreach_copy_(list(copies.values()), list(copies))

    def deliver(self, shards: Sequence[Shard]) -> None:
        """Bring the new weights to the pieces that live on the other side of the bus."""
        last_copy = None
        for shard in shards:
            output = self.outputs.get(shard, self.masters[shard])
            if output is not shard.piece:
                last_copy = self._accelerator.copy_async(shard.piece, output)
        if last_copy is not None:
            last_copy.wait()


def _sign_state(spans: list[Any], optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    saved["shards"] = spans


def _check_state(spans: list[Any], optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """All holders have chunks of the same size, so torch would take another rank's state without a word."""
    fits = saved.get("shards", spans) == spans
    for group, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for master, number in zip(group["params"], theirs["params"], strict=False):
            values = saved["state"].get(number, {}).values()
            fits &= all(v.shape in ((), master.shape) for v in values if isinstance(v, Tensor))
    if not fits:
        raise ValueError(
            "This optimizer state is not that of this rank's shards. Use engine.save_checkpoint and "
            "engine.load_checkpoint, or load a plain optimizer's state before initialize."
        )
