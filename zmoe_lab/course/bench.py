"""What the checkers share: ranks to run an answer on, a tiny model, and words for a measured factor."""

import math
import numbers
import pickle
import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zmoe_lab import device
from zmoe_lab.course.contract import Answer, Contract
from zmoe_lab.course.verdict import Mistake, Trial
from zmoe_lab.engine import Parts, initialize
from zmoe_lab.engine.engine import Engine
from zmoe_lab.models import GPT, GPTConfig
from zmoe_lab.ranks import launch
from zmoe_lab.ranks.results import Run

# Seconds that one call of an answer may take. A busy laptop does not use up the processor time.
LIMITS = {"processor": 5.0, "clock": 90.0}
VOCABULARY, CONTEXT = 23, 12
STRICT = device.Lab(strict=True)
PLAIN = Contract()

seeds = random.Random()  # each run draws new inputs, so that no answer can be copied from a verdict
_seed = 0  # on a rank, that of the run


def run(job: Answer, answer: object, *args: object, ranks: int, contract: Contract = PLAIN) -> Run:
    """Call `job(answer, *args)` on fresh ranks, so that nothing an answer does can hurt the kernel."""
    if not callable(answer):
        raise Mistake(f"Pass the function itself, without calling it. This is of type `{_type(answer)}`.")
    held = partial(contract.call, answer, dict(LIMITS))
    try:
        return launch(_seeded, seeds.getrandbits(30), job, held, *args, ranks=ranks, device=STRICT)
    except (TypeError, pickle.PicklingError) as error:
        raise Mistake(f"Your function cannot be sent to the ranks. {error}") from None


def _seeded(seed: int, job: Answer, *args: object) -> object:
    global _seed
    _seed = seed
    return job(*args)


def dice() -> random.Random:
    """On a rank: random numbers that are new in each run, and the same on all its ranks."""
    return random.Random(_seed)


def drawn(*shape: int, key: int = 0) -> Tensor:
    """Normal values on the host, new in each run and alike on all ranks. Another `key` gives others."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(_seed + key))


def to_device(tensor: Tensor) -> Tensor:
    return tensor.to(device.current().device)


def on_drawn_inputs(
    answer: Answer, draw: Callable[[random.Random], tuple[Any, ...]], right: Answer, same: Answer
) -> Trial:
    """For a function of plain numbers, which could otherwise be a table of the cases tried so far."""

    def first_wrong(answer: Answer) -> str:
        numbers = dice()
        for arguments in (draw(numbers) for _ in range(200)):
            if not same(yours := answer(*arguments), expected := right(*arguments)):
                return f"for {arguments} you say {yours}, not {expected}"
        return ""

    wrong = run(first_wrong, answer, ranks=1, contract=Contract(on_device=False))[0]
    hint = wrong and f"It must hold for any arguments, but {wrong}."
    return Trial("200 drawn inputs", wrong or "all are right", hint)


def as_number(value: Any) -> float:
    if not (isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)):
        raise Mistake(f"Your function must return one number, and it returned {describe(value)}.")
    return float(value)


def as_truth(value: Any) -> bool:
    if value is None or (hasattr(value, "shape") and math.prod(value.shape) != 1):
        raise Mistake(f"Your function must return True or False, and it returned {describe(value)}.")
    return bool(value)


def as_tensor(value: object, shape: tuple[int, ...], what: str = "result", advice: str = "") -> Tensor:
    if not isinstance(value, Tensor) or value.shape != shape:
        wanted = f"a tensor of shape {list(shape)}"
        raise Mistake(f"The {what} must be {wanted}, and yours is {describe(value)}. {advice}".strip())
    return value


def describe(value: object) -> str:
    if value is None:
        return "`None` (is a `return` missing?)"
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a value of type `{_type(value)}`"


def _type(value: object) -> str:
    return type(value).__name__


def tiny_model(**settings: Any) -> GPT:
    torch.manual_seed(_seed)
    return GPT(GPTConfig(VOCABULARY, CONTEXT, width=10, layers=1, heads=2, **settings))


def tiny_engine(
    stage: int = 2,
    model: Mapping[str, Any] | None = None,
    zero: Mapping[str, Any] | None = None,
    config: Mapping[str, Any] | None = None,
    **parts: Any,
) -> Engine:
    """An engine whose mechanisms all show at this size: several buckets, padding, released parameters."""
    sizes = {
        "reduce_bucket_size": 500,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
    }
    settings = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_clipping": 0,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "zero_optimization": {"stage": stage, **sizes, **(zero or {})},
        **(config or {}),
    }
    return initialize(model=tiny_model(**model or {}), config=settings, parts=Parts(**parts))[0]


def batch(number: int = 0) -> Tensor:
    """Tokens that differ from rank to rank."""
    generator = torch.Generator().manual_seed(_seed + 100 * number + dist.get_rank())
    return to_device(torch.randint(VOCABULARY, (3, CONTEXT + 1), generator=generator))


def backward(engine: Engine, window: int = 0) -> Tensor:
    """Run one accumulation window up to, but not including, its optimizer step. Returns the last loss."""
    steps = engine.gradient_accumulation_steps()
    for micro in range(steps):
        if micro:
            engine.step()
        loss = engine(batch(window * steps + micro))
        engine.backward(loss)
    return loss.detach()


def close(yours: Tensor | float, right: Tensor | float, tolerance: float = 1e-4) -> bool:
    ours, theirs = (torch.as_tensor(value, dtype=torch.float64).detach().cpu() for value in (yours, right))
    return bool((ours - theirs).norm() <= tolerance * theirs.norm())


def factor(yours: Tensor, right: Tensor) -> float:
    """The number that turns `right` into `yours`, or NaN if no number does."""
    yours, right = yours.detach().cpu(), right.detach().cpu()
    best = float((yours.double() * right).sum() / right.double().square().sum())
    return best if close(yours, best * right) else math.nan


def in_words(ratio: float) -> str:
    """2.0 is "twice too large"."""
    if close(ratio, 1):
        return "right"
    if not 0 < ratio < math.inf:
        return "zero" if ratio == 0 else "not a positive multiple of the right value"
    times = max(ratio, 1 / ratio)
    if times < 1.5:
        return f"{100 * abs(ratio - 1):.2g}% too {'large' if ratio > 1 else 'small'}"
    return f"{'twice' if close(times, 2) else f'{times:.3g} times'} too {'large' if ratio > 1 else 'small'}"


def first_match(yours: Tensor | float, suspects: Mapping[str, Tensor | float], otherwise: str) -> str:
    """The hint of the first known wrong result that `yours` equals. The right result has the hint ""."""
    return next((hint for hint, value in suspects.items() if close(yours, value)), otherwise)
