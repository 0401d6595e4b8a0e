"""Counts, times and sets of ranks, as messages and captions say them."""

import re
from collections.abc import Iterable
from itertools import groupby, pairwise


def count(number: int, noun: str, plural: str = "") -> str:
    """For example "1 step" or "1,000 steps"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def milliseconds(time_us: float) -> str:
    return f"{time_us / 1000:,.0f} ms" if time_us >= 1e5 else f"{time_us / 1000:.3g} ms"


def spell_ranks(ranks: Iterable[int]) -> str:
    """For example "1, 2, 5-127", or "0, 8 … 120" for evenly spaced ranks."""
    ordered = sorted(set(map(int, ranks)))
    strides = {later - earlier for earlier, later in pairwise(ordered)}
    if len(ordered) > 4 and len(strides) == 1 and strides != {1}:
        return f"{ordered[0]}, {ordered[1]} … {ordered[-1]}"
    words = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        words += run if len(run) < 3 else [f"{run[0]}-{run[-1]}"]
    return ", ".join(words)


def name_ranks(ranks: Iterable[int]) -> str:
    """For example "rank 3" or "ranks 0, 2"."""
    unique = set(ranks)
    return f"rank{'s' * (len(unique) > 1)} {spell_ranks(unique)}"


def short_site(site: str) -> str:
    """ "gate.py:41" for "/long/path/gate.py:41"."""
    return re.split(r"[/\\]", site)[-1] or "line not recorded"
