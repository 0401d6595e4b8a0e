"""Train a small mixture-of-experts GPT with ZeRO-2 and offload, and write a report on the run."""

import argparse
import sys
from pathlib import Path

from zmoe_lab import atomic
from zmoe_lab.cli import report
from zmoe_lab.cli.values import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive, default=4, help="processes (default: %(default)s)")
    parser.add_argument("--steps", type=positive, default=60, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's reference manual)")
    parser.add_argument(
        "--device", choices=["auto", "lab", "cpu", "cuda"], default="auto", help="(default: %(default)s)"
    )
    parser.add_argument("--save-trace", type=Path, metavar="FOLDER", help="keep the trace as well")
    report.add_out_argument(parser)


def run(options: argparse.Namespace) -> int:
    from zmoe_lab.cli import demo_training
    from zmoe_lab.models import Text
    from zmoe_lab.ranks import RankError, launch

    report.check_writable(options.out, options.text)
    if options.save_trace:
        atomic.check_folder(options.save_trace)
    text = Text(options.text)
    text.batches(1, context=demo_training.CONTEXT, held_out=True)  # refuses a text that is too short
    print(f"Training on {text} with {options.ranks} ranks", flush=True)
    try:
        done = launch(demo_training.train, text, options.steps, ranks=options.ranks, device=options.device)
    except RankError as error:
        print(f"zmoe-lab demo: {error}", file=sys.stderr)
        return 1
    losses = done[0]
    print(f"Unigram entropy of the text:    {text.unigram_entropy:.3f} nats per character")
    print(f"Final training loss:            {losses.final:.3f}")
    print(f"Held-out loss:                  {losses.held_out:.3f}")
    print(f"Held-out loss, experts zeroed:  {losses.without_experts:.3f}")
    if options.save_trace:
        done.trace.save(options.save_trace)
    return report.write_report(done.trace, options.out)
