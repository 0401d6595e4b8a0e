"""Join the job that this process belongs to, or be a job of one."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from zmoe_lab import device as devices


def init_distributed(dist_backend: str | None = None, *, device: Any = None, **_: Any) -> devices.Accelerator:
    """Select the device and make `torch.distributed` ready, if nobody has yet.

    DeepSpeed's arguments are accepted, but the device decides the backend and the launcher the rest.
    """
    accelerator = devices.select(device)
    if dist.is_initialized():
        return accelerator
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:  # set by torchrun and its kin
        if os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE"):
            listen_on_loopback()
        dist.init_process_group(accelerator.backend)
    else:
        listen_on_loopback()
        dist.init_process_group(accelerator.backend, store=dist.HashStore(), rank=0, world_size=1)
    return accelerator


def listen_on_loopback() -> None:
    """Keep gloo off the network, unless the user chose an interface."""
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    if names:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", names[0])


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads started inside do not interrupt a running thread when they wake.

    gloo's network thread otherwise evicts the thread that holds the lock it needs, and then spins for a
    whole time slice. With every core busy, that made small collectives twice as slow.
    """
    adjustable = hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER  # Linux only
    try:
        if adjustable:
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # new threads inherit it
        yield
    finally:
        if adjustable:
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def rank() -> int:
    """This process's rank. Under torchrun it is known before the job is joined, as a model needs it."""
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
