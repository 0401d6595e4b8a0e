"""Write each lesson's student and solution notebook from its source: `python notebooks/src/build.py`.

A source is a jupytext percent file. `docs/teaching.md` lists the markers that set the two notebooks apart.
The glossary and the questions are copied from `docs/`, so that they travel with the lessons.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import jupytext
import nbformat

from zmoe_lab.course.predictions import predictions
from zmoe_lab.course.syllabus import LESSONS
from zmoe_lab.markup import prose_html

SOURCES = Path(__file__).resolve().parent
_DOCS = SOURCES.parents[1] / "docs"
_BLOCK = re.compile(r"^( *)# BEGIN SOLUTION\n((?s:.*?))\n *# END SOLUTION$", re.MULTILINE)
_VALUE = re.compile(r"^(\w+ = )(.*)  # SOLUTION$", re.MULTILINE)
_FAULT = re.compile(r"^( *)(\S.*)  # STUDENT: (.*)$", re.MULTILINE)
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}

# Code, mathematics, links, headings and the lines above a lesson get no links to the glossary.
_NOT_PROSE = r"```(?s:.*?)```|`[^`]*`|\$\$(?s:.*?)\$\$|\$[^$]*\$|\[[^]]*\]\([^)]*\)|^(?:#|    ).*$"
# These are everyday words too, or have a second meaning. They are linked only where a lesson sets them in bold.
_ONLY_IN_BOLD = {
    "capacity",
    "entropy",
    "holders",
    "kernel",
    "part",
    "race",
    "release",
    "share",
    "trace",
    "window",
}


def lessons() -> list[Path]:
    return sorted(SOURCES.glob("[0-9][0-9]_*.py"))


def target(lesson: Path, solved: bool) -> Path:
    return SOURCES.parent / ("solutions" if solved else "") / f"{lesson.stem}.ipynb"


def render(lesson: Path, solved: bool) -> str:
    up = "../" * solved
    cells = list(_cells(lesson, solved))
    unlinked = glossary()
    for cell in (cell for cell in cells if cell.cell_type == "markdown" and not cell.metadata.pop("asks", 0)):
        cell.source = _link_terms(cell.source, unlinked, up)
    cells[0].source = cells[0].source.replace(" minutes.\n", f" minutes. {_needs(lesson)}\n", 1)
    cells[0].source += (
        f"\n\n*Point at a linked term to see what it means, or open the [glossary]({up}glossary.md) and the "
        f"[common questions]({up}faq.md).*"
    )
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"  # fixed, or every build would differ
    return nbformat.writes(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": _KERNEL})) + "\n"


def _cells(lesson: Path, solved: bool) -> Iterator[nbformat.NotebookNode]:
    for cell in jupytext.read(lesson, fmt="py:percent").cells:
        if "solution" in cell.metadata.get("tags", ()) and not solved:
            continue
        text = _BLOCK.sub(r"\2" if solved else r"\1raise NotImplementedError  # your code here", cell.source)
        text = _VALUE.sub(r"\1\2" if solved else r"\1None  # your answer here", text)
        text = _FAULT.sub(r"\1\2" if solved else r"\1\3", text)
        if "SOLUTION" in text or "STUDENT" in text:
            raise ValueError(f"{lesson.name} has a solution marker that is not understood:\n{cell.source}")
        if asked := re.match(r'course\.predict\("(\w+)"\)', text):
            yield nbformat.v4.new_markdown_cell(_question(asked[1]), metadata={"asks": True})
        # The prose in such a cell would give the answer away, so Jupyter folds it to its first line.
        metadata = {"jupyter": {"source_hidden": True}} if asked and "course.say(" in text else {}
        new = nbformat.v4.new_code_cell if cell.cell_type == "code" else nbformat.v4.new_markdown_cell
        yield new(text, metadata=metadata)


def _question(name: str) -> str:
    """For a reader with no kernel, who gets no buttons from `course.predict`."""
    asked = predictions()[name]
    return (
        f"> **Predict.** {asked.question} Run the next cell, and choose.\n>\n"
        f"> <details><summary>With no kernel, make up your mind and then open this.</summary>"
        f"<b>{prose_html(asked.answer)}.</b> {prose_html(asked.reason)}</details>"
    )


def _needs(lesson: Path) -> str:
    needs = [lessons()[number - 1] for number in LESSONS[int(lesson.name[:2])].needs]
    links = ", ".join(f"[lesson {int(one.name[:2])}]({one.stem}.ipynb)" for one in needs)
    return f"**You need:** {links or 'some PyTorch, and no GPU'}."


def glossary() -> dict[str, str]:
    """Each entry's meaning. An entry may have several names, with commas between them."""
    rows = re.findall(r"^\| (.*?) \| (.*) \| \d+ \|$", _copy_of("glossary.md"), re.MULTILINE)
    return {term.replace("`", "").lower(): meaning.replace(r"\|", "|") for term, meaning in rows}


def _link_terms(text: str, unlinked: dict[str, str], up: str) -> str:
    """Link a lesson's first use of each entry, and take the entry out of `unlinked`."""
    entries = {name: entry for entry in glossary() for name in entry.split(", ")}
    names = "|".join(map(re.escape, sorted(entries, key=len, reverse=True)))

    def link(found: re.Match[str]) -> str:
        name = (found["name"] or "").lower()
        if (name in _ONLY_IN_BOLD and not text.endswith("**", 0, found.start())) or found["name"] == "zero":
            return found[0]
        if (entry := entries.get(name, "")) not in unlinked:
            return found[0]
        meaning = re.sub(r'[`*"|]', "", unlinked.pop(entry))
        return f'[{found[0]}]({up}glossary.md#{_heading(entry).replace(" ", "-")} "{meaning}")'

    return re.sub(
        rf"{_NOT_PROSE}|(?<![\w-])(?P<name>{names})(?:e?s)?(?![\w-])", link, text, flags=re.I | re.M
    )


def _heading(entry: str) -> str:
    """JupyterLab and GitHub make the same anchor of a heading only if it is lower case and has no comma."""
    return entry.replace(", ", " or ")


def _copy_of(page: str) -> str:
    """The rest of the manual is not copied with the lessons, so a link into it becomes plain text."""
    text = (_DOCS / page).read_text(encoding="utf-8").replace("](../notebooks/", "](")
    return re.sub(r"\[([^]]*)\]\((?!http|\w+\.ipynb)[^)]*\)", r"\1", text)


def pages() -> dict[Path, str]:
    entries = "".join(f"\n### {_heading(entry)}\n\n{meaning}.\n" for entry, meaning in glossary().items())
    start = (
        "# Glossary\n\nW is the number of ranks, A the accumulation steps and ep the expert-parallel size.\n"
    )
    return {SOURCES.parent / "glossary.md": start + entries, SOURCES.parent / "faq.md": _copy_of("faq.md")}


if __name__ == "__main__":
    notebooks = {target(one, solved): render(one, solved) for one in lessons() for solved in (False, True)}
    for path, text in (notebooks | pages()).items():
        path.write_text(text, encoding="utf-8")
