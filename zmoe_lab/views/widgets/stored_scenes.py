"""The scenes that a report carries. It has no kernel to ask, so they are built in advance, as many as fit."""

import base64
from collections.abc import Sequence
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

from zmoe_lab.tables.words import count, name_ranks, spell_ranks
from zmoe_lab.views.catalog import VIEWS, scenes_for
from zmoe_lab.views.drawing.packing import pack
from zmoe_lab.views.scenes.scene import Panel
from zmoe_lab.views.scenes.selection import ViewSource, report_of
from zmoe_lab.views.scenes.state import ViewState
from zmoe_lab.views.widgets.findings import state_of
from zmoe_lab.views.widgets.index import key_of

MOST_SCENES = 3000  # so that writing takes well under a minute
_MOST_VARIANTS = 8  # of one view, at one step and rank


class StoredScenes:
    """Most panels are the same at many steps or ranks, so each distinct one is stored once, as a part."""

    def __init__(self, sources: Sequence[ViewSource], room: int) -> None:
        self._sources, self._room = sources, room
        self.parts: dict[str, int] = {}  # each one's base64, and its number
        self.scenes: dict[
            str, int
        ] = {}  # by `key_of`, the part that lists the scenes and their panels' parts
        self._numbers: WeakKeyDictionary[Panel, int] = WeakKeyDictionary()
        self._ranks: dict[int, set[int]] = {}  # those that have all views, by step
        self._variants_left_out = self._full = False

        first = sources[0]
        shown = [state_of(finding, first) for finding in report_of(first).findings]
        last = first.select(None, None)
        places = [*dict.fromkeys([*((state.step, state.rank) for state in shown), (last.step, last.rank)])]
        # The findings come first, then the other ranks of their steps and of the last one, then other steps.
        for state in shown:
            self._add(state)
        for place in places:
            self._add_views(*place)
        for place in places:
            self._add_variants(*place)
        steps = dict.fromkeys([*(step for step, _ in places), *_spread(first.steps)])
        # In a long run, more steps are worth more than every micro-batch, layer and replay of each.
        short = 3 * len(VIEWS) * len(steps) * len(first.ranks) <= MOST_SCENES
        for place in product(steps, first.ranks):
            if self._full:
                break
            self._add_views(*place)
            if short:
                self._add_variants(*place)
            elif not self._variants_left_out:
                at = first.nearest(*place)
                self._variants_left_out = any(len(view.variants(at)) > 1 for view in VIEWS.values())

    @property
    def steps(self) -> list[int]:
        return sorted({int(key.split("|")[1]) for key in self.scenes}) or [0]

    def left_out(self) -> str:
        """A few sentences on what the report lacks, or ""."""
        first, sentences = self._sources[0], []
        if len(self.steps) < len(first.steps):
            sentences.append(
                f"It has {len(self.steps):,} of {count(len(first.steps), 'step')}: those with findings, the "
                "last, and others spread over the run. Curves over steps are whole."
            )
        lacking = {step: set(first.ranks) - self._ranks.get(step, set()) for step in self.steps}
        if partial := [step for step, ranks in lacking.items() if ranks]:
            where = f"step{'s' * (len(partial) > 1)} {spell_ranks(partial)}"
            sentences.append(f"At {where} it lacks views of {name_ranks(set().union(*lacking.values()))}.")
        if self._variants_left_out:
            sentences.append(
                "It lacks some micro-batches, layers or replays, which their menus do not offer."
            )
        if not sentences:
            return ""
        opening = "To stay under 20 MB and quick to write, this report leaves some things out."
        return " ".join([opening, *sentences, "A notebook that opens the trace shows all."])

    def _add_views(self, step: int, rank: int) -> None:
        if sum(self._add(ViewState(name, step, rank)) for name in VIEWS) == len(VIEWS):
            self._ranks.setdefault(step, set()).add(rank)

    def _add_variants(self, step: int, rank: int) -> None:
        for name, view in VIEWS.items():
            if self._full:
                self._variants_left_out = True
                return
            variants = view.variants(self._sources[0].nearest(step, rank))
            states = [ViewState(name, step, rank, {view.variant: one}) for one in variants[:_MOST_VARIANTS]]
            self._variants_left_out |= sum(map(self._add, states)) < len(variants)

    def _add(self, state: ViewState) -> bool:
        """Store the scenes of `state` if they fit."""
        if key_of(state) in self.scenes:
            return True
        if len(self.scenes) >= MOST_SCENES:
            self._full = True
            return False
        new: dict[str, int] = {}
        numbers: dict[Panel, int] = {}

        def number(value: Any) -> int:
            text = base64.b64encode(pack(value)).decode()
            return (
                self.parts[text] if text in self.parts else new.setdefault(text, len(self.parts) + len(new))
            )

        outlines = []
        for scene in scenes_for(self._sources, state):
            numbers |= {
                one: self._numbers[one] if one in self._numbers else number(one) for one in scene.panels
            }
            outlines.append({**vars(scene), "panels": [numbers[panel] for panel in scene.panels]})
        outline = number(outlines)
        if (size := sum(len(text) + 1 for text in new)) > self._room:
            self._full = True
            return False
        self._room -= size
        self.parts |= new
        self._numbers.update(numbers)
        self.scenes[key_of(state)] = outline
        return True


def _spread(steps: list[int]) -> list[int]:
    """The steps in an order that covers the run evenly wherever it is cut: halves, then quarters."""
    strides = [2**power for power in range(len(steps).bit_length(), -1, -1)]
    return [*dict.fromkeys(step for stride in strides for step in steps[::stride])]
