"""Show which exercises a student has solved, or a room of them, with attempts and the last hint."""

import argparse
import csv
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from zmoe_lab import atomic
from zmoe_lab.course import progress
from zmoe_lab.course.progress import Standing
from zmoe_lab.course.syllabus import lesson_of
from zmoe_lab.markup import escape_undecodable, printable

Room = dict[str, dict[str, Standing]]  # by student, then by exercise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="*", type=Path, default=[Path()], metavar="FOLDER",
        help="a student's lessons, or a folder of such folders (default: this one)",
    )  # fmt: skip
    parser.add_argument("--csv", action="store_true", help="write a row for each student and exercise")


def run(options: argparse.Namespace) -> int:
    room: Room = {}
    students = _named([one for given in options.folders for one in _students_in(given)])
    for name, folder in students.items():
        try:
            room[name], damaged = progress.read(folder)
        except (OSError, ValueError) as error:
            if len(students) == 1:
                raise
            print(f"{_one_line(name)} is left out. {_one_line(str(error))}", file=sys.stderr)
            continue
        if damaged:
            file = _one_line(str(folder / progress.FILE))
            print(f"{file}: left out {damaged} damaged line(s).", file=sys.stderr)
    (_write_csv if options.csv else _show_one if len(room) == 1 else _show_room)(room)
    return 0 if len(room) == len(students) else 1


def _students_in(given: Path) -> list[Path]:
    """The folders at or below `given` that hold lessons or verdicts. A student's `solutions` is not one."""
    if not (top := atomic.expand(given).absolute()).is_dir():
        raise NotADirectoryError(f"{given} is not a folder. Name the one that holds the notebooks.")
    found = []
    for place, below, files in os.walk(os.path.normpath(top)):
        below[:] = sorted(name for name in below if not name.startswith("."))
        if progress.FILE in files or progress.has_lessons(Path(place)):
            found.append(Path(place))
            below[:] = (name for name in below if name != "solutions")
    if not found:
        raise FileNotFoundError(f"There are no lessons and no {progress.FILE} in {given} or below it.")
    return found


def _named(folders: list[Path]) -> dict[str, Path]:
    """A student is named by the part of the path that differs: `ada` for room/ada/zmoe-lessons."""
    folders = list(dict.fromkeys(folders))
    start = os.path.commonpath(folders) if len(folders) > 1 else folders[0].parent
    names = [folder.relative_to(start).parts for folder in folders]
    while len({name[-1:] for name in names}) == 1 and all(len(name) > 1 for name in names):
        names = [name[:-1] for name in names]
    return {escape_undecodable("/".join(name)) or ".": one for name, one in zip(names, folders, strict=True)}


def _show_one(room: Room) -> None:
    ((student, standings),) = room.items()
    print(f"{_one_line(student)}: {_score(standings)} solved\n")
    rows = [
        (
            str(lesson_of(name) or ""),
            name,
            one.status,
            str(one.attempts or ""),
            "" if one.solved else one.hint,
        )
        for name, one in standings.items()
    ]
    _print_table(("Lesson", "Exercise", "Status", "Attempts", "Last hint"), rows)


def _show_room(room: Room) -> None:
    """Who is stuck, with the most attempts first, and then which exercises are hard."""
    students: list[tuple[str, ...]] = []
    for student, standings in room.items():
        unsolved = [(one.time, name) for name, one in standings.items() if one.attempts and not one.solved]
        name = max(unsolved)[1] if unsolved else ""
        stuck = (name, str(standings[name].attempts), standings[name].hint) if name else ("", "", "")
        students.append((student, _score(standings), *stuck))
    students.sort(key=lambda row: -int(row[3] or 0))
    _print_table(("Student", "Solved", "Stuck on", "Attempts", "Last hint"), students)

    exercises = []
    for name in dict.fromkeys(name for standings in room.values() for name in standings):
        if tried := [one[name] for one in room.values() if name in one and one[name].attempts]:
            solved, attempts = sum(one.solved for one in tried), sum(one.attempts for one in tried)
            exercises.append(
                (str(lesson_of(name) or ""), name, *map(str, (solved, len(tried) - solved, attempts)))
            )
    if exercises:
        print()
        _print_table(("Lesson", "Exercise", "Solved", "Stuck", "Attempts"), exercises)


def _score(standings: dict[str, Standing]) -> str:
    in_course = [one for name, one in standings.items() if lesson_of(name)]
    return f"{sum(one.solved for one in in_course)} of {len(in_course)}"


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The last column wraps."""
    table = [[_one_line(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)][:-1]
    room = max(shutil.get_terminal_size((120, 0)).columns - sum(widths), 30)
    for *cells, last in table:
        lines = f"\n{' ' * sum(widths)}".join(textwrap.wrap(last, room))
        print(("".join(map(str.ljust, cells, widths)) + lines).rstrip())


def _write_csv(room: Room) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(("student", "lesson", "exercise", "status", "attempts", "last_hint"))
    for student, standings in room.items():
        for name, one in standings.items():
            row = (
                _as_text(student),
                lesson_of(name),
                _as_text(name),
                one.status,
                one.attempts,
                _as_text(one.hint),
            )
            writer.writerow(row)


def _as_text(cell: str) -> str:
    """A spreadsheet would run `=1+1` as a formula and read `007` as 7. After an apostrophe they stay text."""
    cell = _one_line(cell)
    return f"'{cell}" if cell.startswith((*"=+-@.", *"0123456789")) else cell


def _one_line(text: str) -> str:
    return printable(escape_undecodable(" ".join(text.split())))
