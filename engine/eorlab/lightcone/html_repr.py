"""The HTML representation of a lightcone in a notebook."""

import base64
import html
import io

import numpy as np


def render_html_summary(name: str, lines: list[str], plane: np.ndarray, limit_mk: float) -> str:
    """Render `name` and `lines` beside a thumbnail of `plane`, in which values beyond ±`limit_mk` are zeroed."""
    image_url = _encode_png_data_url(plane, limit_mk)
    return (
        '<div style="display: flex; gap: 1em; align-items: center">'
        f'<img src="{image_url}" alt="A slice along the line of sight" style="height: 96px; max-width: 50%">'
        f"<div><b>{html.escape(name)}</b><br>{'<br>'.join(map(html.escape, lines))}</div></div>"
    )


def _encode_png_data_url(plane: np.ndarray, limit_mk: float) -> str:
    from matplotlib.image import imsave

    plane = plane[:: max(len(plane) // 128, 1), :: max(plane.shape[1] // 512, 1)]
    plane = np.where(abs(plane) <= limit_mk, plane, 0)
    max_magnitude = float(abs(plane).max()) or 1.0
    colour_map, min_value = ("RdBu_r", -max_magnitude) if plane.min() < 0 else ("viridis", 0)
    imsave(buffer := io.BytesIO(), plane, min_value, max_magnitude, colour_map, "png", "lower")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
