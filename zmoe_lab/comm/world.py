"""Join the job that this process belongs to, or be a job of one."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zmoe_lab import device as devices
from zmoe_lab.comm import launchers

LOOPBACK = "127.0.0.1"
FOR_EVER = timedelta(days=365)  # gloo has no infinity
# Whether the default server of `TCPStore` can take a socket that is already open. The older server can.
LIBUV_TAKES_SOCKET = torch.__version__ >= "2.9"
_ALONE = "To train each process on its own, set RANK=0 and WORLD_SIZE=1."


def init_distributed(
    dist_backend: str | None = None,
    *,
    device: Any = None,
    timeout: timedelta | float | None = None,
    init_method: str | None = None,
    distributed_port: int | None = None,
    rank: int = -1,
    world_size: int = -1,
    **_: Any,
) -> devices.Accelerator:
    """Select the device and make `torch.distributed` ready, if nobody has yet.

    The arguments are DeepSpeed's, but the device decides the backend. `timeout`, a timedelta or seconds,
    is how long a collective may wait, on every group. `rank` and `world_size` replace the launcher's.
    """
    patience = _as_timedelta(timeout)
    place = launchers.place()
    if place.local_rank is not None:
        os.environ["LOCAL_RANK"] = str(place.local_rank)  # it chooses the GPU, so it is set first
    accelerator = devices.select(device)
    if not dist.is_initialized():
        place = place._replace(
            rank=rank if rank >= 0 else place.rank, size=world_size if world_size >= 0 else place.size
        )
        _join(accelerator.backend, place, patience, init_method, distributed_port)
    elif patience is not None:
        for group in dist.distributed_c10d._world.pg_map:
            group.set_timeout(patience)
    return accelerator


def _as_timedelta(timeout: object) -> timedelta | None:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is None:
        return None
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise ValueError(f"`timeout` must be a positive timedelta or number of seconds, not {timeout!r}.")
    return timedelta(seconds=min(seconds, FOR_EVER.total_seconds()))


def _join(
    backend: str, place: launchers.Place, timeout: timedelta | None, method: str | None, port: int | None
) -> None:
    """A process that was started as one of several joins them, or raises. It never goes on alone."""
    if (place.rank, place.size) == (0, 1):
        listen_on_loopback()
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        return
    if place.rank is None or place.size is None or place.rank >= place.size:
        stated = ["not given" if number is None else number for number in (place.rank, place.size)]
        raise RuntimeError(
            f"This process cannot tell its place in its job: its rank is {stated[0]}, and the number of "
            f"ranks is {stated[1]}. Start it with torchrun, or set both RANK (from 0) and WORLD_SIZE. "
            f"{_ALONE}"
        )
    on_one_host = place.local_size == place.size
    if on_one_host:
        listen_on_loopback()
    store = None
    if method in (None, "env://"):
        host, port = _address_of_rank_0(place, port)
        os.environ.update(RANK=str(place.rank), WORLD_SIZE=str(place.size), MASTER_PORT=str(port))
        opens_store = place.rank == 0 and not dist.is_torchelastic_launched()
        if opens_store and on_one_host and host in (LOOPBACK, "localhost"):
            # torch's own store would listen on every interface. It reuses this one, which is on loopback.
            listener = socket.create_server((LOOPBACK, port), backlog=place.size + 8).detach()
            store = dist.TCPStore(
                LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener,
                use_libuv=LIBUV_TAKES_SOCKET,
            )  # fmt: skip
    dist.init_process_group(backend, method, timeout, place.size, place.rank)
    del store  # the group keeps it open from here on


def _address_of_rank_0(place: launchers.Place, port: int | None) -> tuple[str, int]:
    host, port = os.environ.get("MASTER_ADDR"), int(os.environ.get("MASTER_PORT") or port or 0)
    if not host or not port:
        raise RuntimeError(
            f"This process is rank {place.rank} of {place.size}, but does not know where to meet the others. "
            "Set MASTER_ADDR to the host of rank 0 (127.0.0.1 if all are on one host) and MASTER_PORT to a "
            f"free port there, for every rank. {_ALONE}"
        )
    return host, port


def listen_on_loopback() -> None:
    """Keep gloo off the network, unless the user chose an interface."""
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    if names:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", names[0])


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads that are started inside do not preempt a running thread when they wake up.

    gloo's network thread otherwise preempts the thread that holds the lock it needs, and then spins for a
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
    """This process's rank. The launcher tells it before the job is joined, as building a model needs it."""
    return dist.get_rank() if dist.is_initialized() else launchers.place().rank or 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else launchers.place().size or 1


def timeout() -> timedelta | None:
    """How long the job's collectives may wait, whoever joined it. torch's new groups do not inherit it."""
    world: Any = dist.group.WORLD
    options = (getattr(world._get_backend(kind), "options", None) for kind in world._device_types)
    return next((one._timeout for one in options if one is not None), None)
