"""The ipywidgets behind a view's controls. Each has a `value`, which is None until the user sets it."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from zmoe_lab.views.catalog import Control, Options

AUTO_WIDTH = {"description_width": "initial"}
_FRAME_MS = 400  # slower than a redraw, so that frames do not queue up


class Menu:
    def __init__(self, label: str) -> None:
        layout = {"width": "auto", "max_width": "440px", "margin": "2px 16px 2px 2px"}
        self.box = self.input = widgets.Dropdown(description=label, style=AUTO_WIDTH, layout=layout)
        self._values: list[Any] = [None]

    def fit(self, options: Options, value: Any) -> None:
        """Offer `options`, and keep `value` if it is among them."""
        self._values = [value for _, value in options]
        if isinstance(value, str) and value not in self._values:  # a path may be given by its end
            value = next((whole for whole in self._values if str(whole).endswith("/" + value)), None)
        self.input.options = [(name, index) for index, (name, _) in enumerate(options)]
        self.input.value = self._values.index(value) if value in self._values else 0
        self.input.disabled = len(options) < 2

    @property
    def value(self) -> Any:
        return self._values[self.input.value or 0]


class Player:
    """A slider with a play button. Its far end means the whole pass."""

    def __init__(self, label: str) -> None:
        self.input = widgets.IntSlider(1, 1, 1, description=label, style=AUTO_WIDTH, continuous_update=False)
        self.input.layout.width = "380px"
        self._play = widgets.Play(1, 1, 1, interval=_FRAME_MS, show_repeat=False)
        self._play.layout = {"width": "auto", "margin": "2px 10px 2px 0"}
        widgets.link((self._play, "value"), (self.input, "value"))
        self._play.observe(self._rewind, "playing")
        self.box = widgets.HBox([self._play, self.input])

    def _rewind(self, change: Any) -> None:
        if change.new and self.value is None:
            self._play.value = 1
            self._play.playing = True

    def fit(self, most: int, value: int | None) -> None:
        self._play.max = self.input.max = max(1, most)
        self.input.value = value or self.input.max
        self._play.disabled = self.input.disabled = most < 2

    @property
    def value(self) -> int | None:
        return self.input.value if self.input.value < self.input.max else None


class Range:
    def __init__(self, label: str) -> None:
        self.box = self.input = widgets.FloatRangeSlider(
            description=label, style=AUTO_WIDTH, continuous_update=False, readout_format=".2f"
        )
        self.input.layout = {"width": "560px", "margin": "2px 24px 2px 2px"}

    def fit(self, most: float, value: tuple[float, float] | None) -> None:
        self.input.max = most or 1.0
        self.input.step = self.input.max / 1000
        self.input.value = value if value and value[0] < most else (0, self.input.max)
        self.input.disabled = not most

    @property
    def value(self) -> tuple[float, float] | None:
        (start, end), step = self.input.value, self.input.step
        return None if end - start > self.input.max - step / 2 else (start, max(end, start + step))


def build(control: Control, changed: Callable[[Any], None]) -> Menu | Player | Range:
    kinds: dict[str, type[Menu | Player | Range]] = {"menu": Menu, "player": Player, "range": Range}
    made = kinds[control.kind](control.label)
    made.input.observe(changed, "value")
    return made
