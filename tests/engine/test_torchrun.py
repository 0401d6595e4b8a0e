"""The same script under `launch`, under torchrun, and on two hosts."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

import zmoe_lab as zl
from tests.engine import portable_script

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
# torchrun's own store listens on every interface, but it takes one that is already open on its port.
TORCHRUN_ON_LOOPBACK = """
import socket, sys
from torch.distributed import TCPStore, run
from zmoe_lab.comm.world import LIBUV_TAKES_SOCKET

listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
store = TCPStore(
    host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach(),
    use_libuv=LIBUV_TAKES_SOCKET,
)
run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
"""


@pytest.fixture(scope="module")
def expected(ranks):
    return ranks(2).run(lambda: portable_script.main(zl, zl.MoE, stage=3, offload=True, k=2))[0]


@pytest.mark.exhaustive
def test_one_host(expected, tmp_path):
    job = ["--nproc-per-node=2", portable_script.__file__, tmp_path / "curve"]
    subprocess.run([sys.executable, "-c", TORCHRUN_ON_LOOPBACK, *job], check=True, timeout=200)
    assert json.loads((tmp_path / "curve").read_text()) == expected


@pytest.fixture
def two_hosts():
    """Two network namespaces joined by a cable, with no route to anywhere else."""
    names = [f"zmoe{os.getpid()}-{side}" for side in range(2)]

    def ip(command, check=True):
        return subprocess.run(["ip", *command.split()], check=check, capture_output=True)

    if not shutil.which("ip") or ip(f"netns add {names[0]}", check=False).returncode:
        pytest.skip("needs iproute2 and the right to create network namespaces")
    try:
        ip(f"netns add {names[1]}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for side, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{side + 1}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}", check=False)


@pytest.mark.peer
def test_two_hosts(expected, two_hosts, tmp_path):
    job = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=192.0.2.1", "--master-port=29500"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        hosts = []
        for node, name in enumerate(two_hosts):
            script = [f"--node-rank={node}", portable_script.__file__, tmp_path / "curve"]
            hosts.append(
                subprocess.Popen(["ip", "netns", "exec", name, *TORCHRUN, *job, *script], env=environment)
            )
            stack.callback(hosts[-1].terminate)
        assert [host.wait(timeout=200) for host in hosts] == [0, 0]
    assert json.loads((tmp_path / "curve").read_text()) == expected
