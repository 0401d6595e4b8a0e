"""Store a small real trace for the current format version: `python -m tests.storage.make_stored_trace`.

Run it once for each new version. A stored trace is never made again, since it stands for users' old files.
"""

import os
import sys
from pathlib import Path

import torch
from torch import nn

import zmoe_lab as zl
from zmoe_lab.tables import archive

ROOT = Path(__file__).parents[2]
CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.01,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 16, "offload_optimizer": {"device": "cpu"}},
}


def folder_of(version):
    return Path(__file__).parent / f"format-{version}"


def train(folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), zl.MoE(3, nn.Linear(3, 3), num_experts=2, ep_size=2))
    engine, *_ = zl.initialize(model=model, config=CONFIG)
    torch.manual_seed(engine.global_rank)
    with zl.trace(engine) as trace:
        for _ in range(4):
            output, l_aux, _ = engine(torch.randn(8, 3).to(engine.device))
            engine.backward(output.square().mean() + l_aux)
            engine.step()
    for table in trace.tables.values():
        if "site" in table:  # the author's folders are no part of the test
            table["site"] = table["site"].str.replace(f"{ROOT}{os.sep}", "")
    trace.save(folder)


if __name__ == "__main__":
    folder = folder_of(archive.VERSION)
    if folder.exists():
        sys.exit(f"{folder} exists, and must stay as it is.")
    zl.launch(train, folder, ranks=2, device="lab")
