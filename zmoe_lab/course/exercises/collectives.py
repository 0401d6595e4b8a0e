"""Lesson 2: ranks and collectives."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from zmoe_lab import device, events
from zmoe_lab.course import bench
from zmoe_lab.course.verdict import Trial

_LENGTH = 12  # which 2, 3 and 4 ranks all divide


def mean_over_ranks(answer: bench.Answer) -> Iterator[Trial]:
    for ranks in (4, 3):
        run = bench.run(_call, answer, ranks=ranks, device="lab")
        inputs, results = _inputs(ranks), torch.stack([result for result, _, _ in run])
        mean = inputs.mean(dim=0).expand_as(results)
        ratio = bench.factor(results, mean)
        hint = bench.first_match(
            results,
            {
                "": mean,
                "That is the sum. Divide it by the number of ranks.": mean * ranks,
                "That divides by 4 on any number of ranks. Ask `dist.get_world_size()`.": mean * ranks / 4,
                "Each rank got its own `x` back. Return the tensor that `dist.all_reduce` changed.": inputs,
                "Each rank divided its own `x`, but nothing was summed.": inputs / ranks,
            },
            "Every rank must get the same result, and only rank 0 has it. Use `dist.all_reduce`."
            if bench.close(results[0], mean[0])
            else "Sum over the ranks with `dist.all_reduce`, then divide by their number.",
        )
        if not hint and not all(untouched for _, untouched, _ in run):
            hint = (
                "The mean is right, but the caller's `x` changed. `all_reduce` works in place: clone first."
            )
            yield Trial(f"{ranks} ranks", "the mean is right, and `x` was overwritten", hint)
        else:
            yield Trial(f"{ranks} ranks", f"the mean is {bench.in_words(ratio)}", hint)


def two_halves(answer: bench.Answer) -> Iterator[Trial]:
    for ranks in (4, 3):
        run = bench.run(_call, answer, ranks=ranks, device="lab")
        results, calls = torch.stack([result for result, _, _ in run]), run[0][2]
        total = _inputs(ranks).sum(dim=0).expand_as(results)
        if "all_reduce" in calls:
            hint = "That calls `all_reduce` itself. Build it from a reduce-scatter and an all-gather."
        elif calls != ["reduce_scatter", "all_gather"]:
            hint = "Make exactly two calls: a reduce-scatter that sums your chunk, then an all-gather of it."
        else:
            suspects = {"": total, "That is the mean. This exercise wants the sum.": total / ranks}
            hint = bench.first_match(results, suspects, "Gather the chunk that the reduce-scatter gave you.")
        size = bench.in_words(bench.factor(results, total))
        yield Trial(f"{ranks} ranks", f"called {', '.join(calls) or 'nothing'}; the sum is {size}", hint)


def _inputs(ranks: int) -> Tensor:
    return torch.rand(ranks, _LENGTH, generator=torch.Generator().manual_seed(0))


def _call(answer: bench.Answer) -> tuple[Tensor, bool, list[str]]:
    """The result, whether the input survived, and the collectives that were called."""
    accelerator, mine = device.current(), _inputs(dist.get_world_size())[dist.get_rank()]
    x, seen = mine.to(accelerator.device), list[events.Event]()
    accelerator.hooks.subscribe(seen.append)
    result = bench.as_tensor(answer(x), (_LENGTH,), advice="It has the shape of `x` on every rank.")
    calls = [event.op for event in seen if isinstance(event, events.CollectiveStarted)]
    return result, torch.equal(x.cpu(), mine), calls
