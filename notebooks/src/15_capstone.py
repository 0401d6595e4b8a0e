# %% [markdown]
# # 15. Capstone: a script from a colleague
#
# **Goal:** find and mend three faults in an ordinary GPU script, on a laptop. **Length:** 40 minutes.
#
# A colleague has written a training script for two GPUs. It uses none of our engine, only PyTorch's
# `DistributedDataParallel` (DDP): lesson 2's data parallelism, with the all-reduce done for you during backward.
# It runs without an error, and it has three faults. Two change what is learnt, and one costs time.
#
# Read it first, and note your suspicions. `%%writefile` saves a cell as a file, so **run the script's cell again
# after each change**.

# %%
import sys
from pathlib import Path

import zmoe_lab as zl
from zmoe_lab import course

Path("my_capstone").mkdir(exist_ok=True)
command = f'"{sys.executable}" -m zmoe_lab'  # `zmoe-lab`, in this kernel's own Python

# %%
# %%writefile my_capstone/train.py
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

ACCUMULATION_STEPS = 4


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.head = nn.Linear(64, 4)
        self.activity = 0.0  # a running mean, for the log

    def forward(self, points):
        hidden = self.body(points)
        active = (hidden > 0).float().mean()  # STUDENT: active = (hidden > 0).float().mean().item()
        self.activity = 0.9 * self.activity + 0.1 * active
        return self.head(hidden)


dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)

points = torch.randn(8192, 64)
dataset = data.TensorDataset(points, points[:, :4].argmax(dim=1))
sampler = data.DistributedSampler(dataset)  # STUDENT: sampler = data.RandomSampler(dataset)
loader = data.DataLoader(dataset, batch_size=32, sampler=sampler, pin_memory=True)

model = DistributedDataParallel(Classifier().cuda())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for number, (inputs, labels) in enumerate(loader, start=1):
    logits = model(inputs.cuda(non_blocking=True))
    loss = nn.functional.cross_entropy(logits, labels.cuda(non_blocking=True))
    (loss / ACCUMULATION_STEPS).backward()  # STUDENT: loss.backward()
    if number % ACCUMULATION_STEPS == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

print(f"loss {loss.item():.3f}, {float(model.module.activity):.0%} of units active")
dist.destroy_process_group()

# %% [markdown]
# ## Run it
#
# You have no GPU, and the script asks for two. `zmoe-lab run` starts it as it is, gives it virtual GPUs, traces its
# first 8 steps, and says what is wrong. In a terminal you would type:
#
# ```sh
# zmoe-lab run --ranks 2 my_capstone/train.py
# ```
#
# A `!` runs a command from a cell.

# %%
course.predict("script_learns")
# !{command} run --ranks 2 --out my_capstone/report.html --save-trace my_capstone/trace my_capstone/train.py

# %% [markdown]
# The command also wrote `my_capstone/report.html`, which works offline. Here is the same dashboard. Press **Show** beside a
# finding to see its evidence.

# %%
zl.load_trace("my_capstone/trace")

# %% [markdown]
# ## Exercise: mend the script
#
# Take one finding at a time. Change the script above, run its cell to save it, and then run the next cell. Go on
# until there is no error and no warning. Keep the model, the accumulation and the figure in the log: removing a
# feature mends nothing.

# %%
# !{command} run --ranks 2 --out my_capstone/report.html my_capstone/train.py

# %% [markdown]
# When it is clean, run the check. It tries your file on 2 and on 3 ranks.

# %%
course.check("capstone", "my_capstone/train.py")

# %% [markdown] tags=["solution"]
# This notebook's script is the mended one. The student's differs in three lines.
#
# | Fault | Why it is silent | Mend |
# |---|---|---|
# | `RandomSampler`, after the same seed on all ranks | Every rank reads the same batches, so two GPUs do the work of one | `DistributedSampler` |
# | The loss is not divided by the accumulation steps | The gradient is 4 times too large. Adam hides that, but clipping acts on it | Divide before `backward` |
# | `.item()` in `forward` | No number changes, but the host waits in every micro-batch | Keep the running mean on the device |

# %% [markdown]
# ## Who divides?
#
# Our engine and DeepSpeed's divide by the accumulation steps for you, so the loops that used an engine never did.
# DDP divides only by the ranks. Whenever a script moves from one to the other, ask who divides.

# %%
course.source("backward")

# %% [markdown]
# ## What to keep
#
# - A script that runs and learns can still be wrong. A few traced steps tell.
# - Try a script on two ranks before you rent more. One rank cannot show that all ranks read the same data.
#
# That is the end of the course. Now give `zmoe-lab run` a script of your own.
