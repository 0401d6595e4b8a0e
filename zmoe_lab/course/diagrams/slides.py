"""A diagram is a list of slides, and a slide is a caption and some SVG shapes."""

import math
import secrets
from dataclasses import dataclass, field
from html import escape

from zmoe_lab.course.prose import styled
from zmoe_lab.markup import prose_html
from zmoe_lab.views.style import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, tint

WIDTH = 860
_COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, RED)

Point = tuple[float, float]


def colour_of(number: int) -> str:
    """Of a rank, or of an expert."""
    return _COLOURS[number % len(_COLOURS)]


@dataclass
class Slide:
    caption: str
    shapes: list[str] = field(default_factory=list)

    def box(
        self,
        corner: Point,
        size: Point,
        colour: str | None = None,
        label: str = "",
        strength: float = 0.35,
    ) -> None:
        """With no colour it is an empty place, with a dashed outline."""
        (x, y), (width, height) = corner, size
        paint = f'fill="none" stroke="{GREY}" stroke-dasharray="3 3"'
        if colour:
            paint = f'fill="{tint(colour, strength)}" stroke="{tint(colour, min(1, 3 * strength))}"'
        self.shapes.append(
            f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" rx="2" {paint}/>'
        )
        self.text((x + width / 2, y + height / 2), label)

    def text(self, at: Point, text: str, anchor: str = "middle", bold: bool = False) -> None:
        if text:
            self.shapes.append(
                f'<text x="{at[0]:.1f}" y="{at[1]:.1f}" text-anchor="{anchor}" dominant-baseline="central" '
                f'fill="currentColor" font-weight="{600 if bold else 400}">{escape(text)}</text>'
            )

    def line(self, points: list[Point], colour: str) -> None:
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        self.shapes.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.6"/>')

    def arrow(self, start: Point, end: Point, colour: str) -> None:
        angle = math.atan2(end[1] - start[1], end[0] - start[0])
        left, right = (
            (end[0] - 7 * math.cos(angle + turn), end[1] - 7 * math.sin(angle + turn))
            for turn in (-0.45, 0.45)
        )
        self.line([start, end, left, end, right], colour)


@dataclass(frozen=True, repr=False)
class Diagram:
    slides: list[Slide]
    height: float

    def __repr__(self) -> str:
        return "\n".join(f"{number}. {slide.caption}" for number, slide in enumerate(self.slides, 1))

    def _repr_html_(self) -> str:
        """Each slide follows a radio button, and `course.css` shows the one whose button is checked."""
        name, count = f"zl-{secrets.token_hex(4)}", len(self.slides)

        def move(label: str, to: int) -> str:
            target = f' for="{name}-{to}"' if 0 <= to < count else ""
            return f'<label class="zl-move"{target}>{label}</label>'

        slides = "".join(
            f'<input type="radio" name="slide" id="{name}-{number}" aria-label="Step {number + 1} of {count}"'
            f'{" checked" * (number == 0)}><div class="zl-frame">'
            f'<div class="zl-caption">{move("‹ Back", number - 1)}{move("Next ›", number + 1)}'
            f"<span><b>{number + 1} of {count}.</b> {prose_html(slide.caption)}</span></div>"
            f'<svg viewBox="0 0 {WIDTH} {self.height:.0f}" role="img" aria-label="{escape(slide.caption)}">'
            f"{''.join(slide.shapes)}</svg></div>"
            for number, slide in enumerate(self.slides)
        )
        return styled(f'<form class="zl-diagram">{slides}</form>')
