"""One collective: each rank's tensor before it and after it, and where each value came from."""

from collections.abc import Sequence
from typing import Any

import torch

from zmoe_lab.course.diagrams.slides import WIDTH, Diagram, Point, Slide, colour_of
from zmoe_lab.views.style import GREY

Place = tuple[int, int]  # a rank, and an index into its tensor

_RESULTS = {
    "all_reduce": "the sum of all ranks' tensors, element by element",
    "reduce_scatter": "chunk {rank} of the sum",
    "all_gather": "every rank's tensor, end to end",
    "all_to_all": "chunk {rank} of every rank's tensor, end to end",
}
_ROW, _TOP, _MOST = 40, 30, 8


def collective(op: str, before: Sequence[Any], after: Sequence[Any]) -> Diagram:
    """`before` and `after` have a small tensor for each rank, as `ranks["name"]` gives them."""
    if op not in _RESULTS:
        raise ValueError(f"There is no diagram of {op!r}. Choose from {', '.join(_RESULTS)}.")
    inputs, outputs = ([torch.as_tensor(one).flatten().tolist() for one in side] for side in (before, after))
    ranks, length = len(inputs), len(inputs[0])
    due = {"reduce_scatter": length / ranks, "all_gather": length * ranks}.get(op, length)
    if [len(one) for one in inputs + outputs] != [length] * ranks + [due] * ranks:
        raise ValueError(f"These are not the sizes of `{op}`'s input and output on {ranks} ranks.")
    if not 0 < max(length, due) <= _MOST or (op == "all_to_all" and length % ranks):
        raise ValueError(f"Give tensors of 1 to {_MOST} elements, which the ranks can cut into equal chunks.")
    cell = min(52, 230 / max(length, due))

    def corner(place: Place, is_output: bool) -> Point:
        return (WIDTH - 300 if is_output else 70) + cell * place[1], _TOP + _ROW * place[0]

    def draw(caption: str, done: int, receiver: int | None = None) -> Slide:
        slide = Slide(caption)
        slide.text((70, 12), "Before", "start", bold=True)
        slide.text((WIDTH - 300, 12), f"After {op}", "start", bold=True)
        sources = {place: _sources(op, place, length, ranks) for place in _places(outputs) if place[0] < done}
        sent = {source for place in sources if place[0] == receiver for source in sources[place]}
        for rank, index in _places(inputs):
            strength = 0.35 if receiver is None or (rank, index) in sent else 0.07
            label = f"{inputs[rank][index]:.3g}"
            slide.box(corner((rank, index), False), (cell - 3, 30), colour_of(rank), label, strength)
        for place in _places(outputs):
            if place not in sources:
                slide.box(corner(place, True), (cell - 3, 30))
                continue
            colour = colour_of(sources[place][0][0]) if len(sources[place]) == 1 else GREY
            slide.box(corner(place, True), (cell - 3, 30), colour, f"{outputs[place[0]][place[1]]:.3g}")
        for rank in range(ranks):
            y = _TOP + _ROW * rank + 15
            slide.text((60, y), f"rank {rank}", "end")
            slide.text((WIDTH - 295 + cell * due, y), f"rank {rank}", "start")
            if receiver is not None:
                end = WIDTH - 306, _TOP + _ROW * receiver + 15 + 5 * (rank - (ranks - 1) / 2)
                slide.arrow((74 + cell * length, y), end, colour_of(rank))
        return slide

    slides = [draw(f"Before `{op}`, each rank has only its own tensor. Press Next.", 0)]
    for rank in range(ranks):
        caption = f"Rank {rank} gets {_RESULTS[op].format(rank=rank)}."
        if len(terms := _sources(op, (rank, 0), length, ranks)) > 1:
            addition = " + ".join(f"{inputs[source][index]:.3g}" for source, index in terms)
            caption += f" Its first element is {addition} = {outputs[rank][0]:.3g}."
        slides.append(draw(caption, rank + 1, rank))
    slides.append(draw("All of that happens at once, in one call that every rank makes.", ranks))
    return Diagram(slides, _TOP + _ROW * ranks)


def _places(tensors: list[list[float]]) -> list[Place]:
    return [(rank, index) for rank, tensor in enumerate(tensors) for index in range(len(tensor))]


def _sources(op: str, place: Place, length: int, ranks: int) -> list[Place]:
    """The input elements that add up to an output element."""
    (rank, index), chunk = place, length // ranks
    if op == "all_gather":
        return [divmod(index, length)]
    if op == "all_to_all":
        return [(index // chunk, rank * chunk + index % chunk)]
    return [(source, index + rank * chunk * (op == "reduce_scatter")) for source in range(ranks)]
