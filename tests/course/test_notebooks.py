"""Every notebook, from a clean kernel to its end."""

import math
import re

import pytest

from notebooks.src import build
from tests.course.running import execute

pytestmark = pytest.mark.notebook

# What a lesson's prose claims about the bold figures that its run fills in, in their order.
CLAIMS = {
    "01": lambda first, last, unigram, held_out, zeroed, broken, healthy: (
        first > unigram > max(last, held_out) and zeroed > held_out + 0.1 and abs(broken - healthy) < 0.01
    ),
    "03": lambda _, *bytes_and_traffic: bytes_and_traffic == (2, 2, 12, 1, 1.5),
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
}
# What it must print or draw, where the prose goes on to rely on that.
SIGHTS = {
    "01": ["overlaps backward", "which is right", "add up to a norm", "The host waits"],
    "02": ["never joined all_reduce"],
    "03": ["{'stage': 0} → lab out of memory", "{'stage': 2} → lab out of memory"],
    "06": ["ERROR gradient_scale"],
    "07": ["ERROR norm", "On cpu: the norm is", "On lab: No backend type"],
    "09": ["The host waits once", "WARNING syncs", 'In[5]:3 (`exp_counts.to("cpu")`)'],
    "10": ["weight.grad is None", "ZeRO-3 keeps only a slice"],
}


def variants():
    """A lesson with no exercise is the same notebook twice, and runs once."""
    for lesson in build.lessons():
        yield pytest.param(lesson, True, id=f"{lesson.stem}-solution")
        if "SOLUTION" in lesson.read_text():
            yield pytest.param(lesson, False, id=f"{lesson.stem}-student")


@pytest.mark.parametrize(("lesson", "solved"), list(variants()))
def test_a_notebook_runs_to_its_end(lesson, solved, tmp_path):
    result = execute(build.target(lesson, solved), tmp_path)
    print(f"{lesson.stem}: {result.seconds:.0f} s, {result.peak_bytes / 1e9:.1f} GB")  # shown with -s
    exercises = re.findall(r'^course\.check\("(\w+)"', lesson.read_text(), re.MULTILINE)
    status = "solved" if solved else "not yet solved"
    verdicts = result.verdicts()
    assert [text.splitlines()[0] for text in verdicts] == [
        f"Exercise {name}: {status}" for name in exercises
    ], verdicts
    assert result.peak_bytes < 4e9
    shown = "\n".join(result.texts())
    assert "Warning:" not in shown
    assert [sight for sight in SIGHTS.get(lesson.name[:2], ()) if sight not in shown] == []
    figures = [float(x.replace(",", "")) for x in re.findall(r"\*\*([\d.,]+|nan|inf)[ ms%]*\*\*", shown)]
    assert all(map(math.isfinite, figures))
    if claim := CLAIMS.get(lesson.name[:2]):
        assert claim(*figures), figures
