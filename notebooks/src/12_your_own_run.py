# %% [markdown]
# # 12. Your own run
#
# **Goal:** take all this out of the notebook: plan a large job, start a script with `torchrun`, resume it on a
# different number of ranks, and diagnose DeepSpeed or a GPU profile. **Length:** 35 minutes.
#
# Run the cells in order, since later ones use the config and the checkpoint. Files are written to a folder called `my_run`.

# %%
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import torch

import zmoe_lab as zl
from zmoe_lab import course
from zmoe_lab.models import GPT, GPTConfig, Text

folder = Path("my_run")
folder.mkdir(exist_ok=True)

# %% [markdown]
# ## Plan before you rent
#
# Given a number of parameters, the planner is your formula from lesson 3.

# %%
course.predict("first_stage")
zl.plan("13B", ranks=8, device_gb=80)

# %% [markdown]
# That is only the state, and what ends a run is the peak. Given the model itself and a sequence length, the planner
# takes real steps with shapes alone, and counts activations, logits and buckets too. A model that is built on
# torch's `meta` device has no memory, so it may be of any size. This one has 2.8 billion parameters.

# %%
with torch.device("meta"):
    large = GPT(GPTConfig(vocab_size=50_000, context=2048, width=4096, layers=12, heads=32))
zl.plan(large, ranks=8, micro_batch=2, sequence=2048, device_gb=40)

# %% [markdown]
# For a model from the Hugging Face hub, give its name and your config. This needs `transformers`, and downloads the
# model's `config.json` *(optional)*:
#
# ```sh
# zmoe-lab plan meta-llama/Meta-Llama-3-8B ds_config.json --ranks 8 --micro-batch 1 --sequence 4096 --device-gb 80
# ```
#
# ## Read the config
#
# `read_config` says what will become of each key. Give it the path of one of your own. This one has a
# misspelt key: see what it suggests.

# %%
config = {
    "train_batch_size": 16,
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.005, "torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}
zl.read_config({**config, "gradient_acumulation_steps": 2})

# %% [markdown]
# ## A script, under `torchrun`
#
# `torchrun` is PyTorch's own launcher. It starts one copy of a script for each rank, on one machine or many. Two
# lines of this script are there for the trace, and one saves a checkpoint.

# %%
(folder / "config.json").write_text(json.dumps(config, indent=2))
script = """
import torch
import zmoe_lab as zl
from zmoe_lab.models import GPT, GPTConfig, Text

zl.init_distributed()  # before the model is built: an MoE layer must know its rank
text = Text()
torch.manual_seed(0)
model = GPT(GPTConfig(text.vocab_size, context=32, width=32, layers=1, experts=4, ep_size=2))
engine, *_ = zl.initialize(model=model, config="config.json")

with zl.trace(engine) as recording:
    for batch in text.batches(20, size=4, context=32):
        engine.backward(engine(batch.to(engine.device)))
        engine.step()
recording.save("trace")

engine.save_checkpoint("checkpoints")  # on every rank: each writes its own shards
"""
(folder / "train.py").write_text(script)
course.say(f"The script and its config are in `{folder}`.")

# %% [markdown]
# On a cluster you would now type `torchrun --nproc-per-node=2 train.py`. But the ranks find each other through a
# **store**, a small server with no password, and `torchrun` opens it to the whole network. That will not do on a
# shared Wi-Fi. So we first open a store that only this machine can reach, and `torchrun` takes that one.

# %%
torchrun = """
import socket
from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main([f"--master-addr={host}", f"--master-port={port}", "--nproc-per-node=2", "train.py"])
"""
done = subprocess.run([sys.executable, "-c", torchrun], cwd=folder, capture_output=True, text=True)
assert done.returncode == 0, done.stderr

trace = zl.load_trace(folder / "trace")
zl.diagnose(trace)

# %% [markdown]
# In a terminal, `zmoe-lab report my_run/trace` writes the findings and all the views as one HTML file that you
# can send to a colleague. To try a script without changing a line of it, there is `zmoe-lab run`, which
# [lesson 15](15_capstone.ipynb) uses.
#
# ## The checkpoint
#
# That checkpoint was written by two ranks at stage 2, with `ep_size=2`.

# %%
course.predict("resume")
text = Text()


def resume():
    model = GPT(GPTConfig(text.vocab_size, context=32, width=32, layers=1, experts=4, ep_size=4))
    engine, *_ = zl.initialize(model=model, config={**config, "zero_optimization": {"stage": 3}})
    batch = text.batches(1, size=16, context=32, seed=1)[0].to(engine.device)
    with torch.no_grad():
        before = engine(batch).item()
        engine.load_checkpoint(folder / "checkpoints")
        return before, engine(batch).item(), engine.global_steps, engine.gradient_accumulation_steps()


before, after, step, accumulation = zl.launch(resume, ranks=4)[0]
course.say(f"""
    Loading took the loss from **{before:.2f}** to **{after:.2f}**, and training would go on from step **{step}**.
    Accumulation went from **{trace.info.accumulation_steps}** to **{accumulation}**, so each update still averages the
    same number of sequences.
""")

# %% [markdown]
# ## A real DeepSpeed run *(optional)*
#
# `zl.trace` takes DeepSpeed's engine too. These are the same two lines, and they are all that your own script
# needs. This cell runs if DeepSpeed is installed (`%pip install deepspeed`).


# %%
def train_with_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on a CPU, this saves a slow build
    deepspeed.init_distributed("gloo")
    torch.manual_seed(0)
    model = GPT(GPTConfig(text.vocab_size, context=32, width=32, layers=1))
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    with zl.trace(engine):
        for batch in text.batches(4, size=4, context=32):
            engine.backward(engine(batch))
            engine.step()


if importlib.util.find_spec("deepspeed") is None:
    course.say("DeepSpeed is not installed, so this part is skipped.")
elif torch.cuda.is_available():
    course.say("This demonstration is for a CPU. With a GPU, put the two lines in your own script.")
else:
    display(zl.diagnose(zl.launch(train_with_deepspeed, ranks=2, device="cpu").trace))

# %% [markdown]
# ## A GPU profile *(optional)*
#
# The times in this course were modelled. For measured ones, record a few steps on your GPUs with PyTorch's
# profiler. It works for any training code, and reading the result needs no GPU.
#
# ```python
# from torch.profiler import profile, schedule, tensorboard_trace_handler
#
# with profile(schedule=schedule(wait=1, warmup=1, active=3, repeat=1), with_stack=True,
#              on_trace_ready=tensorboard_trace_handler("profiles")) as profiler:
#     for batch in batches:
#         train_step(batch)
#         profiler.step()
# ```
#
# A profile has times but no tensor values. It fills the sync timeline of lesson 9, and the checks of gradients
# say "not checked".

# %%
profiles = folder / "profiles"  # copy the profiler's folder here, or change this path
if profiles.exists():
    display(zl.views.widget("sync_timeline", zl.load_trace(profiles)))
else:
    course.say(f"There is nothing at `{profiles}`, so this part is skipped.")

# %% [markdown]
# ## Before your next large run
#
# 1. **Plan** the peak, and leave a margin.
# 2. **Read** the config, and set `gradient_clipping` and the bucket sizes yourself.
# 3. **Trace** a few steps with the real layout: the same stage, `ep_size`, accumulation and offload.
# 4. **Diagnose** them. Do it again whenever you upgrade anything.
# 5. **Resume** from a checkpoint once, before you need to.
#
# In lessons 4 to 8 you write the bucket rule, the gate, the divisor, the norm and the optimizer of a sharded training engine.
# The rest of it is no harder. It starts here, and it is meant to be read:

# %%
course.source("backward")

# %% [markdown]
# Next: [13. ZeRO from scratch](13_zero_from_scratch.ipynb)
