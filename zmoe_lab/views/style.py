"""One palette and one way to word a number, for every view."""

import math
from collections.abc import Collection
from functools import lru_cache

from zmoe_lab.tables.evidence import rank_list
from zmoe_lab.tables.words import count, name_ranks
from zmoe_lab.tables.words import short_site as short_site

# Okabe and Ito's palette, whose colours stay apart for colour-blind readers.
BLUE, ORANGE, GREEN, PINK, SKY, RED = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"
INK, MUTED, GREY, RULE, WASH, PAPER = "#1b2129", "#59626e", "#a3abb5", "#dde1e6", "#f3f5f7", "#ffffff"

# What each neutral colour becomes in a dark theme. The others serve on both.
DARK = {INK: "#e8ebef", MUTED: "#a9b1bc", GREY: "#6f7884", RULE: "#3a4049", WASH: "#23272d", PAPER: "#111111"}

KINDS = {"dense": BLUE, "expert": ORANGE}
MEMORY = {"parameters": BLUE, "gradients": ORANGE, "optimizer": GREEN, "buffers": PINK, "activations": GREY}

UNRECORDED = "not recorded"


def tint(color: str, strength: float = 0.25) -> str:
    """`color` made translucent, so that it is pale on a light page and dim on a dark one."""
    return f"{color}{round(255 * strength):02x}"


def number(value: float) -> str:
    """Three significant digits, with no exponent for everyday sizes."""
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 999 < abs(value) < 1e7 else f"{value:.3g}"


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.095 or 0.995 <= share < 0.9995 else f"{share:.0%}"


def fraction(value: float) -> str:
    """ "1/8" where the value is one over a whole number."""
    if 1e-9 < value < 0.75 and math.isclose(1 / value, round(1 / value), rel_tol=2e-3):
        return f"1/{round(1 / value)}"
    return number(value)


def byte_unit(largest: float) -> tuple[float, str]:
    units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")]
    return next((unit for unit in units if largest >= unit[0]), (1, "B"))


def size(nbytes: float) -> str:
    scale, unit = byte_unit(nbytes)
    return f"{number(nbytes / scale)} {unit}" if nbytes >= 0 else UNRECORDED


def duration(microseconds: float) -> str:
    if math.isnan(microseconds):
        return UNRECORDED
    units = [(1e6, "s"), (1e3, "ms")]
    scale, unit = next((unit for unit in units if abs(microseconds) >= unit[0]), (1, "µs"))
    return f"{number(microseconds / scale)} {unit}"


def rank_set(ranks: Collection[int]) -> str:
    """As "ranks 0–7" or, where the list would not fit in a label, "5 ranks"."""
    named = name_ranks(ranks).replace("-", "–") if ranks else UNRECORDED
    return named if len(ranks) <= 4 or named.count(",") <= 1 else count(len(ranks), "rank")


@lru_cache(maxsize=1024)
def group_name(cell: str) -> str:
    """`rank_set` of a table's cell, such as "0,2"."""
    return rank_set(rank_list(cell))
