"""The public API as data. `python -m tests.api.surface` adds what is new to released.json."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import zmoe_lab as zl
from zmoe_lab import checks, cli, engine, ranks, utils
from zmoe_lab.tables.schema import SCHEMA

RELEASED = Path(__file__).with_name("released.json")
DOCS = Path(__file__).parents[2] / "docs"
# Reached through a public call, though not by name.
RETURNED = [engine.Engine, ranks.Run, checks.Finding, checks.Report]
RETURNED += [zl.cases.Case, zl.cases.Result, zl.cases.Mystery]
PACKAGES = [zl, zl.cases, zl.course, zl.models, zl.views, zl.zero, utils]


def arguments(function):
    """Each parameter as a call sees it: `*` marks a keyword-only one and `=` a default."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        prefix = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "**"}.get(
            parameter.kind.name, ""
        )
        default = parameter.default
        plain = default is None or isinstance(default, int | float | str | tuple)
        suffix = "" if default is parameter.empty else f"={default!r}" if plain else "=…"
        described.append(prefix + parameter.name + suffix)
    return described


def members(name, value, manual):
    if inspect.ismodule(value):
        return {}
    if not inspect.isclass(value):
        return {name: arguments(value)}
    if issubclass(value, Exception):
        return {name: []}
    found = {name: [] if value in RETURNED else arguments(value.__init__)[1:]}
    ours = [base for base in value.__mro__ if base.__module__.startswith("zmoe_lab")]
    fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
    for member in fields.union(*map(vars, ours)):
        if not member.startswith("_") and member in manual:  # what the manual does not list is private
            attribute = None if member in fields else inspect.getattr_static(value, member)
            found[f"{name}.{member}"] = arguments(attribute)[1:] if inspect.isfunction(attribute) else []
    return found


def current():
    manual = set(re.findall(r"[`.](\w+)[`(]", " ".join(page.read_text() for page in DOCS.glob("*.md"))))
    public = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in PACKAGES
        for name in package.__all__
    }
    public |= {cls.__name__: cls for cls in RETURNED if cls not in public.values()}
    public |= {f"zmoe_lab.events.{event.__name__}": event for event in zl.events.Event.__subclasses__()}
    surface = {}
    for name, value in public.items():
        surface |= members(name, value, manual)
    surface |= {
        f"table {table}.{column}: {kind}": [] for table in SCHEMA for column, kind in SCHEMA[table].items()
    }
    for command, parser in cli.build_parser()._subparsers._group_actions[0].choices.items():
        surface |= {f"zmoe-lab {command} {flag}": [] for flag in parser._option_string_actions}
    return surface


if __name__ == "__main__":
    released = json.loads(RELEASED.read_text()) if RELEASED.exists() else {}
    entries = sorted({**current(), **released}.items())  # what was released is never rewritten
    lines = [f"{json.dumps(name)}: {json.dumps(args, ensure_ascii=False)}" for name, args in entries]
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
