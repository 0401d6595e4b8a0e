# %% [markdown]
# # 1. The tour
#
# **Goal:** train a mixture-of-experts GPT on four ranks, right here, and look inside one training step.
# **Length:** 20 minutes.
#
# Choose **Run ▸ Run All Cells**, scroll back up, and read while it trains. You need not understand it all
# today: each picture below gets a lesson of its own.

# %%
import pandas as pd
import torch

import zmoe_lab as zl
from zmoe_lab import course
from zmoe_lab.models import GPT, GPTConfig, Text

text = Text()  # or any file of yours: Text("my_book.txt")
text

# %% [markdown]
# ## The plan
#
# Large models are trained by many processes at once, usually one per GPU. Each process is a **rank**.
# Every rank puts a little text of its own, a **micro-batch**, through the model. Then the ranks add up their
# gradients, so that together they train one model. A call in which ranks exchange tensors is a **collective**.
#
# A GPU is called the **device**. The CPU beside it, where Python runs, is the **host**. Three ideas let a model
# outgrow one device:
#
# | Idea | In one sentence | Lesson |
# |---|---|---|
# | **ZeRO** | Each rank keeps only a slice, or **shard**, of what training stores. At **stage** 2, written ZeRO-2, that is the gradients and the optimizer's state | 3 |
# | **Mixture of experts** (MoE) | A layer has several small networks, the **experts**. They are spread over the ranks, and each token goes to only some. The rest of the model is called **dense** | 5 |
# | **Offload** | The optimizer runs on the host, where memory is plentiful | 8 |
#
# The config is in DeepSpeed's format, so what you learn here carries over.

# %%
config = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 5e-3}},
    "zero_optimization": {
        "stage": 2,
        "overlap_comm": True,
        "reduce_bucket_size": 20_000,
        "offload_optimizer": {"device": "cpu"},
    },
}

# %% [markdown]
# ## Train
#
# Every rank runs this same function. It is an ordinary PyTorch loop, except that `engine.backward(loss)` and
# `engine.step()` stand where `loss.backward()` and `optimizer.step()` would. `zl.trace` records what happens.
#
# At the end it measures the loss on text that it has not seen, then zeroes every expert and measures again.


# %%
def train(steps):
    torch.manual_seed(0)
    model = GPT(GPTConfig(text.vocab_size, experts=4, ep_size=2))  # 2 ranks split the 4 experts
    engine, *_ = zl.initialize(model=model, config=config)

    with zl.trace(engine):
        for batch in zl.progress(text.batches(steps), "steps"):
            loss = engine(batch.to(engine.device, non_blocking=True))
            engine.backward(loss)
            engine.step()

    unseen = text.batches(1, size=32, held_out=True)[0].to(engine.device)
    model.eval()
    with torch.no_grad():
        with_experts = engine(unseen).item()
        for name, parameter in model.named_parameters():
            if ".experts." in name:
                parameter.zero_()
        return {"held-out": with_experts, "experts zeroed": engine(unseen).item()}


# %%
run = zl.launch(train, 40, ranks=4)

# %%
losses = run.trace.steps.pivot(index="step", columns="rank", values="loss")
axes = losses.plot(ylabel="loss", figsize=(8, 3), title="Four ranks, four streams of text, one model")
axes.axhline(text.unigram_entropy, color="grey", linestyle="--")
course.say(f"""
    The loss fell from **{losses.iloc[0].mean():.2f}** to **{losses.iloc[-1].mean():.2f}**. The dashed line,
    at **{text.unigram_entropy:.2f}**, is the best that a model can do by knowing how common each character is.
""")

# %%
course.predict("experts_matter")
held_out = pd.DataFrame(list(run)).mean()  # run[r] is what rank r returned
course.say(f"""
    On unseen text the loss is **{held_out["held-out"]:.2f}**, and with the experts zeroed it is
    **{held_out["experts zeroed"]:.2f}**.
""")

# %% [markdown]
# Those were four real processes, talking through `torch.distributed`. With no GPU, their tensors lived on
# `lab`, a virtual accelerator. Its arithmetic and its bytes are real. Its **time is modelled**, so the
# timelines below show how a GPU behaves, and not how fast your laptop is.
#
# ## Who holds what?
#
# This diagram is drawn from the run that you have just made. Press **Next** to step through it. E0 to E3 are the
# experts. *(Lessons 3 and 5)*

# %%
course.diagrams.holdings(run.trace)

# %% [markdown]
# A falling loss says little about *how* it fell. Here are four questions that it cannot answer.
#
# ## When do gradients leave?
#
# The ranks do not wait for backward to end before they add up their gradients. They pack them into **buckets**,
# and send each full bucket while the next is still being computed. Sending a bucket is called a **flush**. It is a
# **reduce-scatter**: a collective that adds the ranks' buckets up, and leaves each rank its own shard of the sum.
#
# Below, time runs to the right. A bucket fills up during backward, and each ▼ is a flush. Dense and expert gradients
# have a row each, because different ranks hold them. Only the last few must wait for backward's end. *(Lesson 4)*
#
# Every view answers to the mouse. Point at a stripe or a dotted word to learn what it is, drag to zoom, click a
# bucket to list its parameters, and press Play.

# %%
zl.views.widget("bucket_flushes", run.trace)

# %% [markdown]
# ## What was each gradient divided by?
#
# We want the gradient of the *mean* loss. Four ranks have one loss each, so the right **divisor** for the sum is 4.
#
# That holds for experts too, although only two ranks have each of them. Ranks work in groups of two here, written
# **ep** = 2. Within a group, a collective called **all-to-all** takes each token to the rank that has its expert.
# So the two copies of an expert have between them seen the tokens of all four ranks. The factor in this picture is
# measured from the tensors. *(Lesson 6)*

# %%
zl.views.widget("gradient_scaling", run.trace)

# %% [markdown]
# ## How large is a gradient that nobody has?
#
# **Clipping** shortens a gradient that is too long. It needs the length, or norm, of the whole gradient, and each
# rank has only a shard. Lengths do not add, but **squares add**: each rank sums the squares of its shard, the ranks
# add those sums up, and all take the root. *(Lesson 7)*

# %%
zl.views.widget("norm_averaging", run.trace)

# %% [markdown]
# ## Where does Python wait for the device?
#
# The host queues work for the device and runs ahead. Whenever it needs a result, it must stop until the queue is
# empty. That is a device-to-host **sync**. A long wait can cost little, since the device is busy meanwhile: what
# counts is how long the device idles afterwards. *(Lesson 9)*

# %%
zl.views.widget("sync_timeline", run.trace)

# %% [markdown]
# ## Break it
#
# The engine is made of small **parts** that you can swap. Here is a mistake that real training systems have
# shipped: an expert's gradient is divided by the 2 ranks that hold it, and not by 4. We train for two steps with it.
# (`world_size` is the number of ranks, and `accumulation_steps` is 1 here.)


# %%
def wrong_divisor(world_size, ep_size, accumulation_steps, is_expert):
    ranks_that_hold_it = world_size / ep_size if is_expert else world_size
    return ranks_that_hold_it * accumulation_steps


def train_briefly(parts):
    torch.manual_seed(0)
    model = GPT(GPTConfig(text.vocab_size, experts=4, ep_size=2))
    engine, *_ = zl.initialize(model=model, config=config, parts=parts)
    with zl.trace(engine):
        for batch in text.batches(2):
            engine.backward(engine(batch.to(engine.device, non_blocking=True)))
            engine.step()


broken = zl.launch(train_briefly, zl.Parts(divisor=wrong_divisor), ranks=4)

# %%
course.predict("loss_gives_it_away")
course.say(f"""
    After one update the loss is **{broken.trace.steps.query("step == 1").loss.mean():.4f}**. In the healthy
    run it was **{losses.loc[1].mean():.4f}**. You would never notice, but `zl.diagnose` does:

    > {zl.diagnose(broken.trace).errors[0].message}
""")

# %% [markdown]
# You will mend that divisor yourself in lesson 6. Here is the whole report on the healthy run:

# %%
zl.diagnose(run.trace)

# %% [markdown]
# ## No magic
#
# The engine is written to be read, and the lessons show you its own lines. This is the optimizer step that
# you have just run. By lesson 8 you will have written most of it.

# %%
course.source("step")

# %% [markdown]
# ## Where next
#
# | Lesson | You will write |
# |---|---|
# | [2. Ranks and collectives](02_collectives.ipynb) | An all-reduce, from its two halves |
# | [3. ZeRO stages](03_zero_stages.ipynb) | The memory formula, and a config that fits |
# | [4. Buckets and overlap](04_buckets.ipynb) | The bucket rule |
# | [5. Mixture of experts](05_moe.ipynb) | A gate |
# | [6. Gradient scaling](06_gradient_scaling.ipynb) | The divisor |
# | [7. Norms and clipping](07_norms.ipynb) | The global norm |
# | [8. Offload and CPUAdam](08_offload.ipynb) | Adam |
# | [9. Device-to-host syncs](09_syncs.ipynb) | Code that never waits |
# | [10. Inside ZeRO-3](10_zero3.ipynb) | A pruner for weights that no rank has |
# | [11. Mystery runs](11_mysteries.ipynb) | A diagnosis |
# | [12. Your own run](12_your_own_run.ipynb) | Two lines in your own script |
# | [13. ZeRO from scratch](13_zero_from_scratch.ipynb) | A whole engine, stage by stage |
# | [14. Today's MoE](14_modern_moe.ipynb) | Mixtral's router, and DeepSeek's balancing |
# | [15. Capstone](15_capstone.ipynb) | Three mends to a GPU script |
#
# To explore first, put `run.trace` alone in a cell for all seven views, or try `zl.playground()`.
