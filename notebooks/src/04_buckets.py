# %% [markdown]
# # 4. Buckets and overlap
#
# **Goal:** hide communication behind computation, and learn what `reduce_bucket_size` really does.
# **Length:** 30 minutes.
#
# Backward runs from the last layer to the first. The last layer's gradient is ready long before backward
# ends, and a GPU can compute and communicate at the same time. So why wait?

# %%
import pandas as pd
import torch

import zmoe_lab as zl
from zmoe_lab import course
from zmoe_lab.models import GPT, GPTConfig


def train(bucket_size, overlap=True):
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        "zero_optimization": {"stage": 2, "overlap_comm": overlap, "reduce_bucket_size": bucket_size},
    }
    engine, *_ = zl.initialize(model=GPT(GPTConfig(context=24, width=80, layers=4)), config=config)
    with zl.trace(engine):
        engine.backward(engine(torch.randint(128, (8, 25)).to(engine.device)))
        engine.step()


def backward_ms(run):
    """How long the device takes over backward, up to the end of its last reduction. The time is modelled."""
    backward = run.trace.phases.query("rank == 0 and phase == 'backward'").iloc[0]
    end_us = max(backward.device_end_us, run.trace.buckets.query("rank == 0").end_us.max())
    return (end_us - backward.device_start_us) / 1000


# %% [markdown]
# ## One big bucket
#
# A **bucket** is a buffer into which gradients are copied, so that many can travel in one collective. Sending
# it is called a **flush**. Start with DeepSpeed's default size, which swallows this model whole.

# %%
whole = zl.launch(train, 500_000_000, ranks=4, device="lab")
zl.views.widget("bucket_flushes", whole.trace)

# %% [markdown]
# The network is idle during all of backward, and then the device is idle while the network works.
#
# ## Several buckets
#
# Sending while the device computes is called **overlap**. In the next picture, press Play or drag the slider to
# watch the gradients arrive one by one.

# %%
course.predict("hide_it_all")
several = zl.launch(train, 120_000, ranks=4, device="lab")
course.say(f"""
    Backward and its reductions took **{backward_ms(whole):.2f} ms** with one bucket, and
    **{backward_ms(several):.2f} ms** with {len(several.trace.buckets.query("rank == 0"))}.
""")
zl.views.widget("bucket_flushes", several.trace)

# %% [markdown]
# How does the engine know that a gradient is ready? Autograd calls a hook for each parameter. The hook takes
# the gradient away and puts it in a bucket, which is why `param.grad` is `None` under ZeRO.

# %%
course.source("gradient_hook")

# %% [markdown]
# ## Exercise: the bucket rule
#
# Gradients arrive in order. Before each one goes in, the engine asks your function whether the bucket must
# leave first. Buckets should be as full as they can be without going over their capacity. (The engine never
# asks about an empty bucket, so a gradient larger than the capacity simply travels alone.)


# %%
def bucket_rule(filled, incoming, capacity):
    """Return True if a bucket holding `filled` elements must leave without the next `incoming` ones."""
    # BEGIN SOLUTION
    return filled + incoming > capacity
    # END SOLUTION


course.check("bucket_rule", bucket_rule)

# %% [markdown]
# Here is where your rule was called. The plan is made **once**, alike on all ranks. If each rank packed
# gradients as they happened to arrive, two ranks could add one layer's gradient to another's, with no error.

# %%
course.source("bucket_plan")

# %% [markdown]
# ## Break it
#
# If smaller is better, why not send every gradient the moment that it exists?
# We try that, and also several buckets with `overlap_comm` off.

# %%
course.predict("fastest_buckets")
runs = {
    "one bucket": whole,
    "several": several,
    "one per gradient": zl.launch(train, 1, ranks=4, device="lab"),
    "several, no overlap": zl.launch(train, 120_000, False, ranks=4, device="lab"),
}
table = pd.DataFrame(
    {
        name: {
            "flushes": len(run.trace.buckets.query("rank == 0")),
            "network busy, ms": run.trace.buckets.query("rank == 0").eval("end_us - start_us").sum() / 1000,
            "backward, ms": backward_ms(run),
            "largest bucket, kB": run.trace.buckets.bytes.max() / 1000,
        }
        for name, run in runs.items()
    }
).T.round(2)
display(table)
course.say("""
    A collective's **latency** is the time before its first byte moves. Without overlap, small buckets still save
    memory, but no time.

    | Buckets too large | Buckets too small |
    |---|---|
    | The last one is long, and nothing hides it | Latency is paid again and again |
    | They take memory | The host spends its time launching them |
""")

# %% [markdown]
# ## Exercise: tune it
#
# Find a bucket size for this model that beats every row above. The check gives you the time to beat, and you
# can try as often as you like. `several.trace.fills` lists each gradient's size.

# %%
bucket_size = 30_000  # SOLUTION
course.check("bucket_size", bucket_size)

# %% [markdown]
# ## In the engine
#
# A bucket in flight holds memory, so even with overlap only two may be on their way at once.

# %%
course.source("bucket_flush")

# %% [markdown]
# ## What to keep
#
# - Bucket size changes time and memory. It never changes what is computed, apart from rounding.
# - One large bucket cannot overlap, and tiny ones pay the latency many times. Aim between the two.
# - `overlap_comm` is off by default below stage 3.
#
# Next: [5. Mixture of experts](05_moe.ipynb)
