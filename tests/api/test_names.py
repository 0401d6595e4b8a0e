"""A reader who searches for a class's name finds one class."""

import ast
from collections import defaultdict
from pathlib import Path

import zmoe_lab

PACKAGE = Path(zmoe_lab.__file__).parent


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    # The first reading's classes are small versions of the engine's, and have their names on purpose.
    for file in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "first_reading.py"}):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(file.relative_to(PACKAGE)))
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
