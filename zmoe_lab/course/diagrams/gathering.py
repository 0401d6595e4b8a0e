"""ZeRO-3's weights as they are gathered, used and released."""

from collections.abc import Sequence

from zmoe_lab.course.diagrams.slides import WIDTH, Diagram, Slide, colour_of
from zmoe_lab.events import Event, ParameterGathered, ParameterReleased

_LEFT, _TOP, _ROW, _MOST = 60, 44, 34, 8


def gathers(events: Sequence[Event], ranks: int) -> Diagram:
    """`events` are what one rank heard, through `engine.subscribe`, in a forward and a backward pass."""
    moves = [event for event in events if isinstance(event, ParameterGathered | ParameterReleased)]
    sizes = {move.parameter: move.numel for move in moves}
    if not 0 < len(sizes) <= _MOST:
        raise ValueError(f"The diagram shows 1 to {_MOST} gathered weights. These events have {len(sizes)}.")
    pitch, gathered, seen = (WIDTH - _LEFT) / len(sizes), set[str](), set[str]()

    def draw(caption: str) -> Slide:
        slide, chunk = Slide(caption), (pitch - 14) / ranks
        for column, (name, numel) in enumerate(sizes.items()):
            left = _LEFT + pitch * column
            slide.text((left + chunk * ranks / 2, 10), _short(name), bold=name in gathered)
            slide.text((left + chunk * ranks / 2, 28), f"{numel:,}")
            for rank in range(ranks):
                for owner in range(ranks):
                    colour = colour_of(owner) if owner == rank or name in gathered else None
                    slide.box((left + chunk * owner, _TOP + _ROW * rank), (chunk - 2, 26), colour, "", 0.55)
        for rank in range(ranks):
            slide.text((_LEFT - 10, _TOP + _ROW * rank + 13), f"rank {rank}", "end")
        return slide

    slides = [draw("At rest, a rank has only its own chunk of each weight. No layer can run on that.")]
    for move in moves:
        name = _short(move.parameter)
        if isinstance(move, ParameterGathered):
            use = "Gather again, for backward" if move.parameter in seen else "Gather, and use"
            gathered.add(move.parameter)
            seen.add(move.parameter)
            slides.append(draw(f"{use}: an all-gather gives every rank the whole of `{name}`."))
        else:
            gathered.discard(move.parameter)
            slides.append(draw(f"Release: each rank frees the others' chunks of `{name}`. Nothing is sent."))
    return Diagram(slides, _TOP + _ROW * ranks)


def _short(name: str) -> str:
    return ".".join(name.removesuffix(".weight").split(".")[-2:])
