"""A config's report, as text and as HTML."""

import json
from html import escape
from typing import Any

Section = tuple[str, dict[str, str]]  # a title, and a line for each key

_COLOURS = {"Unsupported": "#d1242f", "Resolved": "#0969da", "Honoured": "#1a7f37", "Ignored": "#8c959f"}


def show(value: Any) -> str:
    """A value as a config would spell it."""
    return json.dumps(value, default=str)


def as_text(title: str, sections: list[Section]) -> str:
    lines = [title]
    for heading, rows in sections:
        width = min(60, max(map(len, rows)))
        lines += ["", f"{heading} ({len(rows)})"]
        lines += [f"  {key:{width}}  {text}" for key, text in rows.items()]
    return "\n".join(lines)


def as_html(title: str, sections: list[Section]) -> str:
    cell = '<td style="text-align:left;vertical-align:top;padding:2px 16px 2px 0">'
    parts = [f"<b>{escape(title)}</b>"]
    for heading, rows in sections:
        body = "".join(
            f"<tr>{cell}<code>{escape(key)}</code></td>{cell}{escape(text)}</td></tr>"
            for key, text in rows.items()
        )
        parts.append(
            f'<details open style="border-left:4px solid {_COLOURS[heading]};padding-left:10px;margin:8px 0">'
            f"<summary><b>{heading}</b> ({len(rows)})</summary>"
            f'<table style="margin:4px 0">{body}</table></details>'
        )
    return f"<div>{''.join(parts)}</div>"
