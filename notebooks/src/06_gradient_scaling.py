# %% [markdown]
# # 6. Gradient scaling
#
# **Goal:** work out what an expert's gradient must be divided by, and learn why a wrong answer can go
# unnoticed for months. **Length:** 35 minutes.
#
# Start from what we want. There are W ranks. Each runs A **micro-batches** before the optimizer steps, which is
# called **gradient accumulation**. That makes W·A losses, and we want the gradient of their **mean**:
#
# $$g = \frac{1}{W A} \sum_{\text{ranks}} \; \sum_{\text{micro-batches}} \nabla \text{loss}$$
#
# Collectives do the sums. Somebody must do the division, and must do it exactly once.

# %%
import pandas as pd
import torch
import torch.distributed as dist

import zmoe_lab as zl
from zmoe_lab import course
from zmoe_lab.models import GPT, GPTConfig, Text

text = Text()


def train(steps, divisor=None, ep_size=2):
    torch.manual_seed(0)
    model = GPT(GPTConfig(text.vocab_size, context=32, width=32, layers=1, experts=4, ep_size=ep_size))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.005}},
        "zero_optimization": {"stage": 2},
    }
    engine, *_ = zl.initialize(
        model=model, config=config, parts=zl.Parts(divisor=divisor) if divisor else None
    )
    with zl.trace(engine):
        for batch in text.batches(2 * steps, size=4, context=32):
            engine.backward(engine(batch.to(engine.device)))  # we never divide the loss ourselves
            engine.step()  # changes the weights on every second call


# %% [markdown]
# ## Count the losses
#
# Here W = 4, A = 2 and `ep_size` (ep) = 2. A dense gradient is summed over four ranks and divided by 8. Each row
# of the next picture follows one kind of gradient from the losses to the optimizer.

# %%
course.predict("four_or_eight")
healthy = zl.launch(train, 12, ranks=4, device="cpu")
zl.views.widget("gradient_scaling", healthy.trace)

# %% [markdown]
# ## Break it
#
# The number that a sum is divided by is its **divisor**. DeepSpeed has got the experts' divisor wrong in both
# directions. Both slips use the size of an expert's data-parallel group, the W/ep ranks that hold it.
#
# - In [#4957](https://github.com/deepspeedai/DeepSpeed/pull/4957), experts were divided twice: by W, and then by
#   that group's size.
# - In [#6546](https://github.com/deepspeedai/DeepSpeed/pull/6546), they were divided by that group's size in place
#   of W.
#
# We train with the first.


# %%
def divided_twice(world_size, ep_size, accumulation_steps, is_expert):
    return world_size * accumulation_steps * (world_size / ep_size if is_expert else 1)


def by_the_holders(world_size, ep_size, accumulation_steps, is_expert):
    return accumulation_steps * (world_size / ep_size if is_expert else world_size)


def curve(run):
    return run.trace.steps.groupby("step").loss.mean()


broken = zl.launch(train, 12, divided_twice, ranks=4, device="cpu")

# %%
course.predict("curves")
curves = pd.DataFrame({"healthy": curve(healthy), "broken": curve(broken)})
curves.plot(style=["-", "o"], ylabel="loss", title="With Adam", figsize=(8, 3))
course.say(f"The largest gap between the curves is **{(curves.healthy - curves.broken).abs().max():.5f}**.")

# %% [markdown]
# ## What Adam does with a factor
#
# Adam steps by $m / (\sqrt{v} + \epsilon)$, where $m$ averages the gradient and $v$ its square. Multiply every
# gradient by $c$, and both $m$ and $\sqrt{v}$ are multiplied by $c$. It cancels.

# %%
for c in (1, 1 / 2, 100, 1e-8):
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.tensor([0.5 * c])
    torch.optim.Adam([weight], lr=0.01).step()
    print(f"gradient × {c:<6g} moves the weight by {weight.item():.5f}")

# %% [markdown]
# So is the bug harmless? No. The factor comes back wherever the gradient's *size* matters:
#
# - **Near ε**, as in the last line. Large models have tiny gradients, and this error grows with the cluster.
# - **In clipping** (lesson 7). The norm mixes dense and expert gradients, so it is wrong for all of them.
# - **In fp16** (lesson 8), where a gradient that is too small rounds to zero.
# - **With SGD**, where it is simply a wrong learning rate.
#
# The loss curve is not a test. Measure the gradient instead. The tracer compares what autograd produced with
# what reached the optimizer, and one step is enough:

# %%
zl.views.widget("gradient_scaling", broken.trace, step=0)

# %%
zl.diagnose(broken.trace)

# %% [markdown]
# ## One layout is not a test
#
# A **layout** is how a job is spread: here its W, ep and A. Below we measure the experts' gradient against what it should be, for
# each slip and for both together. A ratio of 1 is right.


# %%
def both(world_size, ep_size, accumulation_steps, is_expert):
    once = by_the_holders(world_size, ep_size, accumulation_steps, is_expert)
    return once * (world_size / ep_size if is_expert else 1)


def ratio(slip, ep_size):
    scaling = zl.launch(train, 1, slip, ep_size, ranks=4, device="cpu").trace.scaling
    return scaling.query("kind == 'expert'").ratio.median()


# %%
course.predict("layouts")
slips = (divided_twice, by_the_holders, both)
pd.DataFrame({f"ep = {ep}": {slip.__name__: ratio(slip, ep) for slip in slips} for ep in (1, 2, 4)}).round(2)

# %% [markdown]
# Nor is it enough that the layouts agree with each other: a divisor that forgets A is wrong alike at every ep. The
# test that always works is the formula at the top, which is what **one process with all the data** would compute.
# `zl.diagnose` holds a run against that.
#
# ## Exercise: mend the divisor
#
# The check tries several layouts. Try a wrong answer on purpose, too, and read what it says.


# %%
def divisor(world_size, ep_size, accumulation_steps, is_expert):
    """Return what this gradient is divided by. For a dense parameter, ep_size is 1."""
    # BEGIN SOLUTION
    return world_size * accumulation_steps
    # END SOLUTION


course.check("divisor", divisor)

# %% [markdown] tags=["solution"]
# Two of the four arguments are not needed, and that is the lesson. A student who uses them has counted ranks
# where they should have counted losses.

# %% [markdown]
# The engine guards against dividing twice by having only one place that divides at all:

# %%
course.source("division")

# %% [markdown]
# ## Exercise: with no engine
#
# Now do the whole reduction yourself, as you did in lesson 2, but for a model with experts and with A = 1.
# After a plain `loss.backward()`, your function is called for each gradient. `holders` is the parameter's
# data-parallel group: all the ranks for a dense one, and one column of the grid for an expert. It is a **process
# group**, which a collective takes as `group=holders`.


# %%
def average_gradient(grad, holders):
    """Turn this rank's grad, in place, into the gradient of the mean of all ranks' losses."""
    # BEGIN SOLUTION
    dist.all_reduce(grad, group=holders)
    grad /= dist.get_world_size()  # the whole world's size, not the group's
    # END SOLUTION


course.check("average_gradient", average_gradient)

# %% [markdown]
# ## What to keep
#
# - Divide by the number of **losses** in the sum, W·A, for dense and expert parameters alike. Only the group that
#   sums differs.
# - Adam cancels a constant factor, so matching loss curves do not prove matching gradients.
# - A wrong divisor can be right in one layout, and two slips can cancel. Test in the layout that you will use,
#   against one process that has all the data.
#
# `zl.cases.run("4957")` and `zl.cases.run("6546")` replay the two real bugs.
#
# Next: [7. Norms and clipping](07_norms.ipynb)
