"""Open the lessons in JupyterLab."""

import argparse
import os
import shutil
import sys
from pathlib import Path

from zmoe_lab import atomic
from zmoe_lab.markup import escape_undecodable

FIRST_LESSON = "01_tour.ipynb"
DEFAULT_FOLDER = Path("zmoe-lessons")
_SHIPPED = ("[!.]*.ipynb", "[!.]*.md", "solutions/[!.]*.ipynb")  # not what a student has added
_PACKAGE = Path(__file__).resolve().parents[1]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        help="where to copy the lessons; files that are there already are kept "
        f"(default: a copy in or just below this folder, else notebooks/ in a clone, else {DEFAULT_FOLDER})",
    )
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.epilog = "Other options go to JupyterLab, such as --no-browser or --port=8890."


def run(options: argparse.Namespace) -> int:
    lessons = find_lessons()
    folder = (
        options.folder or copy_here() or (lessons if lessons.parent == _PACKAGE.parent else DEFAULT_FOLDER)
    )
    if options.for_jupyter and str(folder).isdigit():
        raise ValueError(f"{folder} was taken for the folder. Write Jupyter's options as --port={folder}.")
    folder = atomic.expand(folder).resolve()
    if folder != lessons:
        copied, kept = copy_lessons(lessons, folder)
        place = escape_undecodable(str(folder))
        print(f"The lessons are in {place}: {copied} files copied, {kept} there already and left alone.")
    if options.copy_only:
        return 0
    # Jupyter's own defaults stand: it listens on localhost and asks for its token.
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder}"]
    command.append(f"--LabApp.default_url=/lab/tree/{FIRST_LESSON}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # as in most containers
        command.append("--allow-root")
    sys.stdout.flush()
    os.execv(sys.executable, [*command, *options.for_jupyter])


def _is_copy(folder: Path) -> bool:
    """The first may have been deleted, to get a fresh copy. Other numbered notebooks are not ours."""
    return any((folder / lesson.name).is_file() for lesson in find_lessons().glob(_SHIPPED[0]))


def copy_here() -> Path | None:
    """The lessons that were copied to this folder or to one inside it. Of several, those last worked on."""
    if _is_copy(Path()):
        return Path()
    found = (file.parent for file in Path().glob(f"*/{FIRST_LESSON}") if file.is_file())
    copies = [folder for folder in found if folder.name != "solutions"]
    return max(copies, key=lambda folder: folder.stat().st_mtime, default=None)


def find_lessons() -> Path:
    """A clone's own, or those that pip put under the prefix that holds this package."""
    installed = (parent / "share" / "zmoe-lab" / "notebooks" for parent in _PACKAGE.parents)
    for folder in (_PACKAGE.parent / "notebooks", *installed):
        if (folder / FIRST_LESSON).is_file():
            return folder
    raise FileNotFoundError("The lessons are missing from this installation. Reinstall zmoe-lab.")


def copy_lessons(lessons: Path, folder: Path) -> tuple[int, int]:
    """Returns how many files were copied, and how many were left as they were."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Name a folder for the lessons.")
    copied = kept = 0
    for source in sorted(file for pattern in _SHIPPED for file in lessons.glob(pattern)):
        target = folder / source.relative_to(lessons)
        if os.path.lexists(target):
            kept += 1
            continue
        # Half a copy under the real name would pass for the student's work, and never be replaced.
        with atomic.replacing(target) as draft:
            shutil.copyfile(source, draft)
        copied += 1
    return copied, kept
