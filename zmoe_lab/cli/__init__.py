"""The `zmoe-lab` command. Each subcommand imports what it needs when it runs, so `--help` is instant.

`COMMANDS` lists them. Each is a module with `add_arguments` and `run`, whose docstring is its help text.
"""

import argparse
import sys
from collections.abc import Sequence

from zmoe_lab import __version__
from zmoe_lab.cli import demo, doctor, lab, plan, progress, report, run
from zmoe_lab.markup import escape_undecodable

__all__ = ["main"]

COMMANDS = {
    "lab": lab,
    "progress": progress,
    "demo": demo,
    "run": run,
    "report": report,
    "plan": plan,
    "doctor": doctor,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="zmoe-lab", description="See and check the inside of sharded training."
    )
    parser.add_argument("--version", action="version", version=f"zmoe-lab {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 if all is well, 1 if a check or a rank failed, and 2 on bad input."""
    parser = build_parser()
    options, unknown = parser.parse_known_args(argv)
    if unknown and options.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.for_jupyter = unknown
    try:
        return int(COMMANDS[options.command].run(options))
    except (OSError, ValueError) as error:
        print(f"zmoe-lab {options.command}: {escape_undecodable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
