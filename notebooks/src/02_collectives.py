# %% [markdown]
# # 2. Ranks and collectives
#
# **Goal:** learn the four ways in which ranks talk, train one model on four of them by hand, and see why
# distributed programs hang. **Length:** 30 minutes.
#
# A **rank** is an ordinary Python process. It has its own memory and cannot see anyone else's. All ranks run
# the same program, and at first the only thing that tells them apart is a number.

# %%
import torch
import torch.distributed as dist

import zmoe_lab as zl
from zmoe_lab import course

ranks = zl.Ranks(4)

# %% [markdown]
# A cell that starts with `%%ranks` runs on all four at once, and not in this notebook. The ranks keep their
# variables from cell to cell. They start with three: `rank`, `world_size` (how many there are) and `device`.

# %%
# %%ranks
import torch
import torch.distributed as dist

mine = torch.arange(4, device=device) + 10 * rank
mine.tolist()

# %% [markdown]
# ## Four collectives
#
# A **collective** is a call that all ranks make together. Each brings a tensor and each leaves with one.
# Everything in this course is built from four of them. Back in the notebook, `ranks["mine"]` fetches each rank's
# value of a variable, and we draw those. Press **Next** in each diagram.
#
# ### All-reduce: everyone gets the sum
#
# It works **in place** and returns nothing, so we give it a copy.

# %%
# %%ranks
total = mine.clone()
dist.all_reduce(total)

# %%
course.diagrams.collective("all_reduce", ranks["mine"], ranks["total"])

# %% [markdown]
# ### Reduce-scatter: everyone gets one chunk of the sum
#
# The sum is cut into equal **chunks**, one for each rank, and rank r receives chunk r.

# %%
# %%ranks
chunk = mine.new_empty(len(mine) // world_size)
dist.reduce_scatter_single(chunk, mine)  # (output, input)

# %%
course.predict("reduce_scatter")
course.diagrams.collective("reduce_scatter", ranks["mine"], ranks["chunk"])

# %% [markdown]
# ### All-gather: everyone gets everyone's chunk
#
# Nothing is added. The chunks are laid end to end, in rank order.

# %%
# %%ranks
first, firsts = mine[:1], mine.new_empty(world_size)
dist.all_gather_single(firsts, first)  # (output, input)

# %%
course.diagrams.collective("all_gather", ranks["first"], ranks["firsts"])

# %% [markdown]
# ### All-to-all: everyone sends each of the others something different
#
# Each rank sends its chunk r to rank r. Nothing is added.

# %%
# %%ranks
traded = torch.empty_like(mine)
dist.all_to_all_single(traded, mine)

# %%
course.predict("all_to_all")
course.diagrams.collective("all_to_all", ranks["mine"], ranks["traded"])

# %% [markdown]
# Here is where you will meet each one again:
#
# | Collective | Carries | Each of N ranks sends, for a tensor of size S |
# |---|---|---|
# | all-reduce | Gradients, below | 2 S (N−1)/N |
# | reduce-scatter | Gradients, in lesson 3 | S (N−1)/N |
# | all-gather | Weights, in lesson 3 | S (N−1)/N |
# | all-to-all | Tokens, in lesson 5 | S (N−1)/N |
#
# ## Data parallelism, by hand
#
# Every rank holds the same model and reads different data. If they all apply the same **mean gradient**,
# they stay the same model for ever. That is the whole of **data parallelism**.


# %%
# %%ranks
def train(share_gradients):
    torch.manual_seed(0)  # the same weights everywhere
    model = torch.nn.Linear(3, 1, bias=False).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(rank)  # but different data
    for _ in range(10):
        x = torch.randn(4, 3).to(device)
        loss = (model(x) - x.sum(dim=1, keepdim=True)).square().mean()  # the ideal weights are 1, 1, 1
        loss.backward()
        if share_gradients:
            dist.all_reduce(model.weight.grad)
            model.weight.grad /= world_size
        optimizer.step()
        optimizer.zero_grad()
    return [round(weight, 3) for weight in model.weight[0].tolist()]


train(share_gradients=True)

# %% [markdown]
# ## Break it
#
# The same training, but no rank shares its gradient.

# %%
course.predict("no_all_reduce")
ranks.execute("train(share_gradients=False)")  # the same as a %%ranks cell

# %% [markdown]
# ## Break it again
#
# Only rank 0 prints the loss, so it seems tidy to let only rank 0 average it.
# (`zl.launch` runs one function on fresh ranks, so ours are safe.)


# %%
def log_the_loss():
    loss = torch.rand(1)
    if dist.get_rank() == 0:
        dist.all_reduce(loss)
        print("mean loss", loss.item() / dist.get_world_size())


# %%
course.predict("lonely_all_reduce")
try:
    zl.launch(log_the_loss, ranks=3, device="cpu", timeout=2)
except zl.RankError as error:
    print(error)

# %% [markdown]
# Collectives have no names. They are matched **by order alone**, which gives the one rule of this subject:
#
# > **Every rank makes the same collective calls, in the same order.**
#
# ## Exercise: mend the average
#
# Write the function that `log_the_loss` should have called on every rank. `course.check` runs it on real
# ranks, with several world sizes. There is no `world_size` variable there: ask `dist.get_world_size()`.


# %%
def mean_over_ranks(x):
    """Return the mean of every rank's x, on every rank. Leave x itself unchanged."""
    # BEGIN SOLUTION
    total = x.clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()
    # END SOLUTION


course.check("mean_over_ranks", mean_over_ranks)

# %% [markdown]
# ## Exercise: an all-reduce in two halves
#
# In the table above, an all-reduce costs exactly as much as a reduce-scatter and an all-gather together. That
# is no accident. Build it from those two.


# %%
def two_halves(x):
    """Return the sum of every rank's x, without all_reduce. The number of ranks divides len(x)."""
    # BEGIN SOLUTION
    chunk = x.new_empty(len(x) // dist.get_world_size())
    dist.reduce_scatter_single(chunk, x)
    total = torch.empty_like(x)
    dist.all_gather_single(total, chunk)
    return total
    # END SOLUTION


course.check("two_halves", two_halves)

# %% [markdown]
# Look at the moment **between** your two calls. Each rank holds one finished chunk of the gradient. It could
# update just that chunk of the weights, and gather the new *weights* instead. Then it would need the
# optimizer's state for only one chunk, and the traffic would be no greater. You have just invented ZeRO, as its
# paper describes it and as this engine runs it. (DeepSpeed's own ZeRO-2 sends more by default. Lesson 3 says why.)
#
# ## In the engine
#
# One thing is new: `async_op=True` starts a collective and returns at once, so work can go on while it
# travels. Lesson 4 is about that.

# %%
course.source("all_reduce")

# %% [markdown]
# ## What to keep
#
# - Ranks share nothing. They run the same program, and exchange data only in collectives.
# - A missing collective on **all** ranks is silently wrong. A missing collective on **some** ranks hangs.
# - All-reduce = reduce-scatter + all-gather.
#
# Next: [3. ZeRO stages](03_zero_stages.ipynb)
