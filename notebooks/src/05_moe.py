# %% [markdown]
# # 5. Mixture of experts
#
# **Goal:** follow a token to its expert and back, and understand capacity, balance and expert parallelism.
# **Length:** 40 minutes.
#
# In a transformer, every token goes through the same feed-forward network. A **mixture of experts** (MoE)
# has several such networks, the **experts**, and sends each token to only `k` of them. The model gains
# parameters while the work per token stays about the same.

# %%
import math

import pandas as pd
import torch

import zmoe_lab as zl
from zmoe_lab import course
from zmoe_lab.models import GPT, GPTConfig, Text

# %% [markdown]
# ## Routing
#
# A small linear layer, the **router**, gives each token a score for each expert. Those scores are the **logits**,
# and the **gate** turns them into choices. (In code, DeepSpeed's name for the router is `layer.gate`.) Here are six tokens and four experts, with k = 1. No ranks yet.


# %%
def make_layer(ep_size=1):
    torch.manual_seed(0)
    return zl.MoE(
        hidden_size=16,
        expert=torch.nn.Linear(16, 16),
        num_experts=4,
        ep_size=ep_size,  # how many ranks split the experts between them
        k=1,
        min_capacity=1,  # an expert's fewest slots. The default is 4, which so few tokens would never fill
        use_rts=False,  # a full expert turns away the latest tokens. By default it picks them at random
    )


layer, tokens = make_layer(), torch.randn(6, 16)
probabilities = layer.gate(tokens).softmax(dim=1).detach()
table = pd.DataFrame(probabilities.numpy()).rename_axis(index="token", columns="expert")
table.assign(choice=probabilities.argmax(dim=1).numpy()).round(2)

# %% [markdown]
# A token's output is its expert's output **times that probability**. A choice has no gradient, so this
# product is how the loss teaches the router.
#
# ## Capacity
#
# Accelerators like shapes that are known in advance. So each expert gets a fixed number of slots, its
# **capacity**. Six tokens over four experts is a fair share of 1.5, rounded up to two slots each. Tokens queue in
# order, and those that find the slots full are **dropped**. Can you find them in the `choice` column?

# %%
course.predict("dropped_token")
output, balance_loss, counts = layer(tokens)
course.say(f"The experts were chosen **{counts.tolist()}** times. Here is the start of each token's output.")
pd.DataFrame(output[:, :4].detach().numpy()).rename_axis(index="token").round(2)

# %% [markdown]
# ## Exercise: how many slots?
#
# The **capacity factor** buys room for an uneven load: at 1.25, each expert has a quarter more slots than its
# fair share. More slots mean fewer drops, but empty slots are computed and sent like full ones.


# %%
def capacity(tokens, experts, k, factor):
    """Return each expert's slots: its fair share of all the choices, times `factor`, rounded up."""
    # BEGIN SOLUTION
    return math.ceil(tokens * k / experts * factor)
    # END SOLUTION


course.check("capacity", capacity)

# %% [markdown]
# ## Expert parallelism
#
# Experts are many, so they are spread over ranks. With `ep_size=2`, two ranks hold one full set between them.
# The weights stay where they are, and the layer's **dispatcher** sends the tokens. Here is the same layer on two
# ranks, each with six tokens of its own. Press **Next** to follow them.


# %%
def route():
    layer = make_layer(ep_size=2)
    torch.manual_seed(torch.distributed.get_rank())
    tokens = torch.randn(6, 16)
    return layer.gate(tokens).softmax(dim=1), layer(tokens)[0]


course.diagrams.token_path(zl.launch(route, ranks=2, device="cpu"), capacity=2)

# %% [markdown]
# With more ranks than one set of experts needs, the ranks form a grid:
#
# | | holds experts 0 and 1 | holds experts 2 and 3 |
# |---|---|---|
# | **expert-parallel group** | rank 0 | rank 1 |
# | **expert-parallel group** | rank 2 | rank 3 |
#
# Tokens travel between the ranks of a row: an **expert-parallel group**. The ranks of a column have the same
# experts, and sum their gradients: they are those experts' **data-parallel group**. Everything that is not an
# expert is **dense**, and its data-parallel group is all the ranks. Let us train a small GPT on this grid, and list
# the collectives of one step.

# %%
text = Text()


def train(steps, balance_weight=0.01, favour=0.0):
    torch.manual_seed(0)
    shape = GPTConfig(
        text.vocab_size, 32, 32, layers=1, experts=4, ep_size=2, k=1, balance_weight=balance_weight
    )
    model = GPT(shape)
    with torch.no_grad():  # for later: tilt the router towards expert 0
        model.blocks[0].norm2.bias += favour
        model.blocks[0].mlp.gate.weight[0] += favour / 2
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
        "zero_optimization": {"stage": 2},
    }
    engine, *_ = zl.initialize(model=model, config=config)
    with zl.trace(engine):
        for batch in text.batches(steps, context=32):
            engine.backward(engine(batch.to(engine.device)))
            engine.step()


# %%
course.predict("all_to_alls")
run = zl.launch(train, 1, ranks=4, device="lab")
calls = run.trace.collectives.query("rank == 0 and op in ['all_to_all', 'reduce_scatter']")
calls[["phase", "op", "label", "group_ranks"]]

# %% [markdown]
# In `group_ranks`, see that rank 0 exchanges tokens with its row, but sums its experts' gradients with its column.
# Lesson 6 turns on that. The routing view shows each expert's load against its capacity:

# %%
zl.views.widget("routing", run.trace)

# %% [markdown]
# This is how autograd learns to go through an all-to-all:

# %%
course.source("all_to_all")

# %% [markdown]
# ## Break it: a head start
#
# We give expert 0 a head start and train twice, with and without a **balance loss**, an extra term that punishes an
# uneven load.

# %%
course.predict("collapse")
runs = {
    f"balance_weight={weight}": zl.launch(train, 30, weight, 0.5, ranks=2, device="cpu")
    for weight in (0, 0.1)
}

totals = {name: run.trace.routing.groupby("step")[["dropped", "routed"]].sum() for name, run in runs.items()}
lost = pd.DataFrame({name: 100 * total.dropped / total.routed for name, total in totals.items()})
lost.plot(ylabel="tokens dropped, %", ylim=(0, None), figsize=(8, 3))
course.say(f"""
    At the last step, **{lost.iloc[-1, 0]:.0f}%** of tokens are dropped without the balance loss, and
    **{lost.iloc[-1, 1]:.0f}%** with it. An expert that gets more tokens learns faster, so the router likes it more, so it
    gets more tokens. That is called **collapse**.
""")

# %% [markdown]
# Counts have no gradient, so the balance loss needs a trick. It multiplies each expert's load by its mean
# probability, and the gradient then lowers the probability of whichever experts are busy.

# %%
course.source("balance_loss")

# %% [markdown]
# ## Exercise: write the gate
#
# Your gate goes into the real layer, on real ranks, with k = 1. `logits` has shape [tokens, experts]. Return
# three tensors, each of shape [tokens, 1]:
#
# - `experts`: each token's best expert.
# - `weights`: that expert's softmax probability.
# - `kept`: True for the first `capacity` tokens that chose each expert.
#
# A loop is fine. For a way without one, try `cumsum` on a one-hot matrix of the choices.


# %%
def top1_gate(logits, k, capacity):
    """Return (experts, weights, kept)."""
    # BEGIN SOLUTION
    weights, experts = logits.softmax(dim=1).max(dim=1, keepdim=True)
    chosen = experts == torch.arange(logits.shape[1], device=logits.device)
    place_in_queue = chosen.cumsum(dim=0).gather(1, experts)  # the first token's is 1
    return experts, weights, place_in_queue <= capacity
    # END SOLUTION


course.check("top1_gate", top1_gate)

# %% [markdown]
# ## What to keep
#
# - The router learns through the probability that multiplies each output, and through the balance loss.
# - Capacity trades dropped tokens against wasted slots. Watch the drop rate, for a model that drops tokens still learns.
# - Tokens travel within an expert-parallel group, a row of the grid. An expert's gradient is summed over its
#   data-parallel group, a column.
#
# Next: [6. Gradient scaling](06_gradient_scaling.ipynb)
