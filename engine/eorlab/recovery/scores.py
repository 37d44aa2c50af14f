"""Compare a recovery with the true signal."""

from contextlib import suppress

import numpy as np
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.statistics.evolving import CubeSpectra
from eorlab.statistics.ionisation import ionised_cells
from eorlab.statistics.power import ModePower, get_bin_edges


def compare_with_truth(found: xr.Dataset, truth: Lightcone | None) -> xr.Dataset:
    """Score a recovery, and measure the true power spectra in its bins.

    Parameters
    ----------
    found
        The result of `recover`.
    truth
        The lightcone that was observed. Each channel's mean is subtracted, since an interferometer does not measure it.

    Returns
    -------
    xarray.Dataset
        Whichever of these can be computed: the map's ``correlation`` with `truth`; the true ``ionised`` mask, and
        ``matthews``, its correlation with ``ionised_probability > 0.5``; ``power``, ``cylindrical_power`` and
        ``evolving_power``.

    Examples
    --------
    >>> from eorlab.recovery.scores import compare_with_truth
    >>> cone = eorlab.simulate(cells=32, side_mpc=96, z_max=7.85)
    >>> float(compare_with_truth(eorlab.recover(eorlab.observe(cone)), cone).correlation) > 0.5
    True
    """
    comparison = xr.Dataset()
    if truth is None:
        return comparison
    if truth.shape != found.signal.shape:
        raise EorlabError(
            f"{truth.name} is not on the grid of this recovery: its shape is {truth.shape}, not {found.signal.shape}. "
            "Pass the lightcone that was observed."
        )
    unflagged, values = ~truth.flagged if truth.flagged.any() else slice(None), truth.brightness_temp
    centred = truth.replace(brightness_temp=values - values.mean((0, 1)))
    comparison["correlation"] = compute_correlation(
        found.signal.values[..., unflagged], centred.brightness_temp[..., unflagged]
    )
    if (ionised := ionised_cells(truth)) is not None:
        comparison["ionised"] = found.signal.dims, ionised
        if np.isfinite(probabilities := found.ionised_probability.values[..., unflagged]).all():
            comparison["matthews"] = compute_correlation(probabilities > 0.5, ionised[..., unflagged])
    k, k_perp, k_par = (get_bin_edges(found, name) for name in ("k", "k_perp", "k_par"))
    centred = centred.between(found.redshift_low.values[0] - 1e-9, found.redshift_high.values[-1] + 1e-9)
    with suppress(EorlabError):  # some estimators reject flagged or unevenly spaced channels
        eps = CubeSpectra(centred, k, redshift_bins=found.sizes["redshift"]).evolving().power
        comparison["evolving_power"] = eps.variable
        modes = ModePower.from_lightcone(centred)
        comparison["power"] = modes.bin_spherical(k).power.variable
        comparison["cylindrical_power"] = modes.bin_cylindrical(k_perp, k_par).power.variable
    return comparison


def compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's r, which is the Matthews coefficient for boolean arrays, or 0 if either array is constant."""
    first, second = (np.subtract(values, values.mean(dtype=float), order="C").ravel() for values in (first, second))
    norm = np.sqrt((first @ first) * (second @ second))
    return float(first @ second / norm) if norm else 0.0
