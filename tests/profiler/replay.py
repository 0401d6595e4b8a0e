"""Feed a real profile's launches and kernel durations to the `lab` clock, and compare the host's wait.

    python -m tests.profiler.replay [FILE ...]

The clock gets the host's own time between calls, each kernel's stream and its duration. It never gets
the time at which a launched kernel ran, or how long a call waited.
"""

import sys
from collections import defaultdict
from pathlib import Path

from tests.profiler import real
from zmoe_lab.device.clock import Clock
from zmoe_lab.tracing.profiler.rows import BLOCKING_COPIES, SYNCHRONIZE
from zmoe_lab.tracing.profiler.spans import sort_events
from zmoe_lab.tracing.profiler.stream import read_events

# The same for every trace.
CALL_US = 8.0  # what a blocking call costs when there is nothing to wait for
LAST_PIECE_BYTES = 2**20  # a copy from pageable memory returns once its last piece is staged...
LINK_BYTES_PER_US = 25_000  # ...which then crosses PCIe 4.0


def load(file):
    return sort_events(read_events(Path(file), {}), file)


def blocks(call):
    return call.name in SYNCHRONIZE or call.name in BLOCKING_COPIES


def measured_wait(profile):
    return sum(call.duration for call in profile.calls if blocks(call))


def unlaunched(profile):
    return [work for work in profile.work if profile.launch_of(work) is None]


def modelled_wait(profile):
    clock = Clock()
    launched = defaultdict(list)
    for work in profile.work:
        launched[profile.launch_of(work)].append(work)
    for work in launched[None]:  # the backlog from before the recording began
        clock.launch(work.number("stream"), work.duration)

    stacks = profile.stacks(call for call in profile.calls if call.name.endswith("StreamWaitEvent"))
    current = {}  # by thread: the stream of its last launch, collectives apart
    held_until = defaultdict(float)  # by thread: what its next launch must follow
    collectives_end = total = recorded_now = 0.0

    def enqueue(call):
        nonlocal collectives_end
        for work in launched[call]:
            stream, duration = work.number("stream"), work.duration
            if work.is_collective:  # it reads what the caller's stream has produced
                after = clock.end_us(current.get(call.thread, stream))
                collectives_end = clock.launch(stream, duration, after)[1]
                continue
            if "Pageable" in work.name:  # all but the last piece went while the host was in the call
                staged = min(work.number("bytes"), LAST_PIECE_BYTES) if "HtoD" in work.name else 0
                duration = staged / LINK_BYTES_PER_US
            clock.launch(stream, duration, held_until.pop(call.thread, 0.0))
            current[call.thread] = stream

    for call in profile.calls:
        mirror = profile.waits.get(call.number("correlation"))
        stream = mirror.number("stream") if mirror else -1
        if blocks(call):
            clock.spend(max(0.0, call.start - recorded_now))
            enqueue(call)
            if "Device" in call.name:
                total += clock.wait()
            else:
                stream = mirror.number("wait_on_stream") if mirror and "Event" in call.name else stream
                total += clock.wait(stream if stream >= 0 else current.get(call.thread))
            clock.spend(CALL_US)
            total += CALL_US
        else:
            clock.spend(max(0.0, call.end - recorded_now))
            enqueue(call)
            if call in stacks and mirror:
                clock.hold(stream, clock.end_us(mirror.number("wait_on_stream")))
            elif call in stacks and is_wait_for_a_collective(stacks[call]):
                held_until[call.thread] = collectives_end
        recorded_now = max(recorded_now, call.end)
    return total


def is_wait_for_a_collective(stack):
    """`work.wait()` is a `record_param_comms` that no collective's operator surrounds."""
    names = [frame.name for frame in stack]
    return "record_param_comms" in names and not any(name.startswith(("c10d::", "nccl:")) for name in names)


if __name__ == "__main__":
    print("| Trace | Kernels with no launch | Measured µs | Modelled µs | Error |\n|---|--:|--:|--:|--:|")
    for file in sys.argv[1:] or [real.FOLDER / name for name in real.FILES]:
        profile = load(file)
        measured, modelled = measured_wait(profile), modelled_wait(profile)
        lost = sum(work.kind == "kernel" for work in unlaunched(profile))
        error = f"{modelled / measured - 1:+.0%}" if measured else "no wait"
        print(f"| {Path(file).name.split('.')[0]} | {lost} | {measured:,.0f} | {modelled:,.0f} | {error} |")
