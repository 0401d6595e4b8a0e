"""A program written against a released name, argument, column or flag keeps working."""

import json
import re

import pytest

import zmoe_lab as zl
from tests.api import surface


def still_accepts(old, new):
    """Old arguments keep their names, defaults and order, and new ones are optional."""
    positional = [argument for argument in old if not argument.startswith("*")]
    added = [argument for argument in new if argument not in old]
    optional = all("=" in argument or argument.startswith(("**", "...")) for argument in added)
    return new[: len(positional)] == positional and set(old) <= set(new) and optional


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        (["a", "b=1", "c=2", "*k=3"], True),
        (["a", "c=2", "b=1", "*k=3"], False),
        (["a", "b=2", "*k=3"], False),
        (["a", "b=1", "*k=3", "*needed"], False),
        (["a", "b=1"], False),
    ],
)
def test_what_counts_as_a_break(new, accepted):
    assert still_accepts(["a", "b=1", "*k=3"], new) == accepted


def test_nothing_released_is_gone_or_changed():
    released, now = json.loads(surface.RELEASED.read_text()), surface.current()
    assert not released.keys() - now.keys()
    assert not {name: now[name] for name in released if not still_accepts(released[name], now[name])}
    assert not now.keys() - released.keys(), "pin the new names: python -m tests.api.surface"


def test_the_manual_lists_every_public_name():
    page = (surface.DOCS / "api.md").read_text()
    assert not [name for name in zl.__all__ if not re.search(rf"\b{name}\b", page)]


def test_links_between_pages_lead_somewhere():
    for page in [*surface.DOCS.glob("*.md"), surface.DOCS.parent / "README.md"]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text()) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name} links to {target}#{anchor}"


def test_source_files_that_the_manual_names_exist():
    files = [file.as_posix() for file in surface.DOCS.parent.glob("[tzn]*/**/*.py")]
    for page in (surface.DOCS / name for name in ("architecture.md", "contributing.md")):
        for name in re.findall(r"`([\w/]+\.py)`", page.read_text()):
            assert any(file.endswith(f"/{name}") for file in files), f"{page.name} names {name}"
