"""File upload and download widgets."""

import io
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

import panel as pn

from eorlab.errors import EorlabError
from eorlab_dashboard.styles.theme import read_stylesheet
from eorlab_dashboard.widgets.controls import MARGIN, create_styled_widget
from eorlab_dashboard.widgets.messages import Messages
from eorlab_dashboard.widgets.session import Session

MAX_UPLOAD_SIZE = "2000MB"
# A download is sent as one string, and browsers limit strings to 2²⁹ characters.
MAX_DOWNLOAD_BYTES = 3.9e8


def create_download_button(
    label: str, create_file: Callable[[], tuple[str, bytes]], messages: Messages, **widget_options: Any
) -> pn.widgets.Widget:
    """Create a button that downloads the (file name, bytes) returned by `create_file`."""

    def create_buffer() -> io.BytesIO:
        messages.set_message("")
        try:
            widget.filename, data = create_file()
            if len(data) > MAX_DOWNLOAD_BYTES:
                raise EorlabError(
                    f"{widget.filename} is {len(data) / 1e6:.0f} MB; the download limit is "
                    f"{MAX_DOWNLOAD_BYTES / 1e6:.0f} MB. Download it in parts under My work."
                )
        except Exception as error:
            messages.report_error(error)
            raise  # otherwise Panel sends an empty file
        return io.BytesIO(data)

    widget = create_styled_widget(
        pn.widgets.FileDownload, label=label, filename=label, callback=create_buffer, **widget_options
    )
    return widget


def create_upload_area(
    label: str, on_upload: Callable[[Path], Any], session: Session, messages: Messages, **layout_options: Any
) -> pn.Column:
    """Create a file drop area. `on_upload` gets the path of a temporary copy, deleted when `session` closes."""

    def save_upload(name: str, content: bytes | str) -> None:
        path = session.create_temp_directory() / (
            PureWindowsPath(name).name.strip(".") or "upload"
        )  # splits on / and \
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        on_upload(path)

    def on_value_change(event: Any) -> None:
        if event.new:
            name, content = event.new.popitem()
            # A new dropper accepts the same file again. The old one is hidden, since removal during animation fails.
            event.obj.visible = False
            container.objects = [event.obj, create_dropper()]
            messages.run_with_error_handling(save_upload, name, content)

    def create_dropper() -> pn.widgets.FileDropper:
        dropper = pn.widgets.FileDropper(
            max_file_size=MAX_UPLOAD_SIZE,
            # An empty list never reaches the browser, which then adds a PDF preview that fails when a file is removed.
            previews=["image"],
            layout="compact",
            margin=0,
            sizing_mode="stretch_width",
            stylesheets=[read_stylesheet("upload"), f'.filepond--drop-label label::after {{ content: "{label}"; }}'],
        )
        dropper.param.watch(on_value_change, "value")
        return dropper

    layout = (
        {"margin": MARGIN} | ({} if "width" in layout_options else {"sizing_mode": "stretch_width"}) | layout_options
    )
    container = pn.Column(
        create_dropper(), css_classes=["upload", label.strip("…").replace(" ", "-").lower()], **layout
    )
    return container
