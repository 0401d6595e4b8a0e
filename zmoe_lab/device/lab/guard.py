"""Hands torch the device guard of `csrc/guard/`, whose first comment says what a guard is.

A C++ object begins with the address of its table of virtual methods. We copy the table of one of torch's own
objects and replace some entries, whose order we read from the header that torch ships. That rests on
the C++ ABI of Linux and macOS. A mismatch would crash rather than raise, so `survives` tries it first.
"""

import ctypes
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import UntypedStorage

compiled: Any
try:
    from zmoe_lab.device.lab import _guard as compiled  # type: ignore[attr-defined, no-redef]
except ImportError:  # the package was installed with no C compiler
    compiled = None

CPU, CUDA, PRIVATE_USE_1 = 0, 1, 20  # c10::DeviceType
TRIAL_SECONDS = 120

# Each method of torch's, and the function of guard.c that takes its place.
GUARD_METHODS = {
    "type": "type",
    "deviceCount": "device_count",
    "getDevice": "get_device",
    "setDevice": "set_device",
    "uncheckedSetDevice": "set_device",
    "exchangeDevice": "exchange_device",
    "getStream": "get_stream",
    "getDefaultStream": "get_default_stream",
    "getNewStream": "get_default_stream",
    "getStreamFromGlobalPool": "get_default_stream",
    "exchangeStream": "exchange_stream",
    "record": "record_event",
    "block": "await_event",
    "destroyEvent": "destroy_event",
    "queryEvent": "true",
}
HOOKS_METHODS = {
    "isBuilt": "true",
    "isAvailable": "true",
    "hasPrimaryContext": "true",
    "init": "nothing",
    "deviceCount": "device_count",
    "getCurrentDevice": "get_index",
    "setCurrentDevice": "exchange_index",
    "exchangeDevice": "exchange_index",
    "maybeExchangeDevice": "exchange_index",
    "getPinnedMemoryAllocator": "pinned_allocator",
}
_GUARD_HEADERS = ["c10/core/impl/DeviceGuardImplInterface.h"]
_HOOKS_HEADERS = ["ATen/detail/AcceleratorHooksInterface.h", "ATen/detail/CUDAHooksInterface.h"]

# The linker's names for the things of torch's that are used here.
_GUARD_REGISTRY = "_ZN3c104impl26device_guard_impl_registryE"
_GENERATOR_DEVICE = "_ZNK3c1013GeneratorImpl6deviceEv"
_GET_CPU_ALLOCATOR = "_ZN3c1022GetDefaultCPUAllocatorEv"
_GET_CUDA_HOOKS = "_ZN2at6detail12getCUDAHooksEv"

_alive: list[object] = []  # torch keeps bare pointers to these
_pinned_allocator = c_void_p()


def install_guard(device_type: int, device_count: int) -> None:
    """Make ours the guard of this device type."""
    registry = _guard_registry()
    allocator = compiled.ffi.cast("void *", ctypes.addressof(_pinned_allocator))
    compiled.lib.zmoe_guard_setup(device_type, device_count, allocator)
    guard = c_void_p(_table_like(registry[CPU], _GUARD_HEADERS, _addresses(GUARD_METHODS)))
    _alive.append(guard)
    registry[device_type] = ctypes.addressof(guard)


def install_guard_without_compiler() -> None:
    """A guard for `lab` alone, which has one device and one stream, made of functions that torch has already.

    It is the CPU's guard, but for the answers that name the device. A generator's `device()` returns a field
    of its object, so ours is filled with `lab:0` from end to end. And torch's fake guard returns the default
    stream of whichever device it is asked about.
    """
    registry = _guard_registry()
    get_device = ctypes.cast(_library("c10")[_GENERATOR_DEVICE], c_void_p).value or 0
    replaced = dict.fromkeys(("type", "getDevice", "exchangeDevice"), get_device)
    replaced["getStream"] = _method_of(_fake_guard(), "getStream")
    table = c_void_p(_table_like(registry[CPU], _GUARD_HEADERS, replaced))
    guard = ctypes.create_string_buffer(bytes(table) + bytes([PRIVATE_USE_1, 0]) * 256)
    _alive.append(guard)
    registry[PRIVATE_USE_1] = ctypes.addressof(guard)


def _fake_guard() -> int:
    """torch hands it out only in place of a CUDA guard that counts no devices, so show it one briefly."""
    registry = _guard_registry()
    returns_zero = _method_of(registry[CPU], "isStreamCapturing")
    empty = c_void_p(_table_like(registry[CPU], _GUARD_HEADERS, {"deviceCount": returns_zero}))
    real, registry[CUDA] = registry[CUDA], ctypes.addressof(empty)
    try:
        torch._C._ensureCUDADeviceGuardSet()
        return int(registry[CUDA])
    finally:
        registry[CUDA] = real


def _method_of(guard: int, name: str) -> int:
    table = ctypes.cast(c_void_p.from_address(guard), ctypes.POINTER(c_void_p))
    return int(table[_virtual_methods(_GUARD_HEADERS).index(name)])


def install_cuda_hooks() -> None:
    """Make torch's C++ believe that it was built with CUDA, and give it an allocator for pinned memory."""
    # The host's allocator has no state, so a second object with the same table works just as well.
    _pinned_allocator.value = c_void_p.from_address(_call("c10", _GET_CPU_ALLOCATOR)).value
    hooks = _call("torch_cpu", _GET_CUDA_HOOKS)
    c_void_p.from_address(hooks).value = _table_like(hooks, _HOOKS_HEADERS, _addresses(HOOKS_METHODS))


def was_allocated_pinned(storage: UntypedStorage) -> bool:
    """A storage keeps the address of its allocator among its first fields."""
    fields = (c_void_p * 11).from_address(storage._cdata)
    return bool(_pinned_allocator) and ctypes.addressof(_pinned_allocator) in fields


def survives(trial: Callable[[], object]) -> bool:
    """Whether a copy of this process gets through `trial` alive. An exception is no crash, so it counts."""
    read, write = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # that this process has threads
        child = os.fork()
    if child == 0:
        try:
            import faulthandler
            import resource

            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(TRIAL_SECONDS)
            warnings.showwarning = lambda *args, **kwargs: None
            # After a fork torch makes its thread pool anew, and crashes if two threads do so at once.
            torch.set_num_threads(1)
            with suppress(BaseException):
                trial()
            os.write(write, b"alive")
        finally:
            os._exit(0)
    os.close(write)
    with open(read, "rb") as answer:
        alive = bool(answer.read())
    with suppress(ChildProcessError):  # the program has told the system to forget its children
        os.waitpid(child, 0)
    return alive


def _path_of(library: str) -> Path:
    """conda keeps torch's libraries and headers outside the Python package, and links to the libraries."""
    suffix = "dylib" if sys.platform == "darwin" else "so"
    return (Path(torch.__file__).parent / "lib" / f"lib{library}.{suffix}").resolve()


def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_path_of(name)))


def _guard_registry() -> Any:
    """torch's array of the address of each device type's guard."""
    return (c_void_p * (PRIVATE_USE_1 + 1)).in_dll(_library("c10"), _GUARD_REGISTRY)


def _call(library: str, symbol: str) -> int:
    function = _library(library)[symbol]
    function.restype = c_void_p
    return int(function())


def _addresses(methods: dict[str, str]) -> dict[str, int]:
    ffi = compiled.ffi
    return {
        method: int(ffi.cast("uintptr_t", ffi.addressof(compiled.lib, f"zmoe_{function}")))
        for method, function in methods.items()
    }


def _virtual_methods(headers: list[str]) -> list[str]:
    """The names in a class's table, from its base class's header and then its own."""
    names: list[str] = []
    for header in headers:
        text = (_path_of("c10").parents[1] / "include" / header).read_text(encoding="utf-8")
        text = re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)
        for name in re.findall(r"\bvirtual\b[^(]*?(~?\w+)\(", text):
            names += [name] * (2 if name.startswith("~") else 1)  # a destructor takes two entries
    return names


def _table_like(original: int, headers: list[str], replaced: dict[str, int]) -> int:
    """A copy of the table of the object at `original`, with some methods replaced."""
    names = _virtual_methods(headers)
    before = 2  # entries that describe the class lie ahead of the address that an object holds
    offset = before * ctypes.sizeof(c_void_p)
    kind = c_void_p * (before + len(names))
    table = kind.from_buffer_copy(kind.from_address((c_void_p.from_address(original).value or 0) - offset))
    for name, address in replaced.items():
        table[before + names.index(name)] = address
    _alive.append(table)
    return ctypes.addressof(table) + offset
