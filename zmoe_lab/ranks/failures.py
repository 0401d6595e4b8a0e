"""Say which rank began the trouble, and how."""

import os
import pickle
import re
import signal
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial

from zmoe_lab.device.observer import code_at, is_library, is_plumbing
from zmoe_lab.ranks import cells
from zmoe_lab.ranks.journal import Entry
from zmoe_lab.ranks.messages import Frame, Raised
from zmoe_lab.ranks.results import RankError, without_frames
from zmoe_lab.ranks.state import RankState
from zmoe_lab.tables.words import name_ranks

SHOWN = 4  # collectives per rank
# What gloo, NCCL and the store raise on a rank whose only fault is that a peer died or never came.
_PEER_LOST = re.compile(
    r"Connection (closed by peer|reset by peer|was likely closed)|Broken pipe.*gloo|gloo.*Broken pipe|"
    r"Timed out waiting \d+ms|pair closure|wait timeout after|remote process exited",
    re.DOTALL,
)
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_SCRIPT_LAUNCHER = os.path.join(_PACKAGE, "scripts", "")

Turn = dict[int, Entry | None]  # each member's call in a group's n-th collective; None if it never made it


def explain(states: list[RankState]) -> RankError:
    raised = [(s.outcome, s) for s in states if isinstance(s.outcome, Raised) and not lost_its_peers(s)]
    dead = [state for state in states if state.died]
    if raised:
        return _exception(*min(raised, key=lambda pair: pair[0].time), states)
    aborted = [state for state in dead if "gloo::" in state.last_words]
    if others := [state for state in dead if state not in aborted]:
        return _death(others[0])
    if aborted:
        headline = (
            f"gloo aborted rank {aborted[0].rank}, as it does when ranks pass tensors of different sizes."
        )
        return _disagreement(headline, aborted[0].rank, states)
    if stopped := [state for state in states if state.stopped_for]:
        return _stop(stopped[0])
    if victims := [(s.outcome, s) for s in states if isinstance(s.outcome, Raised)]:
        outcome, state = min(victims, key=lambda pair: pair[0].time)
        remote = _with_cell_names(outcome.traceback)
        return _disagreement(f"Rank {state.rank} gave up waiting for the others.", state.rank, states, remote)
    longest = max(states, key=lambda state: state.waited)
    if not longest.waited:
        return _stall(states)
    inside = "in" if longest.latest and longest.latest.waiting == "collective" else "for"
    headline = f"The ranks hang: rank {longest.rank} has waited {longest.waited:.0f} s {inside} a collective."
    return _disagreement(headline, longest.rank, states)


def interruption(states: list[RankState]) -> KeyboardInterrupt:
    """The user has stopped the call. It may have been a deadlock, so say where each rank was."""
    waiting = [state.rank for state in states if state.running and state.waited]
    if waiting and not in_sync(states):
        headline = f"Stopped while {name_ranks(waiting)} waited in a collective."
        text = str(_disagreement(headline, waiting[0], states))
    else:
        text = "\n".join(["Stopped.", *(f"rank {state.rank} {_doing(state)}" for state in states)])
    error = KeyboardInterrupt(text)
    vars(error)["_render_traceback_"] = partial(without_frames, error)
    return error


def lost_its_peers(state: RankState) -> bool:
    """Whether the rank raised only because another one died or never came."""
    outcome = state.outcome
    if not isinstance(outcome, Raised):
        return False
    return outcome.kind.startswith(("RuntimeError", "Dist")) and bool(_PEER_LOST.search(outcome.text))


def in_sync(states: list[RankState]) -> bool:
    """Whether all members of each group have started the same number of its collectives."""
    return not any(None in turn.values() for turn in _turns(states))


def ahead(states: list[RankState]) -> set[int]:
    """The ranks that have started a collective which another member has not."""
    return {rank for turn in _turns(states) if None in turn.values() for rank in turn if turn[rank]}


def _stall(states: list[RankState]) -> RankError:
    longest = max(states, key=lambda state: state.stayed)
    lines = [
        f"The run hangs: rank {longest.rank} has slept on one line for {longest.stayed:.0f} s.",
        "If it only waits for something slow, such as a download, pass a larger `timeout=`.",
        "",
        *(f"rank {state.rank} {_doing(state).replace('busy', 'asleep', 1)}" for state in states),
    ]
    return RankError("\n".join(lines), longest.rank)


def _exception(outcome: Raised, state: RankState, states: list[RankState]) -> RankError:
    alike = [
        s.rank
        for s in states
        if isinstance(s.outcome, Raised) and (s.outcome.kind, s.outcome.text) == (outcome.kind, outcome.text)
    ]
    rank = min(alike)  # which of them was quickest is chance
    also = f" (as did {name_ranks(r for r in alike if r != rank)})" if len(alike) > 1 else ""
    first = states[rank].outcome
    assert isinstance(first, Raised)
    exception = None
    with suppress(Exception):  # its class may be unknown here, or want other arguments
        exception = pickle.loads(first.exception or b"")
    remote = _with_cell_names(first.traceback)
    earlier = first.earlier and f"\n{first.earlier}"
    message = f"rank {rank}{also} raised {first.kind}: {first.text}{earlier}\n\nOn rank {rank}:\n{remote}"
    return RankError(message.rstrip(), rank, remote, exception)


def _death(state: RankState) -> RankError:
    lines = [f"rank {state.rank} {_how_it_ended(state)}."]
    if state.process.exit_code == -signal.SIGKILL:
        lines.append(
            "Unless someone killed it, the system ran out of memory. "
            "Use fewer ranks, a smaller model or batch, or a higher ZeRO stage."
        )
    if where := _where(state.stack):
        lines.append(f"It was last seen at {where}")
    if state.last_words.strip():
        lines += ["Its last words:", *(f"    {line}" for line in state.last_words.strip().splitlines()[-8:])]
    return RankError("\n".join(lines), state.rank)


def _stop(state: RankState) -> RankError:
    lines = [
        f"rank {state.rank} has been stopped for {state.stopped_for:.0f} s, by a signal such as SIGSTOP or "
        "by a debugger. To pause a rank on purpose, pass a larger `timeout=`."
    ]
    if where := _where(state.stack):
        lines.append(f"It was last seen at {where}")
    return RankError("\n".join(lines), state.rank)


def _how_it_ended(state: RankState) -> str:
    code = state.process.exit_code
    if code is None:
        return "ended because the process that forked it was killed"
    if code >= 0:
        return f"exited with code {code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"


def _disagreement(headline: str, rank: int, states: list[RankState], remote: str = "") -> RankError:
    turns = _turns(states)
    # Blame a mismatched call first, since it makes ranks miss later ones. Of the ranks that missed a call,
    # blame first those that are not themselves blocked in another.
    verdicts = [verdict for turn in turns if (verdict := _odd_call(turn))]
    absences = [verdict for turn in turns if (verdict := _absence(turn))]
    verdicts += sorted(absences, key=lambda verdict: states[verdict[0]].waited > 0)
    lines = [headline]
    if verdicts:
        rank = verdicts[0][0]
        lines.append(verdicts[0][1])
    lines.append("All members of a group must call the same collectives, in the same order.")
    if any(s.waited and any(f[2] == "new_group" for f in s.stack) for s in states):
        lines.append("Every rank must call `new_group`, even one that will not be a member.")
    if any(s.running and not s.waited for s in states) and any(s.waited for s in states):
        lines.append("If a rank is only slow, pass a larger `timeout=`.")
    for state in states:
        lines += ["", f"rank {state.rank} {_doing(state)}"]
        entries = state.process.journal.entries()[-SHOWN:]
        lines += [f"    {_call(e)}, {_group(e)}\n        {_site(e.site)}" for e in entries]
        if not entries:
            lines.append("    no collective so far")
    if remote:
        lines += ["", remote.rstrip()]
    return RankError("\n".join(lines), rank, remote)


def _turns(states: list[RankState]) -> list[Turn]:
    """Line the ranks' journals up, collective by collective. A journal forgets its oldest entries."""
    journals = [state.process.journal for state in states]
    table: dict[tuple[str, tuple[int, ...], int], Turn] = defaultdict(dict)
    latest: dict[tuple[int, str, tuple[int, ...]], int] = {}
    complete = set()
    for rank, journal in enumerate(journals):
        entries = journal.entries()
        if len(entries) == journal.count:
            complete.add(rank)
        for entry in entries:
            if not entry.is_pairwise:
                table[entry.group, entry.members, entry.turn][rank] = entry
                latest[rank, entry.group, entry.members] = entry.turn
    for (group, members, number), turn in table.items():
        for rank in members:
            if latest.get((rank, group, members), 0 if rank in complete else number) < number:
                turn[rank] = None
    return [table[key] for key in sorted(table, key=lambda key: key[2])]


def _odd_call(turn: Turn) -> tuple[int, str] | None:
    entries = {rank: entry for rank, entry in turn.items() if entry}
    # Only in an all-to-all may ranks rightly pass different sizes.
    shapes = {r: (e.op, e.dtype, 0 if e.op == "all_to_all" else e.numel) for r, e in entries.items()}
    usual = Counter(shapes.values()).most_common(1)[0][0]
    odd = [rank for rank in shapes if shapes[rank] != usual]
    if not odd:
        return None
    others = [rank for rank in shapes if shapes[rank] == usual]
    rank = odd[0]
    mine, theirs = entries[rank], entries[others[0]]
    calls = f"rank {rank} called {_call(mine)} and {name_ranks(others)} {_call(theirs)}"
    return rank, f"At {_group(mine)}, {calls}."


def _absence(turn: Turn) -> tuple[int, str] | None:
    absent = sorted(rank for rank, entry in turn.items() if entry is None)
    if not absent:
        return None
    entry = next(entry for entry in turn.values() if entry)
    return absent[0], f"{name_ranks(absent).capitalize()} never joined {_call(entry)}, {_group(entry)}."


def _doing(state: RankState) -> str:
    if state.died:
        return _how_it_ended(state)
    if state.stopped_for:
        return "is stopped"
    if isinstance(state.outcome, Raised):
        return f"raised {state.outcome.kind}"
    if state.outcome is not None:
        return "has returned"
    where = f" at {site}" if (site := _where(state.stack)) else ""
    return f"is waiting{where}" if state.waited else f"is busy{where}"


def _where(stack: tuple[Frame, ...]) -> str:
    line = users_line(stack)
    return line and _site(line)


def users_line(stack: tuple[Frame, ...]) -> str:
    """The innermost line that the user wrote, as `path:line`, or else the innermost of all.

    It is empty if the rank was never seen, or only while the launcher was starting or ending its script.
    """
    foreign = [frame for frame in stack if not (frame[0].startswith(_PACKAGE) or is_plumbing(frame[0]))]
    if not stack or (not foreign and any(frame[0].startswith(_SCRIPT_LAUNCHER) for frame in stack)):
        return ""
    file, line, _ = ([frame for frame in foreign if not is_library(frame[0])] or stack)[-1]
    return f"{file}:{line}"


def _site(site: str) -> str:
    return f"{cells.label_site(site)}  {code_at(site)}".rstrip()


def _call(entry: Entry) -> str:
    size = f" of {entry.numel} × {entry.dtype.removeprefix('torch.')}" if entry.op != "barrier" else ""
    label = f" ({entry.label})" if entry.label else ""
    module = f" in {entry.module}" if entry.module and entry.module not in entry.label else ""
    return f"{entry.op}{size}{label}{module}"


def _group(entry: Entry) -> str:
    where = f"group {entry.group!r} {list(entry.members)}"
    return f"in {where}" if entry.is_pairwise else f"call {entry.turn} of {where}"


def _with_cell_names(traceback: str) -> str:
    return re.sub(r'(?<=File ")[^"]+', lambda match: cells.label(match[0]), traceback)
