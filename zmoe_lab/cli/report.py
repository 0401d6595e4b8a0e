"""Diagnose a saved trace or a PyTorch profile, and write findings and views as one HTML file."""

import argparse
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zmoe_lab.tracing import Trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a trace's folder, or a profiler file or folder")
    add_out_argument(parser)
    parser.epilog = "Exits with 1 if a finding is an error, and with 2 if PATH cannot be read."


def add_out_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", "-o", type=Path, default=Path("report.html"), help="the HTML file (default: %(default)s)"
    )


def run(options: argparse.Namespace) -> int:
    from zmoe_lab.tracing import load_trace

    check_writable(options.out, options.path)
    return write_report(load_trace(options.path), options.out)


def check_writable(out: Path, source: Path | None) -> None:
    """Refuse before the work, not after it."""
    if out.is_dir():
        raise IsADirectoryError(f"--out {out} is a folder. Name a file, such as {out / 'report.html'}.")
    if not out.parent.is_dir():
        raise FileNotFoundError(f"--out {out}: there is no folder {out.parent}.")
    if source is not None and out.resolve() == source.resolve():
        raise ValueError(f"--out {out} would overwrite the input.")


def write_report(trace: "Trace", out: Path) -> int:
    """Print the findings and write the page. Returns the exit code."""
    from zmoe_lab.checks import diagnose

    findings = diagnose(trace).findings
    for finding in findings:
        line = f"{finding.severity} [{finding.check}] {finding.message}"
        print(textwrap.fill(line, 100, subsequent_indent="    ", break_long_words=False))
    trace.to_html(out)
    errors = sum(finding.severity == "error" for finding in findings)
    warnings = sum(finding.severity == "warning" for finding in findings)
    print(f"Errors: {errors}. Warnings: {warnings}. The report is in {out}.")
    return 1 if errors else 0
