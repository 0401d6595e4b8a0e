"""Keep each verdict in a file beside the notebooks, and read such files back."""

import json
import warnings
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from zmoe_lab.course.syllabus import LESSONS
from zmoe_lab.course.verdict import Verdict

FILE = "zmoe-progress.jsonl"
FORMAT = 1


def has_lessons(folder: Path) -> bool:
    return any(folder.glob("[0-9][0-9]_*.ipynb"))


def keep(folder: Path, exercise: str, verdict: Verdict) -> None:
    """One line is appended, so that several kernels can share the file."""
    if not has_lessons(folder):
        return
    time = datetime.now(UTC).isoformat(timespec="seconds")
    entry = {
        "format": FORMAT,
        "time": time,
        "exercise": exercise,
        "solved": verdict.solved,
        "hint": verdict.hint,
    }
    try:
        with (folder / FILE).open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(entry)}")  # the line before may have been cut off by a full disk
    except OSError as error:
        warnings.warn(f"This verdict is not kept for `zmoe-lab progress`: {error}", stacklevel=3)


@dataclass
class Standing:
    """One student's work on one exercise. Attempts count up to the first that solved it."""

    attempts: int = 0
    solved: bool = False
    hint: str = ""  # the last one
    time: str = ""  # of the last attempt that counts

    @property
    def status(self) -> str:
        return "solved" if self.solved else "not right yet" if self.attempts else "not tried"


def read(folder: Path) -> tuple[dict[str, Standing], int]:
    """Each exercise's standing, in the course's order, and the number of lines that could not be read."""
    standings = {name: Standing() for lesson in LESSONS.values() for name in lesson.exercises}
    file, damaged = folder / FILE, 0
    for line in filter(bytes.strip, file.read_bytes().splitlines()) if file.exists() else ():
        try:
            entry = json.loads(line)
            is_newer = entry["format"] > FORMAT
            exercise, hint, time = (str(entry[key]) for key in ("exercise", "hint", "time"))
            solved = entry["solved"] is True
        except (ValueError, KeyError, TypeError, RecursionError):
            damaged += 1
            continue
        if is_newer:
            raise ValueError(f"{file} was written by a newer zmoe-lab. Upgrade this one to read it.")
        if not (so_far := standings.get(exercise, Standing())).solved:
            standings[exercise] = Standing(so_far.attempts + 1, solved, hint or so_far.hint, time)
    return standings, damaged
