"""The Validation tab."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import panel as pn
import param

from eorlab.errors import EorlabError
from eorlab.io.load import list_lightcone_files
from eorlab.lightcone import Lightcone
from eorlab.scattering.bank import MIN_CELLS, build_wavelet_bank
from eorlab.validation.covariance import covariance
from eorlab.validation.ensemble import list_realisation_files
from eorlab.validation.scorecard import summarise_verdicts
from eorlab.validation.settings import ValidationSettings
from eorlab_dashboard.jobs.cache import make_cache_key
from eorlab_dashboard.plots import slices, wavelets
from eorlab_dashboard.plots import validation as plots
from eorlab_dashboard.tabs.base.ensemble_picker import create_ensemble_picker
from eorlab_dashboard.tabs.base.observation import has_observation_record
from eorlab_dashboard.tabs.base.preview import describe_preview, select_preview_channels
from eorlab_dashboard.tabs.base.state import State
from eorlab_dashboard.tabs.base.tab import Result, Tab
from eorlab_dashboard.widgets.controls import LEFT_MARGIN, RIGHT_MARGIN, create_row
from eorlab_dashboard.widgets.file_form import format_load_call
from eorlab_dashboard.widgets.text import create_heading
from eorlab_dashboard.widgets.transfers import create_download_button
from eorlab_dashboard.workspace.cached_validation import (
    ValidationInputs,
    get_compared_lightcone,
    has_cached_surrogates,
    validate_cached,
)
from eorlab_dashboard.workspace.results import compute_lightcone_key, export_covariance

BAND_OPTIONS = {"Between octants": "octant_scatter", "Of a whole lightcone": "cosmic_scatter"}
TAPER_OPTIONS = {"None": "none", "Blackman-Harris": "blackmanharris"}
COVARIANCE_OPTIONS = {
    "3D power": "power_3d",
    "Cylindrical power": "power_cylindrical",
    "Histogram": "histogram",
    "Minkowski functionals": "m0+m1+m2",
    "Bispectrum": "bispectrum",
    "Power and functionals": "power_3d+m0+m1+m2",
}
# Above this cell count the surrogates take seconds, so a target with no ensemble is first validated with only one.
LARGE_CELL_COUNT = 1e6


class ValidationTab(Tab, ValidationSettings):
    title, position = "Validation", 4
    intro = (
        "The target (blue) is set against the realisations made from it (orange) and Gaussian twins, which share only "
        "its power spectrum. A good ensemble stays within the target's own scatter, the shaded band."
    )
    sections = {
        "Histogram": [["plot_histogram", "plot_logarithmic_histogram"], ["plot_ionised_history", "plot_mean_history"]],
        "Power": [["plot_power_3d", "plot_power_xy", "plot_power_xz"], ["plot_power_ratios"]],
        "Cylindrical": [
            [("plot_target_power", "plot_ensemble_power")],
            ["plot_power_ratio_map", "plot_power_difference_map"],
        ],
        "Minkowski": [[f"plot_{name}", "plot_target_excursion_set"] for name in ("m0", "m1", "m2")],
        "Excursion sets": [[("plot_target_excursion_set", "plot_compared_excursion_set")]],
        "Bubbles": [["plot_bubble_sizes"], ["plot_first_bispectrum", "plot_second_bispectrum"]],
        "Covariance": [["plot_correlation"]],
        "Scorecard": [["plot_scorecard"]],
    }
    section_weights = {"Power": ((1, 1, 1), (1.4, 1)), "Minkowski": ((1, 1.2), (1.1, 1, 1))}
    on_demand_results = ("compared",)

    band = param.Selector(objects=BAND_OPTIONS, label="Target's scatter")
    taper = param.Selector(objects=TAPER_OPTIONS, label="Taper of the spectra")
    plane = param.Selector(objects=["xy", "xz"], label="Planes of the functionals")
    correlated = param.Selector(objects=COVARIANCE_OPTIONS, label="Statistics of the covariance")
    z_range = param.Range(None, label="Redshift range", doc="Two redshifts, the lower first. Empty for the whole cone.")
    saved = param.Selector(
        objects=[None],
        check_on_set=False,
        doc="A directory of realisations, to validate in place of a stored ensemble.",
    )
    overlay = param.Selector(
        objects=[None], check_on_set=False, label="Overlay a directory", doc="Each is drawn as a thin line."
    )
    results = Result(doc="A Dataset for each statistic, as `eorlab.validate` returns.")
    compared = Result(
        doc="The lightcone whose excursion set is plotted: the last accepted realisation, or a Gaussian surrogate."
    )

    def __init__(self, state: State) -> None:
        self._lightcone: Lightcone | None = None
        self._stashed_selections: dict[str, Any] = {}
        self._measured_files_key: Any = None
        super().__init__(state)

    def create_controls(self) -> list[Any]:
        def is_section_active(*sections: str) -> Any:
            return pn.bind(sections.__contains__, self.param.section)

        has_no_covariance = pn.bind(lambda results: not results or "covariance" not in results, self.param.results)
        downloads = [
            create_download_button(
                label, partial(self.export_covariance, suffix), self.messages, margin=margin, disabled=has_no_covariance
            )
            for label, suffix, margin in (("Matrix .h5", "h5", LEFT_MARGIN), ("Matrix .csv", "csv", RIGHT_MARGIN))
        ]
        return [
            create_heading("Compare"),
            create_ensemble_picker(self, "saved"),
            self.create_control("overlay"),
            self.create_control("z_range", placeholder="whole lightcone"),
            self.create_control("twins", bounds=(0, 30), label="Gaussian twins"),
            create_heading("View"),
            self.create_control("band"),
            self.create_control("taper", visible=is_section_active("Power", "Cylindrical")),
            self.create_unit_controls(),
            self.create_control("correlated", visible=is_section_active("Covariance")),
            create_row(*downloads, visible=is_section_active("Covariance")),
            self.create_control("plane", visible=is_section_active("Minkowski", "Excursion sets")),
            self.create_control(
                "threshold", placeholder="click a functional", visible=is_section_active("Minkowski", "Excursion sets")
            ),
            self.create_index_slider("channel", visible=is_section_active("Minkowski", "Excursion sets")),
        ]

    def connect_callbacks(self) -> None:
        self.refresh_files()
        for name in ("m0", "m1", "m2"):
            self.figures[name].on_tap = lambda threshold, value: setattr(
                self.state, "threshold", float(f"{threshold:.4g}")
            )

    def get_headline(self) -> tuple[str, str]:
        if self.results is None:
            return ("No validation" if self.messages.errors else "Measuring the statistics…"), ""
        if self._describe_preview():
            return "Preview", "the rest is being measured"
        if not self.results["histogram"].sizes["realisation"]:
            twins = (
                "one Gaussian twin, until the others are ready" if self._needs_more_surrogates() else "Gaussian twins"
            )
            return "No realisations yet", f"the target is compared with {twins}"
        counts, _, details = summarise_verdicts(self.results["scorecard"]).partition(", ")
        return f"The ensemble meets {counts}", details

    def get_caption(self, figure_name: str) -> str:
        target = self.state.cone.name + (", z = {:g} to {:g}".format(*self.z_range) if self.z_range else "")
        count = self.results["histogram"].sizes["realisation"]
        ensemble = f"in directory {self.saved}" if self.saved else f"of “{self.state.selected_ensemble_name}”"
        caption = f"{target}, against {count} realisation{'s' * (count != 1)} {ensemble}" if count else target
        caption += "; noise included" * has_observation_record(self.state.cone)
        if preview := self._describe_preview():
            caption += f"; {preview}"
        if figure_name == "correlation":
            return f"{caption}; spectra without a taper, functionals on xy planes"
        return caption + "; Blackman-Harris taper" * ("power" in figure_name and self.taper != "none")

    def export_covariance(self, suffix: str = "h5") -> tuple[str, bytes]:
        """Return the name and content of a file, "h5" or "csv", with the selected covariance, its bins and mean."""
        if self.results is None:
            raise EorlabError("The ensemble is still being measured. Download the covariance once it is drawn.")
        matrix = covariance(self.results, self.correlated).assign_attrs(data=self.get_caption("correlation"))
        return self.get_file_name(f"covariance {self.correlated}", suffix), export_covariance(matrix, suffix)

    def refresh_files(self) -> None:
        directories = [None, *self.session.data_directory.list_subdirectories()]
        for name in ("saved", "overlay"):
            if self.param[name].objects != directories:
                self.param[name].objects = directories
        if (self.saved or self.overlay) and make_cache_key(self._list_files()) != self._measured_files_key:
            self._refresh_results()

    def build_script(self) -> str:
        saved_paths, overlay_paths = self._list_files()
        ensemble = f"ensemble = {list(map(str, saved_paths))!r}" if self.saved else self.state.build_ensemble_code()
        overlay = f"[{', '.join(format_load_call(path, self.state.load_settings) for path in overlay_paths)}]"
        if not (self.saved or self.state.ensemble):
            return (
                f"settings = eorlab.{self.copy_settings(ValidationSettings)!r}\n"
                f"validation = eorlab.Validation(cone, settings, z_range={self.z_range})\n"
                f"validation.add_twins()\nvalidation.add_overlay({overlay})\n"
                "results = validation.results()"
            )
        return (
            f"{ensemble}\n"
            f"results = eorlab.validate(cone, ensemble, overlay={overlay}, z_range={self.z_range}, "
            f"{self.copy_settings(ValidationSettings).as_arguments()})"
        ) + (f"\nmatrix = eorlab.covariance(results, {self.correlated!r})" * ("covariance" in (self.results or {})))

    @param.depends("state.cone", "state.ensemble", watch=True, on_init=True)
    def _on_lightcone_changed(self) -> None:
        """Stash `saved` and `z_range` for the previous lightcone, restore those of the new one, and revalidate."""
        previous, self._lightcone = self._lightcone, self.state.cone
        if (
            previous is not None
            and previous is not self._lightcone
            and (self.saved or self.z_range or self._stashed_selections)
        ):
            self._stashed_selections[compute_lightcone_key(previous)] = {"saved": self.saved, "z_range": self.z_range}
            self.param.update(self._stashed_selections.pop(self.state.lightcone_key, {"saved": None, "z_range": None}))
        self._refresh_results()

    @param.depends("z_range", "saved", "overlay", *ValidationSettings.get_fields(), watch=True)
    def _refresh_results(self) -> None:
        self.invalidate_result("results")
        self.invalidate_result("compared")
        self.messages.run_with_error_handling(self._request_results, source="results")

    def _request_results(self) -> None:
        self._measured_files_key = make_cache_key(self._list_files())
        inputs = first_inputs = self._get_inputs()
        is_slow = self.state.cone.brightness_temp.size > LARGE_CELL_COUNT and not (
            inputs.realisations or inputs.overlay
        )
        if is_slow and not has_cached_surrogates(inputs):
            first_inputs = inputs._replace(settings=inputs.settings.replace(twins=min(self.twins, 1)))
            if not self.z_range and (channels := select_preview_channels(inputs.target, self.state.channel)):
                low, high = inputs.target.redshifts[channels][[0, -1]].tolist()
                first_inputs = first_inputs._replace(z_range=(low, high))
        self.compute("results", validate_cached, first_inputs)
        self.compute("compared", get_compared_lightcone, inputs)

    def _get_inputs(self) -> ValidationInputs:
        state, (saved_paths, overlay_paths) = self.state, self._list_files()
        return ValidationInputs(
            state.cone,
            self.z_range,
            self.copy_settings(ValidationSettings),
            saved_paths if self.saved else state.ensemble,
            overlay_paths,
            state.load_settings,
            state.source_path,
        )

    @param.depends("results", watch=True)
    def _complete_results(self) -> None:
        if self._needs_more_surrogates() or self._describe_preview():
            self.refine_result("results", validate_cached, self._get_inputs())

    def _needs_more_surrogates(self) -> bool:
        return self.results is not None and json.loads(self.results["scorecard"].settings)["twins"] < self.twins

    def _describe_preview(self) -> str:
        """Return the redshifts of `results` if they hold only the preview's channels, and otherwise ""."""
        if self.results is None or self.z_range:
            return ""
        redshifts, channels = self.results["mean_history"].redshift.values, self.state.cone.live_band
        return describe_preview(*redshifts[[0, -1]]) if len(redshifts) < channels.stop - channels.start else ""

    @param.depends("results", "state.threshold", watch=True)
    def _update_annotations(self) -> None:
        notes = "" if self.results is None else self.results["scorecard"].notes
        self.messages.set_message(notes, "notes")
        for name in ("m0", "m1", "m2"):
            self.figures[name].cursors = {"x": None if self.results is None else self._get_threshold()}

    @param.depends("results", "band")
    def plot_histogram(self) -> Any:
        return plots.plot_histogram(self.results, band=self.band)

    @param.depends("results", "band")
    def plot_logarithmic_histogram(self) -> Any:
        return plots.plot_histogram(self.results, log=True, band=self.band)

    @param.depends("results", "band")
    def plot_ionised_history(self) -> Any:
        return plots.plot_ionised_history(self.results, band=self.band)

    @param.depends("results", "band")
    def plot_mean_history(self) -> Any:
        return plots.plot_mean_history(self.results, band=self.band)

    @param.depends("results", "band", "taper")
    def plot_power_3d(self) -> Any:
        return plots.power(self.results, "power_3d", self.taper, band=self.band)

    @param.depends("results", "band", "taper")
    def plot_power_xy(self) -> Any:
        return plots.power(self.results, "power_xy", self.taper, band=self.band)

    @param.depends("results", "band", "taper")
    def plot_power_xz(self) -> Any:
        return plots.power(self.results, "power_xz", self.taper, band=self.band)

    @param.depends("results", "band", "taper")
    def plot_power_ratios(self) -> Any:
        return plots.plot_power_ratios(self.results, self.taper, self.band)

    @param.depends("results", "taper")
    def plot_target_power(self) -> Any:
        return plots.plot_cylindrical_power(self.results, True, self.taper)

    @param.depends("results", "taper")
    def plot_ensemble_power(self) -> Any:
        return plots.plot_cylindrical_power(self.results, False, self.taper)

    @param.depends("results", "taper", "state.wavelet")
    def plot_power_ratio_map(self) -> Any:
        lightcone = self.state.cone
        outline = (
            wavelets.compute_wavelet_contour(build_wavelet_bank(lightcone), self.state.wavelet)
            if min(lightcone.shape) >= MIN_CELLS
            else None
        )
        return plots.plot_cylindrical_ratio(self.results, self.taper, outline)

    @param.depends("results", "band", "taper")
    def plot_power_difference_map(self) -> Any:
        return plots.plot_cylindrical_difference(self.results, self.taper, self.band)

    @param.depends("results", "band", "plane")
    def plot_m0(self) -> Any:
        return plots.minkowski(self.results, "m0", self.plane, band=self.band)

    @param.depends("results", "band", "plane")
    def plot_m1(self) -> Any:
        return plots.minkowski(self.results, "m1", self.plane, band=self.band)

    @param.depends("results", "band", "plane")
    def plot_m2(self) -> Any:
        return plots.minkowski(self.results, "m2", self.plane, band=self.band)

    @param.depends("results", "state.threshold", "plane", "state.channel")
    def plot_target_excursion_set(self) -> Any:
        return self._plot_excursion_set(self.state.cone, "Target")

    @param.depends("results", "compared", "state.threshold", "plane", "state.channel")
    def plot_compared_excursion_set(self) -> Any:
        has_realisations = self.results["histogram"].sizes["realisation"] > 0
        return self._plot_excursion_set(self.compared, "Realisation" if has_realisations else "Gaussian twin")

    @param.depends("results", "band")
    def plot_bubble_sizes(self) -> Any:
        return plots.plot_bubble_sizes(self.results, band=self.band)

    @param.depends("results", "band")
    def plot_first_bispectrum(self) -> Any:
        return plots.plot_bispectrum(self.results, 0, band=self.band)

    @param.depends("results", "band")
    def plot_second_bispectrum(self) -> Any:
        return plots.plot_bispectrum(self.results, -1, band=self.band)

    @param.depends("results", "correlated")
    def plot_correlation(self) -> Any:
        return plots.correlation(self.results, self.correlated)

    @param.depends("results")
    def plot_scorecard(self) -> Any:
        return plots.scorecard(self.results)

    def _plot_excursion_set(self, lightcone: Lightcone, name: str) -> Any:
        threshold, limits = self._get_threshold(), slices.colour_limits(self.state.cone)
        if self.plane == "xy":
            channel = slices.find_nearest_channel(lightcone, self.state.cone.distances_mpc[self.state.channel])
            image = slices.sky_slice(lightcone, channel, limits, above=threshold)
            return image.opts(title=f"{name} above {threshold:.3g} mK, z = {lightcone.redshifts[channel]:.3f}")
        lightcone = lightcone.between(*self.z_range) if self.z_range else lightcone
        image = slices.sight_slice(lightcone, lightcone.shape[1] // 2, limits, above=threshold)
        return image.opts(title=f"{name} above {threshold:.3g} mK", hooks=[])

    def _get_threshold(self) -> float:
        """Return `state.threshold` in mK or, if it is None, the threshold that maximises the target's perimeter."""
        perimeter = self.results["m1"].target.sel(plane="xy")
        return float(perimeter.idxmax()) if self.state.threshold is None else self.state.threshold

    def _list_files(self) -> tuple[list[Path], list[Path]]:
        data_directory = self.session.data_directory
        saved_paths, overlay_paths = (
            []
            if name is None
            else [path for path in list_files(data_directory.resolve(name)) if data_directory.contains_path(path)]
            for name, list_files in ((self.saved, list_realisation_files), (self.overlay, list_lightcone_files))
        )
        return saved_paths, overlay_paths
