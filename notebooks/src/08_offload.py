# %% [markdown]
# # 8. Mixed precision, offload and CPUAdam
#
# **Goal:** see why the optimizer needs fp32, move it to the CPU, and follow it down to the C kernel and the
# limit that memory sets. **Length:** 45 minutes.

# %%
import timeit

import pandas as pd
import torch
import torch.distributed as dist

import zmoe_lab as zl
from zmoe_lab import course
from zmoe_lab.models import GPT, GPTConfig

# %% [markdown]
# ## Why keep a master copy?
#
# Matrix products are several times faster in 16 bits. But bf16 has fewer than three decimal digits.

# %%
course.predict("bf16_sum")
working, master = torch.ones((), dtype=torch.bfloat16), torch.ones(())
for _ in range(1000):
    working += 0.001
    master += 0.001
course.say(f"In bf16 it ends at **{working.item():.3f}**, and in fp32 at **{master.item():.3f}**.")

# %% [markdown]
# In **mixed precision** the optimizer updates an fp32 **master**, and the model
# computes with a rounded copy of it, the **working weights**.
#
# ## Overflow
#
# The other 16-bit type, fp16, has more digits than bf16 and far less range: small gradients become 0, and
# anything over 65,504 becomes infinite. The remedy is to multiply the loss by a large **loss scale**, and divide
# the gradients by it afterwards. (bf16 has fp32's range, and needs no scale.) A gradient that has become
# infinite is an **overflow**.


# %%
def train(steps, precision, offload=False):
    torch.manual_seed(0)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu" if offload else "none"}},
        **precision,
    }
    engine, *_ = zl.initialize(model=GPT(GPTConfig(context=32, width=128, layers=1)), config=config)
    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(128, (4, 33)).to(engine.device)  # one batch, to be learnt by heart
    with zl.trace(engine):
        for _ in range(steps):
            engine.backward(engine(tokens))
            engine.step()
    return engine.memory()


# %%
course.predict("overflow")
fp16 = {"fp16": {"enabled": True, "initial_scale_power": 22, "hysteresis": 1}}  # 2²², and react at once
run = zl.launch(train, 8, fp16, ranks=2, device="lab")
steps = run.trace.steps.query("rank == 0").set_index("step")
course.say(f"The first {steps.skipped.sum()} steps are skipped, and then the loss falls.")
steps[["loss_scale", "skipped", "loss"]]

# %% [markdown]
# ## Exercise: one decision for all ranks
#
# Each rank sees only its own chunk of the gradient, and the infinity may be in just one chunk. If that rank
# skips while the others go on to gather new weights, the job hangs. Make the decision safe.


# %%
def any_overflow(chunk):
    """Return True, on every rank, if any rank's chunk holds an inf or a NaN."""
    # BEGIN SOLUTION
    bad = (~chunk.isfinite()).sum()
    dist.all_reduce(bad)
    return bad.item() > 0
    # END SOLUTION


course.check("any_overflow", any_overflow)

# %% [markdown]
# The engine gets this for free: one infinite element makes the global norm infinite on every rank.
#
# ## Offload
#
# The optimizer's 12 bytes per parameter are used only once a step, and the host has far more memory than the
# device. With **offload** they live there, and Adam runs on the CPU.

# %%
course.predict("what_stays")
bf16 = {"bf16": {"enabled": True}}
on_device = zl.launch(train, 2, bf16, ranks=2, device="lab")
offloaded = zl.launch(train, 2, bf16, True, ranks=2, device="lab")

places = {
    "no offload: device": on_device[0]["device"],
    "offload: device": offloaded[0]["device"],
    "offload: host": offloaded[0]["host"],
}
kilobytes = pd.DataFrame({name: vars(state) for name, state in places.items()}).T // 1000
kilobytes.rename_axis(columns="kB on rank 0")

# %% [markdown]
# The price is at the right of the timeline. Gradients go down to the host, the CPU updates them, and new weights
# come back up, while the device has nothing to compute. The engine makes a pipeline of this: it uploads and gathers
# one bucket of weights while Adam is at work on the next. What remains is Adam's own time, so that had better be short.

# %%
zl.views.widget("sync_timeline", offloaded.trace)

# %% [markdown]
#
# ## Exercise: Adam
#
# First write it plainly. This is AdamW, at step $t = 1, 2, \ldots$
#
# $$m \leftarrow \beta_1 m + (1-\beta_1)\,g \qquad\qquad v \leftarrow \beta_2 v + (1-\beta_2)\,g^2$$
#
# $$w \leftarrow w - \text{lr} \cdot \left( \frac{m / (1-\beta_1^t)}{\sqrt{v / (1-\beta_2^t)} + \epsilon}
#   + \text{weight decay} \cdot w \right)$$
#
# $m$ and $v$ start at zero, so early on they are too small. Dividing by $1-\beta^t$ makes up for that, and is
# called **bias correction**.
#
# The tensors are one rank's flat fp32 chunks. Change them **in place**, with `*=`, `+=`, `-=` or `copy_`. Your
# function replaces the optimizer of a sharded run, and the result is compared with the C kernel's.


# %%
def adam_step(weight, grad, exp_avg, exp_avg_sq, step, lr, betas, eps, weight_decay):
    """Update exp_avg (m), exp_avg_sq (v) and weight (w) in place."""
    # BEGIN SOLUTION
    beta1, beta2 = betas
    exp_avg.copy_(beta1 * exp_avg + (1 - beta1) * grad)
    exp_avg_sq.copy_(beta2 * exp_avg_sq + (1 - beta2) * grad**2)
    mean = exp_avg / (1 - beta1**step)
    spread = (exp_avg_sq / (1 - beta2**step)).sqrt()
    weight -= lr * (mean / (spread + eps) + weight_decay * weight)
    # END SOLUTION


course.check("adam_step", adam_step)

# %% [markdown]
# ## Down to the kernel
#
# Every operation in your function is a separate trip through memory: read whole tensors, write a whole tensor.
# The arithmetic is trivial, and the CPU spends its time waiting for bytes.
#
# `zl.CPUAdam` makes **one** trip. It loads a few elements into vector registers, does everything to them, and
# stores them. On the way it also unscales and clips the gradient, and writes the 16-bit working weights.
# A config with offload picks this kernel by itself, as DeepSpeed's has since
# [#484](https://github.com/deepspeedai/DeepSpeed/pull/484). You will recognise the formula:

# %%
course.source("adam_kernel")

# %% [markdown]
# ## How fast can it be?
#
# We time Adam one operation at a time, and then the kernel. For comparison we time two plain additions, which
# move about as many bytes and compute almost nothing.
#
# These times are **measured** on your machine.

# %%
course.predict("memory_limit")
n = 16_000_000  # too large for the cache
weight = torch.randn(n, requires_grad=True)
weight.grad = torch.randn(n)
a, b, c, d = torch.ones(4, n)


def best_ms(function):
    return 1000 * min(timeit.repeat(function, number=1, repeat=5))


kernel = zl.CPUAdam([weight])
times = pd.Series(
    {
        "one operation at a time": best_ms(torch.optim.AdamW([weight], foreach=False).step),
        f"CPUAdam ({kernel.kernel})": best_ms(kernel.step),
        "moving 28 bytes an element": best_ms(lambda: (a.add_(b), c.add_(d))) * 28 / 24,
    }
)
times.plot.barh(xlabel="milliseconds a step", figsize=(7, 2)).invert_yaxis()
course.say(f"""
    For each element, Adam must read four floats (w, g, m, v) and write three: 28 bytes. No code can be faster than
    memory can move those. The additions move 24, from which we estimate that limit.

    CPUAdam is **{times.iloc[0] / times.iloc[1]:.1f}** times as fast as separate operations, and takes
    **{times.iloc[1] / times.iloc[2]:.1f}** times the estimate for merely moving the bytes. At this rate, a step for a
    billion parameters would take **{times.iloc[1] * 1e6 / n:.1f} s**.
""")

# %% [markdown]
# What else helps is taking the step less often. With accumulation, one slow step is shared by many micro-batches.
#
# ## What to keep
#
# - Compute in 16 bits, and update in 32.
# - An occasional overflow is harmless, as long as all ranks skip together.
# - Offload buys device memory with time. Adam is limited by memory, so touch each byte once.
#
# `zl.cases.run("484")` shows which Adam each config picks, and `"503"` a kernel whose last few elements were wrong.
#
# Next: [9. Device-to-host syncs](09_syncs.ipynb)
