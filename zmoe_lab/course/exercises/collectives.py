"""Lesson 2: ranks and collectives."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from zmoe_lab import events
from zmoe_lab.course import bench
from zmoe_lab.course.contract import listening
from zmoe_lab.course.verdict import Trial


def mean_over_ranks(answer: bench.Answer) -> Iterator[Trial]:
    for ranks in (4, 3):
        inputs, results, _ = _run(answer, ranks, columns=(3,))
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
        yield Trial(f"{ranks} ranks", f"the mean is {bench.in_words(ratio)}", hint)


def two_halves(answer: bench.Answer) -> Iterator[Trial]:
    for ranks in (4, 3):
        inputs, results, calls = _run(answer, ranks, columns=())
        total = inputs.sum(dim=0).expand_as(results)
        if "all_reduce" in calls:
            hint = "That calls `all_reduce` itself. Build it from a reduce-scatter and an all-gather."
        elif calls != ["reduce_scatter", "all_gather"]:
            hint = "Make exactly two calls: a reduce-scatter that sums your chunk, then an all-gather of it."
        else:
            suspects = {"": total, "That is the mean. This exercise wants the sum.": total / ranks}
            hint = bench.first_match(results, suspects, "Gather the chunk that the reduce-scatter gave you.")
        size = bench.in_words(bench.factor(results, total))
        yield Trial(f"{ranks} ranks", f"called {', '.join(calls) or 'nothing'}; the sum is {size}", hint)


def _run(answer: bench.Answer, ranks: int, columns: tuple[int, ...]) -> tuple[Tensor, Tensor, list[str]]:
    """The inputs and the results, with a row for each rank, and the collectives of one call."""
    inputs, results, calls = zip(*bench.run(_call, answer, columns, ranks=ranks), strict=True)
    return torch.stack(inputs), torch.stack(results), calls[0]


def _call(answer: bench.Answer, columns: tuple[int, ...]) -> tuple[Tensor, Tensor, list[str]]:
    """It calls twice, with two sizes, in case the answer keeps something from one call to the next."""
    inputs, results = [], []
    for number, chunk in enumerate(bench.dice().sample(range(2, 8), 2)):
        shape = chunk * dist.get_world_size(), *columns
        inputs.append(bench.drawn(*shape, key=10 * dist.get_rank() + number))
        with listening() as heard:
            result = answer(bench.to_device(inputs[-1]))
        results.append(bench.as_tensor(result, shape, advice="It has the shape of `x` on every rank."))
    calls = [event.op for event in heard if isinstance(event, events.CollectiveStarted)]
    return torch.cat(inputs), torch.cat(results).cpu(), calls
