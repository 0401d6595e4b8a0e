"""A collective between devices is given device tensors."""

from zmoe_lab.checks.finding import Findings, earliest, finding_at
from zmoe_lab.checks.requirements import NotCheckedError, need
from zmoe_lab.events import CONTROL_GROUP
from zmoe_lab.tables.evidence import Evidence


def check(evidence: Evidence) -> Findings:
    trace = evidence.trace
    if trace.info.device == "cpu":
        raise NotCheckedError("On the CPU every tensor is on the host. This check needs `lab` or a GPU.")
    why = "No collective was recorded, or the recording has not ended."
    need(trace, "collectives", "endings", otherwise=why)
    # A gloo group accepts host tensors, so a call on one counts as a fault only if it ended the run.
    raised = trace.endings.loc[trace.endings["how"] == "raised", ["rank", "step", "error"]]
    last = trace.collectives.groupby("rank").tail(1).merge(raised, on=["rank", "step"])
    refused = last["error"].str.contains(r"(?i)\b(?:cpu|host)\b")
    wrong = last[(last["device"] == "cpu") & (last["group"] != CONTROL_GROUP) & refused]
    if not wrong.empty:
        bad = earliest(wrong)
        row = bad.iloc[0]
        purpose = f" for the {row['label']}" if row["label"] else ""
        message = (
            f"The {row['op']}{purpose} at {row['site']} was given a tensor on the host, and its group works "
            f"on {trace.info.device} tensors only. Under offload, a value computed from gradients lies on "
            "the host: move it to the device for the collective, and back afterwards."
        )
        view = "norm_averaging" if row["phase"] == "step" else "sync_timeline"
        yield finding_at(bad, "placement", "error", message, view)
