"""The way of each token through the router, the slots and the two all-to-alls of an MoE layer."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from zmoe_lab.course.diagrams.slides import WIDTH, Diagram, Point, Slide, colour_of
from zmoe_lab.views.style import GREY

_LEFT, _CELL = 90, 26
_ROWS = {"Tokens": 26, "Slots": 126, "Experts": 226}
_NAMES = "abcdefghijklmnopqrstuvwxyz"


class Token(NamedTuple):
    name: str
    expert: int
    weight: float
    way: list[Point]  # its place in each of the rows. A dropped token has only the first


def token_path(by_rank: Sequence[tuple[Tensor, Tensor]], capacity: int) -> Diagram:
    """For a top-1 layer on one expert-parallel group. Each rank gives its router's scores and its output."""
    ranks, (count, experts) = len(by_rank), by_rank[0][0].shape
    if ranks * max(count, experts * capacity) > 24 or experts % ranks:
        raise ValueError("The diagram has room for 24 tokens and 24 slots, on ranks that share the experts.")
    pitch, local = (WIDTH - _LEFT) / ranks, experts // ranks

    def place(row: str, rank: int, group: int, groups: int, index: int, of: int) -> Point:
        """A rank's part of a row is cut into `groups`, and each of those has `of` places in its middle."""
        middle = _LEFT + pitch * rank + (pitch - 20) * (group + 0.5) / groups
        return middle + (index - of / 2) * (_CELL + 2), _ROWS[row]

    def slot(rank: int, expert: int, index: int) -> list[Point]:
        at_expert = expert // local, expert % local, local, rank * capacity + index, ranks * capacity
        return [place("Slots", rank, expert, experts, index, capacity), place("Experts", *at_expert)]

    tokens: list[Token] = []
    for rank, (scores, output) in enumerate(by_rank):
        taken = [0] * experts
        for index, (weight, choice) in enumerate(zip(*scores.detach().max(dim=1), strict=True)):
            way, expert = [place("Tokens", rank, index, count, 0, 1)], int(choice)
            if output[index].any():  # the layer's output for a dropped token is zero
                way += slot(rank, expert, taken[expert])
                taken[expert] += 1
            tokens.append(Token(_NAMES[len(tokens)], expert, float(weight), way))
        if max(taken) > capacity:
            raise ValueError(f"An expert took {max(taken)} tokens of rank {rank}, so {capacity=} is wrong.")

    def draw(caption: str, start: int, end: int, routed: bool = True, done: bool = False) -> Slide:
        """The tokens are in row `end`, and have come from row `start`."""
        slide = Slide(caption)
        for title, top in _ROWS.items():
            slide.text((_LEFT - 14, top + _CELL / 2), title, "end")
        for rank in range(ranks):
            slide.box((_LEFT + pitch * rank - 4, 1), (pitch - 12, 283), GREY, strength=0.08)
            slide.text((_LEFT + pitch * (rank + 0.5) - 10, 13), f"rank {rank}", bold=True)
            for expert in range(experts):
                for corner in (one for index in range(capacity) for one in slot(rank, expert, index)):
                    slide.box(corner, (_CELL, _CELL), colour_of(expert), strength=0.08)
        for expert in range(experts):
            x, y = place("Experts", expert // local, expert % local, local, 0, 0)
            slide.text((x, y + _CELL + 14), f"expert {expert}")
        for token in tokens:
            colour, is_dropped = colour_of(token.expert) if routed else GREY, len(token.way) == 1
            if is_dropped and max(start, end) > 0:
                slide.box(token.way[0], (_CELL, _CELL), None, "0" if end == 0 else token.name)
                slide.text((token.way[0][0] + _CELL / 2, token.way[0][1] + _CELL + 10), "✗")
                continue
            slide.box(token.way[end], (_CELL, _CELL), colour, token.name.upper() if done else token.name, 0.5)
            if start != end:
                (x0, y0), (x1, y1), down = token.way[start], token.way[end], end > start
                slide.arrow((x0 + 13, y0 + _CELL * down), (x1 + 13, y1 + (-2 if down else _CELL + 2)), colour)
            elif routed and end == 0:
                x, y = token.way[0]
                slide.text((x + _CELL / 2, y + _CELL + 12), f"E{token.expert}")
                slide.text((x + _CELL / 2, y + _CELL + 28), f"{token.weight:.2f}")
        return slide

    dropped = ", ".join(token.name for token in tokens if len(token.way) == 1) or "none"
    slides = [
        draw(f"Each rank has {count} tokens of its own, and {local} of the {experts} experts.", 0, 0, False),
        draw("The router gives each token its best expert, and that expert's probability.", 0, 0),
        draw(
            f"Tokens queue for their expert's {capacity} slots. Late ones are dropped (✗): {dropped}.", 0, 1
        ),
        draw("An all-to-all takes the slots, full or empty, to the rank that has their expert.", 1, 2),
        draw("Each expert computes. It has tokens from every rank. A result is a capital.", 2, 2, done=True),
        draw("A second all-to-all takes the results back to their slots.", 2, 1, done=True),
        draw("Each result is multiplied by its probability. A dropped token gets zero.", 1, 0, done=True),
    ]
    return Diagram(slides, 286)
