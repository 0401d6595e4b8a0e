"""How a check gives up when the trace lacks its evidence, so that it is never reported as passed."""

from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.words import name_ranks


class NotCheckedError(Exception):
    """The trace lacks this check's evidence. The argument says why."""


def need(trace: TraceData, *tables: str, otherwise: str = "No optimizer step was recorded.") -> None:
    """Give up unless these tables have rows. If the source said why one is empty, that is the reason."""
    for name in tables:
        if trace.tables[name].empty:
            raise NotCheckedError(trace.info.lacks.get(name, otherwise))


def need_all_ranks(trace: TraceData) -> None:
    if missing := sorted(set(range(trace.info.world_size or 0)) - set(trace.info.ranks)):
        raise NotCheckedError(f"It needs every rank, and the trace lacks {name_ranks(missing)}.")


def vanished_ranks(trace: TraceData) -> list[int]:
    """In a run that failed, the ranks whose process died or was stopped before it wrote its last step."""
    broke = (trace.endings["how"] != "stopped").any()
    wrote = trace.endings.loc[trace.endings["how"] != "suspended", "rank"]
    return sorted(set(trace.info.ranks) - set(wrote)) if broke else []


def need_last_step(trace: TraceData) -> None:
    if vanished := vanished_ranks(trace):
        raise NotCheckedError(f"The step in which the run broke was lost with {name_ranks(vanished)}.")


def need_peers(trace: TraceData) -> None:
    if len(trace.info.ranks) < 2:
        raise NotCheckedError("The trace holds one rank, so there is nothing to compare it with.")
