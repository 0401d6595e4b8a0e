"""Prose whose numbers come from the run, and the style of what else the course shows."""

from importlib.resources import files
from inspect import cleandoc


def say(markdown: str) -> None:
    """Show Markdown under the cell. Give it an f-string, indented as you like."""
    from IPython.display import display  # ranks import this package too, and have no use for IPython

    text = cleandoc(markdown)
    display({"text/markdown": text, "text/plain": text}, raw=True)


def styled(html: str) -> str:
    sheet = files(__package__).joinpath("course.css").read_text(encoding="utf-8")
    return f'<style>{sheet}</style><div class="zl-course tex2jax_ignore mathjax_ignore">{html}</div>'
