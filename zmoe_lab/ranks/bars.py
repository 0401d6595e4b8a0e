"""A progress bar for code that every rank runs."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

from zmoe_lab.comm import world

T = TypeVar("T")


def progress(iterable: Iterable[T], description: str | None = None, **options: Any) -> "tqdm[T]":
    """A tqdm bar over `iterable`. Among ranks, only rank 0 draws it. `options` are tqdm's."""
    defaults = {"file": sys.stdout, "ncols": 80, "disable": world.rank() != 0}
    return tqdm(iterable, description, **{**defaults, **options})
