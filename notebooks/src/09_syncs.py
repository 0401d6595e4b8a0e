# %% [markdown]
# # 9. Device-to-host syncs
#
# **Goal:** find the innocent lines that stall a GPU, and learn to write code without them.
# **Length:** 30 minutes.
#
# When Python runs `y = x @ w` on a GPU, it does not multiply anything. It puts a **kernel** in the device's
# queue and goes on to the next line. Python, the **host**, runs ahead, and as long as the queue is never empty
# the device is never idle.
#
# But if Python needs an actual *value*, it must wait for everything queued so far. That is a **sync**. The queue
# is then empty, and the device idles until the host has got ahead again.
#
# The `lab` device models that queue and reports each wait. All times in this lesson are modelled.

# %%
import pandas as pd
import torch

import zmoe_lab as zl
from zmoe_lab import course
from zmoe_lab.models import GPT, GPTConfig

# %% [markdown]
# ## Which lines wait?
#
# We run each of these lines on a device tensor `x`, and listen for a wait. Mark each one for yourself first.

# %%
lines = [
    "x.sum()",
    "x.sum().item()",
    "1 if x.sum() > 0 else 0",
    "x.topk(2)",
    "x[x > 0]",
    "torch.where(x > 0, x, 0)",
    "x.long().abs().bincount()",
    "x.to('cpu')",
    "torch.tensor([1.0], device=x.device)",
    "torch.ones(1, device=x.device)",
]


def try_lines():
    engine, *_ = zl.initialize(model=torch.nn.Linear(1, 1), config={"train_batch_size": 1})
    x, events, waits = torch.randn(8, device=engine.device), [], {}
    engine.subscribe(events.append)  # from now on we hear of all that the engine and the device do
    for line in lines:
        events.clear()
        eval(line, {"torch": torch, "x": x})
        waits[line] = any(isinstance(event, zl.events.HostWaited) for event in events)
    return waits


# %%
course.predict("which_wait")
waits = pd.Series(zl.launch(try_lines, ranks=1, device="lab")[0])
display(waits.map({True: "waits", False: "goes on"}).to_frame("the host"))
course.say("""
    The lines that wait come in three families:

    1. **Python needs a value:** `item`, `tolist`, `print`, an `if`.
    2. **A shape depends on the data:** `x[mask]`, `nonzero`, `unique`, `bincount`.
    3. **A blocking copy**, in either direction. With `non_blocking=True` a copy does not wait, but then its result
       is not there yet. Reading it too early is a **race**: what you get depends on luck.
""")

# %% [markdown]
# ## A healthy step
#
# Now a real model, with three MoE layers. `after_moe` lets us add a line to each of them later. In the timeline,
# time runs to the right. The host's lane shows what Python is doing, and the lanes below it show the device.


# %%
def train(after_moe=None, drop_tokens=True):
    torch.manual_seed(0)
    model = GPT(GPTConfig(layers=3, experts=4, ep_size=2, drop_tokens=drop_tokens))
    if after_moe:
        for block in model.blocks:
            block.mlp.register_forward_hook(after_moe)
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        "zero_optimization": {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 50_000},
    }
    engine, *_ = zl.initialize(model=model, config=config)
    torch.manual_seed(engine.global_rank)
    with zl.trace(engine):
        for _ in range(2):
            loss = engine(torch.randint(128, (8, 65)).to(engine.device, non_blocking=True))
            engine.backward(loss)
            engine.step()
    return loss.item()


healthy = zl.launch(train, ranks=2, device="lab")
zl.views.widget("sync_timeline", healthy.trace)

# %% [markdown]
# The thin marks in the host's lane are the ranks checking that they agree, which they do less often once the loop
# has settled. The host waits for the *device* once, and on purpose. It needs the gradient's norm, to shorten a
# gradient that is too long, and to skip the step if it is infinite:

# %%
course.source("engine_wait")

# %% [markdown]
# ## Break it
#
# An MoE layer also returns how many tokens chose each expert. DeepSpeed's gate used to copy those counts to the
# host in every forward pass, whether or not anyone read them
# ([#5578](https://github.com/deepspeedai/DeepSpeed/pull/5578)). Let us put that line back.


# %%
def copy_the_counts(layer, inputs, outputs):
    exp_counts = outputs[2]
    exp_counts.to("cpu")


copying = zl.launch(train, copy_the_counts, ranks=2, device="lab")

# %%
course.predict("four_integers")


def step_ms(run):
    ends = run.trace.phases.query("rank == 0").groupby("step").device_end_us.max()
    return (ends[1] - ends[0]) / 1000


copies = copying.trace.syncs.query("rank == 0 and step == 1 and phase == 'forward'")
course.say(f"""
    The loss is **{copying[0]:.6f}**, and it was **{healthy[0]:.6f}**. But the host now stops **{len(copies)}** times in
    forward, for **{copies.duration_us.sum() / 1000:.2f} ms** in all, and the step has grown from
    **{step_ms(healthy):.2f} ms** to **{step_ms(copying):.2f} ms**.
""")
zl.views.widget("sync_timeline", copying.trace)

# %% [markdown]
# ## One wait, step by step
#
# Here is one of those waits from close up. Press **Next**, and watch the queue.

# %%
course.diagrams.queue(copying.trace)

# %% [markdown]
# **Time waited is not time lost:** while the host waits, the device is doing useful work. The cost comes
# *afterwards*, when the queue is empty and the device finishes small kernels faster than the host can launch them.
#
# `diagnose` names the line:

# %%
zl.diagnose(copying.trace)

# %% [markdown]
# ## Exercise: count without waiting
#
# The mend is to leave the counts on the device. But they have to be computed there too, and `bincount` waits.
# Your function runs inside the gate of a real MoE layer, while the check listens for waits.


# %%
def count_tokens(choices, num_experts):
    """`choices` holds an expert's index for each token. Return a device tensor of num_experts counts."""
    # BEGIN SOLUTION
    experts = torch.arange(num_experts, device=choices.device)
    return (choices[:, None] == experts).sum(dim=0)
    # END SOLUTION


course.check("count_tokens", count_tokens)

# %% [markdown]
# ## Exercise: a mean that skips the padding
#
# Short sequences are filled up with **padding** tokens, whose losses must not count. So many training scripts have
# the line `losses[mask].mean()`, where `mask` is True for the real tokens. Get the same value and the same gradient with no wait.


# %%
def masked_mean(losses, mask):
    """Return the mean of the losses where mask is True. At least one is."""
    # BEGIN SOLUTION
    return torch.where(mask, losses, 0).sum() / mask.sum()
    # END SOLUTION


course.check("masked_mean", masked_mean)

# %% [markdown]
# ## Some waits are the price of a feature
#
# Now you can see why MoE layers have a capacity. With `drop_tokens=False` nothing is dropped, but the size of the
# all-to-all then depends on the data.

# %%
dropless = zl.launch(train, None, False, ranks=2, device="lab")
dropless.trace.syncs.query("rank == 0 and step == 1")[["phase", "op", "duration_us"]].round()

# %% [markdown]
# ## What to keep
#
# - A sync changes no result, so no test of the numbers will find it.
# - Keep shapes fixed and values on the device. Mask; do not select.
# - For logging, add up on the device and read once in many steps.
#
# Next: [10. Inside ZeRO-3](10_zero3.ipynb)
