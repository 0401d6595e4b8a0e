"""Compare what the ranks of a group did, call by call."""

import pandas as pd

from zmoe_lab.tables.data import TraceData


def number_calls(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Add `turn`: a row's place among its rank's rows with the same `keys`."""
    return rows.assign(turn=rows.groupby(["rank", *keys]).cumcount())


def first_disagreement(rows: pd.DataFrame, keys: list[str], what: list[str]) -> pd.DataFrame:
    """The ranks' rows for the earliest turn in which they differ in `what`. It is empty if they never do."""
    distinct = rows.drop_duplicates([*keys, "turn", *what])
    clashes = distinct[distinct.duplicated([*keys, "turn"], keep=False)]
    if clashes.empty:
        return clashes
    earliest = clashes.sort_values("step", kind="stable").iloc[:1]
    return rows.merge(earliest[[*keys, "turn"]])


def detailed_steps(trace: TraceData, rows: pd.DataFrame) -> pd.DataFrame:
    """`rows` without the steps that any rank has thinned out."""
    return rows[~rows["step"].isin(trace.steps.loc[trace.steps["thinned"], "step"])]
