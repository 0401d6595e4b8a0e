"""`zmoe-lab progress`, on verdicts that `course.check` has kept."""

import csv
import io
import json

import pytest

from zmoe_lab import course
from zmoe_lab.cli import main
from zmoe_lab.course import progress
from zmoe_lab.course.verdict import Verdict


def student(folder, *attempts):
    """An attempt is an exercise and its hint, which is empty if it was solved."""
    folder.mkdir(parents=True)
    (folder / "01_tour.ipynb").touch()
    for exercise, hint in attempts:
        progress.keep(folder, exercise, Verdict(exercise, "not right yet" if hint else "solved", hint))
    return folder


def shown(capsys, *arguments):
    assert main(["progress", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def rows(capsys, *folders):
    return list(csv.DictReader(io.StringIO(shown(capsys, "--csv", *folders))))


def line_with(word, text):
    return next(line.split() for line in text.splitlines() if word in line)


def test_a_check_is_kept_beside_the_lessons_and_nowhere_else(tmp_path, monkeypatch, capsys):
    for folder in (tmp_path, student(tmp_path / "ada")):
        monkeypatch.chdir(folder)
        course.check("bucket_size", None)  # an untouched exercise is no attempt
        course.check("bucket_size", "large")
    assert not (tmp_path / progress.FILE).exists()
    assert " ".join(line_with("bucket_size", shown(capsys))).startswith(
        "4 bucket_size not right yet 1 A bucket"
    )


def test_attempts_count_up_to_the_first_solution(tmp_path, capsys):
    ada = student(tmp_path / "ada", ("divisor", "No."), ("divisor", ""), ("divisor", "Wrong on purpose."))
    text = shown(capsys, ada)
    assert text.startswith("ada: 1 of 31 solved")
    assert line_with("divisor", text) == ["6", "divisor", "solved", "2"]


def test_a_room_shows_who_is_stuck_first(tmp_path, capsys):
    student(tmp_path / "ada" / "lessons", ("divisor", ""))
    student(tmp_path / "bo" / "lessons", ("divisor", "First."), ("divisor", "Second."))
    student(tmp_path / "bo" / "lessons" / "solutions", ("divisor", ""))
    student(tmp_path / "cy" / "lessons")
    text = shown(capsys, tmp_path, tmp_path / "bo")
    assert [line.split() for line in text.splitlines()[1:4]] == [
        ["bo", "0", "of", "31", "divisor", "2", "Second."],
        ["ada", "1", "of", "31"],
        ["cy", "0", "of", "31"],
    ]
    assert text.splitlines()[-1].split() == ["6", "divisor", "1", "1", "3"]


def test_neither_the_teachers_copy_nor_a_bad_file_hides_a_student(tmp_path, capsys):
    student(room := tmp_path / "room")
    student(room / "ada", ("divisor", ""))
    (student(room / "bo") / progress.FILE).mkdir()
    assert main(["progress", str(room)]) == 1
    out, error = capsys.readouterr()
    assert line_with("ada", out) == ["ada", "1", "of", "31"]
    assert error.startswith("bo is left out.")


def test_names_stay_text_in_a_spreadsheet(tmp_path, capsys):
    names = {
        "=1+1": "'=1+1",
        "007": "'007",
        "@a": "'@a",
        "-x": "'-x",
        'O"Neil, Zoë': 'O"Neil, Zoë',
        "a\nb": "a b",
    }
    for name in names:
        student(tmp_path / name, ("divisor", "+cmd\x1b[2J"))
    found = [row for row in rows(capsys, tmp_path) if row["exercise"] == "divisor"]
    assert {row["student"] for row in found} == set(names.values())
    assert {row["last_hint"] for row in found} == {"'+cmd?[2J"}


def test_a_damaged_line_costs_only_itself(tmp_path, capsys):
    ada = student(tmp_path / "ada", ("capacity", ""))
    with (ada / progress.FILE).open("ab") as file:
        file.write(b'\n[1]\n\xff\n{"format": 1, "exer')
    progress.keep(ada, "divisor", Verdict("divisor", "solved"))
    assert main(["progress", str(ada)]) == 0
    out, error = capsys.readouterr()
    assert "2 of 31" in out
    assert "3 damaged" in error


@pytest.mark.parametrize(
    ("name", "words"), [("none", "not a folder"), ("empty", "no lessons"), ("new", "newer")]
)
def test_bad_input_is_named(tmp_path, capsys, name, words):
    (tmp_path / "empty").mkdir()
    entry = {"format": 2, "exercise": "a", "hint": "", "time": "", "solved": True}
    (student(tmp_path / "new") / progress.FILE).write_text(json.dumps(entry))
    assert main(["progress", str(tmp_path / name)]) == 2
    assert words in capsys.readouterr().err
