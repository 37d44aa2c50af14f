"""Error and status messages of a page."""

from collections.abc import Callable
from typing import Any

import panel as pn
import param

from eorlab_dashboard.jobs.error_messages import format_error
from eorlab_dashboard.styles.markup import typeset_html
from eorlab_dashboard.styles.theme import OVERLAY
from eorlab_dashboard.widgets.labels import format_control_labels
from eorlab_dashboard.widgets.text import create_html_pane

ACTION = "action"
# Longer messages would hide a figure, so they start collapsed unless one is an error.
MAX_OPEN_CHARACTERS = 450


class Messages(param.Parameterized):
    """One error or status message per source. Each persists until its source replaces or clears it."""

    html = param.String()

    def __init__(self) -> None:
        super().__init__()
        self.errors: dict[str, BaseException] = {}
        self._lines: dict[str, tuple[str, str]] = {}

    def run_with_error_handling(self, action: Callable[..., Any], *arguments: Any, source: str = ACTION) -> None:
        """Call `action(*arguments)`, and report any exception under `source`."""
        self.set_message("", source)
        try:
            action(*arguments)
        except Exception as error:
            self.report_error(error, source)

    def report_error(self, error: BaseException, source: str = ACTION) -> None:
        self.errors[source] = error
        self._set_line(source, format_error(error), "alert")

    def set_message(self, message: str, source: str = ACTION) -> None:
        """Set the status message of `source`. An empty `message` clears it."""
        self.errors.pop(source, None)
        self._set_line(source, message, "status")

    def create_view(self) -> pn.pane.HTML:
        """Return a collapsible card that lies over the lower right corner of its parent."""
        content = pn.bind(self._format_card, self.param.html)
        styles = OVERLAY | {
            "bottom": "6px",
            "right": "6px",
            "max-width": "640px",
            "max-height": "60%",
            "overflow": "auto",
        }
        return create_html_pane(
            content, "messages", sizing_mode=None, styles=styles, visible=pn.bind(bool, self.param.html)
        )

    def _format_card(self, html: str) -> str:
        if self.errors or len(html) <= MAX_OPEN_CHARACTERS:
            return f"<details open><summary>Messages</summary>{html}</details>"
        return f"<details><summary><b>Read the caveats of this result</b></summary>{html}</details>"

    def _set_line(self, source: str, line: str, role: str) -> None:
        if line:
            self._lines[source] = format_control_labels(line), role
        elif self._lines.pop(source, None) is None:
            return
        lines = dict(sorted(self._lines.values(), key=lambda entry: entry[1]))
        self.html = "".join(
            f'<p class="message" role="{role}">{typeset_html(line)}</p>' for line, role in lines.items()
        )
