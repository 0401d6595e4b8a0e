"""Run an answer through its checker, and turn whatever happens into a verdict."""

import dis
import inspect
import re
from pathlib import Path
from typing import Any

from zmoe_lab.course import progress
from zmoe_lab.course.exercises import EXERCISES
from zmoe_lab.course.verdict import Mistake, Verdict
from zmoe_lab.ranks import RankError, cells

# Words of an error, and what they mean to someone who has not met it before.
_EXPLANATIONS = {
    "strict mode": "That is a race: on a GPU the result would depend on luck. Something used a tensor while "
    "a copy or a collective was still at work on it. Wait for that first, or do without it.",
    "reduceOp": "The second argument of `all_reduce` is the operation. Name the group: `group=...`.",
    "same collectives": "The ranks fell out of step. Every rank must make the same collective calls, in the "
    "same order and with the same sizes, so never put one under `if rank == ...`.",
    "ReleasedParameterError": "Under ZeRO-3 the parameter is an empty placeholder. Go through the accessors, "
    "such as `zl.safe_get_full_fp32_param`.",
    "name 'world_size' is not defined": "Only `%%ranks` cells have that name. Ask `dist.get_world_size()`.",
    "name 'rank' is not defined": "Only `%%ranks` cells have `rank`. Ask `dist.get_rank()`.",
    "'NoneType'": "Something is `None`. Remember that collectives work in place and return nothing, and "
    "that `param.grad` is `None` under ZeRO.",
    "No backend type": "A collective got a host tensor. Move it to the device first, with `.to(device)`.",
    "same device": "A host tensor met a device tensor. Give new tensors `device=` that of your input.",
}
# The part of a traceback that leads up to the student's function.
_OUR_FRAMES = re.compile(
    r'(?:^  File .*\n(?:    .*\n)*)*^  File ".*contract\.py".*\n(?:    .*\n)*', re.MULTILINE
)


def check(exercise: str, answer: object, *context: Any) -> Verdict:
    """Run `answer` in the real engine. An answer that raises, hangs or crashes gets a verdict too."""
    if exercise not in EXERCISES:
        raise ValueError(f"There is no exercise {exercise!r}. Choose from {', '.join(EXERCISES)}.")
    if answer is None or answer is ...:
        return Verdict(
            exercise, "not yet solved", "Put your answer in place of `None`, and run the cell again."
        )
    if _is_stub(answer):
        hint = "Put your code in place of `raise NotImplementedError`, and run the cell again."
        return Verdict(exercise, "not yet solved", hint)
    verdict = _judge(exercise, answer, context)
    seed = f" {context[0].seed}" if exercise == "mystery" else ""
    # Jupyter starts a kernel in its notebook's folder. A cell may have changed the directory since.
    progress.keep(Path(ipython.starting_dir if (ipython := cells.shell()) else ""), exercise + seed, verdict)
    return verdict


def _judge(exercise: str, answer: object, context: tuple[Any, ...]) -> Verdict:
    try:
        trials = tuple(EXERCISES[exercise](answer, *context))
    except Mistake as mistake:
        return Verdict(exercise, "not right yet", str(mistake))
    except RankError as error:
        if isinstance(error.exception, Mistake):
            return Verdict(exercise, "not right yet", str(error.exception))
        hints = (hint for words, hint in _EXPLANATIONS.items() if words in str(error))
        hint = next(hints, "The run stopped while it used your answer. Here is why.")
        return Verdict(exercise, "not right yet", hint, details=_OUR_FRAMES.sub("", str(error)))
    hint = next((trial.hint for trial in trials if trial.hint), "")
    return Verdict(exercise, "not right yet" if hint else "solved", hint, trials)


def _is_stub(answer: object) -> bool:
    """Looks at the bytecode, which has no trace of a `raise` that was left behind a `return`."""
    return inspect.isfunction(answer) and any(
        instruction.argval is not None and instruction.argrepr.endswith("NotImplementedError")
        for instruction in dis.get_instructions(answer)
    )
