"""Write each lesson's student and solution notebook from its source: `python notebooks/src/build.py`.

A source is a jupytext percent file. For the student, the lines from `# BEGIN SOLUTION` to `# END SOLUTION`
become `raise NotImplementedError`, `name = value  # SOLUTION` becomes `name = None`, and cells tagged
`solution` are left out.
"""

import re
from pathlib import Path

import jupytext
import nbformat

SOURCES = Path(__file__).resolve().parent
_BLOCK = re.compile(r"^( *)# BEGIN SOLUTION\n((?s:.*?))\n *# END SOLUTION$", re.MULTILINE)
_VALUE = re.compile(r"^(\w+ = )(.*)  # SOLUTION$", re.MULTILINE)
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def lessons() -> list[Path]:
    return sorted(SOURCES.glob("[0-9][0-9]_*.py"))


def target(lesson: Path, solved: bool) -> Path:
    return SOURCES.parent / ("solutions" if solved else "") / f"{lesson.stem}.ipynb"


def render(lesson: Path, solved: bool) -> str:
    cells = []
    for cell in jupytext.read(lesson, fmt="py:percent").cells:
        if "solution" in cell.metadata.get("tags", ()) and not solved:
            continue
        text = _BLOCK.sub(r"\2" if solved else r"\1raise NotImplementedError  # your code here", cell.source)
        text = _VALUE.sub(r"\1\2" if solved else r"\1None  # your answer here", text)
        if "SOLUTION" in text:
            raise ValueError(f"{lesson.name} has a solution marker that is not understood:\n{cell.source}")
        make = nbformat.v4.new_code_cell if cell.cell_type == "code" else nbformat.v4.new_markdown_cell
        cells.append(make(text, id=f"cell-{len(cells)}"))  # fixed ids, or every build would differ
    return nbformat.writes(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": _KERNEL})) + "\n"


if __name__ == "__main__":
    for lesson in lessons():
        for solved in (False, True):
            target(lesson, solved).write_text(render(lesson, solved), encoding="utf-8")
