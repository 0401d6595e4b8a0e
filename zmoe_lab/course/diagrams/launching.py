"""The host, the device and the queue between them, around one of the host's waits."""

import numpy as np

from zmoe_lab.course.diagrams.slides import WIDTH, Diagram, Slide
from zmoe_lab.tables.data import TraceData
from zmoe_lab.views.style import BLUE, GREEN, GREY, RED, duration

_PLACES = 40  # kernels that the picture of the queue has room for
_INSTANT = 1e-4  # microseconds. What is launched at a moment is in the queue only after it
_CHART_LEFT, _CHART_TOP, _CHART_BOTTOM = 110, 112, 190


def queue(trace: TraceData) -> Diagram:
    """It follows the first rank through the last step's longest wait: one of your own, if there is any."""
    if not isinstance(trace, TraceData) or trace.kernels.empty or trace.syncs.empty:
        raise ValueError("Give the trace of a run on `lab` in which the host waits, such as `run.trace`.")
    waits = trace.syncs[trace.syncs["rank"] == trace.syncs["rank"].min()]
    waits = waits[waits["step"] == waits["step"].max()]
    wait = waits.sort_values(["by_engine", "duration_us"], ascending=[True, False]).iloc[0]
    kernels = trace.kernels.query(f"rank == {wait['rank']}").sort_values("issue_us")
    issued, started, ended = (kernels[column].to_numpy() for column in ("issue_us", "start_us", "end_us"))
    stops, goes_on = wait["start_us"], wait["start_us"] + wait["duration_us"]
    # The story starts when the queue was last empty, and goes on for a while after the wait.
    finds_it_empty = issued[1:] >= np.maximum.accumulate(ended)[:-1]
    first = issued[1:][finds_it_empty & (issued[1:] < stops)].max(initial=issued[0])
    if ((issued < stops) & (started > stops)).sum() < 2:
        raise ValueError("In this run the host never gets ahead of the device. Try a larger model or batch.")
    last = goes_on + 0.4 * (goes_on - first)

    def length_at(time: float) -> int:
        return int(((issued < time - _INSTANT) & (started > time)).sum())

    times = np.linspace(first, last, 300)
    lengths = np.array([length_at(time) for time in times])

    def x_of(time: float) -> float:
        return _CHART_LEFT + (WIDTH - _CHART_LEFT - 10) * (time - first) / (last - first)

    def draw(caption: str, time: float, is_waiting: bool = False) -> Slide:
        slide, length, running = Slide(caption), length_at(time), (started <= time) & (ended > time)
        for x, title in ((75, "Host (Python)"), (430, f"Kernels in the queue: {length}"), (785, "Device")):
            slide.text((x, 12), title, bold=True)
        slide.box((1, 28), (148, 48), RED if is_waiting else GREEN, "waits" if is_waiting else "runs")
        slide.box((186, 28), (488, 48))
        for index in range(min(length, _PLACES)):
            slide.box((660 - 12 * index, 34), (9, 36), BLUE, strength=0.5)
        if running.any():
            slide.box((711, 28), (148, 48), BLUE, f"runs {kernels['name'][running].iloc[0]}"[:22])
            slide.arrow((678, 52), (707, 52), GREY)
        else:
            slide.box((711, 28), (148, 48), RED, "idle")
        if not is_waiting:
            slide.arrow((153, 52), (182, 52), GREY)
        height = _CHART_BOTTOM - _CHART_TOP
        slide.box((x_of(stops), _CHART_TOP), (x_of(goes_on) - x_of(stops), height), RED, strength=0.1)
        slide.text(((x_of(stops) + x_of(goes_on)) / 2, _CHART_TOP - 9), "the host waits")
        heights = _CHART_BOTTOM - height * lengths / max(lengths.max(), 1)
        slide.line([(_CHART_LEFT, _CHART_BOTTOM), (WIDTH - 10, _CHART_BOTTOM)], GREY)
        slide.line(list(zip(map(x_of, times), heights, strict=True)), BLUE)
        slide.text((_CHART_LEFT - 10, _CHART_TOP + height / 2), "Queue length", "end")
        slide.arrow((x_of(time), _CHART_BOTTOM + 20), (x_of(time), _CHART_BOTTOM + 3), RED)
        slide.text(
            (min(x_of(time), WIDTH - 90), _CHART_BOTTOM + 30), f"{duration(round(time - first))}, modelled"
        )
        return slide

    line = wait["code"] or wait["op"]
    slides = [
        draw(
            "The host puts a kernel in the empty queue, and goes on to its next line at once.",
            first + 2 * _INSTANT,
        ),
        draw("Launching is quicker than computing, so the host gets ahead.", (first + stops) / 2),
        draw(f"The host reaches `{line}`. It needs a result, so it stops.", stops, True),
        draw("The device works the queue off. No time is lost yet.", (stops + goes_on) / 2, True),
        draw("The result is there and the queue is empty. Now the device has nothing to do.", goes_on),
        draw("The host launches again. Until it is ahead, the device idles after short kernels.", last),
    ]
    return Diagram(slides, _CHART_BOTTOM + 42)
