# %% [markdown]
# # 3. ZeRO stages: where the memory goes
#
# **Goal:** account for every byte of a model's training state, run out of memory, and then fit.
# **Length:** 35 minutes.
#
# A model with 7 billion 16-bit parameters is a 14 GB file, yet it cannot be trained on an 80 GB GPU.
# Training with Adam keeps five numbers for each parameter. Two are 16-bit floats (bf16), and three are 32-bit (fp32):
#
# | What | Type | Bytes |
# |---|---|--:|
# | The weight that forward and backward use | bf16 | 2 |
# | Its gradient | bf16 | 2 |
# | The optimizer's exact **master** copy of the weight (lesson 8 says why) | fp32 | 4 |
# | Adam's running mean of the gradient | fp32 | 4 |
# | Adam's running mean of its square | fp32 | 4 |
#
# The last three are the **optimizer state**. Let us see whether a real run agrees.

# %%
import math

import pandas as pd
import torch

import zmoe_lab as zl
from zmoe_lab import course
from zmoe_lab.models import GPT, GPTConfig

shape = GPTConfig(context=8, width=128, layers=4)
parameters = sum(p.numel() for p in GPT(shape).parameters())


def train(zero):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        "zero_optimization": zero,
    }
    engine, *_ = zl.initialize(model=GPT(shape), config=config)
    with zl.trace(engine):
        for _ in range(2):
            tokens = torch.randint(128, (1, 9))  # any tokens will do for counting bytes
            engine.backward(engine(tokens.to(engine.device)))
            engine.step()
    return engine.memory()["device"]


# %%
plain = zl.launch(train, {"stage": 0}, ranks=4, device="lab")
state = plain[0]
course.say(f"""
    The model has **{parameters:,}** parameters. For each of them, rank 0 holds
    **{state.parameters / parameters:.1f}** bytes of weight, **{state.gradients / parameters:.1f}** of gradient and
    **{state.optimizer / parameters:.1f}** of optimizer state. So do the other three ranks: the very same numbers.
""")

# %% [markdown]
# ## Stop keeping copies
#
# That repetition is the waste that **ZeRO**, the Zero Redundancy Optimizer, removes. Each parameter is
# flattened and cut into equal chunks, and each rank **owns** one chunk, its **shard**. The stages differ in
# what a rank keeps beyond its own shard.
#
# | Stage | Weights | Gradients | Optimizer state |
# |---|---|---|---|
# | 0 | unsharded | unsharded | unsharded |
# | 1 | unsharded | unsharded | **own shard** |
# | 2 | unsharded | **own shard** | **own shard** |
# | 3 | **own shard** | **own shard** | **own shard** |
#
# Adam treats each element by itself, so it does not mind being given only some of them. The arithmetic is the
# same at every stage.
#
# Tensors travel in buffers called **buckets**, and stage 3 keeps some weights whole to save time. The defaults for
# both suit billions of parameters, and would treat our model as one small piece. So we scale them down.

# %%
small_pieces = {
    "reduce_bucket_size": 70_000,  # elements of gradient that are summed in one collective
    "allgather_bucket_size": 70_000,  # elements of new weights that are gathered in one
    "stage3_param_persistence_threshold": 0,  # shard even the smallest weights
    "stage3_prefetch_bucket_size": 0,  # gather no weight before it is needed
    "stage3_max_reuse_distance": 0,  # and keep none for later
}
runs = [plain] + [zl.launch(train, {"stage": s, **small_pieces}, ranks=4, device="lab") for s in (1, 2, 3)]

# %%
course.predict("largest_saving")
display(course.diagrams.holdings(*(run.trace for run in runs)))

held = pd.DataFrame([vars(run[0]) for run in runs], index=[f"stage {s}" for s in range(4)])
per_parameter = held[["parameters", "gradients", "optimizer"]] / parameters
axes = per_parameter.plot.barh(stacked=True, figsize=(8, 2.6), xlabel="bytes per parameter, on each rank")
axes.bar_label(axes.containers[-1], per_parameter.sum(axis=1).round(1), padding=4)
axes.set_xlim(0, 17.5)
axes.invert_yaxis()

# %% [markdown]
# ## Exercise: who owns what?
#
# A collective needs equal chunks, and ten elements do not divide among four ranks. So zeros are added at the end
# until they do, and each chunk has three places. Those zeros are called **padding**, and belong to no one:
#
#     elements   0 1 2 | 3 4 5 | 6 7 8 | 9 . .
#     owner        0       1       2       3        rank 3 owns (start, stop) = (9, 10)
#
# Your answer is compared with every shard of a real engine.


# %%
def chunk_bounds(numel, rank, world_size):
    """Return (start, stop): this rank owns flat[start:stop]. Neither may be greater than numel."""
    # BEGIN SOLUTION
    chunk = math.ceil(numel / world_size)
    return min(rank * chunk, numel), min((rank + 1) * chunk, numel)
    # END SOLUTION


course.check("chunk_bounds", chunk_bounds)

# %% [markdown]
# In the engine a tensor becomes a matrix with one row for each owner:

# %%
course.source("chunks")

# %% [markdown]
# ## Exercise: the formula
#
# This is the sum to do before you rent any GPUs. Leave out the padding.


# %%
def state_bytes(parameters, world_size, stage):
    """Return the bytes of weights, gradients and optimizer state on one rank, for bf16 and Adam."""
    # BEGIN SOLUTION
    sharded = [0, 12, 14, 16][stage]
    return parameters * (16 - sharded + sharded / world_size)
    # END SOLUTION


course.check("state_bytes", state_bytes)

# %% [markdown]
# ## What does it cost?
#
# The trace lists every collective, so we can count what rank 0 sends in one step.


# %%
def sent_per_parameter(run):
    calls = run.trace.collectives.query("rank == 0 and step == 1 and group != 'control'")
    laps = calls.op.map({"all_reduce": 2, "reduce_scatter": 1, "all_gather": 1})  # the table of lesson 2
    return (calls.numel * laps * 3 / 4).groupby(calls.op).sum() / parameters


# %%
course.predict("traffic")
sent = pd.DataFrame([sent_per_parameter(run) for run in runs], index=held.index).fillna(0)
sent["total"] = sent.sum(axis=1)
course.say(f"""
    In elements sent per parameter and step, stage 2 costs **{sent.total.iloc[2] / sent.total.iloc[0]:.2f}** times
    what stage 0 does, and stage 3 **{sent.total.iloc[3] / sent.total.iloc[0]:.2f}** times.
""")
sent.round(2)

# %% [markdown]
# Two things change that count.
#
# - **Real DeepSpeed differs from its paper.** By default its stages 1 and 2 *all-reduce* each bucket, keep only
#   their own part of the sum, and then all-gather the weights. That is 1.5 times what stage 0 sends, although the
#   config says `"reduce_scatter": true`.
# - A step often adds up the gradients of several small batches, which is called **accumulation**. Stages 2 and 3
#   cannot keep a whole gradient between those **micro-batches**, so they send after each of them.
#
# ## Break it: run out of memory
#
# The formula gives the memory *between* steps. What kills a run is the **peak**, which also includes
# temporary buffers and the **activations** that forward keeps for backward. Give each `lab` device 6 MB.

# %%
(per_parameter.sum(axis=1) * parameters / 1e6).round(1).rename("MB of state")

# %%
course.predict("which_fit")
for zero in ({"stage": 0}, {"stage": 1}, {"stage": 2}):
    try:
        zl.launch(train, zero, ranks=4, device=zl.Lab(capacity=6e6))
        print(zero, "fits")
    except zl.RankError as error:
        print(zero, "→", error.exception)

# %% [markdown]
# Run stage 2 with no limit, and look at what fills its memory through a step.

# %%
roomy = zl.launch(train, {"stage": 2}, ranks=4, device="lab")
zl.views.widget("memory", roomy.trace)

# %% [markdown]
# Look at the tall bar in backward. Gradients wait in a bucket before they are sent, and the
# default bucket holds 500 million elements. Our whole gradient sits in one, so at the peak, sharding it has saved
# nothing. The rightmost black line is a second such buffer, in which the new weights are gathered. This is
# a common reason why a higher stage saves no memory.
#
# You need not run out of memory to learn this. `zl.plan` takes a step with shapes alone, so it works as well for a
# model that your laptop could never hold. It gives the peak of each stage, and what fills it.

# %%
config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
plan = zl.plan(GPT(shape), config, ranks=4, sequence=9)
course.say(f"""
    For stage 2 the plan says **{plan.table.peak_bytes.iloc[2] / 1e6:.1f}** MB. The run above peaked at
    **{roomy.trace.memory.query("place == 'device'").peak.max() / 1e6:.1f}** MB.
""")
plan

# %% [markdown]
# ## Exercise: make it fit
#
# Give a `zero_optimization` section with which this model trains on four ranks of 6 MB, without stage 3's
# extra traffic.

# %%
zero = {"stage": 2, "reduce_bucket_size": 70_000, "allgather_bucket_size": 70_000}  # SOLUTION
course.check("make_it_fit", zero)

# %% [markdown]
# ## What to keep
#
# - Adam with 16-bit weights needs 16 bytes a parameter, and 12 of them are the optimizer's.
# - Without accumulation, stages 1 and 2 need send no more than plain data parallelism, and stage 3 sends half as
#   much again. DeepSpeed's stages 1 and 2 also send half as much again.
# - ZeRO shrinks the model's state. It does nothing for activations, and its own buffers count too.
#
# Next: [4. Buckets and overlap](04_buckets.ipynb)
