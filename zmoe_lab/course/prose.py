"""Prose whose numbers come from the run."""

from inspect import cleandoc


def say(markdown: str) -> None:
    """Show Markdown under the cell. Give it an f-string, indented as you like."""
    from IPython.display import display  # ranks import this package too, and have no use for IPython

    text = cleandoc(markdown)
    display({"text/markdown": text, "text/plain": text}, raw=True)
