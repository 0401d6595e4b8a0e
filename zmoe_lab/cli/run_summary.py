"""What `zmoe-lab run` prints before the script starts, and above the findings."""

import os
import sys
import textwrap

import pandas as pd

from zmoe_lab.device import Lab
from zmoe_lab.device.observer import is_library
from zmoe_lab.scripts.progress import Progress
from zmoe_lab.tables.schema import MEMORY_KINDS
from zmoe_lab.tables.words import count, name_ranks
from zmoe_lab.tracing import Trace
from zmoe_lab.views.style import duration, size

_MOST_WAITS = 8
_NEGLIGIBLE = 0.01  # of the peak
_LABEL = 12  # columns
_FRAMEWORKS = {
    "pytorch": "plain PyTorch",
    "ddp": "DDP",
    "fsdp2": "FSDP2",
    "deepspeed": "DeepSpeed {info.source_version} at ZeRO stage {info.stage}",
    "zmoe_lab": "zmoe_lab's engine at ZeRO stage {info.stage}",
}


def opening(path: str, ranks: int, device: Lab | str, steps: int | None) -> str:
    where = "the CPU" if device == "cpu" else "real GPUs" if device == "cuda" else "virtual GPUs"
    until = f"for at most {count(steps, 'optimizer step')}" if steps else "to its end"
    return f"Running {path} as {count(ranks, 'rank')} on {where}, {until}"


def summary(path: str, trace: Trace, progress: Progress, device: Lab | str) -> str:
    folder = os.path.dirname(os.path.abspath(path))
    sections = {
        "Traced": _traced(trace, progress, folder),
        "Device": _device(trace, device),
        "Loss": _loss(trace),
        "Memory": _memory(trace),
        "Host waits": _waits(trace, folder),
    }
    return "\n".join(
        f"{'' if number else label:<{_LABEL}}{line}"
        for label, lines in sections.items()
        for number, line in enumerate(lines)
    )


def _prose(text: str) -> list[str]:
    return textwrap.wrap(text, 100 - _LABEL, break_long_words=False, break_on_hyphens=False)


def _traced(trace: Trace, progress: Progress, folder: str) -> list[str]:
    info = trace.info
    if not progress.model:
        return _prose(f"Nothing. {progress.refusal or 'The script did not get as far as training.'}")
    steps = count(trace.steps.loc[~trace.steps["unfinished"], "step"].nunique(), "step")
    framework = _FRAMEWORKS.get(info.source, info.source).format(info=info)
    optimizer = info.optimizer and f" with {info.optimizer}"
    text = f"{steps} of {progress.model}{optimizer}, in {framework}, from {_short(progress.site, folder)}."
    if skipped := trace.steps.loc[trace.steps["skipped"], "step"].nunique():
        text += f" The optimizer skipped {skipped} of them, as it does when gradients overflow."
    if progress.stopped:
        text += " The script was then stopped; --steps lets it go further."
    if info.world_size == 1 and info.source != "pytorch":
        text += " To check what happens between ranks, pass --ranks 2."
    return _prose(text)


def _device(trace: Trace, device: Lab | str) -> list[str]:
    if not isinstance(device, Lab):
        text = "Real GPUs. Times are measured." if device == "cuda" else "The CPU, with no model of a device."
    else:
        text = (
            f"Virtual CUDA. Values and bytes are real; time is modelled, on the profile "
            f'"{device.hardware.name}". '
            f"Races between streams are {'errors' if device.strict else 'looked for only with --strict'}."
        )
    if device != "cpu" and trace.info.device == "cpu":
        text += " The script kept its model on the CPU."
    return _prose(text)


def _loss(trace: Trace) -> list[str]:
    losses = trace.steps.groupby("step")["loss"].mean().dropna()
    ends = [
        f"{losses[step]:.4g} in step {step}"
        for step in dict.fromkeys([*losses.index[:1], *losses.index[-1:]])
    ]
    return [", ".join(ends)] if ends else []


def _memory(trace: Trace) -> list[str]:
    """A line for each set of ranks that need the same."""
    alike: dict[str, list[int]] = {}
    for rank, rows in trace.memory[trace.memory["place"] == "device"].groupby("rank"):
        most = rows[[*MEMORY_KINDS, "peak"]].max()
        kinds = ", ".join(f"{kind} {size(most[kind])}" for kind in MEMORY_KINDS if most[kind] > 0)
        text = f"peak {size(most['peak'])} (at most: {kinds})" if most["peak"] >= 0 else kinds
        alike.setdefault(text + _rest_of_peak(rows), []).append(int(str(rank)))
    return [line for text, ranks in alike.items() for line in f"{name_ranks(ranks)}: {text}".splitlines()]


def _rest_of_peak(rows: pd.DataFrame) -> str:
    """The kinds are read around each phase, so they miss what is allocated and freed within one."""
    top = rows.nlargest(1, "peak").iloc[0]
    rest = top["peak"] - rows[list(MEMORY_KINDS)].max().clip(lower=0).sum()
    if rest <= _NEGLIGIBLE * max(top["peak"], 0):
        return ""
    inside = top["phase"] and not top["moment"].startswith("before")
    when = f"the {top['phase']} phase" if inside else "the time between phases"
    return f"\n  The other {size(rest)} were temporary tensors and buffers, in {when}."


def _waits(trace: Trace, folder: str) -> list[str]:
    rows = trace.syncs
    if rows.empty:
        return ["None."] if len(trace.kernels) and len(trace.steps) else []
    sites = rows.groupby("site").agg(times=("op", "size"), us=("duration_us", "sum"), code=("code", "first"))
    sites = sites.sort_values("us", ascending=False, kind="stable")
    shown = sites.loc[sorted(sites.index, key=is_library)[:_MOST_WAITS]]  # the script's own lines first
    width = max(len(_short(site, folder)) for site in shown.index)
    lines = ["in the whole trace, for each rank:"]
    for site, times, total_us, code in shown.itertuples():
        by_rank = rows.loc[rows["site"] == site, "rank"].value_counts()
        counts = "-".join(map(str, sorted({by_rank.min(), by_rank.max()})))
        only = f"  ({name_ranks(by_rank.index)} only)" if len(by_rank) < len(trace.info.ranks) else ""
        cost = f"{counts:>5} × {duration(total_us / times):>8}"
        text = textwrap.shorten(code, 60, placeholder=" …")
        lines.append(f"{cost}  {_short(site, folder):<{width}}  {text}{only}")
    if len(sites) > len(shown):
        lines.append(f"and {count(len(sites) - len(shown), 'more line')}, which `trace.syncs` lists")
    return lines


def _short(site: str, folder: str) -> str:
    """From the script's folder, or from the one that its package was imported from."""
    return min((site.removeprefix(os.path.join(one, "")) for one in (folder, *sys.path)), key=len)
