# %% [markdown]
# # 13. ZeRO from scratch
#
# **Goal:** build ZeRO yourself, one stage at a time, on plain `torch.distributed`. Then add experts, clipping and
# offload. **Length:** 75 minutes.
#
# There is no engine in this lesson. Each of your functions gets an ordinary model, prepares it, and returns a
# `step` function. The check then runs this loop on every rank:
#
# ```python
# step = your_function(model, make_optimizer)
# for _ in range(3):
#     for batch in two_micro_batches():
#         (loss_of(model, batch) / 2).backward()  # the loop divides by the micro-batches, and you by the ranks
#     step()
# ```
#
# The micro-batches of one update are a **window**. `make_optimizer(tensors)` gives an ordinary PyTorch optimizer. Each update must match one process that has all the
# data. The check also measures what you hold and what you send, so a lower stage cannot pass for a higher one.

# %%
import torch
import torch.distributed as dist

import zmoe_lab as zl
from zmoe_lab import course

# %% [markdown]
# ## Exercise: stage 0
#
# This is lesson 2's data parallelism. In `step`, turn each `param.grad` into the mean over the ranks, step the
# optimizer, and clear the gradients.


# %%
def stage_0(model, make_optimizer):
    """Return a function that ends a window: it averages the gradients, updates, and clears them."""
    # BEGIN SOLUTION
    optimizer = make_optimizer(model.parameters())

    def step():
        for param in model.parameters():
            dist.all_reduce(param.grad)
            param.grad /= dist.get_world_size()
        optimizer.step()
        optimizer.zero_grad()

    return step
    # END SOLUTION


course.check("stage_0", stage_0)

# %% [markdown]
# ## A parameter in chunks
#
# From here on, each rank owns one chunk of each parameter. This class does the cutting, and nothing else.
#
#     unsharded  | chunk 0 | chunk 1 | chunk 2 | chunk 3 0 0 |   flat and padded. The parameter is a view of this
#     master               | chunk 1 |                           rank 1's own copy, for the optimizer
#
# Because the parameter is a view, whatever you gather into `unsharded` is at once the model's weight.


# %%
class Shard:
    def __init__(self, param, group=None):  # no group means all ranks
        self.param, self.group, self.ranks = param, group, dist.get_world_size(group)
        self.unsharded = self.padded(param.detach())
        param.data = self.unsharded[: param.numel()].view_as(param)
        self.master = self.unsharded.chunk(self.ranks)[dist.get_rank(group)].clone()

    def padded(self, tensor):
        """A flat copy that divides evenly among the ranks."""
        return torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % self.ranks))


def cut():
    shard = Shard(torch.nn.Parameter(torch.arange(1.0, 7.0).view(2, 3)))
    dist.all_gather_single(shard.unsharded, shard.master)
    return shard.master, shard.unsharded


masters, wholes = zip(*zl.launch(cut, ranks=4, device="cpu"), strict=True)
course.diagrams.collective("all_gather", masters, wholes)

# %% [markdown]
# ## Exercise: stage 1
#
# Give the optimizer only the masters, so that it keeps state for only those. Then, in `step`:
#
# 1. Reduce-scatter each padded gradient into `shard.master.grad`, as a mean. Clear `param.grad`.
# 2. Step the optimizer.
# 3. All-gather each master into `shard.unsharded`.


# %%
def stage_1(model, make_optimizer):
    """As stage 0, but the optimizer has only this rank's chunks."""
    # BEGIN SOLUTION
    shards = [Shard(param) for param in model.parameters()]
    optimizer = make_optimizer([shard.master for shard in shards])

    def step():
        for shard in shards:
            shard.master.grad = torch.empty_like(shard.master)
            dist.reduce_scatter_single(shard.master.grad, shard.padded(shard.param.grad) / shard.ranks)
            shard.param.grad = None
        optimizer.step()
        for shard in shards:
            dist.all_gather_single(shard.unsharded, shard.master)

    return step
    # END SOLUTION


course.check("stage_1", stage_1)

# %% [markdown]
# ## Exercise: stage 2
#
# Whole gradients still pile up during backward. Copy your stage 1, and move its first part into a hook, so that
# each gradient is reduced and freed as soon as it is ready:
#
# ```python
# param.register_post_accumulate_grad_hook(lambda _, shard=shard: reduce(shard))
# ```
#
# (`shard=shard` binds the loop's present value. Without it, every hook would get the last shard.) The hook now runs
# once for each micro-batch, so *add* to the master's gradient, and clear that after the update.


# %%
def stage_2(model, make_optimizer):
    """As stage 1, but no whole gradient outlives its hook."""
    # BEGIN SOLUTION
    shards = [Shard(param) for param in model.parameters()]
    optimizer = make_optimizer([shard.master for shard in shards])

    def reduce(shard):
        chunk = torch.empty_like(shard.master)
        dist.reduce_scatter_single(chunk, shard.padded(shard.param.grad) / shard.ranks)
        shard.param.grad = None
        shard.master.grad = chunk if shard.master.grad is None else shard.master.grad + chunk

    for shard in shards:
        shard.param.register_post_accumulate_grad_hook(lambda _, shard=shard: reduce(shard))

    def step():
        optimizer.step()
        optimizer.zero_grad()
        for shard in shards:
            dist.all_gather_single(shard.unsharded, shard.master)

    return step
    # END SOLUTION


course.check("stage_2", stage_2)

# %% [markdown]
# ## Freeing a weight
#
# Stage 3 frees each weight after its layer has run. Let us try two ways, on a weight of 4 MB.


# %%
course.predict("del_frees")


def try_to_free():
    engine, *_ = zl.initialize(model=torch.nn.Linear(1, 1), config={"train_batch_size": 1})
    allocated = torch.get_device_module(engine.device).memory_allocated
    x = torch.ones(1000, device=engine.device, requires_grad=True)
    weight = torch.ones(1000, 1000, device=engine.device)
    output = weight @ x
    megabytes = {"after forward": allocated() / 1e6}
    del weight
    megabytes["after del"] = allocated() / 1e6
    output.grad_fn._saved_self.untyped_storage().resize_(0)
    megabytes["after resize_(0)"] = allocated() / 1e6
    return megabytes


for moment, megabytes in zl.launch(try_to_free, ranks=1, device="lab")[0].items():
    print(f"{moment:17} {megabytes:.1f} MB")
course.say(
    "Autograd still refers to the weight, as `output.grad_fn._saved_self`. We resize its storage through that."
)

# %% [markdown]
# ## Exercise: stage 3
#
# Copy your stage 2, and write two more helpers:
#
# - `release(shard)` calls `shard.unsharded.untyped_storage().resize_(0)`.
# - `gather(shard)` resizes that storage to `shard.unsharded.nbytes`, and all-gathers the masters into it.
#
# Release everything at the start, and gather nothing in `step`. Then, for each `module` in `model.modules()` and
# each of its `module.parameters(recurse=False)`:
#
# | When | How | Do |
# |---|---|---|
# | Before its forward | `module.register_forward_pre_hook(f)` calls `f(module, inputs)` | Gather |
# | After its forward | `module.register_forward_hook(f)` calls `f(module, inputs, output)` | Release |
# | Before its backward | In that last hook, `output.register_hook(f)` calls `f(grad)` | Gather |
# | After its backward | Your gradient hook | Release |
#
# A hook must return `None`, or PyTorch takes what it returns for a new input, output or gradient.


# %%
def stage_3(model, make_optimizer):
    """As stage 2, but a whole weight exists only while its module runs."""

    # BEGIN SOLUTION
    def release(shard):
        shard.unsharded.untyped_storage().resize_(0)

    def gather(shard):
        shard.unsharded.untyped_storage().resize_(shard.unsharded.nbytes)
        dist.all_gather_single(shard.unsharded, shard.master)

    def prepare(module, shard):
        def after_forward(module, inputs, output):
            release(shard)
            output.register_hook(lambda grad: gather(shard))

        def after_backward(param):
            chunk = torch.empty_like(shard.master)
            dist.reduce_scatter_single(chunk, shard.padded(param.grad) / shard.ranks)
            param.grad = None
            shard.master.grad = chunk if shard.master.grad is None else shard.master.grad + chunk
            release(shard)

        module.register_forward_pre_hook(lambda module, inputs: gather(shard))
        module.register_forward_hook(after_forward)
        shard.param.register_post_accumulate_grad_hook(after_backward)
        release(shard)
        return shard.master

    optimizer = make_optimizer(
        [prepare(module, Shard(p)) for module in model.modules() for p in module.parameters(recurse=False)]
    )

    def step():
        optimizer.step()
        optimizer.zero_grad()

    return step
    # END SOLUTION


course.check("stage_3", stage_3)

# %% [markdown]
# ## Exercise: experts, clipping and offload
#
# Go back to your stage 1. The model now has experts, and three things change. The check tells you which is wrong.
#
# 1. **Experts** (lesson 6). `group_of(param)` is the parameter's data-parallel group. Shard over it, and give it to
#    the collectives as `group=`. What do you divide by?
# 2. **Clipping** (lesson 7). Before the update, shorten the whole gradient to at most `max_norm`.
# 3. **Offload**. The optimizer's tensors live on the host. A collective takes only device tensors, so copy the
#    gradients down after it, and the masters up before it.


# %%
def finish_the_engine(model, make_optimizer, group_of, max_norm):
    """Stage 1 with experts, with clipping, and with the masters on the host."""
    # BEGIN SOLUTION
    shards = [Shard(param, group_of(param)) for param in model.parameters()]
    masters = [shard.master.cpu() for shard in shards]
    optimizer = make_optimizer(masters)

    def step():
        chunks = [torch.empty_like(shard.master) for shard in shards]
        for shard, chunk in zip(shards, chunks, strict=True):
            grad = shard.padded(shard.param.grad) / dist.get_world_size()
            dist.reduce_scatter_single(chunk, grad, group=shard.group)
            shard.param.grad = None
        squares = sum(chunk.square().sum() for chunk in chunks)
        dist.all_reduce(squares)
        factor = min(1.0, max_norm / squares.sqrt().item())
        for master, chunk in zip(masters, chunks, strict=True):
            master.grad = chunk.cpu() * factor
        optimizer.step()
        for shard, master in zip(shards, masters, strict=True):
            dist.all_gather_single(shard.unsharded, shard.master.copy_(master), group=shard.group)

    return step
    # END SOLUTION


course.check("finish_the_engine", finish_the_engine)

# %% [markdown]
# ## The first reading
#
# Put your five answers together, and you have `zmoe_lab/first_reading.py`: all stages, experts, clipping and
# offload in about 200 lines. Here is its step. To run the whole file, type
# `python -m zmoe_lab.first_reading --ranks 4 --stage 3 --ep 2` in a terminal.

# %%
course.source("first_step")

# %% [markdown]
# The real engine adds what makes this fast and safe: buckets, overlap, prefetching, 16-bit weights, checkpoints, and
# clear errors for the models that break its assumptions.
#
# ## What to keep
#
# - Every stage makes the same update. They differ in when a tensor is whole.
# - Stage 1 is a reduce-scatter, an update and an all-gather. Stage 2 moves the first into backward. Stage 3 moves
#   the last to wherever a weight is used.
#
# Next: [14. Today's MoE](14_modern_moe.ipynb)
