"""This process's place in its job, as torchrun, mpirun or srun states it in the environment."""

import os
from typing import NamedTuple


class Place(NamedTuple):
    """None stands for what the launcher did not say."""

    rank: int | None
    size: int | None
    local_rank: int | None  # the same two numbers among the processes of this host
    local_size: int | None


_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")  # `launch` and `deepspeed` set these too
# mpirun comes before srun, because inside a Slurm job it starts its helpers with srun.
_MPIRUN = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),  # Open MPI
    tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),  # MVAPICH
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers the batch script and salloc's shell from here up


def place() -> Place:
    """torchrun's variables come first, as it may itself run under srun.

    The other launchers fill in what those leave open, if they speak of the same job.
    """
    pmix = Place(_number("PMIX_RANK"), None, None, None)  # any other MPI launcher, which says no more
    found = _stated(_read(_TORCHRUN)) + (_stated(*map(_read, _MPIRUN), _srun()) or _stated(pmix))
    if all(one.rank is None and one.size == 1 for one in found):
        return Place(0, 1, None, None)  # no launcher started this process
    known = found[0]
    for other in found[1:]:
        if _agree(known.rank, other.rank) and _agree(known.size, other.size):
            known = Place(*(new if old is None else old for old, new in zip(known, other, strict=True)))
    return known


def _stated(*places: Place | None) -> list[Place]:
    return [one for one in places if one is not None and (one.rank, one.size) != (None, None)]


def _agree(one: int | None, other: int | None) -> bool:
    return one is None or other is None or one == other


def _srun() -> Place | None:
    """A batch script or salloc's shell sees the job's number of tasks too, but is one plain process."""
    rank = _number("SLURM_PROCID")
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID", "")
    size = _number("SLURM_STEP_NUM_TASKS")
    in_step = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP if step else size is not None
    if rank is None or not (in_step or rank > 0):
        return None
    size = size or _number("SLURM_NTASKS")
    local_size = size if _number("SLURM_STEP_NUM_NODES") == 1 else None
    return Place(rank, size, _number("SLURM_LOCALID"), local_size)


def _read(names: tuple[str, ...]) -> Place:
    return Place(*map(_number, names))


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text in ("", "-1"):  # many scripts write -1 for "not distributed"
        return None
    if not text.isdecimal():
        raise ValueError(
            f"The environment variable {name} is {text!r}. Set it to a whole number, or unset it."
        )
    return int(text)
