"""The figures that `zmoe-lab run` prints above the findings."""

import pandas as pd

import zmoe_lab as zl
from zmoe_lab.cli.run_summary import summary
from zmoe_lab.scripts.progress import Progress
from zmoe_lab.tables.data import RunInfo


def printed(**tables):
    trace = zl.Trace(RunInfo(ranks=[0, 1]), {name: pd.DataFrame(rows) for name, rows in tables.items()})
    return " ".join(summary("train.py", trace, Progress(0), "cuda").split())


def test_waits_are_counted_on_the_ranks_that_have_them():
    counts = {"log": (8, 0), "gather": (97, 60), "upload": (3, 3)}
    syncs = [
        {"rank": rank, "site": f"{name}.py:1", "code": name, "duration_us": 50}
        for name, times in counts.items()
        for rank in [0] * times[0] + [1] * times[1]
    ]
    assert printed(syncs=syncs).endswith(
        "60-97 × 50 µs gather.py:1 gather 8 × 50 µs log.py:1 log (rank 0 only) 3 × 50 µs upload.py:1 upload"
    )


def test_the_part_of_the_peak_that_no_reading_saw_is_named():
    row = {"rank": 0, "place": "device", "phase": "backward", "moment": "after backward", "parameters": 10**6}
    text = printed(memory=[row | {"peak": 201 * 10**6}])
    assert "The other 200 MB were temporary tensors and buffers, in the backward phase." in text
    assert "The other" not in printed(memory=[row | {"peak": 10**6}])
    assert "The other" not in printed(memory=[row | {"peak": -1}])
