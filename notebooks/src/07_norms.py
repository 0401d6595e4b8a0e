# %% [markdown]
# # 7. Norms and clipping
#
# **Goal:** compute the norm of a gradient that no rank has, across shards, experts and offload.
# **Length:** 35 minutes.
#
# One odd batch can produce a huge gradient and wreck a run. **Clipping** guards against that: treat the whole
# model's gradient as one long vector, and if it is longer than a limit, shrink it to the limit. Its direction
# stays the same, *provided that every element is multiplied by the same number*.
#
# On one process that is a single call. Under ZeRO, each rank has only a shard of the vector.

# %%
import torch
import torch.distributed as dist

import zmoe_lab as zl
from zmoe_lab import course
from zmoe_lab.models import GPT, GPTConfig, Text

# %%
course.predict("three_four")
shards = [torch.tensor([1.0, 2.0, 2.0]), torch.tensor([0.0, 4.0, 0.0])]
course.say(f"""
    The shards have norms **{shards[0].norm():g}** and **{shards[1].norm():g}**, and the whole has
    **{torch.cat(shards).norm():g}**.
""")

# %% [markdown]
# Here is how four ranks find that **global norm**, in a model with experts.

# %%
text = Text()


def train(stage, offload=False, parts=None):
    torch.manual_seed(0)
    model = GPT(GPTConfig(text.vocab_size, context=32, width=32, layers=1, experts=4, ep_size=2))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.2,  # low enough to take effect: a limit that is never reached tests nothing
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "zero_optimization": {"stage": stage, "offload_optimizer": {"device": "cpu" if offload else "none"}},
    }
    engine, *_ = zl.initialize(model=model, config=config, parts=parts)
    with zl.trace(engine):
        engine.backward(engine(text.batches(1, size=4, context=32)[0].to(engine.device)))
        engine.step()
    return engine.get_global_grad_norm()


sharded = zl.launch(train, 2, ranks=4, device="lab")
zl.views.widget("norm_averaging", sharded.trace)

# %% [markdown]
# ## Copies
#
# At stage 2, every element has exactly one owner. At stage 0 nothing is sharded: all four ranks have the same
# dense gradient, and each expert's gradient is on both ranks of its data-parallel group.

# %%
course.predict("copies")
copied = zl.launch(train, 0, ranks=4, device="lab")
norms = copied.trace.norms
naive = (norms.dense_sq + norms.expert_sq).sum() ** 0.5
course.say(f"""
    Adding everything gives **{naive:.4f}**, which is **{naive / copied[0]:.2f}** times too large. Counting each
    element once gives **{copied[0]:.4f}**, and stage 2 gave **{sharded[0]:.4f}**. The norm belongs to the model,
    not to the way in which it is stored.
""")
zl.views.widget("norm_averaging", copied.trace)

# %% [markdown]
# The pale part of each bar above is the part that other ranks count. This is what the engine gives a norm function:
# one **share** for the rank's dense parameters, and one for its experts.

# %%
course.source("norm_share")

# %% [markdown]
# ## Break it: average the norms
#
# In plain data parallelism all ranks have the same gradient, so averaging their norms is harmless. The habit
# outlives its reason once ranks hold different things.


# %%
def averaged(shares, device):
    norm = sum(share.squared for share in shares).sqrt()
    dist.all_reduce(norm)
    return norm / dist.get_world_size()


wrong = zl.launch(train, 2, False, zl.Parts(norm=averaged), ranks=4, device="lab")
zl.diagnose(wrong.trace)

# %% [markdown]
# ## Break it again: turn on offload
#
# Here is a better attempt, which is right at stage 2. Now we turn on **offload**, which moves the gradients and the
# optimizer from the device to the **host**, the CPU's side. We run it on plain CPUs, and on `lab`, which keeps a
# GPU's rules.


# %%
def summed(shares, device):
    total = sum(share.squared for share in shares)
    dist.all_reduce(total)
    return total.sqrt()


# %%
course.predict("offload_norm")
for device in ("cpu", "lab"):
    try:
        run = zl.launch(train, 2, True, zl.Parts(norm=summed), ranks=4, device=device)
        print(f"On {device}: the norm is {run[0]:.4f}")
    except zl.RankError as error:
        print(f"On {device}: {error.exception}")

# %% [markdown]
# Such code passes every test on a CPU and crashes on the cluster. It happened to the
# experts' norm in DeepSpeed ([#5220](https://github.com/deepspeedai/DeepSpeed/pull/5220)).
#
# ## Exercise: the global norm
#
# Mend `summed`. It has to be right with shards, with copies, with experts and with offload.


# %%
def global_norm(shares, device):
    """Return the norm of the whole model's gradient, as a scalar tensor, the same on every rank."""
    # BEGIN SOLUTION
    total = sum(share.squared / share.copies for share in shares).to(device)
    dist.all_reduce(total)
    return total.sqrt()
    # END SOLUTION


course.check("global_norm", global_norm)

# %% [markdown]
# ## Exercise: the clip factor
#
# The check trains with your function and measures how long the gradient was when the optimizer applied it.


# %%
def clip_factor(norm, limit):
    """Return the number to multiply the gradient by. Both arguments are plain floats."""
    # BEGIN SOLUTION
    return limit / max(norm, limit)
    # END SOLUTION


course.check("clip_factor", clip_factor)

# %% [markdown]
# ## In the engine
#
# Compare these with your own, once you have them.

# %%
course.source("norm")

# %% [markdown]
# ## What to keep
#
# - Add squares, count each element once, and take the root last.
# - All ranks must clip by the same factor, or the gradient's direction changes.
# - With offload, ask of every tensor where it lives before you give it to a collective.
#
# `zl.cases.run("5220")` replays the crash, and `"8475"` and `"3816"` are two real norms that were silently wrong.
#
# Next: [8. Offload and CPUAdam](08_offload.ipynb)
