"""A process that mpirun or srun started joins its job or refuses. It never trains alone."""

import os
import shutil
import socket
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from zmoe_lab.comm import control, groups, launchers, world


def variables(text):
    return dict(pair.split("=") for pair in text.split())


OPEN_MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_RANK=2"
SBATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0"
SRUN = f"{SBATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=2 SLURM_LOCALID=1"

PLACES = {
    "nothing": ("", (0, 1, None)),
    "Open MPI": (OPEN_MPI, (2, 4, 1)),
    "MPICH": ("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=1", (2, 4, 1)),
    "MVAPICH": ("MV2_COMM_WORLD_RANK=2 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1", (2, 4, 1)),
    "srun": (SRUN, (2, 4, 1)),
    "srun's first task": (f"{SBATCH} SLURM_STEPID=3", (0, 4, 0)),
    "srun --mpi=pmi2": (f"{SRUN} PMI_RANK=2 PMI_SIZE=4", (2, 4, 1)),
    "srun -n1 in a larger job": (f"{SBATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1", (0, 1, 0)),
    "a batch script": (SBATCH, (0, 1, None)),
    "salloc's shell": (f"{SBATCH} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=4", (0, 1, None)),
    "mpirun in a Slurm job": (f"{SRUN} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 {OPEN_MPI}", (2, 4, 1)),
    "torchrun under srun": (f"{SRUN} RANK=5 WORLD_SIZE=8 LOCAL_RANK=0", (5, 8, 0)),
    "a wrapper sets some": (f"{SRUN} WORLD_SIZE=4", (2, 4, 1)),
    "alone on purpose": (f"{SRUN} RANK=0 WORLD_SIZE=1", (0, 1, None)),
    "a world of one": ("WORLD_SIZE=1 RANK= LOCAL_RANK=-1", (0, 1, None)),
}


@pytest.fixture
def environment():
    """Sets variables in a process that has joined no job."""
    with (
        mock.patch.dict(os.environ, clear=True),
        mock.patch.object(dist, "is_initialized", return_value=False),
    ):
        yield lambda text: os.environ.update(variables(text))


@pytest.mark.parametrize("name", PLACES)
def test_the_place_is_known_before_the_job_is_joined(environment, name):
    text, expected = PLACES[name]
    environment(text)
    assert (world.rank(), world.size(), launchers.place().local_rank) == expected


def test_an_moe_layer_built_before_joining_holds_its_own_experts(environment):
    environment(SRUN)
    assert list(zl.MoE(4, torch.nn.Linear(4, 4), num_experts=8, ep_size=4).experts.indices) == [4, 5]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (OPEN_MPI, "rank 2 of 4.*Set MASTER_ADDR"),
        (f"{SRUN} MASTER_ADDR=127.0.0.1", "rank 2 of 4.*MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2", "rank 0 of 2.*Set MASTER_ADDR"),
        ("WORLD_SIZE=2", "its rank is not given"),
        ("RANK=1", "number of ranks is not given"),
        ("PMIX_RANK=0", "number of ranks is not given"),
        ("RANK=2 WORLD_SIZE=2", "its rank is 2, and the number of ranks is 2"),
        (f"{OPEN_MPI} WORLD_SIZE=1", "its rank is not given"),
        ("RANK=$SLURM_PROCID", "RANK is '.SLURM_PROCID'. Set it to a whole number"),
    ],
)
def test_what_cannot_join_refuses_with_the_remedy(environment, monkeypatch, text, words):
    environment(text)
    monkeypatch.setattr(zl.device, "_selected", None)  # put back afterwards
    with pytest.raises((RuntimeError, ValueError), match=words):
        zl.initialize(model=torch.nn.Linear(2, 2), config={}, device="cpu")


def test_launch_works_inside_a_task_of_srun(monkeypatch):
    for name, value in variables(SRUN).items():
        monkeypatch.setenv(name, value)

    def place():
        engine = zl.initialize(model=torch.nn.Linear(2, 2), config={})[0]
        return engine.global_rank, engine.world_size, engine.local_rank

    assert list(zl.launch(place, ranks=2, device="cpu")) == [(0, 2, 0), (1, 2, 1)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def timeouts_of_an_engine():
    layer = zl.MoE(4, torch.nn.Linear(4, 4), num_experts=2, ep_size=2)
    config = {"optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 2}}
    engine = zl.initialize(model=layer, config=config)[0]
    engine.backward(engine(torch.ones(8, 4, device=engine.device))[0].sum())
    engine.step()
    handles = [group.handle for group in groups._made[dist.group.WORLD].values()]
    assert len(handles) >= 3
    return {group._get_backend(group._device_types[0]).options._timeout.total_seconds() for group in handles}


def join_as_mpirun_would(port, join):
    """`launch` only lends its processes here: they leave its job, and get mpirun's environment."""
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    os.environ.clear()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), PMI_SIZE="2", MPI_LOCALNRANKS="2")
    os.environ.update(PMI_RANK=str(rank), MPI_LOCALRANKID=str(rank))
    join(rank)
    timeouts = timeouts_of_an_engine()
    hosts = {one.laddr.ip for one in psutil.Process().net_connections() if one.status == "LISTEN"}
    return dist.get_rank(), dist.get_world_size(), os.environ["LOCAL_RANK"], timeouts, hosts


@pytest.mark.parametrize("how", ["environment", "arguments", "torch"])
def test_ranks_join_on_loopback_and_the_timeout_reaches_every_group(tmp_path, how):
    def join(rank):
        hours = {"timeout": timedelta(hours=2)}
        named = {"init_method": (tmp_path / "store").as_uri(), "rank": rank, "world_size": 2, **hours}
        if how == "environment":
            zl.init_distributed(**hours)
        elif how == "arguments":
            del os.environ["PMI_RANK"], os.environ["PMI_SIZE"]
            os.environ.update(LOCAL_RANK=str(rank))
            world.listen_on_loopback()
            zl.init_distributed(**named)
        else:
            world.listen_on_loopback()
            dist.init_process_group("gloo", **named)

    run = zl.launch(join_as_mpirun_would, free_port(), join, ranks=2, device="cpu")
    assert list(run) == [(rank, 2, str(rank), {7200}, {"127.0.0.1"}) for rank in range(2)]


def test_the_timeout_of_launch_reaches_every_group_and_can_be_changed():
    def run():
        first = timeouts_of_an_engine()
        zl.init_distributed(timeout=9000)
        return first, timeouts_of_an_engine()

    # The groups wait 10 s longer than `launch` does, so that its report on a hang comes first.
    assert zl.launch(run, ranks=2, device="lab", timeout=7200)[0] == ({7210}, {9000})


def test_a_timeout_that_is_set_late_ends_a_wait():
    def run():
        control.assert_ranks_agree("makes the group")
        zl.init_distributed(timeout=0.25)
        if dist.get_rank() == 0:
            control.assert_ranks_agree("waits for a rank that has returned")

    with pytest.raises(zl.RankError, match="Timed out waiting 250ms"):
        zl.launch(run, ranks=2, device="cpu")


SCRIPT = """
import torch, zmoe_lab as zl
layer = zl.MoE(4, torch.nn.Linear(4, 4), num_experts=2, ep_size=2)
engine = zl.initialize(model=layer, config={}, device="cpu")[0]
assert (engine.world_size, engine.local_rank, *layer.experts.indices) == (2, *[engine.global_rank] * 2)
print(sorted(engine.full_state_dict()))
"""


@pytest.mark.peer
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI or MPICH")
def test_under_a_real_mpirun():
    allowed = "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"
    environment = os.environ | variables(f"{allowed} MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}")
    command = ["mpirun", "-n", "2", "-host", "localhost:2", sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout.count("experts.1.weight")) == (0, 2), done.stderr
