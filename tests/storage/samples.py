"""Traces with rows in every table, whatever tables the schema has."""

import pandas as pd

from zmoe_lab.tables.data import RunInfo, TraceData
from zmoe_lab.tables.schema import BOOL, FLOAT, INT, SCHEMA, TEXT


def sample(ranks=(0,), world_size=1, run="a", rows=3):
    """Each text cell names `run`, so that a row from another run cannot hide."""
    values = {
        INT: list(range(rows)),
        FLOAT: [float("nan"), *(index / 3 for index in range(1, rows))],
        TEXT: [f"{run} <script>é\n{index}" for index in range(rows)],
        BOOL: [index % 2 == 0 for index in range(rows)],
    }
    tables = {}
    for name, columns in SCHEMA.items():
        frame = pd.DataFrame({column: values[kind] for column, kind in columns.items()})
        tables[name] = pd.concat([frame.assign(rank=rank) for rank in ranks]) if "rank" in columns else frame
    return TraceData(RunInfo(ranks=list(ranks), world_size=world_size, run_id=run, stage=2), tables)


def assert_same(actual, expected):
    assert actual.info == expected.info
    for name in SCHEMA:
        pd.testing.assert_frame_equal(actual.tables[name], expected.tables[name], check_exact=True, obj=name)
