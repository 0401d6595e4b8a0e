"""The dashboard as one HTML file that needs no network and no kernel."""

import base64
import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from html import escape

from zmoe_lab import atomic
from zmoe_lab.tables.data import RunInfo, TraceData
from zmoe_lab.views.catalog import VIEWS, scenes_for
from zmoe_lab.views.drawing.packing import pack, script, stylesheet
from zmoe_lab.views.drawing.page import draw
from zmoe_lab.views.drawing.picture import image_html
from zmoe_lab.views.scenes.selection import ViewSource, report_of, sources_of
from zmoe_lab.views.scenes.state import ViewState
from zmoe_lab.views.widgets.findings import findings_html, state_of
from zmoe_lab.views.widgets.index import index_of, opening_state
from zmoe_lab.views.widgets.stored_scenes import StoredScenes

MOST_BYTES = 20_000_000
_SPARE_BYTES = 400_000  # for the list of what is stored
_MOST_EVIDENCE = 6  # findings that get a still picture of their own
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; \
style-src '{style_hash}'; script-src '{script_hash}'; base-uri 'none'; form-action 'none'">
<title>zmoe_lab report</title>
<link rel="icon" href="data:,">
<style>{style}</style>
<header><h1>zmoe_lab report</h1> {device}</header>
<main id="dashboard"></main>
<div id="stills" class="zl">{stills}</div>
<footer>{left_out}</footer>
<script type="text/plain" id="index">{index}</script>
<script type="text/plain" id="parts">{parts}</script>
<script type="module">{script}</script>
</html>
"""


def to_html(trace: TraceData, path: str | os.PathLike[str]) -> None:
    """Write the findings and every view, at every step and rank that fits in 20 MB.

    Without JavaScript the page shows the findings, and pictures of them and of the last step.
    """
    sources = sources_of(trace)
    style, code = stylesheet("board.css", "report.css"), script("report.js")
    index = index_of(sources, list(VIEWS), findings=True) | {"opening": asdict(opening_state(sources))}
    fixed = {
        "style": style,
        "script": code,
        "stills": _stills(sources),
        "device": _device_html(sources[0].trace.info),
    }
    room = (
        MOST_BYTES
        - _SPARE_BYTES
        - sum(len(text.encode(errors="backslashreplace")) for text in fixed.values())
    )
    stored = StoredScenes(sources, room - 2 * len(pack(index)))
    index |= {"steps": stored.steps, "stored": stored.scenes}
    # Base64 has no "<", so no name in the trace can end these elements.
    page = _PAGE.format(
        **fixed, style_hash=_hash(style), script_hash=_hash(code), left_out=escape(stored.left_out()),
        index=base64.b64encode(pack(index)).decode(), parts=" ".join(stored.parts),
    )  # fmt: skip
    with atomic.replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace", newline="\n")


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def _device_html(info: RunInfo) -> str:
    """A report is passed on to people who did not see the run, and who would take its times for a GPU's."""
    if info.clock != "modelled" or info.device == "cpu":
        return ""
    device = "virtual GPUs" if info.device == "cuda" else "the virtual device <code>lab</code>"
    profile = f", on the profile “{escape(info.hardware)}”" if info.hardware else ""
    return (
        f"<p><b>This run used {device}, not real hardware.</b> Values and bytes are real. All times are "
        f"modelled{profile}.</p>"
    )


def _stills(sources: Sequence[ViewSource]) -> str:
    def image(state: ViewState) -> str:
        scenes = scenes_for(sources, state)
        if all(scene.empty for scene in scenes):
            return f"<p>{escape(scenes[0].panels[0].text)}</p>"
        picture = draw(scenes, state)
        return image_html(picture.png(), picture.headline)

    first, evidence = sources[0], {}
    for place, finding in enumerate(report_of(first).findings[:_MOST_EVIDENCE]):
        summary = f"<summary>Show it in {VIEWS[finding.view].title}</summary>"
        evidence[place] = f"<details>{summary}{image(state_of(finding, first))}</details>"
    at = first.select(None, None)
    last = ViewState(step=at.step, rank=at.rank)
    views = (f"<h2>{view.title}</h2>{image(replace(last, view=name))}" for name, view in VIEWS.items())
    return findings_html(first, after=evidence) + "".join(views)
