"""Messages made fit to show: as HTML, and as text that any file or terminal takes."""

import re
from html import escape


def escape_undecodable(text: str) -> str:
    r"""`text` with `\udce9` spelled out where a file name had a byte that is not UTF-8.

    Python keeps such a byte as a lone surrogate, which can be neither printed nor stored.
    """
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """A trace may come from anyone, so replace control characters, which a terminal would act on."""
    return "".join(one if one.isprintable() or one.isspace() else "?" for one in text)


def prose_html(text: str) -> str:
    """`text` escaped, with what stands between backticks set as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))
