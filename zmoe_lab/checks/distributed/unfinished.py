"""The run came to its end."""

from zmoe_lab.checks.finding import Findings, Severity, finding_at
from zmoe_lab.checks.requirements import need, vanished_ranks
from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.words import name_ranks


def check(evidence: Evidence) -> Findings:
    trace = evidence.trace
    need(trace, "endings", otherwise="The recording had not ended when this trace was taken.")
    broken = trace.endings[trace.endings["how"] != "stopped"]
    if broken.empty:
        return
    # Once one rank is gone, the others fail in their next collective. Look for an error of another kind.
    raised, suspended = (broken[broken["how"] == how] for how in ("raised", "suspended"))
    own = raised[~raised["error"].str.contains(r"(?i)connection (?:closed|reset)|timed out")]
    if own.empty and len(suspended):
        message = (
            f"The process of {name_ranks(suspended['rank'])} was stopped, by a signal such as SIGSTOP or "
            "by a debugger, and did not go on in time."
        )
        yield finding_at(suspended, "unfinished", "warning", message)
        return
    row = next(rows for rows in (own, raised, broken) if len(rows)).sort_values("step", kind="stable").iloc[0]
    same = broken[(broken["error"] == row["error"]) & (broken["step"] == row["step"])]
    where = (
        f"in the {row['phase']} phase of micro-batch {row['micro']}" if row["phase"] else "outside the engine"
    )
    if row["how"] == "raised":
        message = f"On {name_ranks(same['rank'])} the run ended {where}, with {row['error']}"
    else:
        message = f"On {name_ranks(same['rank'])} the run was interrupted {where}."
        for call in trace.collectives[trace.collectives["rank"] == row["rank"]].tail(1).to_dict("records"):
            message += f" The last collective of rank {row['rank']} was {call['op']} at {call['site']}."
    if own.empty and (vanished := vanished_ranks(trace)):
        message = (
            f"The process of {name_ranks(vanished)} died without a word: it was killed, ran out of memory, "
            f"or was aborted in a collective whose sizes did not match. {message}"
        )
    severity: Severity = "error" if len(raised) else "warning"
    yield finding_at(same, "unfinished", severity, message)
