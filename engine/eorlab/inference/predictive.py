"""Measured spectra and posterior predictive samples to compare with them."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from eorlab.inference.emulator.emulator import Emulator, shipped_emulator
from eorlab.inference.emulator.measured_vector import measure_signal
from eorlab.inference.posterior.chain_summary import get_data_variables, get_post_burn_in_samples
from eorlab.inference.prior import Range
from eorlab.inference.spectrum_fit import build_likelihood
from eorlab.lightcone import Lightcone
from eorlab.provenance import build_provenance


def measured_spectrum(cone: Lightcone, statistic: str = "eps", emulator: Emulator | None = None) -> xr.Dataset:
    """Measure the noise-subtracted spectrum that a fit uses as its data vector.

    Parameters
    ----------
    cone
        A lightcone on the grid of `emulator`.
    statistic
        One of the emulator's spectra.
    emulator
        By default, the pretrained emulator.

    Returns
    -------
    xarray.Dataset
        ``measured`` and its ``error`` in mK² Mpc³, and their ``covariance``, over bins that have a ``k`` in 1/Mpc.

    Examples
    --------
    >>> eorlab.measured_spectrum(eorlab.simulate()).measured.dims
    ('bin',)
    """
    emulator = emulator or shipped_emulator()
    likelihood = build_likelihood(
        measure_signal(emulator.setup.trim_to_band(cone), emulator.setup), emulator, statistic
    )
    spectrum = emulator[statistic].bins.assign(get_data_variables(likelihood))
    spectrum["covariance"] = ("bin", "other_bin"), likelihood.covariance, {"units": "mK^4 Mpc^6"}
    return spectrum.assign_attrs(
        build_provenance(lightcone=cone.fingerprint, emulator=emulator.fingerprint), statistic=statistic
    )


def assign_model_spectrum(
    spectrum: xr.Dataset, values: Sequence[float], emulator: Emulator | None = None
) -> xr.Dataset:
    """Add the emulated spectrum at parameter `values` (`fitted`) and its χ² to a result of `measured_spectrum`."""
    fitted = (emulator or shipped_emulator())[spectrum.attrs["statistic"]](np.array([values], float))[0]
    residuals = (spectrum.measured.values - fitted) / spectrum.error.values
    correlation = spectrum.covariance.values / np.outer(spectrum.error, spectrum.error)
    chi2 = float(residuals @ np.linalg.lstsq(correlation, residuals, 1e-10)[0])
    return spectrum.assign(fitted=("bin", fitted, spectrum.measured.attrs)).assign_attrs(chi2=chi2)


def sample_predictive_spectra(
    posterior: xr.Dataset,
    box: Mapping[str, Range],
    statistic: str,
    emulator: Emulator | None = None,
    max_count: int = 40,
) -> np.ndarray:
    """Return emulated spectra over (model, bin) for up to `max_count` posterior samples inside `box`."""
    emulator, samples = (
        emulator or shipped_emulator(),
        get_post_burn_in_samples(posterior).stack(sample=("draw", "chain")),
    )
    columns = {str(name): samples.sel(parameter=name).values for name in samples.parameter.values}
    is_inside = np.ones(samples.sizes["sample"], bool)
    for name, (low, high) in box.items():
        is_inside &= (low <= columns[name]) & (columns[name] <= high)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(is_inside))[:max_count]
    selected = {name: column[rows] for name, column in columns.items()} | json.loads(posterior.attrs["fixed"])
    return emulator[statistic](np.column_stack(np.broadcast_arrays(*(selected[n] for n in emulator.setup.prior.names))))


def sample_predictive_histories(posterior: xr.Dataset, box: Mapping[str, Range], max_count: int = 40) -> np.ndarray:
    """Return neutral fractions over (model, redshift) for up to `max_count` posterior samples inside `box`."""
    is_inside = np.ones(posterior.sizes["model"], bool)
    for name, (low, high) in box.items():
        column = posterior.drawn_parameters.sel(parameter=name).values
        is_inside &= (low <= column) & (column <= high)
    return posterior.neutral_fraction_draws.values[is_inside][:max_count]
