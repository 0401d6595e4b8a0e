# %% [markdown]
# # 10. Inside ZeRO-3
#
# **Goal:** learn where the weights are between their uses, read and write them safely, and prune a model
# that no rank has. **Length:** 40 minutes.
#
# At stage 3 a rank keeps only its own shard of each weight. Yet a matrix product needs the whole matrix. We will
# keep four ranks alive, as in lesson 2, and poke at a model between its steps.

# %%
import pandas as pd
import torch

import zmoe_lab as zl
from zmoe_lab import course

ranks = zl.Ranks(4)

# %%
# %%ranks
import torch

import zmoe_lab as zl
from zmoe_lab.models import GPT, GPTConfig, Text

text = Text()
config = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 200,  # smaller tensors are not worth sharding, and stay unsharded
        "stage3_prefetch_bucket_size": 0,  # gather nothing early
        "stage3_max_reuse_distance": 0,  # keep nothing for later
    },
}
torch.manual_seed(0)
model = GPT(GPTConfig(text.vocab_size, context=32, width=32, layers=1))
engine, *_ = zl.initialize(model=model, config=config)
weight = model.blocks[0].mlp.up.weight
batch = text.batches(1, context=32)[0].to(device)

# %% [markdown]
# ## Look at a parameter
#
# We ask for the parameter's shape, for the shape that the engine remembers, and for that of the rank's own chunk.
# `ranks.execute` does the same as a `%%ranks` cell.

# %%
course.predict("placeholder")
ranks.execute("weight.shape, zl.safe_get_shape(weight), zl.safe_get_local_fp32_param(weight).shape")

# %% [markdown]
# ## Gather, use, release
#
# Just before a module runs, the ranks all-gather its weights. Just after, they free them. Let us listen to one
# forward pass and one backward pass.

# %%
# %%ranks
heard = []
stop_listening = engine.subscribe(heard.append)
engine.backward(engine(batch))
stop_listening()

moves = [one for one in heard if isinstance(one, zl.events.ParameterGathered | zl.events.ParameterReleased)]

# %%
course.predict("gathered_twice")
heard = ranks["moves"][0]  # rank 0's list
display(course.diagrams.gathers(heard, ranks=4))

signs = {zl.events.ParameterGathered: +1, zl.events.ParameterReleased: -1}
moves = pd.DataFrame({"parameter": one.parameter, "change": signs[type(one)] * one.numel} for one in heard)
whole = moves.change.cumsum()
whole.plot(
    drawstyle="steps-post",
    figsize=(8, 2.6),
    xlabel="gathers and releases, in order",
    ylabel="unsharded elements",
)

gathers = moves.query("change > 0")
course.say(f"""
    **{gathers.parameter.nunique()}** weights were gathered **{len(gathers)}** times: on the way forward, and again in
    reverse order on the way back. Of their **{gathers.drop_duplicates("parameter").change.sum():,}** elements, at most
    **{whole.max():,}** were unsharded at once.
""")

# %% [markdown]
# Real runs **prefetch** the next weights while the present ones compute, which hides the wait and costs a little
# memory. Here are the two moves. Releasing has a twist: autograd still refers to the weight, so the engine keeps
# the tensor and takes away the memory underneath it.

# %%
course.source("gather")

# %% [markdown]
# ## Break it
#
# Any code that touches weights or gradients *outside* forward and backward now has a problem: logging, weight
# averaging, saving, pruning. We have run backward and not yet stepped, so there should be a gradient.


# %%
# %%ranks
import warnings


def look():
    with warnings.catch_warnings(record=True) as said:
        print("weight.grad is", weight.grad)
    for warning in said:
        print(warning.message)
    try:
        weight.norm()
    except RuntimeError as error:
        print(error)


# %%
course.predict("weight_grad")
ranks.execute("if rank == 0: look()")

# %% [markdown]
# This engine speaks up when you touch its **placeholder**. With the plain empty tensor that DeepSpeed
# leaves there, `weight.norm()` is silently 0. The **accessors** are the way through, and they work at every
# stage:
#
# | Call | Gives | Who must call it |
# |---|---|---|
# | `zl.safe_get_full_fp32_param(p)` | A copy of the whole master weight | All ranks |
# | `zl.safe_get_full_grad(p)` | A copy of the whole gradient, between `backward` and `step` | All ranks |
# | `zl.safe_set_full_fp32_param(p, value)` | Sets the master and the working weights on all ranks | All ranks |
# | `zl.safe_get_local_fp32_param(p)`, `zl.safe_get_local_grad(p)` | This rank's flat chunk | Any rank |
# | `with zl.GatheredParameters([p]):` | `p` itself, unsharded for a while | All ranks |
#
# The "full" ones are collectives in disguise. Never put one under `if rank == 0`.

# %%
# %%ranks
full, grad = zl.safe_get_full_fp32_param(weight), zl.safe_get_full_grad(weight)
engine.step()
f"weight norm {full.norm():.4f}, gradient norm {grad.norm():.4f}"

# %% [markdown]
# ## Exercise: SNIP scores
#
# **Pruning** sets the least useful weights to zero. Which are those? Setting a weight $w$ to zero changes the loss
# by about $-w \cdot g$, where $g$ is its gradient. So the method called **SNIP** scores each weight by
# $|w \cdot g|$. Without ZeRO, that is `(param * param.grad).abs()`. Make it work at stage 3.


# %%
def snip_scores(param):
    """Return the scores in the parameter's true shape. All ranks call this between backward and step."""
    # BEGIN SOLUTION
    return (zl.safe_get_full_fp32_param(param) * zl.safe_get_full_grad(param)).abs()
    # END SOLUTION


course.check("snip_scores", snip_scores)

# %% [markdown]
# ## Exercise: prune
#
# Now write. The zeros must reach the fp32 **master**: if they reached only the working weights, the next step would
# bring the old weights back.


# %%
def prune_lowest(param, scores, count):
    """Zero the `count` weights with the lowest scores. `scores` has the true shape, and no ties."""
    # BEGIN SOLUTION
    threshold = scores.flatten().kthvalue(count).values
    weights = zl.safe_get_full_fp32_param(param)
    zl.safe_set_full_fp32_param(param, weights.masked_fill(scores <= threshold, 0))
    # END SOLUTION


course.check("prune_lowest", prune_lowest)

# %% [markdown]
# ## The whole model
#
# Your functions gather one layer at a time, which is affordable. But one threshold for *all* layers would seem to
# need all the scores in one place, and that is what ZeRO-3 exists to avoid. `zl.Pruner` finds the threshold by
# counting instead: each rank counts its own scores below a candidate, and only the counts are added up. It also
# keeps the zeros at zero while training goes on.

# %%
# %%ranks
pruner = zl.Pruner(engine, sparsity=0.5, criterion="snip", schedule=[2, 4, 6])
for batch in text.batches(6, context=32):
    engine.backward(engine(batch.to(device)))
    engine.step()
report = pruner.report()

# %%
course.predict("pruned_evenly")
zl.views.pruning(ranks["report"][0])

# %% [markdown]
# ## What to keep
#
# - At stage 3, a weight is unsharded only while its module runs, unless it is small, prefetched or kept for reuse.
# - Calling a module is therefore a collective: all ranks must call the same modules, in the same order.
# - Read and write through the accessors, on every rank. A getter gives you a copy.
#
# Next: [11. Mystery runs](11_mysteries.ipynb)
