"""HTML text panes."""

from typing import Any

import panel as pn

from eorlab_dashboard.styles.markup import escape_html
from eorlab_dashboard.styles.theme import read_stylesheet


def create_html_pane(content: Any = "", kind: str = "note", **layout: Any) -> pn.pane.HTML:
    """Create a pane for trusted HTML, or a method that returns it. Pass untrusted text through `escape_html`."""
    layout = {"margin": 0, "sizing_mode": "stretch_width"} | layout
    return pn.pane.HTML(content, css_classes=[kind], stylesheets=[read_stylesheet("text")], disable_math=True, **layout)


def create_heading(text: str, **layout: Any) -> pn.pane.HTML:
    return create_html_pane(escape_html(text), "heading", **{"margin": (10, 12, 0, 12)} | layout)
