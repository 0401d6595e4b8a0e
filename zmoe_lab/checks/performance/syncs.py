"""The host does not wait for the device in the middle of a pass."""

import pandas as pd

from zmoe_lab.checks.finding import Finding, Findings, Severity, finding_at
from zmoe_lab.checks.requirements import NotCheckedError, need
from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.words import count

_MOST_SITES = 5


def check(evidence: Evidence) -> Findings:
    trace = evidence.trace
    if "syncs" in trace.info.lacks and trace.syncs.empty:
        raise NotCheckedError(trace.info.lacks["syncs"])
    if trace.syncs.empty:
        need(trace, "kernels", otherwise="No work on a device was recorded.")
        return
    rows = trace.syncs
    in_pass = rows["phase"].isin(["forward", "backward"])
    # Outside forward and backward a few waits are normal, as for `loss.item()` or the gradient norm. There a
    # line is reported only if it waits many times per micro-batch.
    recorded = int(trace.phases["micro"].max()) + 1 if len(trace.phases) else 1
    micro_batches = max(trace.info.accumulation_steps or 1, recorded)
    waits = rows.groupby(["rank", "step", "site"])["site"].transform("size")
    repeated = (waits > 4 * micro_batches) & ~rows["by_engine"]
    suspects = rows[(in_pass | repeated) & ~(in_pass & rows["by_engine"] & (rows["stream"] == "copy"))]
    costs = suspects.groupby("site")["duration_us"].sum().sort_values(ascending=False)
    for site in costs.index[:_MOST_SITES]:
        yield _describe(trace, suspects[suspects["site"] == site])
    if suspects.empty and trace.info.source == "profiler":
        yield from _longest_wait(trace)


def _longest_wait(trace: TraceData) -> Findings:
    """A note on a wait that fills most of a step. A profile may lack the phases to tell if it is a fault."""
    row = trace.syncs.nlargest(1, "duration_us").iloc[0]
    share = row["duration_us"] / (trace.steps["end_us"] - trace.steps["start_us"]).max()
    if share > 0.5:
        message = (
            f"One wait, at {row['site']}, lasts {row['duration_us'] / 1000:.3g} ms, {share:.0%} of the "
            "longest step. That is harmless if the device is busy throughout and the host has nothing to "
            "prepare meanwhile."
        )
        yield Finding("syncs", "note", int(row["step"]), (int(row["rank"]),), message, "sync_timeline")


def _describe(trace: TraceData, rows: pd.DataFrame) -> Finding:
    row, steps = rows.iloc[0], len(rows.drop_duplicates(["rank", "step"]))
    cost_us = rows["duration_us"].sum() / steps
    length_us = (trace.steps["end_us"] - trace.steps["start_us"]).mean()
    share = cost_us / length_us if length_us > 0 else float("nan")
    code = f" (`{row['code']}`)" if row["code"] else ""
    phase = f", in {row['phase']}" if row["phase"] else ""
    when = f"{count(round(len(rows) / steps), 'time')} a step{phase}"
    cost = f"{cost_us / 1000:.3g} ms" + (" of modelled time" if trace.info.clock == "modelled" else "")
    cost += f", {share:.0%} of the step" if 0.005 < share <= 1 else ""
    message = f"{row['site']}{code} makes the host wait for the device {when}: {cost}. "
    message += "Meanwhile it enqueues nothing, so the device runs dry afterwards. "
    ours = row["by_engine"] and trace.info.source == "zmoe_lab"
    if ours:
        message += "This wait is the engine's own, and the price of a setting such as `drop_tokens=False`."
    elif "device" in row["op"]:
        message += "Create the tensor on the device, or copy it from pinned memory with `non_blocking=True`."
    else:
        message += "Keep the value on the device, and read it after the step if you need it."
    severity: Severity = "note" if ours or (trace.info.source == "profiler" and share < 0.01) else "warning"
    return finding_at(rows, "syncs", severity, message, "sync_timeline")
