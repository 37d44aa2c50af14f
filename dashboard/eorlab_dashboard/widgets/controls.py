"""Widgets generated from parameters, with two-way binding."""

from collections.abc import Callable
from typing import Any

import panel as pn
import param

from eorlab.errors import EorlabError
from eorlab_dashboard.styles.theme import read_stylesheet
from eorlab_dashboard.widgets.labels import format_control_labels
from eorlab_dashboard.widgets.native_inputs import Checkbox, Slider
from eorlab_dashboard.widgets.session import batch_updates
from eorlab_dashboard.widgets.text_input import InputErrors, format_value, parse_text

MARGIN = (4, 12)
LEFT_MARGIN, RIGHT_MARGIN = (4, 4, 4, 12), (4, 12, 4, 4)
SLIDER_STEPS = 100
# Integer ranges with more steps use a text input, since a slider cannot select an exact value.
MAX_SLIDER_STEPS = 10_000
# The message source under which invalid text is reported.
INPUT_ERRORS = "input errors"

type ActionRunner = Callable[..., Any]


def create_styled_widget(widget_class: Any, **options: Any) -> Any:
    """Instantiate `widget_class` with the app's stylesheet and default layout."""
    layout = {"margin": MARGIN} if "width" in options else {"margin": MARGIN, "sizing_mode": "stretch_width"}
    return widget_class(stylesheets=[read_stylesheet("widget")], **layout | options)


def create_button(label: Any, action: Callable[[], Any], *, primary: bool = False, **options: Any) -> pn.widgets.Button:
    options = {"color": "primary" if primary else "default"} | options
    return create_styled_widget(pn.widgets.Button, label=label, on_click=lambda event: action(), **options)


def create_row(*widgets: Any, **options: Any) -> pn.Row:
    return pn.Row(*widgets, sizing_mode="stretch_width", **options)


def create_control(
    owner: param.Parameterized,
    name: str,
    run_action: ActionRunner,
    *,
    kind: Any = None,
    bounds: tuple[float, float] | None = None,
    options: Any = None,
    input_errors: InputErrors | None = None,
    **widget_options: Any,
) -> pn.widgets.Widget:
    """Create a widget bound to the parameter `name` of `owner`. `run_action` reports invalid values, which revert.

    `options` maps labels to choices. Pass `input_errors` if a button submits the value: invalid text then stays in
    the widget, and its error stays in `input_errors`, until the text is corrected.
    """
    field = owner.param[name]
    is_choice = options is not None or isinstance(field, param.Selector)
    default_kind, default_options = (pn.widgets.Select, {}) if is_choice else _select_default_widget(field, bounds)
    if kind is pn.widgets.TextInput:
        default_options = {}
    kind = kind or default_kind
    if field.doc and "description" in kind.param and kind not in (pn.widgets.RadioButtonGroup, pn.widgets.Toggle):
        help_text = format_control_labels(" ".join(field.doc.split())).replace("`", "")
        # Panel's own widgets parse their descriptions as Markdown.
        default_options["description"] = help_text if kind in (Slider, Checkbox) else help_text.replace("*", r"\*")
    widget = create_styled_widget(kind, **{"label": field.label} | default_options | widget_options)
    choices: dict[str, Any] = {}
    is_updating = False

    def set_input_error(error: EorlabError | None) -> None:
        if input_errors is None:
            return
        widget.css_classes = ["invalid"] if error else []
        if error:
            input_errors[name] = error
        elif input_errors.pop(name, None) is None:
            return
        run_action(input_errors.check, source=INPUT_ERRORS)

    def update_widget(*events: Any) -> None:
        nonlocal choices, is_updating
        value, is_updating = getattr(owner, name), True
        try:
            if is_choice:
                # The widget holds labels only, since Panel interprets a value of None as no selection.
                choices = _label_choices(options or field.get_range(), value)
                widget.param.update(
                    options=list(choices), value=next(label for label in choices if choices[label] == value)
                )
            elif kind is pn.widgets.TextInput:
                widget.value = format_value(value)
                set_input_error(None)
            elif kind is Slider and bounds is None:
                low, high = field.get_soft_bounds()
                widget.param.update(start=low, end=high, value=value)
            elif value is not None or widget.param.value.allow_None:
                widget.value = value
        finally:
            is_updating = False

    def apply_value(value: Any) -> None:
        try:
            with batch_updates():
                if kind is pn.widgets.TextInput:
                    setattr(owner, name, parse_text(field, widget.label, value))
                    update_widget()
                else:
                    setattr(owner, name, choices[value] if is_choice else value)
        except EorlabError as error:
            if input_errors is not None and kind is pn.widgets.TextInput:
                set_input_error(error)
                return
            update_widget()
            raise

    update_widget()
    widget.param.watch(lambda event: None if is_updating else run_action(apply_value, event.new), "value")
    owner.param.watch(update_widget, name)
    if isinstance(field, param.Selector):
        owner.param.watch(update_widget, name, what="objects")
    elif kind is Slider:
        owner.param.watch(update_widget, name, what="bounds")
    return widget


def _select_default_widget(field: param.Parameter, bounds: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(field, param.Boolean):
        return Checkbox, {}
    if not isinstance(field, param.Number):
        return pn.widgets.TextInput, {}
    low, high = bounds or field.get_soft_bounds()
    is_integer = isinstance(field, param.Integer)
    needs_text_input = low is None or high is None or field.allow_None or (is_integer and high - low > MAX_SLIDER_STEPS)
    if bounds is None and needs_text_input:
        return pn.widgets.TextInput, {}
    step = 1 if is_integer else field.step or float(f"{(high - low) / SLIDER_STEPS:.1g}")
    return Slider, {"start": low, "end": high, "step": step}


def _label_choices(choices: Any, value: Any) -> dict[str, Any]:
    """Return `choices` by label, adding `value` if it is absent."""
    by_label = dict(choices) if isinstance(choices, dict) else {str(choice): choice for choice in choices}
    if value not in by_label.values():
        by_label[
            "Uploaded" if isinstance(value, list) else f"{value:g}" if isinstance(value, float) else str(value)
        ] = value
    return {"none" if choice is None and label == "None" else label: choice for label, choice in by_label.items()}
