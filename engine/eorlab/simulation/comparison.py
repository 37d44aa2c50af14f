"""The lightcone effect: compare each spectrum of a simulated lightcone with the coeval spectrum."""

from collections.abc import Generator, Sequence

import numpy as np
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.provenance import build_provenance
from eorlab.runtime.steps import CompletedRun, Progress
from eorlab.simulation.model import coeval_box, get_simulation_settings, simulate
from eorlab.simulation.settings import SimulationSettings
from eorlab.statistics.evolving import POWER_UNITS, CubeSpectra
from eorlab.statistics.power import ModePower, get_bin_edges
from eorlab.statistics.settings import SpectrumSettings
from eorlab.statistics.wedge import build_wedge

PUBLISHED_REDSHIFTS = (7.69, 8.01, 8.35)
SPECTRA = {"coeval": "coeval", "whole": "whole cone", "sps": "sPS", "eps": "ePS"}


def compare_with_coeval(
    model: SimulationSettings | None = None,
    measuring: SpectrumSettings | None = None,
    redshifts: Sequence[float] = PUBLISHED_REDSHIFTS,
    seeds: Sequence[int] = range(20),
) -> CompletedRun[Progress, xr.Dataset]:
    """Average the coeval, full-lightcone, sliced and evolving power spectra over seeds.

    Parameters
    ----------
    model
        The simulation settings.
    measuring
        The estimator and bins. By default, the published ones.
    redshifts
        The redshifts at which the spectra are compared.
    seeds
        One simulation is run for each seed.

    Returns
    -------
    CompletedRun
        Its ``result`` is a Dataset with ``power`` in mK² Mpc³ over ``spectrum``, ``redshift`` and ``k`` in 1/Mpc.
        ``residual`` is its difference from the coeval power in %, and ``residual_error`` the standard error.

    Examples
    --------
    >>> eorlab.compare_with_coeval(eorlab.SimulationSettings(cells=64), seeds=[0]).power.dims
    ('spectrum', 'redshift', 'k')
    """
    return CompletedRun(iter_coeval_comparison(model, measuring, redshifts, seeds))


def iter_coeval_comparison(
    model: SimulationSettings | None = None,
    measuring: SpectrumSettings | None = None,
    redshifts: Sequence[float] = PUBLISHED_REDSHIFTS,
    seeds: Sequence[int] = range(20),
) -> Generator[Progress, None, xr.Dataset]:
    """Run `compare_with_coeval` one seed at a time, for a live display or to stop early.

    Parameters
    ----------
    model, measuring, redshifts, seeds
        As for `compare_with_coeval`.

    Yields
    ------
    Progress
        After each seed. The generator returns the Dataset.

    Examples
    --------
    >>> eorlab.finish(eorlab.iter_coeval_comparison(), tqdm).residual  # doctest: +SKIP
    """
    model, measuring = model or SimulationSettings(), measuring or SpectrumSettings(published=True)
    if not len(seeds) or not len(redshifts):
        raise EorlabError(
            f"seeds and redshifts must not be empty; got {len(seeds)} seeds and {len(redshifts)} redshifts."
        )
    measured = []
    for seed in seeds:
        measured.append(_measure_seed(model, measuring, redshifts, seed))
        yield Progress(len(measured), len(seeds))
    power = xr.concat(measured, "seed")
    mean = power.mean("seed", skipna=False)
    truth = mean.sel(spectrum="coeval", drop=True)
    excess = power - power.sel(spectrum="coeval", drop=True)
    error = excess.std("seed", skipna=False) / (np.sqrt(len(seeds) - 1) or np.nan)
    return xr.Dataset(
        {
            "power": mean.assign_attrs(POWER_UNITS),
            "delta2": (mean * mean.k**3 / (2 * np.pi**2)).assign_attrs(units="mK^2"),
            "residual": (100 * (mean / truth - 1)).assign_attrs(units="%"),
            "residual_error": (100 * error / truth).assign_attrs(units="%"),
        },
        attrs=build_provenance(model=model, measuring=measuring, seeds=list(seeds)),
    )


def coeval_truth(cone: Lightcone, spectrum: xr.Dataset, measuring: SpectrumSettings) -> dict[str, xr.Dataset]:
    """Measure the coeval box of a simulated lightcone, at the redshift and in the bins of `spectrum`.

    Parameters
    ----------
    cone
        Any lightcone.
    spectrum
        A spherical spectrum at one redshift.
    measuring
        The settings with which `spectrum` was measured.

    Returns
    -------
    dict
        The box's spectrum under "coeval". It is empty unless this version's `simulate` can reproduce `cone`.

    Examples
    --------
    >>> from eorlab.simulation.comparison import coeval_truth
    >>> from eorlab.statistics.settings import SpectrumSettings
    >>> cone = eorlab.simulate(cells=32)
    >>> list(coeval_truth(cone, eorlab.spherical_power(cone).assign(redshift=8.0), SpectrumSettings()))
    ['coeval']
    """
    simulation = get_simulation_settings(cone)
    if simulation is None or not simulation[0].z_min <= spectrum.redshift <= simulation[0].z_max:
        return {}
    box = coeval_box(float(spectrum.redshift), *simulation)
    return {
        "coeval": ModePower.from_lightcone(box, wedge=build_wedge(measuring)).bin_spherical(
            get_bin_edges(spectrum, "k")
        )
    }


def compute_percent_difference(delta2: xr.DataArray, reference: xr.DataArray) -> xr.DataArray:
    """Return the % difference of `delta2` from `reference` in P(k), since their bins' mean k differ slightly."""
    return 100 * (delta2 / delta2.k**3 / (reference / reference.k**3).values - 1)


def _measure_seed(
    model: SimulationSettings, spectrum_settings: SpectrumSettings, redshifts: Sequence[float], seed: int
) -> xr.DataArray:
    spectra = CubeSpectra.of(simulate(model, seed), spectrum_settings)
    edges, wedge = spectra.binning.k_edges, build_wedge(spectrum_settings)
    truths = [
        ModePower.from_lightcone(coeval_box(redshift, model, seed), wedge=wedge).bin_spherical(edges)
        for redshift in redshifts
    ]
    power = [
        [truth.power.values for truth in truths],
        [spectra.whole().power.values] * len(redshifts),
        *(_interpolate_redshifts(spectrum.power, redshifts) for spectrum in (spectra.sliced(), spectra.evolving())),
    ]
    coordinates = {"spectrum": list(SPECTRA), "redshift": ("redshift", list(redshifts), {"units": "1"})}
    return xr.DataArray(power, {**coordinates, **truths[0].coords}, ("spectrum", "redshift", "k"))


def _interpolate_redshifts(power: xr.DataArray, redshifts: Sequence[float]) -> np.ndarray:
    """Interpolate `power` linearly between its redshift bins at `redshifts`."""
    return np.transpose([np.interp(redshifts, power.redshift.values, column) for column in power.values.T])
