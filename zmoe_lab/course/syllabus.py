"""The lessons, what each needs before it, and its exercises."""

from typing import NamedTuple


class Lesson(NamedTuple):
    needs: tuple[int, ...]
    exercises: tuple[str, ...] = ()  # a mystery's name includes its seed


LESSONS = {
    1: Lesson(()),
    2: Lesson((), ("mean_over_ranks", "two_halves")),
    3: Lesson((1, 2), ("chunk_bounds", "state_bytes", "make_it_fit")),
    4: Lesson((3,), ("bucket_rule", "bucket_size")),
    5: Lesson((1, 2), ("capacity", "top1_gate")),
    6: Lesson((5,), ("divisor", "average_gradient")),
    7: Lesson((3, 5), ("global_norm", "clip_factor")),
    8: Lesson((3,), ("any_overflow", "adam_step")),
    9: Lesson((5,), ("count_tokens", "masked_mean")),
    10: Lesson((3,), ("snip_scores", "prune_lowest")),
    11: Lesson((6, 7), ("mystery 5", "mystery 6", "norm_is_wrong")),
    12: Lesson((3, 5)),
    13: Lesson((6, 7, 10), ("stage_0", "stage_1", "stage_2", "stage_3", "finish_the_engine")),
    14: Lesson((9,), ("mixtral_router", "biased_router", "update_bias")),
    15: Lesson((6, 9), ("capstone",)),
}


def lesson_of(exercise: str) -> int | None:
    """None for one that no lesson sets, such as a mystery with a seed of the student's own."""
    return next((number for number, lesson in LESSONS.items() if exercise in lesson.exercises), None)
