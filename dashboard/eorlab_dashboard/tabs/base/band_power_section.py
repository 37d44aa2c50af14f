"""The section of the Inference tab that fits a table of band powers instead of a lightcone."""

from typing import Any

import param
import xarray as xr

import eorlab
from eorlab.inference.band_powers.fit import iter_table_fit
from eorlab.inference.settings import InferSettings
from eorlab_dashboard.jobs.cache import RESULT_CACHE
from eorlab_dashboard.plots import band_powers as plots
from eorlab_dashboard.tabs.base.state import ALL_PUBLISHED
from eorlab_dashboard.tabs.base.tab import Result, Tab
from eorlab_dashboard.workspace import results

BAND_POWER_SECTION = "Band powers"
BAND_POWER_FIGURES = ("band_powers", "band_neutral_fraction", "band_spin_temperature")
NOT_FITTED = "Press Start to infer the neutral fraction and the spin temperature in each band."
HEATED = "The gas is assumed to be far hotter than the CMB."


class BandPowerSection(Tab):
    """The results and figures for the table `state.table_id`."""

    assume_heated = param.Boolean(False, label="Assume heated gas", doc=InferSettings.param.assume_heated.doc)
    constraints = param.String(None, label="Other probes", doc=InferSettings.param.constraints.doc)
    band_powers = Result(doc="The selected table, as `eorlab.load_band_powers` returns it.")
    table_fit = Result(doc="The posterior of `band_powers`, once `fit_table` has been called.")
    shown_table_fit = param.Parameter(precedence=-1, doc="`table_fit`, for figures that are also drawn without it.")

    def fit_table(self) -> None:
        """Start the fit of the selected table of band powers."""
        settings = InferSettings(assume_heated=self.assume_heated, constraints=self.constraints)
        self.compute("table_fit", iter_table_fit, self.band_powers, settings, is_long_running=True)

    def get_table_headline(self) -> tuple[str, str]:
        if (posterior := self.table_fit) is None:
            return ("Fitting…", "") if self.busy else (f"{self.band_powers.sizes['bin']} band powers", "press Start")
        if self.band_powers.is_upper_limit.all() and "log_cmb_over_spin" in posterior:
            # Upper limits constrain only how cold the gas can be.
            narrowing = posterior.prior_log_cmb_over_spin_95.values[:, 1] - posterior.log_cmb_over_spin_95.values[:, 1]
            band = posterior.isel(redshift=int(narrowing.argmax()))
            limit, prior_limit = (10 ** -band[f"{prefix}log_cmb_over_spin_95"].values[1] for prefix in ("", "prior_"))
            return (
                f"T_S / T_CMB > {limit:.2g} at z = {float(band.redshift):.3g}",
                f"the lower end of the 95% interval; the prior's is {prior_limit:.2g}",
            )
        band = posterior.isel(redshift=posterior.sizes["redshift"] // 2)
        interval = "68% interval {:.2f} to {:.2f}".format(*band.neutral_fraction_68.values)
        return f"x_HI = {float(band.neutral_fraction):.2f} at z = {float(band.redshift):.3g}", interval

    def get_table_caption(self) -> str:
        assumptions = "heated gas assumed" * self.assume_heated, self.constraints
        return "; ".join([f"Band powers: {self.band_powers.attrs['name']}", *filter(None, assumptions)])

    def build_table_script(self) -> str:
        table = self.state.workspace.store.find(self.state.table_id)
        telescope = "" if self.state.table_id == ALL_PUBLISHED else repr(self.state.table_id)
        call = f"load_band_powers({table.title!r})" if table else f"load_published_limits({telescope})"
        options = f"assume_heated={self.assume_heated}" + f", constraints={self.constraints!r}" * bool(self.constraints)
        return f"band_powers = eorlab.{call}\ntable_fit = eorlab.infer(band_powers, {options})"

    @param.depends("state.table_id", "assume_heated", "constraints", watch=True, on_init=True)
    def _load_table(self) -> None:
        self.invalidate_result("table_fit")
        self.invalidate_result("band_powers")
        table = self.state.workspace.store.find(self.state.table_id)
        key = "band powers", self.state.table_id, table and table.title
        self.band_powers = RESULT_CACHE.get_or_compute(key, self._read_table)

    @param.depends("state.table_opened", watch=True)
    def _show_opened_table(self) -> None:
        self.section, self.state.tab = BAND_POWER_SECTION, self.title
        self.fit_table()

    @param.depends("table_fit", watch=True)
    def _show_table_fit(self) -> None:
        self.messages.set_message("" if self.table_fit is None else " ".join(self.table_fit.warnings), "table")
        self.shown_table_fit = self.table_fit

    @param.depends("band_powers", "shown_table_fit")
    def plot_band_powers(self) -> Any:
        return plots.plot_band_powers(self.band_powers if self.table_fit is None else self.table_fit)

    @param.depends("band_powers", "shown_table_fit")
    def plot_band_neutral_fraction(self) -> Any:
        return NOT_FITTED if self.table_fit is None else plots.plot_band_history(self.table_fit)

    @param.depends("band_powers", "shown_table_fit")
    def plot_band_spin_temperature(self) -> Any:
        if self.assume_heated or self.table_fit is None:
            return HEATED if self.assume_heated else "A table opens like a lightcone, under File on the Lightcone tab."
        return plots.plot_band_history(self.table_fit, "log_cmb_over_spin")

    def _read_table(self) -> xr.Dataset:
        store, table_id = self.state.workspace.store, self.state.table_id
        if table := store.find(table_id):
            return eorlab.load_band_powers(results.get_table_path(store, table)).assign_attrs(name=table.title)
        return eorlab.load_published_limits(*[table_id] * (table_id != ALL_PUBLISHED))
