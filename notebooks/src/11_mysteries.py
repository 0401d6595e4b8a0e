# %% [markdown]
# # 11. Mystery runs
#
# **Goal:** find a hidden fault from the evidence alone. **Length:** 40 minutes.
#
# Each mystery is a short training run with one fault planted in the engine. All the faults are real: each was
# once shipped in a public training system. None of them raises an error.

# %%
import pandas as pd

import zmoe_lab as zl
from zmoe_lab import course

first = zl.cases.mystery(seed=5)
pd.Series(first.suspects).to_frame("the suspects")

# %% [markdown]
# ## A method
#
# Do not stare at the loss. Follow the gradient from the tokens to the weights, and at each station ask what
# **must** be true. The first station that fails is the cause, and later failures are only its echoes.
#
# | Station | What must hold | The tab | Lesson |
# |---|---|---|---|
# | Routing | An expert keeps min(routed, capacity) tokens | Routing | 5 |
# | Forward | The host never waits for the device | Sync timeline | 9 |
# | Buckets | They fill before they leave, and hold the same parameters on all ranks | Bucket flushes | 4 |
# | Reduction | Each loss weighs 1/(W·A), at every step | Gradient scaling | 6 |
# | Norm | It is the true norm, on every rank | Norm averaging | 7 |
# | Clipping | The factor is min(1, limit / norm) | Norm averaging | 7 |
# | Update | Every element moves as Adam says, and the model gets the new weights | Updates | 8 |
#
# Some suspects use words from lessons that you may have skipped:
#
# - The optimizer updates fp32 **master weights**, and the model computes with rounded **working weights**.
# - Adam's running means start at zero. **Bias correction** scales them up in the first steps.
# - **Padding** here is filler in the gate's table of scores. It must never take an expert's slot from a real token.
# - **Pruning** sets weights to zero, and they must stay zero.
#
# `zl.diagnose` walks these stations, and would spoil the game. Keep it for afterwards.
#
# ## Exercise: the first mystery

# %%
course.predict("loss_as_a_clue")
first.trace.steps.groupby("step").loss.mean().round(3).to_frame().T

# %% [markdown]
# Now walk the stations, tab by tab, and try more than one step. With `findings=False` the dashboard shows the
# evidence and passes no judgement.

# %%
zl.views.dashboard(first.trace, findings=False)

# %% [markdown]
# Name your suspect by its number or its title, in quotes. Two suspects can fail at the same station, so look at *how* it fails.

# %%
guess = first.case.name  # SOLUTION
course.check("mystery", guess, first)

# %% [markdown] tags=["solution"]
# The gradients are right, and the norm is not. Then ask whether the ranks agree. An average of their norms would be
# wrong alike on all of them. Here they differ, so each has counted something of its own: only its own experts.

# %% [markdown]
# ## Exercise: the second mystery
#
# This time, use the tables behind the pictures. They are plain pandas. Here are two to start with. `ratio` is the
# factor that was measured, divided by the right one. `residual` is the error that is left after that factor: near 0
# for a wrong divisor, and large if the sum itself is wrong.

# %%
second = zl.cases.mystery(seed=6)
second.trace.scaling.groupby(["step", "kind"])[["ratio", "residual"]].agg(["min", "max"]).round(3)

# %%
second.trace.norms.query("step == 0")[["rank", "reported", "true", "limit", "clip_factor"]].round(4)

# %%
guess = second.case.name  # SOLUTION
course.check("mystery", guess, second)

# %% [markdown] tags=["solution"]
# Dense gradients reach the optimizer too small, in the very first step, and no single factor explains them:
# `residual` is large. So it is no wrong divisor. Some of the losses are missing from the sum.

# %% [markdown]
# ## Exercise: write a check
#
# What you did by eye, a program can do on every run. In `trace.norms`, `reported` is the norm that the engine
# used on that rank and step, and `true` is the one that the tracer measured. Your check is tried on a healthy
# run and on several faulty ones. The two differ by rounding even in a healthy run, but an error of 1%
# or more is a fault.


# %%
def norm_is_wrong(trace):
    """Return True if the engine's norm was wrong on any rank, at any step."""
    # BEGIN SOLUTION
    error = (trace.norms["reported"] / trace.norms["true"] - 1).abs()
    return bool((error > 1e-3).any())
    # END SOLUTION


course.check("norm_is_wrong", norm_is_wrong)

# %% [markdown]
# Here is the engine's step once more. You now know a way in which nearly every line of it has gone wrong.

# %%
course.source("step")

# %% [markdown]
# ## Play on
#
# Any seed gives a mystery, and the same one on every laptop, so you can race a neighbour.
#
# ```python
# mystery = zl.cases.mystery(seed=2024)
# zl.views.dashboard(mystery.trace, findings=False)  # investigate
# course.check("mystery", "4957", mystery)           # accuse
# zl.diagnose(mystery.trace)                         # compare notes
# zl.cases.run(mystery.case.name)                    # read the true story, and see the run mended
# ```
#
# `zl.cases.gallery()` lists every case with its source, including those that are never a mystery: the ones that
# crash or hang, and the mistakes in a user's own model or loop.
#
# ## What to keep
#
# - Ask what must hold, and measure it. You need no healthy run to compare with.
# - Go in the gradient's own order, and believe the first failure.
# - The size of an error is a clue: a factor of exactly `ep_size`, W/ep or A points to its cause.
#
# Next: [12. Your own run](12_your_own_run.ipynb)
