"""A widget that also stores a picture of itself, for a notebook that is read with no kernel."""

from typing import Any

import ipywidgets as widgets
from IPython.display import display

from zmoe_lab.views.picture import WIDTH, Picture, image_html, mime_bundle

# The first rule hides the picture while its widget is on the page. The second hides JupyterLab's
# complaint when it is not.
_STYLE = """<style>
body:has(.live-{id}) :is(.still-{id}, .jp-OutputArea-child:has(.still-{id})) {{ display: none }}
.jp-OutputArea-child:has(+ * .still-{id}):not(:has(.live-{id})) {{ display: none }}
</style>"""
_CAPTION = "A still picture. Run the cell again for its controls."


class WithStill(widgets.VBox):
    """Displays as two outputs, of which the reader sees one.

    With both in one output, JupyterLab would choose the widget even when its kernel is gone.
    """

    def __init__(self) -> None:
        super().__init__(layout={"max_width": f"{WIDTH + 36}px"})
        self.add_class(f"live-{self.model_id}")

    @property
    def figure(self) -> Picture:
        raise NotImplementedError

    def _png(self) -> bytes:
        return self.figure.png()

    def _preface(self) -> str:
        """HTML to keep above the picture."""
        return ""

    def still(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The second output's data and metadata."""
        png, headline, name = self._png(), self.figure.headline, self.model_id
        data, metadata = mime_bundle(png, headline)
        body = f"{self._preface()}{image_html(png, headline)}<p><i>{_CAPTION}</i></p>"
        html = f'<div class="still-{name} tex2jax_ignore mathjax_ignore">{body}</div>'
        return data | {"text/html": _STYLE.format(id=name) + html}, metadata

    def _repr_mimebundle_(self, **options: Any) -> Any:
        display(super()._repr_mimebundle_(**options), raw=True)
        return self.still()
