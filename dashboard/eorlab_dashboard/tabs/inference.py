"""The Inference tab."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import panel as pn
import param
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.inference.comparison import (
    get_fingerprints,
    infer_per_statistic,
    select_compared_statistics,
    select_spectrum,
)
from eorlab.inference.emulator.emulator import Emulator, shipped_emulator
from eorlab.inference.forecast import find_nearest_case, load_precomputed_forecast
from eorlab.inference.neutral_fraction.cache import load_cached_estimator
from eorlab.inference.neutral_fraction.mocks import MockConfig
from eorlab.inference.predictive import (
    assign_model_spectrum,
    measured_spectrum,
    sample_predictive_histories,
    sample_predictive_spectra,
)
from eorlab.inference.summaries.protocol import (
    DEFAULT_STATISTIC,
    SPECTRA,
    get_statistic_label,
    list_summary_names,
    normalise_statistic_name,
)
from eorlab.inference.tables import tabulate_emulator, tabulate_forecast
from eorlab.lightcone import Lightcone
from eorlab.runtime.steps import finish
from eorlab.simulation.model import simulate
from eorlab.simulation.settings import PARAMETERS
from eorlab.telescope.observation import has_recorded_foregrounds, recorded
from eorlab.version import __version__
from eorlab_dashboard.jobs.cache import RESULT_CACHE
from eorlab_dashboard.jobs.queues import JobStatus
from eorlab_dashboard.plots import inference as plots
from eorlab_dashboard.plots.corner import corner, from_display_coordinates, to_display_coordinates
from eorlab_dashboard.tabs.base.band_power_section import (
    BAND_POWER_FIGURES,
    BAND_POWER_SECTION,
    HEATED,
    BandPowerSection,
)
from eorlab_dashboard.tabs.base.model_parameters import ModelParameters
from eorlab_dashboard.tabs.base.observation import DATA, SKY, Observation, create_data
from eorlab_dashboard.tabs.base.tab import Result
from eorlab_dashboard.widgets.controls import LEFT_MARGIN, RIGHT_MARGIN, create_row
from eorlab_dashboard.widgets.figure import Box
from eorlab_dashboard.widgets.transfers import create_download_button
from eorlab_dashboard.workspace import results
from eorlab_dashboard.workspace.downloads import format_file_name
from eorlab_dashboard.workspace.store import Artifact
from eorlab_dashboard.workspace.tasks import CHAINS, TRAINING

FIXED_PARAMETER_OPTIONS = {
    "none": "",
    "R_mfp": "r_mfp",
    "M_min": "m_min",
    "N_ion": "n_ion",
    "M_min and R_mfp": "m_min r_mfp",
}
HOURS_OPTIONS = {f"{hours:g}": hours for hours in (10.0, 104.0, 1000.0, 10000.0)}
NOT_STARTED = "Press Start to run a chain for each statistic."
NO_CONTOURS = "Start runs a chain for each statistic. Their contours appear here at the end."
NOT_TRAINED = "Press 'Train a small emulator' to run 1000 coarse simulations and watch networks learn them."
OFF_GRID = "The emulator of the spectra knows only its own grid. Press 'Simulate on its grid' to open a cone there."
HAS_ANCILLARY_CUBES = (
    "No emulator of the spectra knows the noise of your own cubes. Choose a statistic that is not a spectrum."
)
HAS_FOREGROUNDS = "No emulator of the spectra knows foregrounds. Choose a statistic that is not a spectrum."
NEEDS_CUBES = "These data were fitted with cubes of their noise. Give those again on Recovery to see that fit."
NO_HISTORY = "Press Start to infer the neutral fraction. A new grid or observation takes a few minutes, once."
STATISTICS = dict.fromkeys(
    [
        DEFAULT_STATISTIC,
        "moments+power",
        *list_summary_names(),
        normalise_statistic_name("+".join(list_summary_names())),
        *SPECTRA,
    ]
)
DATA_FIGURES = ("history", "spin_temperature", "model", "chains", "intervals", "corner", "selected")
CHAIN_BYTES_PER_STEP = 2000
PREVIEW_STEPS = 400
_load_forecast = cache(load_precomputed_forecast)


def _measure_spectrum(lightcone: Lightcone, statistic: str, emulator: Emulator) -> xr.Dataset:
    """Measure `statistic` on `lightcone`. If `emulator` does not apply, return the reason in `attrs["refusal"]`.

    This does not raise, since the neutral fraction can still be fitted.
    """
    try:
        return measured_spectrum(lightcone, statistic, emulator)
    except EorlabError as error:
        return xr.Dataset(
            attrs={"refusal": OFF_GRID if emulator.setup.describe_grid_mismatch(lightcone) else str(error)}
        )


def _get_no_spectrum_reason(observation: Observation) -> str:
    """Return why no emulator of the spectra applies to `observation`, or "" if one may."""
    return (
        HAS_ANCILLARY_CUBES if observation.ancillary_cubes else HAS_FOREGROUNDS if observation.has_foregrounds else ""
    )


def _sample_preview_posterior(lightcone: Lightcone) -> dict[str, xr.Dataset]:
    """Run a short default-summary chain on `lightcone`, or return {} if it needs new mocks. `start` reports errors."""
    # The cleaning filter is fitted to one cube, so data with foregrounds always need new mocks.
    if has_recorded_foregrounds(lightcone):
        return {}
    try:
        is_ready = load_cached_estimator(MockConfig(lightcone.trimmed), DEFAULT_STATISTIC) is not None
        return finish(infer_per_statistic(lightcone, None, [DEFAULT_STATISTIC], PREVIEW_STEPS, {})) if is_ready else {}
    except EorlabError:
        return {}


def _plot_sampled_models(data: xr.Dataset, posterior: xr.Dataset, box: Box, emulator: Emulator) -> Any:
    source = "the box" if box else "the posterior"
    if "neutral_fraction" in posterior:
        histories = sample_predictive_histories(posterior, box)
        return plots.plot_sampled_histories(posterior, histories, f"{len(histories)} models from {source}")
    if "refusal" in data.attrs:
        return data.refusal
    models = sample_predictive_spectra(posterior, box, data.statistic, emulator)
    title = f"{len(models)} models from {source}"
    return plots.plot_spectrum_and_models(data, models, title, "models")


class InferenceTab(BandPowerSection, ModelParameters):
    title, position = "Inference", 8
    intro = (
        "The lightcone is compared with mock observations, to find how neutral it is at each redshift. "
        "Start runs the full fit, and a box dragged in the corner plot draws those models."
    )
    sections = {
        "Fit": [["plot_history", "plot_spin_temperature"], ["plot_intervals"]],
        "Corner plot": [["plot_corner", "plot_selected"]],
        "Chains": [["plot_chains"]],
        "Spectrum": [["plot_model"]],
        BAND_POWER_SECTION: [
            ["plot_band_powers", "plot_band_neutral_fraction"],
            ["plot_band_powers", "plot_band_spin_temperature"],
        ],
        "Coverage": [["plot_coverage", "plot_widths"]],
        "Training": [["plot_loss"], ["plot_scores"]],
    }
    section_weights = {"Fit": ((1.5, 1), (2.3, 1)), "Corner plot": ((2.1, 1), (1,))}
    job_kinds = (CHAINS, TRAINING)

    statistic = param.Selector(objects={get_statistic_label(name): name for name in STATISTICS})
    noise = param.Boolean(True, label="Observe as on Telescope", doc="Without this, the true sky is fitted.")
    hours = param.Number(1000.0, bounds=(0, 1e9), inclusive_bounds=(False, True), doc="Time on the telescope.")
    array = param.Selector(objects=["AA*", "AA4"], check_on_set=False)
    steps = param.Selector(objects=[2000, 6000, 20000], default=6000, check_on_set=False, doc="For each of 48 walkers.")
    held = param.Selector(
        objects=FIXED_PARAMETER_OPTIONS, label="Fixed", doc="Parameters that the chains hold at their sliders' values."
    )
    mocks = param.Integer(None, bounds=(120, 10**4), doc="Mocks for a new set-up, in place of the usual number.")
    small = param.Boolean(False, doc="Use the small emulator that was trained here, in place of the shipped one.")
    fit_id = param.Selector(objects={"Latest": None}, label="Stored fit", precedence=-1, doc="A fit of these data.")
    has_several_fits = param.Boolean(False, precedence=-1, doc="Whether these data have more than one stored fit.")
    trained = param.Parameter(precedence=-1, doc="The small emulator while it is selected; otherwise None.")
    selection = param.Dict({}, precedence=-1, doc="The range of each parameter that is selected in the corner plot.")
    progress = param.Parameter(precedence=-1, doc="The latest step of the chain that is running on these data.")
    stopped = param.Boolean(False, precedence=-1, doc="Whether chains on these data can be resumed.")
    losses = param.Parameter((), precedence=-1, doc="The small emulator's losses so far.")
    observed = Result(doc="The lightcone that is fitted.")
    data = Result(doc="The spectrum of `observed` with errors, if the emulator applies to it.")
    posteriors = Result(doc="The latest finished chains of these data, by statistic.")
    first_look = Result(doc="A short preview chain, shown while `posteriors` is empty, if it needs no new mocks.")

    _fit: Artifact | None = None
    _awaits_training = False

    @property
    def emulator(self) -> Emulator:
        return self.trained or shipped_emulator()

    def start(self) -> None:
        """Start chains for `statistic` and for the power summary, or also the ePS, sPS and cPS if it is a spectrum.

        In the section of band powers, fit the selected table instead.
        """
        if self.section == BAND_POWER_SECTION:
            self.fit_table()
            return
        observation = self._get_observation()
        if self.statistic in SPECTRA and (reason := _get_no_spectrum_reason(observation)):
            raise EorlabError(reason)
        data = RESULT_CACHE.call(create_data, *observation.arguments)
        statistics = select_compared_statistics(data, self.statistic)
        uses_small_emulator = bool(self.trained) and self.statistic in SPECTRA
        self.state.workspace.store.check_quota(len(statistics) * self.steps * CHAIN_BYTES_PER_STEP, "the chains")
        request = {
            "statistics": statistics,
            "steps": self.steps,
            "fixed": {name: getattr(self, name) for name in self.held.split()},
            "trained": self._get_small_emulator().id if uses_small_emulator else None,
            "mocks": self.mocks,
            "assume_heated": self.assume_heated,
            "identity": [data.fingerprint, self.emulator.fingerprint],
            "companions": get_fingerprints(observation.ancillary_cubes),
            "fitted": observation.describe()
            + "; small emulator" * uses_small_emulator
            + "; heated gas assumed" * self.assume_heated,
            "view": self.state.get_view_state() | {"cube_type": SKY if observation.sky is observation.source else DATA},
        }
        title, key = f"Chains for {request['fitted']}", self.state.save_lightcone().id
        self.fit_id = None
        self.start_job(CHAINS, key, title, request, lightcone=data, **observation.ancillary_cubes)

    def start_for_lesson(self) -> None:
        self.start()

    def resume(self) -> None:
        """Rerun the chains that were stopped or interrupted by a server restart."""
        self.resume_job(self.state.find_job(CHAINS))

    def train(self) -> None:
        """Run a small campaign, train emulators on it, and select them for subsequent fits."""
        self.section, self._awaits_training = "Training", True
        self.start_job(TRAINING, "", "Training of a small emulator", {})

    def simulate_on_grid(self) -> None:
        """Open a simulation with the current `m_min`, `n_ion` and `r_mfp` on the spectrum emulator's grid."""
        if (grid := self.emulator.grid) is None:
            raise EorlabError("The emulator was trained on an earlier simulator model. Delete it and train another.")
        self.state.open(simulate(**grid.as_dict(), **{name: getattr(self, name) for name in PARAMETERS}))

    def create_controls(self) -> list[Any]:
        def is_slider_used(name: str) -> Any:
            return pn.bind(
                lambda section, held: section == "Spectrum" or name in held, self.param.section, self.param.held
            )

        is_mock = pn.bind(lambda observation: observation.mock is not None, self.state.param.observation)
        is_off_grid = pn.bind(
            lambda lightcone, _: bool(self.emulator.setup.describe_grid_mismatch(lightcone)),
            self.state.param.cone,
            self.param.trained,
        )
        has_no_chain = pn.bind(lambda posteriors: not posteriors, self.param.posteriors)
        is_table = self.param.section.rx() == BAND_POWER_SECTION
        fit_settings = pn.Column(
            *(self.create_control(name, live=True, visible=is_slider_used(name)) for name in PARAMETERS),
            self.create_control("statistic"),
            pn.Column(
                self.create_control("noise"),
                self.create_control_pair("hours", "array", options=HOURS_OPTIONS),
                self.create_control("foregrounds", label="Add foregrounds"),
                sizing_mode="stretch_width",
                visible=is_mock,
            ),
            self.create_control_pair("steps", "held"),
            sizing_mode="stretch_width",
            visible=is_table.rx.not_(),
        )
        return [
            fit_settings,
            self.create_control("table_id", visible=is_table),
            self.create_control("constraints", placeholder="tau = 0.054 +- 0.007", visible=is_table),
            self.create_control("assume_heated"),
            create_row(
                self.create_button("Start", self.start, primary=True, margin=LEFT_MARGIN, disabled=self.param.busy),
                self.create_button("Resume", self.resume, margin=RIGHT_MARGIN, disabled=self.param.stopped.rx.not_()),
            ),
            self.create_control("fit_id", visible=self.param.has_several_fits),
            create_download_button(
                "Download the chain",
                self._export_chain,
                self.messages,
                disabled=has_no_chain,
                visible=is_table.rx.not_(),
            ),
            self.create_unit_controls(),
            self.create_button(self._get_toggle_label, self._toggle_emulator, disabled=self.param.busy),
            self.create_button("Simulate on its grid", self.simulate_on_grid, visible=is_off_grid),
            self.create_cube_type_control(),
        ]

    def connect_callbacks(self) -> None:
        self.sync_parameters("hours", "array")
        self.figures["corner"].on_select = self._on_box_selected

    def get_headline(self) -> tuple[str, str]:
        if self.section == BAND_POWER_SECTION and self.band_powers is not None:
            return self.get_table_headline()
        if self.section == "Spectrum":
            return "Measured and emulated spectrum", "move the sliders to fit it"
        if not (posteriors := self._get_shown_posteriors()):
            stage = (
                f"{self.progress.stage.lower()}, needed only once"
                if self.progress and self.progress.unit_coordinates is None
                else ""
            )
            return ("Fitting…", stage) if self.busy or self.first_look is None else ("No fit yet", "press Start")
        return plots.summarise_posterior(next(iter(posteriors.values())))

    def get_caption(self, figure_name: str) -> str:
        if figure_name in BAND_POWER_FIGURES:
            return self.get_table_caption()
        uses_small_emulator = bool(self.trained) and (figure_name == "model" or self.statistic in SPECTRA)
        if figure_name in ("coverage", "widths"):
            return "From stored mocks of the shipped emulator's spectra, without foregrounds; not from these data"
        if figure_name not in DATA_FIGURES:
            return ""
        is_preview = (
            self._get_shown_posteriors() and not self.posteriors and not self.progress and figure_name != "model"
        )
        caption = (
            "Preview fit of " * bool(is_preview)
            + self.state.describe_observation(self._get_observation())
            + "; small emulator" * uses_small_emulator
        )
        version = (
            self._get_selected_posterior().attrs.get("eorlab_version")
            if self._get_shown_posteriors() and figure_name != "model"
            else None
        )
        if version and (heating := self._get_selected_posterior().attrs.get("heating")):
            caption += f"; heating {heating}"
        return caption if version in (None, __version__) else f"{caption}; fitted by eorlab {version}"

    def is_relevant_job(self, job: JobStatus) -> bool:
        request = job.record.details
        return job.record.kind == TRAINING or (
            list(request["identity"]) == self._get_fingerprints() and self._has_same_ancillary_cubes(request)
        )

    def build_script(self) -> str:
        if self.section == BAND_POWER_SECTION:
            return self.build_table_script()
        observation = self._get_observation()
        emulator_code = "eorlab.small_emulator().result[0]" if self.trained else "eorlab.shipped_emulator()"
        lines = [
            "from eorlab.inference.forecast import load_precomputed_forecast",
            "from eorlab.inference.predictive import assign_model_spectrum, sample_predictive_histories",
            "from eorlab.inference.tables import tabulate_emulator\n",
            f"emulator = {emulator_code}",
            "scores, forecast = tabulate_emulator(emulator), load_precomputed_forecast()",
            f"observed = {observation.to_code()}",
            observation.format_ancillary_code(),
            "posteriors = {}",
        ]
        if self._get_shown_posteriors() and not self.posteriors:
            lines.append(f"first_look = {{{DEFAULT_STATISTIC!r}: eorlab.infer(observed, steps={PREVIEW_STEPS})}}")
        if self.data is not None and "refusal" not in self.data.attrs:
            lines.append(f"data = eorlab.measured_spectrum(observed, {self.data.statistic!r}, emulator)")
            lines.append(
                f"model = assign_model_spectrum(data, {[getattr(self, name) for name in PARAMETERS]}, emulator)"
            )
        for name, posterior in (self.posteriors or {}).items():
            model_argument = "emulator" if name in SPECTRA else f"mocks={json.loads(posterior.settings)['mocks']}"
            options = f"statistic={name!r}, steps={posterior.sizes['draw']}, fix={json.loads(posterior.fixed)}"
            options += ", assume_heated=True" * bool(json.loads(posterior.settings).get("assume_heated"))
            lines.append(f"posteriors[{name!r}] = eorlab.infer(observed, {model_argument}, {options}, **cubes)")
            if "neutral_fraction" in posterior and name == self._get_fitted_statistic():
                lines.append(f"histories = sample_predictive_histories(posteriors[{name!r}], {self.selection})")
        return "\n".join(lines)

    @param.depends("small", "state.artifacts", watch=True, on_init=True)
    def _update_emulator(self) -> None:
        artifacts = self._list_emulators()[-1:]
        trained = next(iter(self.state.read_artifacts(results.load_emulator, artifacts)), None) if self.small else None
        if trained is not self.trained:
            self.trained = trained
        if trained is None:
            self.small = False

    @param.depends("state.observation", "noise", "trained", watch=True, on_init=True)
    def _request_observation(self) -> None:
        self.messages.set_message(self.state.observation.describe_unknown_noise(), "unknown noise")
        self.compute("observed", create_data, *self._get_observation().arguments)

    @param.depends("observed", "statistic", watch=True)
    def _request_spectrum(self) -> None:
        if self.observed is None:
            self.invalidate_result("data")
        elif reason := _get_no_spectrum_reason(self._get_observation()):
            self.invalidate_result("data")
            self.data = xr.Dataset(attrs={"refusal": reason})
        else:
            self.compute(
                "data", _measure_spectrum, self.observed, select_spectrum(self.observed, self.statistic), self.emulator
            )

    @param.depends("observed", watch=True)
    def _request_preview(self) -> None:
        if self.observed is None:
            self.invalidate_result("first_look")
        # Skip the preview while the full fit runs or is stored, so that a class does not wait for both.
        elif self.busy or self.state.ancillary_cubes or self._has_default_fit():
            self.invalidate_result("first_look")
            self.first_look = {}
        else:
            self.compute("first_look", _sample_preview_posterior, self.observed)

    @param.depends("observed", "statistic", "fit_id", "state.artifacts", watch=True)
    def _update_posteriors(self) -> None:
        """Set `posteriors` from the stored fit `fit_id`, or else from the latest of `observed` and `statistic`."""
        fits = self.state.get_results(results.FIT)
        lacks_cubes = not self.state.ancillary_cubes and any(fit.details.get("companions") for fit in fits)
        self.messages.set_message(NEEDS_CUBES if lacks_cubes else "", "cubes")
        fits = [fit for fit in fits if self._is_fit_of_current_data(fit)]
        self._update_fit_menu(fits)
        matching_fits = [fit for fit in fits if self._get_fitted_statistic() in fit.details["statistics"]]
        matching_fits = [fit for fit in matching_fits if fit.id == self.fit_id] or matching_fits[-1:]
        other_labels = dict.fromkeys(get_statistic_label(name) for fit in fits for name in fit.details["statistics"])
        note = (
            f"These data have no fit with {get_statistic_label(self.statistic)}, only with {', '.join(other_labels)}."
        )
        self.messages.set_message(note if fits and not matching_fits else "", "other statistics")
        previous_fit, self._fit = self._fit, matching_fits[0] if matching_fits else None
        if self.observed is None:
            self.posteriors = None
        elif self.posteriors is None or self._fit != previous_fit:
            posteriors: dict[str, Any] = next(
                iter(self.state.read_artifacts(results.load_posteriors, matching_fits)), {}
            )
            self.param.update(selection={}, posteriors=posteriors)

    def _update_fit_menu(self, fits: list[Artifact]) -> None:
        choices = {"Latest": None} | {
            f"{number}. {get_statistic_label(fit.details['statistics'][0])}": fit.id
            for number, fit in enumerate(fits, 1)
        }
        if choices != self.param.fit_id.get_range():
            self.param.fit_id.objects, self.has_several_fits = choices, len(fits) > 1
            if self.fit_id not in choices.values():
                self.fit_id = None

    @param.depends("fit_id", watch=True)
    def _select_statistic_of_fit(self) -> None:
        if (fit := self.state.workspace.store.find(self.fit_id)) and self._get_fitted_statistic() not in fit.details[
            "statistics"
        ]:
            self.statistic = fit.details["statistics"][0].removesuffix("-wedge")

    @param.depends("posteriors", "statistic", "selection", watch=True)
    def _update_annotations(self) -> None:
        self.messages.set_message(
            " ".join(self._get_selected_posterior().warnings)
            if self.posteriors and self._get_shown_posteriors()
            else "",
            "warnings",
        )
        self.figures["corner"].box = (
            self._convert_box(self.selection, to_display_coordinates) if self._get_shown_posteriors() else {}
        )

    @param.depends("observed", "small", "state.jobs", watch=True)
    def _update_progress(self) -> None:
        chain_job, training_job = (self.state.find_job(kind) for kind in self.job_kinds)
        relevant_job = chain_job if chain_job and self.is_relevant_job(chain_job) else None
        is_other_job_active = chain_job and not relevant_job and not chain_job.has_ended and self.observed is not None
        self.messages.set_message(
            f"{chain_job.record.title} are running." if chain_job and is_other_job_active else "", "elsewhere"
        )
        self.stopped = bool(relevant_job and relevant_job.can_resume)
        if (step := relevant_job.step if relevant_job and not relevant_job.has_ended else None) is not self.progress:
            self.progress = step
        if training_job and not training_job.has_ended:
            self._awaits_training = True
            self.losses = training_job.step.losses if training_job.step else ()
        elif self._awaits_training:
            self._awaits_training, self.small = False, bool(training_job and training_job.status == "finished")
        self.update_job_status()

    @param.depends("observed", "posteriors", "first_look", "statistic")
    def plot_history(self) -> Any:
        posteriors = {
            name: posterior
            for name, posterior in self._get_shown_posteriors().items()
            if "neutral_fraction" in posterior
        }
        return (
            plots.neutral_history(posteriors, self.observed)
            if posteriors or self.observed.neutral_fraction is not None
            else NO_HISTORY
        )

    @param.depends("observed", "posteriors", "first_look", "statistic")
    def plot_spin_temperature(self) -> Any:
        if not self._get_shown_posteriors():
            return "The spin temperature will be drawn here."
        posterior = self._get_selected_posterior()
        return plots.plot_spin_temperature(posterior) if "log_cmb_over_spin" in posterior else HEATED

    @param.depends("observed", "data", *PARAMETERS)
    def plot_model(self) -> Any:
        if "refusal" in self.data.attrs:
            return self.data.refusal
        return plots.best_fit(
            assign_model_spectrum(self.data, [getattr(self, name) for name in PARAMETERS], self.emulator)
        )

    @param.depends("observed", "posteriors", "first_look", "progress", "statistic")
    def plot_chains(self) -> Any:
        if (step := self.progress) and step.unit_coordinates is None:
            return f"{step.stage} for this grid and observation: {step.done} of {step.total}. This is needed only once."
        if step:
            return plots.plot_traces(
                step.unit_coordinates, step.labels, step.steps, f"{get_statistic_label(step.statistic)}: sampling"
            )
        return plots.chain_traces(self._get_selected_posterior()) if self._get_shown_posteriors() else NOT_STARTED

    @param.depends("observed", "posteriors", "first_look", "statistic")
    def plot_intervals(self) -> Any:
        if not (shown := self._get_shown_posteriors()):
            return "The 68% intervals of the parameters will be listed here."
        other_fits = [
            fit for fit in self.state.get_results(results.FIT) if fit != self._fit and self._is_fit_of_current_data(fit)
        ]
        others = self.state.read_artifacts(results.load_posteriors, other_fits[::-1])
        return plots.tabulate_fits([shown, *others])

    @param.depends("observed", "posteriors", "first_look", "statistic")
    def plot_corner(self) -> Any:
        return RESULT_CACHE.call(corner, self._get_shown_posteriors()) if self._get_shown_posteriors() else NO_CONTOURS

    @param.depends("observed", "data", "posteriors", "first_look", "selection", "statistic")
    def plot_selected(self) -> Any:
        if not self._get_shown_posteriors():
            return "The models in a box that you drag there are drawn here."
        return RESULT_CACHE.call(
            _plot_sampled_models, self.data, self._get_selected_posterior(), self.selection, self.emulator
        )

    @param.depends("observed", "statistic")
    def plot_coverage(self) -> Any:
        return plots.plot_coverage(
            _load_forecast(), select_spectrum(self.observed, self.statistic), self._get_forecast_case()
        )

    @param.depends("observed")
    def plot_widths(self) -> Any:
        rows = tabulate_forecast(_load_forecast().sel(case=[self._get_forecast_case()]), "calibrated").drop(
            columns=["case", "least"]
        )
        return rows.rename(columns={"statistic": f"68% width, {self._get_forecast_case()}", "ratio": "over ePS"})

    @param.depends("losses", "trained")
    def plot_loss(self) -> Any:
        losses = self._get_small_emulator().details["losses"] if self.trained else self.losses
        return plots.plot_training_losses(losses) if losses else NOT_TRAINED

    @param.depends("trained")
    def plot_scores(self) -> Any:
        return tabulate_emulator(self.emulator).rename(columns={"statistic": "Small" if self.trained else "Shipped"})

    def _get_observation(self) -> Observation:
        """Return the observation to fit. `noise` affects only a mock, never existing data."""
        return self.state.observation if self.noise else self.state.observation.remove_telescope()

    def _get_fitted_statistic(self) -> str:
        """Return `statistic`, or the ePS outside the wedge if it is a spectrum and the data have a wedge cut."""
        return select_spectrum(self.observed, self.statistic) if self.statistic in SPECTRA else self.statistic

    def _get_fingerprints(self) -> list[str] | None:
        return None if self.observed is None else [self.observed.fingerprint, self.emulator.fingerprint]

    def _is_fit_of_current_data(self, fit: Artifact) -> bool:
        is_spectrum = fit.details["statistics"][0] in SPECTRA
        emulator_fingerprint = fit.details["emulator"] if is_spectrum else self.emulator.fingerprint
        return [
            fit.details["data"],
            emulator_fingerprint,
        ] == self._get_fingerprints() and self._has_same_ancillary_cubes(fit.details)

    def _has_default_fit(self) -> bool:
        fits = self.state.get_results(results.FIT)
        return any(DEFAULT_STATISTIC in fit.details["statistics"] and self._is_fit_of_current_data(fit) for fit in fits)

    def _has_same_ancillary_cubes(self, details: Mapping[str, Any]) -> bool:
        return details.get("companions", {}) == get_fingerprints(self.state.ancillary_cubes)

    def _list_emulators(self) -> list[Artifact]:
        return [artifact for artifact in self.state.artifacts if artifact.kind == results.EMULATOR]

    def _get_small_emulator(self) -> Artifact:
        if not (artifacts := self._list_emulators()):
            raise EorlabError("The small emulator has been deleted. Train another.")
        return artifacts[-1]

    def _get_shown_posteriors(self) -> dict[str, xr.Dataset]:
        """Return the posteriors to plot, that of `statistic` first, or {} if `statistic` has no posterior."""
        posteriors = self.posteriors or self.first_look or {}
        if self.observed is None or (name := self._get_fitted_statistic()) not in posteriors:
            return {}
        return {name: posteriors[name]} | posteriors

    def _get_selected_posterior(self) -> xr.Dataset:
        return next(iter(self._get_shown_posteriors().values()))

    def _get_forecast_case(self) -> str:
        observation_settings = recorded(self.observed)
        return find_nearest_case(observation_settings.hours if observation_settings else None)

    def _convert_box(self, box: Box, convert: Callable[[xr.Dataset, np.ndarray], np.ndarray]) -> Box:
        names = self._get_selected_posterior().parameter.values.tolist()
        bounds = convert(
            self._get_selected_posterior(), np.array([box.get(name, (1, 1)) for name in names], float).T
        ).T.tolist()
        return {name: (low, high) for name, (low, high) in zip(names, bounds, strict=True) if name in box}

    def _on_box_selected(self, box: Box) -> None:
        self.selection = self._convert_box(box, from_display_coordinates)

    def _export_chain(self) -> tuple[str, bytes]:
        if not (self.posteriors and self._get_shown_posteriors()):
            raise EorlabError(
                f"These data have no chain for {get_statistic_label(self.statistic)}. Press Start to run one."
            )
        posterior = self._get_selected_posterior().assign_attrs(fitted_data=self.get_caption("corner"))
        name = format_file_name(self.state.cone.name, f"posterior {posterior.statistic}", "h5")
        return name, results.to_file_bytes(posterior, name)

    @param.depends("trained", "state.artifacts")
    def _get_toggle_label(self) -> str:
        if self.trained:
            return "Use the shipped emulator"
        return "Use the small emulator" if self._list_emulators() else "Train a small emulator"

    def _toggle_emulator(self) -> None:
        if self._list_emulators():
            self.small = not self.small
        else:
            self.train()
