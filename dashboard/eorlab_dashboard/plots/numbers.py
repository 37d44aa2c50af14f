"""Conversion of a plot's data to a table."""

from typing import Any

import pandas as pd

from eorlab_dashboard.plots.style import (
    GUIDE,
    PLOT_POSITION,
    get_elements,
    get_exact_dimension,
    get_panels,
    get_plot_options,
    hv,
)


def tabulate_plot(content: Any) -> pd.DataFrame:
    """Return one row per plotted point of `content`, with units in the column names and labels in "series"."""
    if isinstance(content, pd.DataFrame):
        return content if isinstance(content.index, pd.RangeIndex) else content.reset_index()
    tables, has_labels = [], False
    panels = get_panels(content)
    titles = [get_plot_options(panel).get("title", "") for panel in panels]
    for panel_number, (panel, title) in enumerate(zip(panels, titles, strict=True), 1):
        for element in get_elements(panel):
            if isinstance(element, hv.Dataset) and len(element) and element.group != GUIDE:
                table = _tabulate_element(element)
                has_labels |= bool(element.label)
                table.insert(0, "series", element.label or element.group)
                table.insert(0, "panel", title if titles.count(title) == 1 else f"{title} ({panel_number})".strip())
                tables.append(table)
    combined = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame({"panel": [], "series": []})
    # The label of a single series is kept, since it may be all that distinguishes upper limits from detections.
    optional_columns = ["panel"] if has_labels else ["panel", "series"]
    return combined.drop(columns=[name for name in optional_columns if combined[name].nunique() < 2])


def _tabulate_element(element: hv.Dataset) -> pd.DataFrame:
    """Return the data of `element` by dimension label, with exact coordinates replacing the plotted ones."""
    table = element.dframe()
    labels = {dimension.name: dimension.pprint_label for dimension in element.dimensions()}
    table.columns = [dimension.name for dimension in element.dimensions()]
    # A row with NaN on the first axis is only a separator between line segments.
    table = table.loc[table.iloc[:, 0].notna(), ~table.columns.duplicated()].copy()
    for axis in element.kdims:
        if (exact_name := get_exact_dimension(axis).name) in table:
            table[axis.name] = table.pop(exact_name)
    if any(get_exact_dimension(axis).name in labels for axis in element.kdims):
        table = table.drop_duplicates()  # a resampled image repeats its cells
    return table.drop(columns=PLOT_POSITION, errors="ignore").rename(columns=labels)
