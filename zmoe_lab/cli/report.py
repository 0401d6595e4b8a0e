"""Diagnose a saved trace or a PyTorch profile, and write findings and views as one HTML file."""

import argparse
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from zmoe_lab import atomic
from zmoe_lab.markup import escape_undecodable, printable

if TYPE_CHECKING:
    from zmoe_lab.checks.report import Report
    from zmoe_lab.tracing import Trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a trace's folder, or a profiler file or folder")
    add_out_argument(parser)
    parser.epilog = "Exits with 1 if a finding is an error, and with 2 if PATH cannot be read."


def add_out_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", "-o", default="report.html", help="the HTML file (default: %(default)s)")


def run(options: argparse.Namespace) -> int:
    from zmoe_lab.tracing import load_trace

    check_writable(options.out, options.path)
    return write_report(load_trace(options.path), options.out)


def check_writable(out: str, source: Path | None) -> None:
    """Refuse before the work, not after it."""
    atomic.check_writable(out)
    if source is not None and atomic.expand(out).resolve() == atomic.expand(source).resolve():
        raise ValueError(f"--out {out} would overwrite the input.")


def write_report(trace: "Trace", out: str, in_full: bool = False) -> int:
    """Print the findings and write the page. Returns the exit code. `in_full` adds what was checked."""
    from zmoe_lab.checks import diagnose

    report = diagnose(trace)
    findings = report.findings
    for note in report.notes:
        print(wrap(note))
    for finding in findings:
        print(wrap(f"{finding.severity} [{finding.check}] {finding.message}"))
    if in_full:
        print(wrap(_covered(report)))
    trace.to_html(out)
    errors = sum(finding.severity == "error" for finding in findings)
    warnings = sum(finding.severity == "warning" for finding in findings)
    print(f"Errors: {errors}. Warnings: {warnings}. The report is in {escape_undecodable(out)}.")
    return 1 if errors else 0


def _covered(report: "Report") -> str:
    statuses = [outcome.status for outcome in report.checks.values()]
    tally = f"Checks: {statuses.count('passed')} passed, {statuses.count('failed')} failed"
    skipped = [name for name, outcome in report.checks.items() if outcome.status == "not checked"]
    names = f" ({', '.join(skipped)})" if 0 < len(skipped) < len(statuses) / 2 else ""
    return f"{tally}, {len(skipped)} not checked{names}. {report.coverage}"


def wrap(text: str) -> str:
    return textwrap.fill(
        printable(text), 100, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
