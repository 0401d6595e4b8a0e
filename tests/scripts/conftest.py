"""Scripts are written into a folder of their own, which is also the working folder."""

import textwrap

import pytest

from zmoe_lab.cli import main

HEADER = """\
import os, sys, time
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

rank = int(os.environ["RANK"])
torch.manual_seed(0)
data = torch.Generator().manual_seed(rank)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.body(x).tanh())

def batch():
    return torch.randn(4, 4, generator=data)

def step(model, *optimizers, device="cpu"):
    loss = model(batch().to(device)).square().mean()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss

def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)

"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """`script(source)` writes train.py, which begins with `HEADER`, and returns its name."""
    monkeypatch.chdir(tmp_path)

    def write(source):
        (tmp_path / "train.py").write_text(HEADER + textwrap.dedent(source))
        return "train.py"

    return write


@pytest.fixture
def command(capsys):
    """`command("--ranks 2 train.py")` gives the exit code, and all that was printed as one line."""

    def run(arguments):
        try:
            code = main(["run", *arguments.split()])
        except SystemExit as refusal:
            code = refusal.code
        return code, " ".join("".join(capsys.readouterr()).split())

    return run
