# %% [markdown]
# # 14. Today's MoE
#
# **Goal:** write the routers of Mixtral and DeepSeek-V3, and balance experts with no balance loss.
# **Length:** 40 minutes.
#
# Lesson 5's layer sent each token to one expert, dropped what did not fit, and needed an extra loss. Mixtral
# changes the first two, and DeepSeek-V3 all three.
#
# | | Lesson 5 | Mixtral 8x7B | DeepSeek-V3 |
# |---|---|---|---|
# | Experts for a token | 1 of 4 | 2 of 8 | 8 of 256, and 1 shared |
# | An expert's score | Softmax | Softmax | Sigmoid |
# | Its weight | The score | The chosen scores, scaled to add up to 1 | The same, times a constant |
# | Dropped tokens | Yes | None | None |
# | Kept in balance by | A loss | A loss | Mainly a bias |

# %%
import pandas as pd
import torch
import torch.distributed as dist

import zmoe_lab as zl
from zmoe_lab import course
from zmoe_lab.models import GPT, GPTConfig, Text

# %% [markdown]
# ## Mixtral's router
#
# The router's raw outputs are its **logits**, one for each expert. A token goes to its two best experts, and its
# output is a weighted mean of their results. Papers and libraries describe the weights in two ways.

# %%
course.predict("softmax_order")
logits = torch.tensor([2.0, -1.0, 1.0, 0.5])
best = logits.softmax(dim=0).topk(2).values
print("softmax first:", best / best.sum())
print("top two first:", logits.topk(2).values.softmax(dim=0))

# %% [markdown]
# ## Exercise: Mixtral's router
#
# `logits` has shape [tokens, experts]. A router runs in every layer, so it must not make the host wait for the
# device: no `.item()`, and no Python loop over values.


# %%
def mixtral_router(logits, k):
    """Return (experts, weights), each of shape [tokens, k]."""
    # BEGIN SOLUTION
    best, experts = logits.topk(k, dim=1)
    return experts, best.softmax(dim=1)
    # END SOLUTION


course.check("mixtral_router", mixtral_router)

# %% [markdown]
# ## Shared experts
#
# Some knowledge is of use to every token, and without help each expert learns it again. A **shared expert** is a
# network that *all* tokens go through. Its result is added to that of the chosen experts, which are then free to
# specialise. Here is a model in DeepSeek-V3's style.

# %%
text = Text()


def train(steps, ep_size=1, rate=0.0, favour=0.0):
    torch.manual_seed(0)
    shape = GPTConfig(
        text.vocab_size,
        context=32,
        width=32,
        layers=1,
        experts=8,
        ep_size=ep_size,
        k=2,
        drop_tokens=False,
        score_func="sigmoid",  # each expert is scored by itself, between 0 and 1
        shared_experts=1,
        balance_weight=0,
        bias_update_rate=rate,
    )
    model = GPT(shape)
    with torch.no_grad():  # for later: tilt the router towards experts 0 and 1
        model.blocks[0].norm2.bias += favour
        model.blocks[0].mlp.gate.weight[:2] += favour / 4
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        "zero_optimization": {"stage": 2},
    }
    engine, *_ = zl.initialize(model=model, config=config)
    with zl.trace(engine):
        for batch in text.batches(steps, context=32):
            engine.backward(engine(batch.to(engine.device)))
            engine.step()


# %%
course.predict("shared_holders")
run = zl.launch(train, 1, 2, ranks=4, device="cpu")
rows = run.trace.parameters.query("rank == 0 and parameter.str.contains('mlp.*(?:up|gate).weight')")
rows[["parameter", "kind", "holders"]]

# %% [markdown]
# ## Balancing by a bias
#
# With no capacity, nothing is dropped. But the rank with the busiest expert is then the slowest, and all the others
# wait for it. So the load must still be even. A balance loss does that, at a price: its gradient pulls against
# that of the real task.
#
# DeepSeek-V3 gives each expert a number, its **expert bias**, which is added to its score when experts are
# chosen. After each step, the bias of an expert with more than the mean load falls by a small `rate`, and that of
# one with less rises. We give two experts a head start, and train with and without it.

# %%
course.predict("bias_balances")
runs = {f"rate={rate}": zl.launch(train, 40, 1, rate, 0.3, ranks=2, device="cpu") for rate in (0, 0.02)}
loads = {
    name: run.trace.routing.groupby(["step", "expert"]).routed.sum().unstack() for name, run in runs.items()
}
busiest = pd.DataFrame({name: load.max(axis=1) / load.mean(axis=1) for name, load in loads.items()})
busiest.plot(ylabel="busiest expert's load ÷ the mean", ylim=(1, None), figsize=(8, 3))
course.say(f"""
    In the last step, the busiest expert has **{busiest.iloc[-1, 0]:.1f}** times the mean load without the bias, and
    **{busiest.iloc[-1, 1]:.1f}** times with it.
""")

# %% [markdown]
# ## Exercise: choose with the bias, weigh without it
#
# An expert's score is the sigmoid of its logit. Choose the k experts with the highest score plus bias. Their
# weights are their plain scores, divided by the sum of those.


# %%
def biased_router(logits, bias, k):
    """`bias` has shape [experts]. Return (experts, weights), each of shape [tokens, k]."""
    # BEGIN SOLUTION
    scores = logits.sigmoid()
    experts = (scores + bias).topk(k, dim=1).indices
    chosen = scores.gather(1, experts)
    return experts, chosen / chosen.sum(dim=1, keepdim=True)
    # END SOLUTION


course.check("biased_router", biased_router)

# %% [markdown]
# ## Exercise: move the bias
#
# Every rank has the router, and their copies must stay the same. The bias has no gradient, so no reduction of
# gradients sees to that: your function must. `load` holds how many of *this rank's* tokens chose each expert, as integers.
# An expert with exactly the mean load keeps its bias. Like a router, this must not make the host wait.


# %%
def update_bias(bias, load, rate):
    """Move each bias by `rate`, in place, towards an even load over all ranks. Leave `load` unchanged."""
    # BEGIN SOLUTION
    total = load.clone()
    dist.all_reduce(total)
    bias += rate * (total.float().mean() - total).sign()
    # END SOLUTION


course.check("update_bias", update_bias)

# %% [markdown]
# ## In the engine

# %%
course.source("bias")

# %% [markdown]
# The engine also trains Mixtral and its relatives as the `transformers` library builds them, with their experts
# spread over the ranks. The manual's page "MoE models from transformers" shows how *(optional)*.
#
# ## What to keep
#
# - With several experts for a token, these routers scale the chosen scores to a fixed sum.
# - A shared expert is a dense parameter.
# - The bias chooses and never weighs. It must move by the load of all ranks, or their routers drift apart.
#
# Next: [15. Capstone](15_capstone.ipynb)
