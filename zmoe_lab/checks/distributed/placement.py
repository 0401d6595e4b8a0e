"""A collective between devices is given device tensors."""

from collections.abc import Iterator

from zmoe_lab.checks.finding import Finding, NotCheckedError, first_step, need, ranks_of
from zmoe_lab.events import CONTROL_GROUP
from zmoe_lab.tables.evidence import Evidence


def check(evidence: Evidence) -> Iterator[Finding]:
    trace = evidence.trace
    if trace.info.device == "cpu":
        raise NotCheckedError("On the CPU every tensor is on the host. This check needs `lab` or a GPU.")
    need(
        trace,
        "collectives",
        "endings",
        otherwise="No collective was recorded, or the recording has not ended.",
    )
    # A gloo group rightly takes host tensors, so only a call that ended the run is held against it.
    raised = trace.endings.loc[trace.endings["how"] == "raised", ["rank", "step", "error"]]
    last = trace.collectives.groupby("rank").tail(1).merge(raised, on=["rank", "step"])
    refused = last["error"].str.contains(r"(?i)\b(?:cpu|host)\b")
    wrong = last[(last["device"] == "cpu") & (last["group"] != CONTROL_GROUP) & refused]
    if not wrong.empty:
        step, bad = first_step(wrong)
        row = bad.iloc[0]
        purpose = f" for the {row['label']}" if row["label"] else ""
        message = (
            f"The {row['op']}{purpose} at {row['site']} was given a tensor on the host, and its group works "
            f"on {trace.info.device} tensors only. Under offload, a value computed from gradients lies on "
            "the host: move it to the device for the collective, and back afterwards."
        )
        view = "norm_averaging" if row["phase"] == "step" else "sync_timeline"
        yield Finding("placement", "error", step, ranks_of(bad), message, view)
