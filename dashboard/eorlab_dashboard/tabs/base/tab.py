"""The tab base class: parameters for controls and results, figures that depend on them, and a generated script."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import panel as pn
import param

from eorlab.errors import EorlabError
from eorlab.settings import Settings
from eorlab_dashboard.jobs.queues import Job, JobStatus
from eorlab_dashboard.plots.style import map_panels
from eorlab_dashboard.plots.units import convert_units
from eorlab_dashboard.tabs.base.observation import has_observation_record
from eorlab_dashboard.tabs.base.page import create_page, create_root_layout, format_header_html
from eorlab_dashboard.tabs.base.result_scheduler import Result, ResultScheduler
from eorlab_dashboard.tabs.base.state import State
from eorlab_dashboard.widgets import controls, transfers
from eorlab_dashboard.widgets.figure import Figure, FigureContent
from eorlab_dashboard.widgets.figure_grid import GridLayout
from eorlab_dashboard.widgets.messages import Messages
from eorlab_dashboard.widgets.text_input import InputErrors
from eorlab_dashboard.workspace.downloads import create_zip, format_file_name, iter_result_files

__all__ = ["Result", "Tab"]

UNAVAILABLE_MESSAGE = "This figure is unavailable. The message says why."
FIGURE_PREFIX = "plot_"

# The method of a figure, or the methods of maps that are compared.
type Card = str | tuple[str, ...]


class Tab(Settings, pn.viewable.Viewer):
    """A page of the app, written as an ordinary `param` class.

    A subclass sets the class variables and implements `create_controls` and `build_script`. `sections` maps a section
    name to rows of cards, and a card that is repeated spans those cells. A figure is a `param.depends` method, called
    only while it is visible and none of its `Result` dependencies is None. `figures` has it under its name without
    "plot_". Also inherit from an engine `Settings` class to expose its fields as controls.
    """

    title: ClassVar[str]
    position: ClassVar[int]
    intro: ClassVar[str]
    sections: ClassVar[dict[str, list[list[Card]]]]
    # The relative column widths and row heights of each section in which they are unequal.
    section_weights: ClassVar[dict[str, tuple[tuple[float, ...], tuple[float, ...]]]] = {}
    # The label of each section whose name, which links and saved work store, differs from it.
    section_labels: ClassVar[dict[str, str]] = {}
    # The results that a page computes only while a visible figure depends on them.
    on_demand_results: ClassVar[tuple[str, ...]] = ()
    # The kinds of persistent job that the tab starts in the workspace.
    job_kinds: ClassVar[tuple[str, ...]] = ()
    # The parameters whose input boxes a button submits. Its action calls `input_errors.check` first.
    submitted_inputs: ClassVar[tuple[str, ...]] = ()

    state = param.ClassSelector(class_=State, precedence=-1, doc="The state shared by all tabs.")
    section = param.Selector(doc="The page of figures on view.")
    job = param.Parameter(precedence=-1, doc="The status of the tab's long-running job.")
    busy = param.Boolean(False, precedence=-1, doc="Whether `job` is queued or running.")
    header = param.String(precedence=-1, doc="The HTML above the figures: headline, then caption or progress.")

    def __init__(self, state: State) -> None:
        self.session, self.messages = state.session, Messages()
        cards = [card for rows in self.sections.values() for row in rows for card in row]
        self._figure_methods = {name.removeprefix(FIGURE_PREFIX): name for card in cards for name in _to_tuple(card)}
        self.figures = {name: Figure() for name in self._figure_methods}
        self._scheduler = ResultScheduler(self, self.session, self.messages, self._is_result_needed)
        self.input_errors = InputErrors()
        self._viewers: set[str] = set()
        self._stale_figures = set(self.figures)
        super().__init__(state=state)
        self.param.section.objects = {self.section_labels.get(name, name): name for name in self.sections}
        self.section = next(iter(self.sections))
        self._watch_figures()
        self.connect_callbacks()
        self.defaults = {name: getattr(self, name) for name in self.choices()}

    def create_controls(self) -> list[Any]:
        """Return the widgets of the side bar."""
        raise NotImplementedError

    def build_script(self) -> str:
        """Return engine-only Python that, given `eorlab` and `cone`, assigns each result to a variable of its name."""
        raise NotImplementedError

    def get_headline(self) -> tuple[str, str]:
        """Return the tab's main result and its details, as plain text. Any `Result` may be None."""
        return self.title, ""

    def connect_callbacks(self) -> None:
        """Attach callbacks to the figures and parameters. Called once, by `__init__`."""

    def get_caption(self, figure_name: str) -> str:
        """Return a description of the data in `figure_name`, or "" if they are the open lightcone."""
        return ""

    def refresh_files(self) -> None:
        """Rescan the data directory. Called when the tab becomes visible, and every few seconds while it is."""

    def code(self) -> str:
        """Return a Python script that reproduces the tab's results without the app."""
        return f"import eorlab\n\n{self.state.code}\n{self.build_script().strip()}\n"

    def run(self) -> dict[str, Any]:
        """Block until all results and figures are current, and return the results by name. Raise any reported error."""
        self.set_viewer("python", True)
        try:
            self.session.wait_until(condition=lambda: not self.busy and self._scheduler.is_idle)
            self._render_figures(list(self.figures))
        finally:
            self.set_viewer("python", False)
        for error in self.messages.errors.values():
            raise error
        return self._get_results()

    def get_file_name(self, subject: str, suffix: str) -> str:
        return format_file_name(self.state.cone.name, f"{self.title.lower()} {subject.replace('_', ' ')}", suffix)

    def export_figure(self, name: str, file_format: str) -> tuple[str, bytes]:
        """Return (file name, bytes) of the figure `name` as it is zoomed, with its caption and the tab's script."""
        from eorlab_dashboard.export import export_figure  # Matplotlib's plotting is slow to import

        figure = self.figures[name]
        content, caption = figure.content, figure.payload.caption or self.state.cone.name
        if zoom := figure.zoom:
            limits = {index: {"xlim": x_limits, "ylim": y_limits} for index, (x_limits, y_limits) in zoom.items()}
            content = map_panels(content, lambda index, panel: panel.opts(**limits.get(index, {}), clone=True))
        return self.get_file_name(name, file_format), export_figure(content, file_format, caption, self.code())

    def export_results(self) -> tuple[str, bytes]:
        """Return (file name, bytes) of a zip archive of the computed results, and of the script that makes them."""
        script = self.code()
        files = {"script.py": script.encode()}
        for name, value in self._get_results().items():
            files.update(iter_result_files(name, value, {"lightcone": self.state.cone.name, "script": script}))
        return self.get_file_name("results", "zip"), create_zip(files)

    def stop(self) -> None:
        """Stop the tab's long-running jobs."""
        self._scheduler.stop()
        for job in self.get_jobs():
            self.state.workspace.job_manager.stop(job.record)

    def choices(self) -> list[str]:
        """Return the names of the parameters that the user can set on this tab."""
        fields = self.get_fields().items()
        return [name for name, field in fields if not isinstance(field, Result) and (field.precedence or 0) >= 0]

    def copy_settings[Kind: Settings](self, settings_class: type[Kind]) -> Kind:
        """Return a `settings_class` snapshot of the control values, which later changes do not affect."""
        return settings_class(**{name: getattr(self, name) for name in settings_class.get_fields()})

    def sync_parameters(self, *names: str) -> None:
        """Synchronise the parameters `names` with those of `state`, in both directions."""
        for name in names:
            setattr(self, name, getattr(self.state, name))
            for source, target in ((self, self.state), (self.state, self)):
                source.param.watch(lambda event, target=target: setattr(target, event.name, event.new), name)

    def compute(
        self,
        result_name: str,
        function: Callable[..., Any],
        *arguments: Any,
        is_long_running: bool = False,
        **options: Any,
    ) -> None:
        """Set `result_name` to `function(*arguments, **options)`, from a worker or the cache, once the tab is visible.

        If `is_long_running`, `function` must be a generator of steps, which update the progress bar.
        """
        self._scheduler.request(
            result_name, partial(function, *arguments, **options), self._on_job_update if is_long_running else None
        )
        self._scheduler.start()

    def refine_result(self, result_name: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """Recompute `result_name` as `compute` does, but retain its current value until the new one is ready."""
        self._scheduler.refine(result_name, partial(function, *arguments, **options))

    def invalidate_result(self, result_name: str) -> None:
        self._scheduler.invalidate(result_name)

    def reject_result(self, result_name: str, message: str) -> None:
        """Clear `result_name` and report `message` as its error."""
        self._scheduler.reject(result_name, EorlabError(message))

    def start_job(self, kind: str, lightcone_key: str, title: str, request: Mapping[str, Any], **files: Any) -> None:
        """Start a persistent job of this `kind` in the workspace. It continues after the session closes."""
        self.state.workspace.job_manager.start(kind, lightcone_key, title, request, **files)
        self.state.sync_from_workspace()

    def resume_job(self, job: JobStatus | None) -> None:
        if job is None or not job.can_resume:
            raise EorlabError("Nothing is stopped here. Press Start to begin.")
        self.state.workspace.job_manager.resume(job.record)
        self.state.sync_from_workspace()

    def get_jobs(self) -> list[JobStatus]:
        return [job for kind in self.job_kinds if (job := self.state.find_job(kind))]

    def create_control(self, name: str, **options: Any) -> pn.widgets.Widget:
        """Return a widget for parameter `name` of the tab, or of `state` if the tab has no such parameter."""
        input_errors = self.input_errors if name in self.submitted_inputs else None
        return controls.create_control(
            self._get_owner(name), name, self.messages.run_with_error_handling, input_errors=input_errors, **options
        )

    def create_cube_type_control(self) -> pn.widgets.Widget:
        """Return the `cube_type` menu, hidden if the lightcone has an observation record or ancillary cubes."""
        state = self.state
        is_undecided = pn.bind(
            lambda lightcone, cubes: not cubes and not has_observation_record(lightcone),
            state.param.cone,
            state.param.ancillary_cubes,
        )
        return self.create_control("cube_type", visible=is_undecided)

    def create_index_slider(self, name: str, **options: Any) -> pn.widgets.Widget:
        return self.create_control(name, live=True, **options)

    def create_unit_controls(self) -> pn.Row:
        margins = {"k_unit": controls.LEFT_MARGIN, "power_quantity": controls.RIGHT_MARGIN}
        run_action = self.messages.run_with_error_handling
        return controls.create_row(
            *(controls.create_control(self.state, name, run_action, margin=margin) for name, margin in margins.items())
        )

    def create_control_pair(self, first: str, second: str, **options: Any) -> pn.Row:
        """Return a row of widgets for the parameters `first` and `second`. `options` apply only to `first`."""
        left = self.create_control(first, margin=controls.LEFT_MARGIN, **options)
        return controls.create_row(left, self.create_control(second, margin=controls.RIGHT_MARGIN))

    def create_button(self, label: Any, action: Callable[[], Any], **options: Any) -> pn.widgets.Button:
        return controls.create_button(label, partial(self.messages.run_with_error_handling, action), **options)

    def create_upload(self, label: str, on_upload: Callable[[Path], Any]) -> pn.Column:
        return transfers.create_upload_area(label, on_upload, self.session, self.messages)

    @property
    def is_shown(self) -> bool:
        return bool(self._viewers)

    def set_viewer(self, viewer: str, is_active: bool) -> None:
        """Add or remove `viewer` (the app, a notebook cell or `run`). A tab computes only while it has a viewer."""
        was_shown = self.is_shown
        self._viewers = self._viewers | {viewer} if is_active else self._viewers - {viewer}
        if self.is_shown and not was_shown:
            self.messages.run_with_error_handling(self.refresh_files, source="disk")
        if is_active:
            self._show_section()

    def get_grid_layout(self) -> GridLayout:
        rows = [
            [tuple(name.removeprefix(FIGURE_PREFIX) for name in _to_tuple(card)) for card in row]
            for row in self.sections[self.section]
        ]
        return GridLayout(self.section, rows, *self.section_weights.get(self.section, ()))

    def get_visible_figures(self) -> list[str]:
        return self.get_grid_layout().figure_names

    def create_layout(self) -> pn.Row:
        return create_page(self)

    def __panel__(self) -> pn.Column:
        self.set_viewer("alone", True)
        return create_root_layout(self.state, self.create_layout())

    def __repr__(self) -> str:
        return f"<The {self.title} tab>"

    def _get_owner(self, name: str) -> param.Parameterized:
        return self if name in self.param else self.state

    def _get_results(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name, field in self.get_fields().items() if isinstance(field, Result)}

    def _is_result_needed(self, name: str) -> bool:
        if name not in self.on_demand_results or not self._viewers or self._viewers - {"app", "alone"}:
            return self.is_shown
        return any(name in self._required_results[figure_name] for figure_name in self.get_visible_figures())

    def _watch_figures(self) -> None:
        dependent_figures: dict[param.Parameterized, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        self._required_results: dict[str, list[str]] = defaultdict(list)
        for name, method_name in self._figure_methods.items():
            for unit_name in ("k_unit", "power_quantity"):
                dependent_figures[self.state][unit_name].add(name)
            for dependency in self.param.method_dependencies(method_name):
                dependent_figures[dependency.inst][dependency.name].add(name)
                self._required_results[name] += [dependency.name] if isinstance(dependency.pobj, Result) else []
        # These watchers run after those of `param.depends`, which invalidate stale results.
        for owner, figures_by_parameter in dependent_figures.items():
            owner.param.watch(partial(self._on_inputs_changed, figures_by_parameter), list(figures_by_parameter))
        self.param.watch(lambda event: self._show_section(), "section")
        self.param.watch(lambda event: self._render_section(), "job")
        self.state.param.watch(lambda event: self.messages.set_message(""), "cone")

    def _on_inputs_changed(self, figures_by_parameter: dict[str, set[str]], *events: Any) -> None:
        self._stale_figures.update(*(figures_by_parameter[event.name] for event in events))
        self._render_section()

    def _show_section(self) -> None:
        self._scheduler.start()
        self._render_section()

    def _render_section(self) -> None:
        if self.is_shown:
            self._render_figures(self.get_visible_figures())
            self.messages.run_with_error_handling(self._render_header, source="header")

    def _render_header(self) -> None:
        # The longest caption states all that the others do.
        caption = max((self.figures[name].payload.caption for name in self.get_visible_figures()), key=len)
        self.header = format_header_html(*self.get_headline(), caption, self.job)

    def _render_figures(self, names: list[str]) -> None:
        for name in names:
            if name not in self._stale_figures:
                continue
            self._stale_figures.remove(name)
            missing_results = {
                result_name for result_name in self._required_results[name] if getattr(self, result_name) is None
            }
            source = f"figure {name}"
            self.messages.set_message("", source)
            if not missing_results:
                self.messages.run_with_error_handling(self._render_figure, name, source=source)
            if self.messages.errors.keys() & {source, *missing_results}:
                self.figures[name].param.update(payload=FigureContent(UNAVAILABLE_MESSAGE), dimmed=False)
            elif missing_results:
                self.figures[name].dimmed = True

    def _render_figure(self, name: str) -> None:
        content = convert_units(getattr(self, self._figure_methods[name])(), self.state.spectrum_units)
        self.figures[name].param.update(payload=FigureContent(content, self.get_caption(name)), dimmed=False)

    def _on_job_update(self, job: Job) -> None:
        self.param.update(job=job.get_status(), busy=not job.has_ended)

    @param.depends("state.jobs", "state.cone", watch=True, on_init=True)
    def update_job_status(self) -> None:
        """Update `job` and `busy` from the tab's persistent jobs, and report their errors."""
        if not self.job_kinds:
            return
        jobs = self.get_jobs()
        active_job = next((job for job in jobs if not job.has_ended), None)
        if active_job != self.job:
            self.param.update(job=active_job, busy=active_job is not None)
        if error_message := " ".join(filter(None, (job.error_message for job in jobs if self.is_relevant_job(job)))):
            self.messages.report_error(EorlabError(error_message), "run")
        else:
            self.messages.set_message("", "run")

    def is_relevant_job(self, job: JobStatus) -> bool:
        """Return whether `job`, a job of the open lightcone, applies to the displayed data."""
        return True


def _to_tuple(card: Card) -> tuple[str, ...]:
    return (card,) if isinstance(card, str) else card
