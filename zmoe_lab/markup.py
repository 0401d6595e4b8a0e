"""Messages as HTML."""

import re
from html import escape


def prose_html(text: str) -> str:
    """`text` escaped, with what stands between backticks set as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))
