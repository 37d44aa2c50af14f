"""The menu from which one ensemble is selected."""

from typing import Any

import panel as pn

from eorlab_dashboard.tabs.base.tab import Tab
from eorlab_dashboard.widgets.controls import create_styled_widget
from eorlab_dashboard.widgets.session import batch_updates

NO_ENSEMBLE = "none yet"


def create_ensemble_picker(tab: Tab, directory_parameter: str | None = None) -> pn.widgets.Select:
    """Return a menu of the workspace's ensembles, followed by the objects of the tab's `directory_parameter`, if any.

    Selecting an ensemble of the workspace sets `directory_parameter` to None.
    """
    state = tab.state
    widget = create_styled_widget(pn.widgets.Select, label="Ensemble")
    # The ensemble name and the directory for each label.
    choices: dict[str, tuple[str | None, str | None]] = {}
    is_updating = False

    def update_widget(*events: Any) -> None:
        nonlocal choices, is_updating
        selected_name = state.selected_ensemble_name
        choices = {} if selected_name in state.ensembles else {NO_ENSEMBLE: (state.ensemble_name, None)}
        choices |= {name: (name, None) for name in state.ensembles}
        label = selected_name if selected_name in state.ensembles else NO_ENSEMBLE
        if directory_parameter:
            selected_directory = getattr(tab, directory_parameter)
            for directory in filter(None, [*tab.param[directory_parameter].objects, selected_directory]):
                choices[f"Directory {directory}"] = state.ensemble_name, directory
            label = f"Directory {selected_directory}" if selected_directory else label
        is_updating = True
        try:
            widget.param.update(options=list(choices), value=label)
        finally:
            is_updating = False

    def select_ensemble(label: str) -> None:
        name, directory = choices[label]
        with batch_updates():
            state.ensemble_name = name
            if directory_parameter:
                setattr(tab, directory_parameter, directory)

    update_widget()
    widget.param.watch(
        lambda event: None if is_updating else tab.messages.run_with_error_handling(select_ensemble, event.new), "value"
    )
    state.param.watch(update_widget, ["ensembles", "ensemble", "ensemble_name"])
    if directory_parameter:
        tab.param.watch(update_widget, directory_parameter)
        tab.param.watch(update_widget, directory_parameter, what="objects")
    return widget
