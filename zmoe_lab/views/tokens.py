"""Where do tokens go?"""

import numpy as np
import pandas as pd

from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.words import count
from zmoe_lab.views import style
from zmoe_lab.views.picture import Picture
from zmoe_lab.views.plot import Plot, span, step_span
from zmoe_lab.views.selection import Selection, choose, select, where
from zmoe_lab.views.sheet import LEFT, RIGHT, TOP, Sheet
from zmoe_lab.views.style import BLUE, GREY, INK, MUTED, ORANGE, PAPER, PINK, RED, WASH, percent, tint

QUESTION = "Routing: where do tokens go?"
_MOST_BARS = 256
_LOAD_EDGES = [0.25, 0.5, 0.8, 1.25, 1.75, 2.5]  # an expert's load, where 1 is an even share of the tokens
_LOAD_COLORS = np.array(
    [BLUE, tint(BLUE, 0.6), tint(BLUE, 0.3), style.RULE, tint(ORANGE, 0.4), ORANGE, "#8a4b00"]
)


def _training(rows: pd.DataFrame) -> pd.DataFrame:
    """Evaluation has its own capacity, so it is shown only where there is nothing else."""
    return rows[rows.training] if rows.training.any() else rows


def layers_of(at: Selection) -> list[str]:
    return at.all_ranks("routing").layer.unique().tolist()


def routing(
    trace: TraceData, step: int | None = None, rank: int | None = None, *, layer: str | None = None
) -> Picture:
    """Load, drops and traffic of one MoE layer (by default the one that drops most), and all over time."""
    at = select(trace, step, rank)
    rows = _training(at.all_ranks("routing"))
    if rows.empty:
        return at.nothing(QUESTION, "routing", "This model has no MoE layer, so no token is routed.")
    drops = rows.groupby("layer", sort=False).dropped.sum()
    layer = choose("MoE layer", layer, drops.index.tolist(), drops.idxmax())
    rows = where(rows, layer=layer)

    sheet = Sheet(QUESTION, 670)
    _draw_load(sheet, at, rows)
    _draw_traffic(sheet, at, rows)
    history = (
        _training(at.trace.routing)
        .groupby(["layer", "expert", "step"], sort=False)[["routed", "dropped"]]
        .sum()
    )
    _draw_load_history(sheet, at, history.routed, layer)
    _draw_drop_history(sheet, at, history, layer)
    choices = f"a token counts once for each of its {rows.k.max()} choices" if rows.k.max() > 1 else ""
    return sheet.finish(_answer(rows, layer), at.footer(layer, choices))


def _answer(rows: pd.DataFrame, layer: str) -> str:
    load = rows.groupby("expert").routed.sum()
    if load.sum() <= 0:
        return f"No token reached {layer} in this step"
    dropped = rows.dropped.sum() / load.sum()
    away = rows.kept[(rows.expert_rank != rows["rank"]) & (rows.expert_rank >= 0)].sum() / load.sum()
    return (
        f"{percent(dropped) if dropped else 'None'} of the tokens are dropped, "
        f"and {percent(away) if away else 'none'} travel to another rank. "
        f"The busiest of {count(len(load), 'expert')}, number {load.idxmax()}, "
        f"has {percent(load.max() / load.sum())} of the load" + (f" in {layer}" if layer else "")
    )


def _draw_load(sheet: Sheet, at: Selection, rows: pd.DataFrame) -> None:
    """Capacity holds for each call on each rank, so each of those gets its own bar."""
    note = "a bar per rank and micro-batch"
    if len(rows) > _MOST_BARS and (rows["rank"] == at.rank).any():
        rows, note = where(rows, rank=at.rank), f"a bar per micro-batch of rank {at.rank}"
    rows = rows.sort_values(["expert", "rank", "micro"])
    experts, capacity = rows.expert.max() + 1, rows.capacity.max()
    plot = Plot(sheet, 68, TOP + 42, 560, 176, (-0.5, experts - 0.5), span(rows.routed, [max(0, capacity)]))
    plot.y_axis("", "")
    sheet.title(LEFT, TOP, "Load per expert", f"tokens; {note}", room=600)
    by_expert = rows.groupby("expert")
    width = 0.8 / by_expert.expert.transform("size")
    left = rows.expert - 0.4 + by_expert.cumcount() * width
    starts, ends, mine = plot.x(left), plot.x(left + width * 0.86), rows["rank"] == at.rank
    sheet.boxes(starts, ends, plot.y(rows.kept), plot.bottom, np.where(mine, BLUE, tint(BLUE, 0.45)).tolist())
    sheet.boxes(starts, ends, plot.y(rows.routed), plot.y(rows.kept), RED)
    others = {} if mine.all() else {"kept, other ranks": tint(BLUE, 0.45)}
    sheet.legend(plot.right, TOP + 24, {f"kept, rank {at.rank}": BLUE, **others, "dropped": RED})
    if capacity >= 0:
        plot.level(capacity)
        sheet.line([LEFT, LEFT + 24], [TOP + 24] * 2, INK, 1.2, dashed=True)
    limit = f"capacity {capacity:,}" if capacity >= 0 else "no capacity limit"
    sheet.text(LEFT + 30 * (capacity >= 0), TOP + 24, limit, size=11, color=MUTED)
    plot.x_axis("expert", ticks=False)
    servers = rows[mine].groupby("expert").expert_rank.first()
    roomy = experts <= 5 and len(servers) == experts and (servers >= 0).all()
    names = [f"{expert} on rank {servers[expert]}" if roomy else str(expert) for expert in range(experts)]
    plot.labels(plot.x(range(experts)), plot.bottom + 13, names)


def _draw_traffic(sheet: Sheet, at: Selection, rows: pd.DataFrame) -> None:
    left, top, side = 730, TOP + 22, 196
    sheet.title(664, TOP, "Traffic", "tokens sent, from row to column")
    rows = rows[rows.expert_rank >= 0]
    if rows.empty:
        sheet.notice(664, top, RIGHT - 664, side, "This trace does not say which rank serves each expert.")
        return
    sent = rows.groupby(["rank", "expert_rank"]).kept.sum()
    sources, targets = (sent.index.get_level_values(level).to_numpy() for level in (0, 1))
    ranks = np.union1d(sources, targets)
    wide, high = (RIGHT - left) / len(ranks), side / len(ranks)
    x, y = left + np.searchsorted(ranks, targets) * wide, top + np.searchsorted(ranks, sources) * high
    strength = np.ceil(sent.to_numpy() / max(1, sent.max()) * 8) / 8
    colors = [
        tint(GREY if home else PINK, part) for part, home in zip(strength, sources == targets, strict=True)
    ]
    sheet.boxes(left, RIGHT, top, top + side, WASH)
    sheet.boxes(x, x + wide, y, y + high, colors, edge=PAPER if len(ranks) <= 32 else "none")
    if wide >= 11 + 7 * len(f"{sent.max():,}"):
        for cell_x, cell_y, tokens in zip(x, y, sent, strict=True):
            sheet.text(cell_x + wide / 2, cell_y + high / 2, f"{tokens:,}", size=11, align="center")
    for place in range(0, len(ranks), -(-len(ranks) // 16)):
        name, bold = f"rank {ranks[place]}", ranks[place] == at.rank
        sheet.text(left - 6, top + (place + 0.5) * high, name, size=11, bold=bold, align="right")
    plot = Plot(sheet, left, top, RIGHT - left, side)
    plot.labels(left + (np.arange(len(ranks)) + 0.5) * wide, plot.bottom + 13, [str(rank) for rank in ranks])
    away = rows[(rows["rank"] != rows.expert_rank) & (rows.token_bytes >= 0)]
    moved = f"; {style.size((away.kept * away.token_bytes).sum())} (pink) travels" if len(away) else ""
    plot.x_axis(f"to rank{moved}", ticks=False)


def _draw_load_history(sheet: Sheet, at: Selection, routed: pd.Series, chosen: str) -> None:
    table = routed.unstack("step").sort_index(axis="columns")
    layers = table.index.unique("layer").tolist()
    if len(table) > 96:  # a row needs two pixels
        layers = [chosen]
    steps = table.columns.to_numpy()
    plot = Plot(sheet, 150, 424, 478, 168, step_span(steps))
    sheet.title(LEFT, plot.top - 20, "Load over steps", "a row per expert", room=260)
    shades = {"under ¼": BLUE, "an even share": style.RULE, "2×": ORANGE, "over 2½×": _LOAD_COLORS[-1]}
    sheet.legend(plot.right, plot.top - 20, shades)
    groups = np.arange(len(steps)) * min(len(steps), 160) // len(steps)  # neighbouring steps share a column
    firsts = np.flatnonzero(np.diff(groups, prepend=-1))
    edges = plot.x(np.r_[steps[firsts] - 0.5, steps[-1] + 0.5])
    pitch = plot.height / len(layers)
    for index, layer in enumerate(layers):
        load = np.add.reduceat(table.loc[layer].sort_index().fillna(0).to_numpy(), firsts, axis=1)
        shares = load * len(load) / np.maximum(1, load.sum(axis=0))
        levels = plot.top + index * pitch + np.linspace(0, pitch * 0.92, len(load) + 1)
        x0, y0 = np.meshgrid(edges[:-1], levels[:-1])
        x1, y1 = np.meshgrid(edges[1:], levels[1:])
        colors = _LOAD_COLORS[np.digitize(shares.ravel(), _LOAD_EDGES)].tolist()
        sheet.boxes(x0.ravel(), x1.ravel(), y0.ravel(), y1.ravel(), colors)
        if pitch >= 12 or layer == chosen:
            sheet.text(LEFT, levels.mean(), layer, size=11, bold=layer == chosen, room=120, keep_end=True)
    plot.cursor(at.step, INK)
    plot.x_axis("step", whole=True)


def _draw_drop_history(sheet: Sheet, at: Selection, history: pd.DataFrame, chosen: str) -> None:
    sums = history.groupby(["step", "layer"]).sum()
    dropped = (100 * sums.dropped / sums.routed.clip(lower=1)).unstack("layer")
    plot = Plot(sheet, 708, 424, RIGHT - 708, 168, step_span(dropped.index), span(dropped))
    plot.y_axis("Dropped", "% of tokens" + ("; other layers in grey" if dropped.shape[1] > 1 else ""))
    plot.cursor(at.step)
    for layer in dropped.columns.drop(chosen):
        sheet.line(plot.x(dropped.index), plot.y(dropped[layer]), GREY)
    plot.curve(dropped.index, dropped[chosen], RED)
    plot.x_axis("step", whole=True)
