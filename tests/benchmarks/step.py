"""The training step beside DeepSpeed, DDP and FSDP2, on 2 ranks of 1 thread: time, then peak memory."""

import argparse
import threading
from functools import partial

import psutil
import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests import peers
from tests.benchmarks import harness, trainers
from tests.benchmarks.trainers import COMPUTE_BOUND, STATE_BOUND, Mode

ROWS = [
    (STATE_BOUND, Mode(2)),
    (STATE_BOUND, Mode(2, offload=True)),
    (STATE_BOUND, Mode(3)),
    (STATE_BOUND, Mode(2, offload=True, moe=True)),
    (COMPUTE_BOUND, Mode(2)),
    (COMPUTE_BOUND, Mode(3)),
    (COMPUTE_BOUND, Mode(2, offload=True, moe=True)),
]
# The fastest of these is what DeepSpeed is credited with.
DEEPSPEED_SETTINGS = {
    2: [{}, {"overlap_comm": True}, {"reduce_scatter": False}],
    3: [{}, {"overlap_comm": False}],
}


def contenders(work, mode):
    builders = {"zmoe_lab": partial(trainers.ours, work, mode)}
    if work is STATE_BOUND:
        builders["zmoe_lab, with gloo's own collectives"] = partial(
            trainers.ours_on_gloos_collectives, work, mode
        )
    for settings in DEEPSPEED_SETTINGS[mode.stage]:
        if mode.moe and "reduce_scatter" in settings:  # DeepSpeed refuses that pair
            continue
        builders[f"DeepSpeed {settings or 'defaults'}"] = partial(trainers.deepspeed, work, mode, **settings)
    if mode == Mode(2):
        builders["DDP"] = partial(trainers.ddp, work)
        builders["no communication"] = partial(trainers.no_communication, work)
        builders["no communication, then a barrier"] = partial(trainers.no_communication_in_step, work)
    if mode == Mode(3):
        builders["FSDP2"] = partial(trainers.fsdp2, work)
    return builders


def timed(builders, rounds):
    torch.set_num_threads(1)
    steps = {name: build() for name, build in builders.items()}
    return harness.interleave(steps, rounds, before=dist.barrier)


def peak_megabytes(build):
    """The growth of this process's resident memory, from before the model exists, sampled every ms."""
    torch.set_num_threads(1)
    peers.import_deepspeed()
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample():
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    step = build()
    for _ in range(3):
        step()
    done.set()
    return (max(samples) - samples[0]) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--rows", type=int, nargs="*", default=range(len(ROWS)))
    parser.add_argument("--no-memory", action="store_true")
    args = parser.parse_args()
    peers.deepspeed_path()
    launch = partial(zl.launch, ranks=2, device="cpu", timeout=None)
    print(harness.machine())
    for work, mode in (ROWS[row] for row in args.rows):
        builders = contenders(work, mode)
        timings = launch(timed, builders, args.rounds)[0]
        harness.report(f"{work.name}, {mode}", timings, "zmoe_lab")
        best = min((name for name in timings if "DeepSpeed" in name), key=lambda name: timings[name].median)
        targets = (
            {best: 2, "FSDP2": 1.3, "DDP": 1.1}
            if work is STATE_BOUND
            else {best: 1.0, "no communication": 0.91}
        )
        for peer in targets.keys() & timings.keys():
            harness.verdict(f"Against {peer}", timings["zmoe_lab"].speedup_over(timings[peer]), targets[peer])
        if not args.no_memory:
            ours, theirs = (max(launch(peak_megabytes, builders[name])) for name in ("zmoe_lab", best))
            harness.verdict(
                f"Peak memory, {theirs:.0f} MB for DeepSpeed over {ours:.0f} MB", theirs / ours, 1.0
            )


if __name__ == "__main__":
    main()
