"""The Recovery tab."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import panel as pn
import param
import xarray as xr

import eorlab
from eorlab.errors import EorlabError
from eorlab.io.hdf5_probe import probe_hdf5_file
from eorlab.lightcone import Lightcone
from eorlab.recovery.ancillary import DIMENSIONLESS_CUBES, load_observation
from eorlab.recovery.api import recover
from eorlab.recovery.null_tests import list_failed_tests
from eorlab.recovery.result import summarise_recovery
from eorlab.recovery.scores import compare_with_truth
from eorlab.recovery.settings import GAUSSIAN_PROCESS, NO_CLEANING, PCA, WEDGE, RecoverySettings
from eorlab.recovery.sub_bands import select_sub_band
from eorlab.telescope.primary_beam import compute_airy_beam
from eorlab_dashboard.jobs.cache import RESULT_CACHE
from eorlab_dashboard.plots import recovery as plots
from eorlab_dashboard.plots.slices import describe_flagged_channel
from eorlab_dashboard.plots.telescope import HOURS
from eorlab_dashboard.styles.markup import escape_html
from eorlab_dashboard.tabs.base.observation import STATION_DIAMETER_KEY, create_data
from eorlab_dashboard.tabs.base.preview import describe_preview, select_preview_channels
from eorlab_dashboard.tabs.base.tab import Result, Tab
from eorlab_dashboard.widgets.labels import get_control_label
from eorlab_dashboard.widgets.text import create_heading, create_html_pane
from eorlab_dashboard.widgets.transfers import create_download_button
from eorlab_dashboard.workspace import results

CLEANING_OPTIONS = {"Gaussian process": GAUSSIAN_PROCESS, "PCA": PCA, "Wedge cut": WEDGE, "None": NO_CLEANING}
ANCILLARY_LABELS = {name: get_control_label(name) for name in results.ANCILLARY_ROLES}
LINE_OF_SIGHT_FIGURES = ("recovered_sight", "true_sight")
NO_MAPS = "Only the spectra were recovered. The maps need more memory, so crop or downsample the lightcone."
NOT_IN_PREVIEW = "This appears when the whole lightcone is recovered."
PREVIEW_KEY = "preview_channels"
NO_TRUTH = "The true signal of this observation is not known."


def recover_preview(
    observation: Lightcone, settings: RecoverySettings, cubes: Mapping[str, Lightcone], channels: slice
) -> xr.Dataset:
    """Recover only `channels`, and record them. If the cleaning needs more channels, recover all of them."""
    part, part_cubes = select_sub_band(observation, cubes, channels)
    try:
        return recover(part, settings, **part_cubes).assign_attrs({PREVIEW_KEY: (channels.start, channels.stop)})
    except EorlabError:
        return recover(observation, settings, **cubes)


class RecoveryTab(Tab, RecoverySettings):
    title, position = "Recovery", 7
    intro = (
        "Foregrounds are learned from the data and removed, and a network maps the signal and its bubbles. "
        "Where the truth is known, it is shown beside them."
    )
    sections = {
        "Maps": [[("plot_recovered_sky", "plot_true_sky")]],
        "Bubbles": [[("plot_bubbles", "plot_true_bubbles")]],
        "Data": [[("plot_observed_sky", "plot_recovered_sky")]],
        "Along the cone": [[("plot_recovered_sight", "plot_true_sight")]],
        "Spectra": [["plot_power", "plot_evolving"]],
        "Cylindrical": [["plot_cylinder", "plot_quality"]],
        "Null tests": [["plot_null_tests"]],
    }
    section_labels = {"Along the cone": "Line of sight"}

    foregrounds = param.Boolean(False, label="Add foregrounds", doc="Whether the mock observation has foregrounds.")
    station_diameter_m = param.Number(
        38.0, bounds=(0, 1000), label="Station diameter (m)", doc="For an Airy beam, in place of a primary-beam cube."
    )
    observation = Result(doc="The input lightcone of `recover`.")
    found = Result(doc="The result of `recover`.")
    comparison = Result(doc="The true spectra and the scores, which are empty if the truth is not known.")

    def create_controls(self) -> list[Any]:
        def is_selected(cleaning: str) -> Any:
            return self.param.cleaning.rx() == cleaning

        mock_controls = pn.Column(
            self.create_control("hours", label=get_control_label("hours"), options=HOURS),
            self.create_control("foregrounds"),
            sizing_mode="stretch_width",
            visible=self._is_mock,
        )
        has_no_maps = pn.bind(
            lambda result: result is None or "signal" not in result or not result.detected or self._is_preview,
            self.param.found,
        )
        uploads = [self.create_upload(f"{label}…", partial(self.use, name)) for name, label in ANCILLARY_LABELS.items()]
        return [
            self.create_index_slider("channel"),
            mock_controls,
            self.create_control("cleaning", options=CLEANING_OPTIONS),
            self.create_control("components", bounds=(1, 20), visible=is_selected(PCA)),
            self.create_control("wedge_deg", label="Wedge to (°)", step=1, visible=is_selected(WEDGE)),
            self.create_unit_controls(),
            create_html_pane(self._format_summary, margin=(6, 12)),
            create_download_button("Maps as FITS", self._export_maps, self.messages, disabled=has_no_maps),
            self.create_control("k_edges", placeholder="automatic"),
            self.create_control("k_unit", visible=self.param.k_edges.rx().rx.bool()),
            create_heading("Your own data"),
            self.create_cube_type_control(),
            *uploads,
            self.create_control("station_diameter_m", kind=pn.widgets.TextInput),
            self.create_button("Use its Airy beam", self.use_airy_beam),
            create_html_pane(self._format_ancillary_names, margin=(0, 12)),
            self.create_button(
                "Remove these cubes",
                self._clear_ancillary_cubes,
                visible=self.state.param.ancillary_cubes.rx().rx.bool(),
            ),
        ]

    def connect_callbacks(self) -> None:
        self.sync_parameters("foregrounds")
        for name in LINE_OF_SIGHT_FIGURES:
            self.figures[name].on_tap = self.state.select_channel

    def get_headline(self) -> tuple[str, str]:
        if self.found is None:
            return ("No recovery" if self.messages.errors else "Recovering the signal…"), ""
        if self._is_preview:
            return "Preview", "the rest is being recovered"
        failures = [f"failed the null test “{name}”" for name in list_failed_tests(self.found)]
        if not self.found.detected:
            return "No signal detected", "; ".join([*failures, "the spectra are 2σ upper limits"])
        scores = {"correlation": "correlation with the true map", "matthews": "Matthews' coefficient of the bubbles"}
        details = [
            f"{label} {float(self.comparison[name]):.2f}"
            for name, label in scores.items()
            if name in (self.comparison or ())
        ]
        return f"Signal detected at {self.found.significance:.0f}σ", "; ".join(failures + details)

    def get_caption(self, figure_name: str) -> str:
        observation = self.state.observation
        if figure_name.startswith("true_"):
            return observation.sky.name if observation.sky else ""
        cleaning = {
            GAUSSIAN_PROCESS: "Gaussian-process cleaning",
            PCA: f"PCA with {self.components} components",
            WEDGE: f"wedge cleaning to {self.wedge_deg:g}°",
            NO_CLEANING: "no cleaning",
        }[self.cleaning]
        if figure_name == "observed_sky":
            return f"{observation.describe()}; smoothed over {plots.SMOOTHING_MPC:g} Mpc"
        preview = (
            f"; {describe_preview(*self.observation.redshifts[self._channels][[0, -1]])}" if self._is_preview else ""
        )
        return f"{observation.describe()}; {cleaning}{preview}"

    def use(self, name: str, path: Path) -> None:
        """Treat the open lightcone as data, and store `path` as its "noise", "other_half", "psf" or "primary_beam"."""
        if name not in ANCILLARY_LABELS:
            raise EorlabError(f"name must be one of {', '.join(ANCILLARY_LABELS)}, not {name!r}.")
        state = self.state
        probe_hdf5_file(Path(path))
        cube = load_observation(state.cone, state.load_settings, **state.ancillary_cubes | {name: Path(path)})[1][name]
        self._store_ancillary_cube(name, cube)

    def use_airy_beam(self) -> None:
        """Treat the open lightcone as data, with the primary beam of a station of `station_diameter_m`."""
        image, diameter_m = self.state.cone, self.station_diameter_m
        beam = image.replace(
            brightness_temp=compute_airy_beam(image, diameter_m),
            name=f"the beam of a {diameter_m:g} m station",
            metadata={STATION_DIAMETER_KEY: diameter_m},
        )
        self._store_ancillary_cube("primary_beam", beam)

    def build_script(self) -> str:
        observation = self.state.observation
        return (
            "from eorlab.recovery.scores import compare_with_truth\n\n"
            f"observation = {observation.to_code()}\n{observation.format_ancillary_code()}\n"
            f"found = eorlab.recover(observation, eorlab.{self.copy_settings(RecoverySettings)!r}, **cubes)\n"
            f"comparison = compare_with_truth(found, {observation.sky_variable})"
        )

    def _store_ancillary_cube(self, name: str, cube: Lightcone) -> None:
        state = self.state
        state.workspace.store.check_quota(cube.brightness_temp.nbytes, cube.name)
        results.save_ancillary_cube(state.workspace.store, state.save_lightcone().id, name, cube)
        state.sync_from_workspace()

    def _export_maps(self) -> tuple[str, bytes]:
        path = self.session.create_temp_directory() / self.get_file_name("maps", "fits")
        eorlab.export(self.found, path)
        return path.name, path.read_bytes()

    def _clear_ancillary_cubes(self) -> None:
        for artifact in self.state.get_results(results.ANCILLARY_CUBE):
            self.state.workspace.delete(artifact)
        self.state.sync_from_workspace()

    @param.depends("state.observation", watch=True, on_init=True)
    def _request_observation(self) -> None:
        self.compute("observation", create_data, *self.state.observation.arguments)

    @param.depends("observation", *RecoverySettings.get_fields(), watch=True, on_init=True)
    def _request_recovery(self) -> None:
        self.invalidate_result("found")
        if self.observation is None:
            return
        if reason := self.state.observation.describe_unknown_noise():
            self.reject_result("found", reason)
            return
        arguments, cubes = (
            (self.observation, self.copy_settings(RecoverySettings)),
            self.state.observation.ancillary_cubes,
        )
        channels = select_preview_channels(self.observation, self.state.channel)
        if channels and not RESULT_CACHE.contains_call(recover, *arguments, **cubes):
            self.compute("found", recover_preview, *arguments, cubes, channels)
        else:
            self.compute("found", recover, *arguments, **cubes)

    @param.depends("found", watch=True)
    def _request_comparison(self) -> None:
        self.messages.set_message("" if self.found is None or self._is_preview else self.found.warnings, "warnings")
        self.invalidate_result("comparison")
        if self.found is not None:
            self.compute("comparison", compare_with_truth, self.found, self._select_channels(self._get_true_sky()))
        if self._is_preview:
            settings, cubes = self.copy_settings(RecoverySettings), self.state.observation.ancillary_cubes
            self.refine_result("found", recover, self.observation, settings, **cubes)

    @param.depends("state.cone", "state.channel", watch=True, on_init=True)
    def _move_cursors(self) -> None:
        for name in LINE_OF_SIGHT_FIGURES:
            self.figures[name].cursors = {"x": float(self.state.cone.distances_mpc[self.state.channel])}

    @param.depends("observation", "state.channel")
    def plot_observed_sky(self) -> Any:
        if self.observation.flagged[self.state.channel]:
            return describe_flagged_channel(self.observation, self.state.channel)
        return plots.observed_sky(self.observation, self.state.channel)

    @param.depends("observation", "found", "state.channel")
    def plot_recovered_sky(self) -> Any:
        observation = self._select_channels(self.observation)
        return self._get_missing_map_reason() or plots.signal_sky(observation, self.found, self._result_channel)

    @param.depends("observation", "found", "state.channel")
    def plot_bubbles(self) -> Any:
        if reason := self._get_missing_map_reason():
            return reason
        probabilities = self.found.ionised_probability.values[..., self._result_channel]
        return plots.bubble_sky(self.observation, probabilities, "Recovered bubbles")

    @param.depends("observation", "found", "state.channel")
    def plot_true_sky(self) -> Any:
        return self._get_missing_truth_reason() or plots.true_sky(self._get_true_sky(), self.found, self.state.channel)

    @param.depends("observation", "found", "comparison", "state.channel")
    def plot_true_bubbles(self) -> Any:
        if reason := self._get_missing_truth_reason():
            return reason
        if not self._has_channel:
            return NOT_IN_PREVIEW
        if "ionised" not in self.comparison:
            return "The true signal has no bubbles with sharp walls."
        ionised = self.comparison.ionised.values[..., self._result_channel]
        return plots.bubble_sky(self._get_true_sky(), ionised, "True bubbles")

    @param.depends("observation", "found")
    def plot_recovered_sight(self) -> Any:
        if self._is_preview:
            return NOT_IN_PREVIEW
        if not self.found.detected or "signal" not in self.found:
            return plots.NOT_DETECTED if "signal" in self.found else NO_MAPS
        flagged_observation = self.observation.with_flags(self._get_flags())
        return plots.plot_line_of_sight(flagged_observation, self.found.signal.values, self.found, "Recovered")

    @param.depends("observation", "found")
    def plot_true_sight(self) -> Any:
        if self._is_preview:
            return NOT_IN_PREVIEW
        truth = self._get_true_sky()
        return NO_TRUTH if truth is None else plots.plot_line_of_sight(truth, truth.brightness_temp, self.found, "True")

    @param.depends("observation", "found", "comparison")
    def plot_power(self) -> Any:
        return plots.power(self.found, self.comparison.get("power"))

    @param.depends("observation", "found", "comparison", "state.channel")
    def plot_evolving(self) -> Any:
        redshift = float(self.state.cone.redshifts[self.state.channel])
        return plots.plot_evolving_power(self.found, redshift, self.comparison.get("evolving_power"))

    @param.depends("observation", "found")
    def plot_cylinder(self) -> Any:
        return plots.plot_cylindrical_power(self.found)

    @param.depends("observation", "found")
    def plot_quality(self) -> Any:
        return plots.cylinder_quality(self.found)

    @param.depends("observation", "found")
    def plot_null_tests(self) -> Any:
        return plots.tabulate_null_tests(self.found)

    @param.depends("found")
    def _format_summary(self) -> str:
        return "" if self.found is None or self._is_preview else escape_html(summarise_recovery(self.found)[0])

    @param.depends("state.ancillary_cubes")
    def _format_ancillary_names(self) -> str:
        return escape_html(
            " ".join(f"{ANCILLARY_LABELS[name]}: {cube.name}." for name, cube in self.state.ancillary_cubes.items())
        )

    @param.depends("state.observation")
    def _is_mock(self) -> bool:
        return self.state.observation.mock is not None

    @property
    def _is_preview(self) -> bool:
        return self.found is not None and PREVIEW_KEY in self.found.attrs

    @property
    def _channels(self) -> slice:
        """The channels of `observation` that `found` covers."""
        return slice(*self.found.attrs[PREVIEW_KEY]) if self._is_preview else slice(0, self.observation.shape[2])

    @property
    def _result_channel(self) -> int:
        """The index of the selected channel in `found`."""
        return self.state.channel - self._channels.start

    @property
    def _has_channel(self) -> bool:
        return self._channels.start <= self.state.channel < self._channels.stop

    def _select_channels(self, lightcone: Any) -> Any:
        """Return the channels of `lightcone` that `found` covers, or None if `lightcone` is None."""
        return lightcone.select_channels(self._channels) if lightcone is not None and self._is_preview else lightcone

    def _get_true_sky(self) -> Any:
        return self.state.observation.sky

    def _get_flags(self) -> np.ndarray:
        """Return True for each channel that is flagged in the data, in their noise cube or in their second split."""
        cubes = [
            cube for name, cube in self.state.observation.ancillary_cubes.items() if name not in DIMENSIONLESS_CUBES
        ]
        return np.logical_or.reduce([cube.flagged for cube in (self.observation, *cubes)])

    def _get_missing_map_reason(self) -> str:
        if self._get_flags()[self.state.channel]:
            return describe_flagged_channel(self.observation, self.state.channel)
        if not self._has_channel:
            return NOT_IN_PREVIEW
        if "signal" not in self.found:
            return NO_MAPS
        return "" if self.found.detected else plots.NOT_DETECTED

    def _get_missing_truth_reason(self) -> str:
        if (sky := self._get_true_sky()) is None:
            return NO_TRUTH
        return describe_flagged_channel(sky, self.state.channel) if sky.flagged[self.state.channel] else ""
