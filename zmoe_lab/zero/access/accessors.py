"""Read and write a parameter, its gradient and its optimizer state, wherever ZeRO keeps them.

"Full" is the whole tensor in the parameter's shape. "Local" is this rank's flat chunk, padded with zeros
to the same length on every rank. A getter returns an fp32 copy on the engine's device. Only the local
getters and `safe_get_shape` may be called by one rank alone.
"""

import torch
from torch import Tensor

from zmoe_lab.comm import collectives, control, world
from zmoe_lab.events import GradientEdited, WeightsEdited
from zmoe_lab.zero.access.foreign import refuse_foreign
from zmoe_lab.zero.core.all_gather import gather_copy
from zmoe_lab.zero.core.shard import Shard
from zmoe_lab.zero.model import ShardedModel, owner_of

__all__ = [
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_get_local_fp32_param",
    "safe_get_local_grad",
    "safe_get_local_optimizer_state",
    "safe_get_shape",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "safe_set_local_fp32_param",
    "safe_set_local_grad",
    "safe_set_local_optimizer_state",
]


def safe_get_shape(param: Tensor) -> torch.Size:
    """The parameter's true shape, even while ZeRO-3 has released it."""
    refuse_foreign(param)
    model = owner_of(param)
    return param.shape if model is None else model.shard_of[id(param)].shape


def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    """The master weights, or the working weights of a parameter that is not trained."""
    return _view(param, full=True).get_weights()


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Set the master weights and every working copy."""
    _view(param, full=True).set_weights(value)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """The mean gradient over ranks and micro-batches, unclipped and free of the loss scale.

    Valid between `backward` and `step`. None for a parameter that is not trained. Where stages 0 and 1
    have sent nothing yet, as inside `no_sync`, it is this rank's own gradient, as in DeepSpeed.
    """
    return _view(param, full=True).get_grad()


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    """Replace the gradient, between `backward` and `step`. The norm and clipping see the new one."""
    _view(param, full=True).set_grad(value)


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    """One entry of the optimizer's state, such as "exp_avg". Valid after the first optimizer step."""
    return _view(param, full=True).get_state(optim_state_key)


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _view(param, full=True).set_state(optim_state_key, value)


def safe_get_local_fp32_param(param: Tensor) -> Tensor:
    return _view(param, full=False).get_weights()


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    _view(param, full=False).set_weights(value)


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    return _view(param, full=False).get_grad()


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    _view(param, full=False).set_grad(value)


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    return _view(param, full=False).get_state(optim_state_key)


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _view(param, full=False).set_state(optim_state_key, value)


def _view(param: Tensor, full: bool) -> "_Sharded | _Plain":
    if not isinstance(param, Tensor):
        raise TypeError(f"The accessors take one of the model's parameters, not a {type(param).__name__}.")
    refuse_foreign(param)
    model = owner_of(param)
    return _Plain(param, full) if model is None else _Sharded(model, model.shard_of[id(param)], full)


class _Sharded:
    def __init__(self, model: ShardedModel, shard: Shard, full: bool) -> None:
        self._model, self._shard, self._full = model, shard, full
        model.wait_for_copies()

    def get_weights(self) -> Tensor:
        self._model.absorb_edits([self._shard])
        return self._read(self._shard.weights, "weights")

    def set_weights(self, value: Tensor) -> None:
        self._model.absorb_edits([self._shard])  # or an earlier `param.data = other` would hide this write
        self._shard.write(self._chunk_of(value, "weights"))
        self._model.publish_edits([self._shard])

    def get_grad(self) -> Tensor | None:
        if not self._is_trained():
            return None
        if (own := self._unreduced()) is not None:
            return self._shard.unpadded(own.float().contiguous()) * (world.size() / self._model.loss_scale)
        return self._read(self._grad(), "gradient").div_(self._model.loss_scale)

    def set_grad(self, value: Tensor) -> None:
        shard, scale = self._shard, self._model.loss_scale
        if not self._is_trained():
            raise ValueError(f"{shard.name} is not trained, so it has no gradient.")
        if (own := self._unreduced()) is not None:
            _check(value, shard.shape, f"the gradient of {shard.name}")
            own.copy_(shard.padded(value.detach().float()) * (scale / world.size()))
        else:
            self._grad().copy_(self._chunk_of(value, "gradient") * scale)
        self._model.listeners.emit(GradientEdited(shard.name))

    def _is_trained(self) -> bool:
        shard = self._shard
        return shard.master is not None and (shard.param.requires_grad or shard in self._model.with_gradient)

    def _unreduced(self) -> Tensor | None:
        return self._model.reducer.unreduced(self._shard) if self._full else None

    def get_state(self, key: str) -> Tensor:
        return self._read(self._state(key), key)

    def set_state(self, key: str, value: Tensor) -> None:
        self._state(key).copy_(self._chunk_of(value, key))
        self._model.listeners.emit(WeightsEdited(self._shard.name))

    def _grad(self) -> Tensor:
        reducer, name = self._model.reducer, self._shard.name
        if self._shard.grad is None or not reducer.is_reduced:
            raise RuntimeError(
                f"{name} has no reduced gradient just now. It has one after engine.backward(loss) and before "
                "engine.step(); at stages 0 and 1, only if engine.is_gradient_accumulation_boundary()."
            )
        return self._shard.grad

    def _state(self, key: str) -> Tensor:
        updater, shard = self._model.updater, self._shard
        if updater is None or shard.master is None:
            raise ValueError(f"{shard.name} is not trained, so it has no optimizer state.")
        state = updater.chunked_state(shard)
        if key in state:
            return state[key]
        if not state:
            raise RuntimeError(
                f"The optimizer has no {key!r} for {shard.name}. It makes its state in the first "
                "engine.step() that updates the weights."
            )
        raise ValueError(
            f"The optimizer keeps {sorted(state)} for each element of {shard.name}, not {key!r}."
        )

    def _read(self, chunk: Tensor, what: str) -> Tensor:
        accelerator = self._model.accelerator
        if not self._full:
            return chunk.to(accelerator.device, torch.float32, copy=True)
        if self._shard.num_chunks > 1:
            self._assert_together(f"reads the {what}")
        with accelerator.label(f"read {self._shard.name}"):
            return gather_copy(self._shard, chunk, accelerator).float()

    def _chunk_of(self, value: Tensor, what: str) -> Tensor:
        shard, accelerator = self._shard, self._model.accelerator
        _check(
            value,
            shard.shape if self._full else torch.Size([shard.chunk_size]),
            f"the {what} of {shard.name}",
        )
        self._assert_together(f"sets the {what}")
        chunk = torch.zeros(shard.chunk_size, dtype=shard.weights.dtype, device=accelerator.device)
        first, length = shard.start if self._full else 0, shard.stop - shard.start
        chunk[:length].copy_(value.detach().reshape(-1)[first : first + length])
        if shard.copies > 1:  # at stage 0, ranks that were given different values would drift apart
            with accelerator.label(f"set {shard.name}"):
                collectives.broadcast(chunk, shard.group)
        return chunk

    def _assert_together(self, action: str) -> None:
        if self._shard.layout.ep_size == 1:  # an expert concerns only the ranks that have it
            control.assert_ranks_agree(f"{action} of {self._shard.name}, which all ranks must do together")


class _Plain:
    """A parameter that no engine has taken over. Its one chunk is all of it."""

    def __init__(self, param: Tensor, full: bool) -> None:
        self._param, self._shape = param, param.shape if full else torch.Size([param.numel()])

    def get_weights(self) -> Tensor:
        return self._param.detach().to(torch.float32, copy=True).reshape(self._shape)

    def set_weights(self, value: Tensor) -> None:
        self._param.detach().copy_(self._shaped(value, "the parameter"))

    def get_grad(self) -> Tensor | None:
        if not self._param.requires_grad:
            return None
        if self._param.grad is None:
            raise RuntimeError("This parameter has no gradient: it has one from backward until zero_grad.")
        return self._param.grad.to_dense().to(torch.float32, copy=True).reshape(self._shape)

    def set_grad(self, value: Tensor) -> None:
        param = self._param
        param.grad = self._shaped(value, "the gradient").to(param.device, param.dtype, copy=True)

    def get_state(self, key: str) -> Tensor:
        raise ValueError(f"No engine knows this parameter's optimizer. Use optimizer.state[param][{key!r}].")

    def set_state(self, key: str, value: Tensor) -> None:
        self.get_state(key)

    def _shaped(self, value: Tensor, what: str) -> Tensor:
        _check(value, self._shape, what)
        return value.detach().reshape(self._param.shape)


def _check(value: Tensor, shape: torch.Size, what: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"The value for {what} must be a tensor, not a {type(value).__name__}.")
    if value.shape != shape:
        raise ValueError(f"The value for {what} needs the shape {tuple(shape)}, not {tuple(value.shape)}.")
