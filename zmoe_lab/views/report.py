"""A trace as one HTML file that needs no network, no kernel and no script."""

import os
from html import escape

from zmoe_lab import atomic
from zmoe_lab.checks import diagnose
from zmoe_lab.tables.data import RunInfo, TraceData
from zmoe_lab.views.catalog import VIEWS
from zmoe_lab.views.findings import finding_html, place_of, summary_html
from zmoe_lab.views.picture import WIDTH, Picture, image_html
from zmoe_lab.views.selection import as_trace

_MOST_EVIDENCE = 6  # findings that get a picture of their own
_PAGE = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>zmoe_lab report</title>
<style>
  :root {{ color-scheme: light dark }}
  body {{ font: 15px/1.5 system-ui, sans-serif; max-width: {WIDTH}px; margin: 0 auto 4em; padding: 0 16px }}
  nav {{ position: sticky; top: 0; background: Canvas; padding: 10px 0; border-bottom: 1px solid #8884 }}
  nav a {{ margin-right: 1.2em; white-space: nowrap }}
  h2 {{ scroll-margin-top: 3em }}
  img {{ border: 1px solid #8884; border-radius: 6px; box-sizing: border-box }}
  article {{ margin: 10px 0 }}
  article summary {{ cursor: pointer; margin: 4px 14px }}
</style>
<h1>zmoe_lab report</h1>
"""


def _image(picture: Picture) -> str:
    return image_html(picture.png(), picture.headline)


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


def to_html(trace: TraceData, path: str | os.PathLike[str]) -> None:
    """Write the findings, each with the picture that shows it, and every view at the last step."""
    trace = as_trace(trace)
    report = diagnose(trace)
    links = "".join(f'<a href="#{name}">{view.title}</a> ' for name, view in VIEWS.items())
    parts = [_PAGE, _device_html(trace.info), f'<nav><a href="#findings">Findings</a> {links}</nav>']
    parts += ['<h2 id="findings">Findings</h2>', summary_html(trace, report)]
    for index, finding in enumerate(report.findings):
        evidence = ""
        if place := place_of(finding, trace):
            name, step, rank = place
            evidence = f'<a href="#{name}">{VIEWS[name].title}</a>'
            if index < _MOST_EVIDENCE:
                picture = _image(VIEWS[name].draw(trace, step, rank))
                evidence = f"<details><summary>Show it in {VIEWS[name].title}</summary>{picture}</details>"
        parts.append(f"<article>{finding_html(finding)}{evidence}</article>")
    parts += [f'<h2 id="{name}">{view.title}</h2>{_image(view.draw(trace))}' for name, view in VIEWS.items()]
    with atomic.replacing(path) as draft:
        draft.write_text("\n".join([*parts, "</html>\n"]), encoding="utf-8", errors="backslashreplace")
