"""Simulate reionisation with the method of 21cmFAST (Mesinger, Furlanetto and Cen 2011), as a lightcone or a box."""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import xarray as xr
from scipy import optimize, sparse

from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone, history_record
from eorlab.provenance import build_provenance
from eorlab.runtime.memory import require_memory
from eorlab.simulation.density import Matter
from eorlab.simulation.global_signal import compute_global_signal
from eorlab.simulation.ionisation import ExcursionSet
from eorlab.simulation.radiation import SOURCE_REDSHIFTS
from eorlab.simulation.settings import (
    MODEL,
    OPTIONAL_SETTINGS,
    CosmologySettings,
    GridSettings,
    ModelSettings,
    SimulationSettings,
)
from eorlab.simulation.spin_temperature import ThermalModel, compute_brightness_mk
from eorlab.simulation.thermal_history import compute_thermal_history
from eorlab.simulation.velocities import (
    MAX_VELOCITY_GRADIENT,
    MIN_VELOCITY_FACTOR,
    build_shift_matrix,
    compute_velocity_gradient,
)
from eorlab.simulation.volume import Volume

if TYPE_CHECKING:
    from eorlab.simulation.haloes import HaloField

BYTES_PER_CELL = 170  # of the simulation box
BYTES_PER_VOXEL = 30  # of the output lightcone
# The tolerance of `with_neutral_fraction` when `n_ion` is at a bound.
FRACTION_TOLERANCE = 0.002


def simulate(settings: SimulationSettings | None = None, seed: int = 0, **changes: Any) -> Lightcone:
    """Simulate a lightcone of reionisation.

    The density field of the last seed is cached, so a call that changes only the sources is much faster than the first.

    Parameters
    ----------
    settings
        The grid, sources, velocities and cosmology.
    seed
        The random seed of the initial density.
    **changes
        Fields of `SimulationSettings`.

    Returns
    -------
    Lightcone
        In mK. Its `neutral_fraction` is the true value in each channel.

    Examples
    --------
    >>> eorlab.simulate(cells=32, n_ion=20, seed=1).shape
    (32, 32, 32)
    """
    settings = (settings or SimulationSettings()).replace(**changes)
    return _get_cached_universe(seed, **_get_matter_settings(settings)).lightcone(settings)


def coeval_box(redshift: float, settings: SimulationSettings | None = None, seed: int = 0, **changes: Any) -> Lightcone:
    """Simulate the periodic box that underlies `simulate`, with every slice at `redshift`.

    Parameters
    ----------
    redshift
        From `z_min` to `z_max` of the settings.
    settings, seed, **changes
        As for `simulate`.

    Examples
    --------
    >>> eorlab.coeval_box(8.0, cells=32).name
    'coeval box at z = 8'
    """
    settings = (settings or SimulationSettings()).replace(**changes)
    if not settings.z_min <= redshift <= settings.z_max:
        raise EorlabError(
            f"z = {redshift:g} is outside the simulated band, {settings.z_min:g} to {settings.z_max:g}. "
            "Choose a redshift inside it, or move the band (`z_min`, `z_max`)."
        )
    return _get_cached_universe(seed, **_get_matter_settings(settings)).at(redshift).lightcone(settings)


def global_signal(settings: SimulationSettings | None = None, seed: int = 0, **changes: Any) -> xr.Dataset:
    """Compute the sky-averaged signal from z = 5.5 to 20, for gas at the mean density and uniform ionisation.

    Parameters
    ----------
    settings, seed, **changes
        As for `simulate`. The grid and the seed only set the density at which stars form.

    Returns
    -------
    xarray.Dataset
        ``brightness_temp`` in mK, ``neutral_fraction`` and ``cmb_temperature`` in K, over ``redshift``. With `log_lx`,
        also the ``kinetic_temperature`` and ``spin_temperature`` of the neutral gas.

    Examples
    --------
    >>> from eorlab.simulation.model import global_signal
    >>> bool(global_signal(cells=32, log_lx=39.5).brightness_temp.min() < -50)
    True
    """
    settings = (settings or SimulationSettings()).replace(**changes)
    signal = _get_cached_universe(seed, **_get_matter_settings(settings)).compute_global_signal(settings)
    return signal.assign_attrs(build_provenance(**settings.as_dict(), seed=seed))


def get_simulation_settings(lightcone: Lightcone) -> tuple[SimulationSettings, int] | None:
    """Return the settings and seed with which `simulate` reproduces `lightcone`.

    Return None for a coeval box, an external lightcone, or one from another `MODEL`, whose settings are incompatible.
    """
    record, names = lightcone.metadata.get("simulation"), SimulationSettings.get_fields()
    if not isinstance(record, dict) or record.get("model") != MODEL:
        return None
    if {*record, *OPTIONAL_SETTINGS} != {*names, "model", "seed"}:
        return None
    return SimulationSettings(**{name: record[name] for name in names if name in record}), record["seed"]


def get_cmb_over_spin(lightcone: Lightcone) -> np.ndarray | None:
    """Return T_CMB / T_S of the neutral gas in each channel, or None unless a simulation with `log_lx` recorded it."""
    if lightcone.neutral_fraction is None or "cmb_over_spin" not in lightcone.metadata:
        return None
    record = lightcone.metadata
    return np.asarray(np.interp(lightcone.redshifts, record["neutral_fraction_redshifts"], record["cmb_over_spin"]))


class GasFields(NamedTuple):
    """The gas in each visible cell, over (x, y, slice). `cmb_over_spin` is None if heating is saturated."""

    neutral_fraction: np.ndarray
    cmb_over_spin: np.ndarray | None


class Universe:
    """The density field of one seed in one volume, which can be ionised with any source model.

    Parameters
    ----------
    grid
        A lightcone whose grid and cosmology to match, a `Volume`, or settings.
    seed
        The random seed of the initial density.
    matter
        The precomputed density field for this seed and volume, if available.

    Examples
    --------
    >>> from eorlab.simulation.model import Universe
    >>> from eorlab.simulation.settings import ModelSettings
    >>> universe = Universe(eorlab.simulate(cells=16), seed=1)
    >>> universe.lightcone(ModelSettings(n_ion=30)).shape
    (16, 16, 16)
    """

    def __init__(self, grid: Lightcone | Volume | GridSettings, seed: int = 0, *, matter: Matter | None = None) -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise EorlabError(f"seed must be an integer, 0 or more; got {seed}.")
        self.volume, self.seed = _to_volume(grid), int(seed)
        if matter is None:
            hint = "Reduce the number of cells or channels, or the redshift range."
            require_memory(estimate_simulation_bytes(self.volume), "This simulation", hint)
        self.matter = matter or Matter(self.volume, self.seed)
        self._ionisation = ExcursionSet(self.matter, self.seed)
        self._thermal_model = ThermalModel(self._ionisation)
        self._last_coeval: Self | None = None

    def at(self, redshift: float) -> Self:
        """Return the full periodic box with every slice at `redshift`."""
        if self._last_coeval is None or self._last_coeval.volume.coeval_redshift != redshift:
            volume = self.volume.to_coeval(float(redshift))
            self._last_coeval = type(self)(volume, self.seed, matter=self.matter.evolve_linearly(volume))
        return self._last_coeval

    def lightcone(self, model: ModelSettings, *, drift: float = 0.0) -> Lightcone:
        """Return the brightness temperature in mK for `model`, with the true neutral fraction of each channel.

        The efficiency scales as (1 + z) to the power `drift`, and equals that of `model` at the central channel.
        """
        volume, gas = self.volume, self.compute_gas(model, drift=drift)
        history, ratios = self.average_gas(gas)
        temperature = self.compute_brightness(gas, model.velocities)
        temperature.flags.writeable = False  # so that Lightcone does not copy it
        sources = {name: getattr(model, name) for name in ModelSettings.get_fields()} | (
            {"drift": drift} if drift else {}
        )
        return Lightcone(
            temperature,
            volume.cell_mpc,
            volume.redshifts,
            cosmology=volume.theory.cosmology,
            name="simulation" if volume.coeval_redshift is None else f"coeval box at z = {volume.coeval_redshift:g}",
            metadata={
                "simulation": {"model": MODEL, **volume.record, **sources, "seed": self.seed},
                **history_record(volume.redshifts, history),
                **({} if ratios is None else {"cmb_over_spin": [float(f"{ratio:.4g}") for ratio in ratios]}),
            },
        )

    def compute_gas(self, model: ModelSettings, *, drift: float = 0.0) -> GasFields:
        """Return the neutral fraction and T_CMB / T_S of each visible cell, with `drift` as for `lightcone`.

        `volume.average_over_channels` maps either field from slices to channels.
        """
        if model.log_lx is None:
            return GasFields(self._compute_neutral_fraction(model, drift), None)
        volume = self.volume
        star_formation, source_density = self._thermal_model.compute_star_formation(model)
        efficiency = volume.compute_efficiency_evolution(SOURCE_REDSHIFTS, drift)
        history = compute_thermal_history(model, volume.theory, source_density, efficiency)
        cmb_over_spin, electron_fraction = self._thermal_model.compute_fields(star_formation, history)
        mean_electrons = history.interpolate(history.electron_fraction, volume.slice_redshifts)
        neutral = self._compute_neutral_fraction(model, drift, mean_electrons)
        neutral -= electron_fraction
        return GasFields(np.maximum(neutral, 0, out=neutral), cmb_over_spin)

    def average_gas(self, gas: GasFields) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the neutral fraction of each channel, and its T_CMB / T_S averaged over the neutral gas.

        In a fully ionised channel, the second is the average over the volume.
        """
        history = self._average_by_channel(gas.neutral_fraction)
        if gas.cmb_over_spin is None:
            return history, None
        weights = gas.neutral_fraction + np.float32(1e-9)
        return history, self._average_by_channel(weights * gas.cmb_over_spin) / (history + 1e-9)

    def compute_brightness(self, gas: GasFields, velocities: str) -> np.ndarray:
        """Return the brightness temperature of `gas` in mK, over (x, y, channel), for a choice of `velocities`."""
        if gas.cmb_over_spin is None:
            brightness = gas.neutral_fraction * (self._distorted_mk if velocities == "gradient" else self._neutral_mk)
        else:
            saturated = gas.neutral_fraction * (self._compressed_mk if velocities == "gradient" else self._neutral_mk)
            brightness = compute_brightness_mk(saturated, gas.cmb_over_spin)
        if velocities == "shift":
            return np.asarray((self._shift_matrix @ brightness.ravel()).reshape(*brightness.shape[:2], -1))
        return self.volume.average_over_channels(brightness)

    def compute_global_signal(self, model: ModelSettings) -> xr.Dataset:
        """Return the result of `global_signal` for `model`."""
        return compute_global_signal(model, self.volume.theory, self._thermal_model.compute_star_formation(model)[1])

    def neutral_history(self, model: ModelSettings) -> np.ndarray:
        """Return the volume-averaged neutral fraction of each channel for `model`, without building the lightcone."""
        return self._average_by_channel(self.compute_gas(model).neutral_fraction)

    def with_neutral_fraction[Model: ModelSettings](self, model: Model, wanted: float) -> Model:
        """Return `model` with the `n_ion` that gives a mean neutral fraction of `wanted`. 0 and 1 give its bounds.

        Raises `EorlabError` if no `n_ion` within its bounds gives that fraction.
        """
        low, high = ModelSettings.param.n_ion.bounds

        def build_model(log_n_ion: float) -> Model:
            return model.replace(n_ion=float(np.clip(np.exp(log_n_ion), low, high)))

        def compute_residual(log_n_ion: float) -> float:
            return float(self.neutral_history(build_model(log_n_ion)).mean()) - wanted

        log_low, log_high = np.log([low, high])
        max_fraction, min_fraction = compute_residual(log_low) + wanted, compute_residual(log_high) + wanted
        is_reachable = min_fraction - FRACTION_TOLERANCE <= wanted <= max_fraction + FRACTION_TOLERANCE
        if not is_reachable and wanted not in (0, 1):
            raise EorlabError(
                f"A neutral fraction of {wanted:g} is outside the range {min_fraction:.3f} to {max_fraction:.3f} that "
                f"n_ion from {low:g} to {high:g} gives. Choose one within it, or change m_min or m_turn."
            )
        if wanted >= max_fraction:
            return build_model(log_low)
        return build_model(
            log_high if wanted <= min_fraction else optimize.brentq(compute_residual, log_low, log_high, xtol=2e-3)
        )

    @cached_property
    def haloes(self) -> HaloField:
        """The discrete haloes of this seed, for ``collapse="haloes"``."""
        from eorlab.simulation.haloes import HaloField  # loads torch

        return HaloField(self.matter, self.seed)

    def _compute_neutral_fraction(
        self, model: ModelSettings, drift: float, electron_fraction: np.ndarray | None = None
    ) -> np.ndarray:
        if model.collapse != "haloes":
            return self._ionisation.compute_neutral_fraction(model, drift, electron_fraction)
        if model.recombinations:
            raise EorlabError(
                'collapse="haloes" does not model recombinations. Turn recombinations off, or choose another collapse.'
            )
        return self.haloes.compute_neutral_fraction(model, drift)

    def _average_by_channel(self, neutral: np.ndarray) -> np.ndarray:
        return self.volume.average_over_channels(neutral.mean(0).mean(0))

    @cached_property
    def _neutral_mk(self) -> np.ndarray:
        """The brightness of each cell in mK, for fully neutral gas with no peculiar velocity."""
        volume, matter = self.volume, self.matter
        density = 1 + matter.density[..., : volume.depth] * matter.growth.astype(np.float32)
        return density.clip(0) * volume.theory.cosmology.neutral_brightness_mk(volume.slice_redshifts).astype(
            np.float32
        )

    @cached_property
    def _distorted_mk(self) -> np.ndarray:
        gradient = compute_velocity_gradient(self.matter).clip(-MAX_VELOCITY_GRADIENT, MAX_VELOCITY_GRADIENT)
        return np.asarray(self._neutral_mk / (1 + gradient))

    @cached_property
    def _compressed_mk(self) -> np.ndarray:
        return np.asarray(self._neutral_mk / abs(1 + compute_velocity_gradient(self.matter)).clip(MIN_VELOCITY_FACTOR))

    @cached_property
    def _shift_matrix(self) -> sparse.coo_array:
        return build_shift_matrix(self.matter)


def estimate_simulation_bytes(grid: Lightcone | Volume | GridSettings) -> float:
    """Estimate the peak memory of one `Universe` on `grid`, in bytes."""
    volume = _to_volume(grid)
    nx, ny, depth = volume.shape
    return nx * ny * (BYTES_PER_CELL * depth + BYTES_PER_VOXEL * len(volume.redshifts))


def _to_volume(grid: Lightcone | Volume | GridSettings) -> Volume:
    if isinstance(grid, Volume):
        return grid
    return Volume.from_lightcone(grid) if isinstance(grid, Lightcone) else Volume.from_settings(grid)


def _get_matter_settings(settings: SimulationSettings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in (*GridSettings.get_fields(), *CosmologySettings.get_fields())}


@lru_cache(maxsize=2)
def _get_cached_universe(seed: int, **settings: Any) -> Universe:
    return Universe(SimulationSettings(**settings), seed)
