"""Find the rows of `collectives`, on different ranks, that are one and the same call.

A recording has every call, so a group's n-th call of a step is the same on all its ranks. A profile is a
window that opens at any moment and may not name the group, so its calls are matched by when they end.
"""

import numpy as np
import pandas as pd

from zmoe_lab.events import LATE_CHECK
from zmoe_lab.tables.data import TraceData

# No rank can leave one of these before all have entered. The root of a broadcast, for one, need not wait.
BLOCKING = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
_PAIRWISE = ("send", "recv", "send_recv")
_CLOSE_US = 10.0  # how far apart the ends of one NCCL kernel lie on the GPUs of a host
_PROBES, _VOTERS, _MOST_SHIFTS = 8, 64, 2048  # these bound the search for a shift in a long profile


def match_calls(trace: TraceData) -> pd.DataFrame:
    """A row for each timed collective: its `row` number in the table, `rank`, `call` and own times."""
    table = trace.collectives
    group = _numbered(table["group"], table["group_ranks"])
    rows = pd.DataFrame(
        {
            "row": np.arange(len(table)),
            "group": group,
            "op": _numbered(table["op"]),
            "blocking": table["op"].isin(BLOCKING).to_numpy(),
            **{name: table[name].to_numpy() for name in ("rank", "step", "start_us", "end_us")},
        }
    )
    usable = ~table["op"].isin(_PAIRWISE).to_numpy() & (rows["rank"] >= 0)
    timed = np.isfinite(rows["start_us"]) & np.isfinite(rows["end_us"]) & (rows["end_us"] >= rows["start_us"])
    timed &= (
        table["label"] != LATE_CHECK
    ).to_numpy()  # no rank waits in it, and each ends it in its own time
    if "endings" in trace.info.lacks or (table["group_ranks"] == "").any():
        # Only in an all-reduce must every rank's kernel be given the same size.
        size = table["numel"].where(table["op"] == "all_reduce", 0)
        rows = rows.assign(signature=_numbered(table["step"], table["op"], size))[usable & timed]
        return rows.assign(call=_by_time(rows))
    rows = rows[usable]
    position = rows.groupby(["rank", "step", "group"], sort=False).cumcount()
    return rows.assign(call=_numbered(rows["step"], rows["group"], position, rows["op"]))[timed[usable]]


def _numbered(*columns: pd.Series) -> np.ndarray:
    """A number for each distinct combination of values."""
    numbers = np.zeros(len(columns[0]), dtype=np.int64)
    for column in columns:
        codes, values = pd.factorize(column, use_na_sentinel=False)
        numbers = pd.factorize(numbers * len(values) + codes)[0]
    return numbers


def _by_time(rows: pd.DataFrame) -> np.ndarray:
    """Match each rank's calls with those of the rank that recorded most of the group's."""
    calls = np.arange(len(rows))  # until it is matched, each row is a call of its own
    # numpy orders complex numbers by their real part first, so one sorted array serves every signature.
    ends = rows["signature"].to_numpy() + 1j * rows["end_us"].to_numpy()
    durations = (rows["end_us"] - rows["start_us"]).to_numpy()
    members: dict[int, list[np.ndarray]] = {}
    for own in rows.groupby(["group", "rank"]).indices.values():
        members.setdefault(rows["group"].iloc[own[0]], []).append(np.asarray(own))
    for ranks in members.values():
        anchor, *others = sorted(ranks, key=len, reverse=True)
        anchor = anchor[np.argsort(ends[anchor])]
        for own in others:
            nearest, gap = _nearest(ends[anchor], ends[own] + 1j * _best_shift(ends[anchor], ends[own]))
            # Between hosts, the ends of a long transfer lie further apart.
            close = np.flatnonzero(
                gap <= 5 * _CLOSE_US + np.minimum(durations[own], durations[anchor[nearest]]) / 2
            )
            close = close[np.argsort(gap[close], kind="stable")]
            close = close[np.unique(nearest[close], return_index=True)[1]]  # one row of a rank for each call
            # Some shift makes any two calls coincide, so a single match among several calls proves nothing.
            if len(close) >= min(2, len(own)):
                calls[own[close]] = anchor[nearest[close]]
    return calls


def _best_shift(anchor: np.ndarray, own: np.ndarray) -> float:
    """The shift of the clock that makes most of the `own` calls end together with one of the `anchor`'s."""
    first, stop = (np.searchsorted(anchor.real, own.real, side) for side in ("left", "right"))
    shared = np.flatnonzero(stop > first)
    if not len(shared):
        return 0.0
    shifts = np.concatenate(
        [anchor[first[probe] : stop[probe]].imag - own[probe].imag for probe in _spread(shared, _PROBES)]
    )
    shifts = shifts[np.argsort(np.abs(shifts))[:_MOST_SHIFTS]]
    gaps = _nearest(anchor, own[_spread(shared, _VOTERS)] + 1j * shifts[:, None])[1]
    # Layers repeat, so a shift by one layer fits roughly too. A close fit therefore counts for much more.
    return float(shifts[(1 / (1 + gaps / _CLOSE_US)).sum(axis=1).argmax()])


def _spread(values: np.ndarray, most: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(most, len(values))).astype(int)]


def _nearest(anchor: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each end, the anchor's nearest call with its signature, and the gap. That is infinite if none."""
    after = np.searchsorted(anchor, ends)
    sides = np.clip([after - 1, after], 0, len(anchor) - 1)
    gaps = np.where(anchor.real[sides] == ends.real, np.abs(anchor.imag[sides] - ends.imag), np.inf)
    return np.where(gaps[0] <= gaps[1], sides[0], sides[1]), gaps.min(axis=0)
