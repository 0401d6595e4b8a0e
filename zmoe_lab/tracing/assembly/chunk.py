"""One step of one rank: its rows as they are written, and packed to be kept or sent to the parent."""

import pickle
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from zmoe_lab.markup import escape_undecodable
from zmoe_lab.tables.data import RunInfo
from zmoe_lab.tables.schema import SCHEMA, TEXT

MAX_ROWS = 100_000  # per table and step, or a long evaluation loop could use any amount of memory

# A few rows per step or per run. They are kept for every step, however long the trace.
# All other tables are a step's "detail", which a long trace may drop.
SUMMARY_TABLES = ("parameters", "coordinates", "steps", "norms", "endings")
_TEXT_COLUMNS = {
    name: [column for column in table if table[column] == TEXT] for name, table in SCHEMA.items()
}

Row = dict[str, Any]


@dataclass
class Chunk:
    """One step of one rank, packed. `summary` and `detail` are from `StepRows.pack`."""

    rank: int
    step: int
    info: RunInfo | None  # sent when it has changed
    run_id: str
    max_bytes: int
    summary: bytes
    detail: bytes


class StepRows:
    """The rows of one step, by table. A DataFrame per step would cost more than all the rest of tracing."""

    def __init__(self) -> None:
        self.single: dict[str, list[Row]] = defaultdict(list)
        self.blocks: dict[str, list[Row]] = defaultdict(list)  # many rows each, as columns
        self.overflowed: set[str] = set()

    def add(self, table: str, /, **row: Any) -> Row:
        """Add a row, which can still be changed until the step is packed."""
        if len(self.single[table]) < MAX_ROWS or table in SUMMARY_TABLES:
            self.single[table].append(row)
        else:
            self.overflowed.add(table)
        return row

    def extend(self, table: str, /, **columns: Any) -> None:
        """Add many rows. A column that is no array has the same value in all of them."""
        self.blocks[table].append(columns)

    def pack(self, summary: bool) -> bytes:
        """The summary tables or the others, as bytes whose size can be budgeted. No pickle is ever saved."""
        chosen = [
            {name: rows for name, rows in tables.items() if rows and (name in SUMMARY_TABLES) == summary}
            for tables in (self.single, self.blocks)
        ]
        return pickle.dumps(chosen, protocol=pickle.HIGHEST_PROTOCOL)


def unpack(packed: Iterable[tuple[int, int, bytes]]) -> dict[str, pd.DataFrame]:
    """Tables from (rank, step, packed rows)."""
    singles: dict[str, list[Row]] = defaultdict(list)
    blocks: dict[str, list[Row]] = defaultdict(list)
    for rank, step, data in packed:
        for gathered, tables in zip((singles, blocks), pickle.loads(data), strict=True):
            for name, rows in tables.items():
                for row in rows:
                    row["rank"], row["step"] = rank, step
                    for column in _TEXT_COLUMNS[name]:
                        if isinstance(text := row.get(column), str) and not text.isascii():
                            row[column] = escape_undecodable(text)  # Arrow holds only valid UTF-8
                gathered[name] += rows
    frames = {name: pd.DataFrame(rows) for name, rows in singles.items()}
    if "endings" in frames:  # only some ranks may know their place
        frames["endings"] = frames["endings"].fillna(dict.fromkeys(_TEXT_COLUMNS["endings"], ""))
    return frames | {name: _stack(some) for name, some in blocks.items()}


def _stack(blocks: list[Row]) -> pd.DataFrame:
    lengths = [len(block["sample"]) for block in blocks]
    names = dict.fromkeys(name for block in blocks for name in block)
    columns = {}
    for name in names:
        parts = [block.get(name, np.nan) for block in blocks]
        columns[name] = np.concatenate([np.broadcast_to(x, n) for x, n in zip(parts, lengths, strict=True)])
    return pd.DataFrame(columns)
