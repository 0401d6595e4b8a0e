"""Running an operator on `lab`: the host's kernel does the work, on aliases of the arguments."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from zmoe_lab.device.lab import rules
from zmoe_lab.device.lab.flights import flights
from zmoe_lab.device.lab.machine import machine
from zmoe_lab.device.lab.memory import account, adopt, host_alias, rebind

aten = torch.ops.aten
HOST = torch.device("cpu")
HOST_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
HALF = (torch.bfloat16, torch.float16)


@cache
def overload(name: str) -> Any:
    packet, _, variant = name.partition(".")
    return getattr(getattr(aten, packet), variant or "default")


def run_view(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """An operator that touches only sizes and strides can take device tensors as they are."""
    return overload(name)._handle.redispatch_boxed(HOST_KEY, *args, **kwargs)


class OpInfo:
    """What an operator's schema and the rules say about it, worked out on first use."""

    def __init__(self, name: str) -> None:
        self.op = overload(name)
        self.name = name.partition(".")[0]
        arguments = self.op._schema.arguments
        # An argument's place: torch passes keyword-only ones by name and the rest by position.
        places = [argument.name if argument.kwarg_only else i for i, argument in enumerate(arguments)]
        pairs = list(zip(places, arguments, strict=True))
        self.written = [place for place, argument in pairs if argument.is_write]
        self.host_allowed = [p for p, a in pairs if a.name == rules.HOST_ARGUMENTS.get(self.name)]
        self.tensor_places = {place for place, argument in pairs if "Tensor" in str(argument.type)}
        self.returns_arguments = any(r.alias_info is not None for r in self.op._schema.returns)
        self.waits = rules.WAITS.get(self.name)
        self.flops = rules.FLOPS.get(self.name)


info_for = cache(OpInfo)


class Operands:
    """The arguments of one call, as the host's kernel needs them."""

    __slots__ = ("has_number", "info", "reads", "stray", "writes", "written")

    def __init__(self, info: OpInfo) -> None:
        self.info = info
        self.reads: list[Tensor] = []
        self.writes: list[Tensor] = []
        self.written: list[Tensor] = []  # the device tensors behind `writes`
        self.stray: Tensor | None = None  # a tensor that breaks the placement rule
        self.has_number = False

    def convert(self, place: int | str, value: Any) -> Any:
        info = self.info
        if place not in info.tensor_places:
            return HOST if type(value) is torch.device else value
        if isinstance(value, Tensor):
            if value.is_cpu:
                # As on CUDA, a host scalar may be read. Nothing else on the host may take part.
                if (value.dim() and place not in info.host_allowed) or place in info.written:
                    self.stray = value
                return value
            alias = host_alias(value)
            if place in info.written:
                self.writes.append(alias)
                self.written.append(value)
            else:
                self.reads.append(alias)
            return alias
        if isinstance(value, list | tuple):
            return [self.convert(place, item) for item in value]
        self.has_number |= value is not None  # the 2 of `x * 2` reaches us as a Python number
        return value


def run(name: str, /, *args: Any, **kwargs: Any) -> Any:
    info = info_for(name)
    operands = Operands(info)
    convert = operands.convert
    host_args = [convert(place, value) for place, value in enumerate(args)]
    host_kwargs = {place: convert(place, value) for place, value in kwargs.items()} if kwargs else kwargs
    if operands.stray is not None:
        if info.name.startswith("_foreach_"):  # such a list may mix devices, so take it item by item
            return run_view(name, *args, **kwargs)
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, lab:0 and cpu! "
            f"({info.name} got a host tensor of shape {tuple(operands.stray.shape)})"
        )
    if flights.on_device and machine.checking and info.name != "is_set_to":
        flights.check_device(info.name, operands.reads, operands.writes)
    if info.waits is not None and info.waits(args, kwargs) and not rules.cuda_avoids_wait():
        machine.drain(rules.WAIT_NAMES.get(info.name, info.name))

    try:
        if operands.has_number:  # only torch's Python binding knows how to promote it
            result = info.op.overloadpacket(*host_args, **host_kwargs)
        else:
            result = info.op._handle.redispatch_boxed(HOST_KEY, *host_args, **host_kwargs)
    except RuntimeError as error:
        if "DefaultCPUAllocator" in str(error):
            raise torch.OutOfMemoryError(f"lab out of memory: the host has none left ({error})") from None
        raise

    for tensor, alias in zip(operands.written, operands.writes, strict=True):
        if tensor.shape != alias.shape or tensor.stride() != alias.stride() or alias.is_conj():
            _follow(tensor, alias)
    if info.returns_arguments:
        made: list[Tensor] = []
        originals = [kwargs[place] if isinstance(place, str) else args[place] for place in info.written]
        outcome = tuple(originals) if isinstance(result, tuple) else originals[0]
    else:
        outcome = _adopt_all(result, made := [])
    if info.name not in rules.NO_KERNEL:
        _charge_time(info, operands, made, host_args, result)
    return outcome


def _adopt_all(result: Any, made: list[Tensor]) -> Any:
    if isinstance(result, Tensor):
        made.append(result)
        return adopt(result)
    if isinstance(result, list | tuple):
        return type(result)([_adopt_all(item, made) for item in result])
    return result


def _follow(tensor: Tensor, alias: Tensor) -> None:
    """The kernel resized an argument, as it may an `out=`: do the same to the device tensor."""
    storage, host = tensor.untyped_storage(), alias.untyped_storage()
    if host.nbytes() != storage.nbytes():
        rebind(storage, host)
        account.charge(storage, host.nbytes())
    geometry = alias.storage_offset(), alias.shape, alias.stride()
    run_view("set_.source_Storage_storage_offset", tensor, storage, *geometry)
    torch._C._set_conj(tensor, alias.is_conj())


def _charge_time(info: OpInfo, operands: Operands, made: list[Tensor], args: list[Any], result: Any) -> None:
    tensors = operands.writes + operands.reads + made
    nbytes = 0
    for tensor in tensors:
        nbytes += tensor.nbytes
    if info.name in rules.PARTIAL and tensors:
        nbytes = 2 * (nbytes - tensors[0].nbytes)
    if info.flops is None:
        machine.kernel(info.name, nbytes)
    else:
        machine.kernel(info.name, nbytes, info.flops(args, result), tensors[0].dtype in HALF)
