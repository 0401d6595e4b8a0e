"""Every notebook, from its first cell to its last."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import pytest

from notebooks.src import build
from tests.course.running import execute

pytestmark = pytest.mark.notebook

# What a lesson's prose claims about the bold figures that its run fills in, in their order.
CLAIMS = {
    "01": lambda first, last, unigram, held_out, zeroed, broken, healthy: (
        first > unigram > max(last, held_out) and zeroed > held_out + 0.1 and abs(broken - healthy) < 0.01
    ),
    "03": lambda _, *rest: rest[:5] == (2, 2, 12, 1, 1.5) and rest[5] == rest[6] > 6,
    "04": lambda one_bucket, several: several < 0.9 * one_bucket,
    "05": lambda dropped_without, dropped_with: dropped_without > dropped_with + 10,
    "06": lambda gap: gap < 0.02,
    "07": lambda a, b, whole, naive, times, once, stage_2: (
        (a, b, whole) == (3, 4, 5) and once == stage_2 < naive
    ),
    "08": lambda in_bf16, in_fp32, *timings: (in_bf16, in_fp32) == (1, 2),
    "09": lambda loss, loss_before, stops, waited, before, after: (
        loss == loss_before and stops == 3 and 0.03 * before < after - before < waited
    ),
    "10": lambda weights, gathers, elements, at_once: gathers == 2 * weights and at_once < elements / 3,
    "12": lambda before, after, step, *accumulation: (
        after < before - 1 and (step, *accumulation) == (10, 2, 1)
    ),
    "14": lambda without_bias, with_bias: with_bias < 2 < 3 < without_bias,
}
# What it must print or draw, where the prose goes on to rely on that.
SIGHTS = {
    "01": ["overlaps backward", "which is right", "ranks add up to", "The host waits"],
    "02": ["never joined all_reduce"],
    "03": ["{'stage': 0} → lab out of memory", "{'stage': 1} → lab out", "{'stage': 2} → lab out", "4.55 MB"],
    "06": ["ERROR gradient_scale", "0.25     0.5     1.0", "1.00     2.0     4.0", "0.25     1.0     4.0"],
    "07": ["ERROR norm", "On cpu: the norm is", "On lab: No backend type"],
    "08": ["steps are skipped"],
    "09": ["The host waits once", "WARNING syncs", "In[6]:3 (`exp", "reaches `exp_counts.to"],
    "10": ["weight.grad is None", "ZeRO-3 keeps only a slice"],
    "13": ["after del         4.0 MB", "after resize_(0)  0.0 MB"],
    "15": ["Errors: 0. Warnings: 0."],
}


@pytest.fixture(scope="module")
def executed(request, tmp_path_factory):
    """Each selected lesson's solution and student notebook. Two lessons run at once: imports use one core."""
    selected = [
        item.callspec.params["lesson"] for item in request.session.items if item.module is request.module
    ]
    pool, futures = ThreadPoolExecutor(2), {}
    for lesson in selected:
        paths = [build.target(lesson, solved) for solved in (True, False)]
        futures[lesson] = pool.submit(execute, *paths, tmp_path_factory.mktemp(lesson.name[:2]))
    yield futures
    pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("lesson", build.lessons(), ids=lambda lesson: lesson.stem)
def test_a_lesson_runs_to_its_end(lesson, executed):
    solution, student = executed[lesson].result()
    print(  # shown with -s
        f"{lesson.stem}: {solution.seconds:.0f} s, {solution.processor_seconds:.0f} s of processor time, "
        f"{solution.peak_bytes / 1e9:.1f} GB"
    )
    exercises = re.findall(r'^course\.check\("(\w+)"', lesson.read_text(), re.MULTILINE)
    unsolved = "not right yet" if exercises == ["capstone"] else "not yet solved"  # its script is given
    for result, status in ((solution, "solved"), (student, unsolved)):
        verdicts = result.verdicts()
        assert [text.splitlines()[0] for text in verdicts] == [
            f"Exercise {name}: {status}" for name in exercises
        ], verdicts
        assert "Warning:" not in "\n".join(result.texts())
    assert solution.peak_bytes < 4e9
    assert [address for address in solution.addresses if not ip_address(address).is_loopback] == []
    shown = "\n".join(solution.texts())
    assert [sight for sight in SIGHTS.get(lesson.name[:2], ()) if sight not in shown] == []
    figures = [float(x.replace(",", "")) for x in re.findall(r"\*\*([\d.,]+|nan|inf)[ ms%]*\*\*", shown)]
    assert all(map(math.isfinite, figures))
    if claim := CLAIMS.get(lesson.name[:2]):
        assert claim(*figures), figures
