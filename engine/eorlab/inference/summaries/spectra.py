"""The data vector: the concatenation of all emulated spectra, as a linear function of the MAPS."""

import numpy as np
import xarray as xr

from eorlab.lightcone import Lightcone
from eorlab.statistics.binning import Binning
from eorlab.statistics.evolving import EstimatorSet, compute_central_redshifts
from eorlab.statistics.maps import Annuli
from eorlab.statistics.power import compute_bin_centres
from eorlab.statistics.transforms import WedgeFilter
from eorlab.statistics.wedge import Wedge


class DataVector:
    """Measures lightcones on the grid of `lightcone`, using the sky modes in `sampled`.

    Stored campaigns and emulators hold this vector, so it must not change: every mode has the same weight.
    """

    def __init__(self, lightcone: Lightcone, binning: Binning, sampled: np.ndarray) -> None:
        self.annuli = Annuli(lightcone.shape[:2], lightcone.cell_size_mpc, binning.annulus_edges, sampled)
        self._wedge_filter = WedgeFilter(lightcone, self.annuli, Wedge())
        unfiltered, filtered = (
            EstimatorSet(lightcone, binning, self.annuli, wedge=wedge) for wedge in (None, self._wedge_filter)
        )
        self._families = {
            "cps": unfiltered.cps,
            "sps": unfiltered.sps,
            "eps": unfiltered.eps,
            "eps-wedge": filtered.eps,
        }
        self._bin_masks = {name: estimator.reported.copy() for name, estimator in self._families.items()}
        for name in ("sps", "eps", "eps-wedge"):
            self._bin_masks[name][..., [0, -1]] = False  # too few modes, and only the grid's corners
        self._bin_masks["eps-wedge"][:, 1:] = False
        self.bins = xr.concat([self._build_bin_coordinates(name, lightcone, binning) for name in self._families], "bin")

    def compute_vector(self, maps: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [
                estimator(self._wedge_filter(maps) if name == "eps-wedge" else maps)[self._bin_masks[name]]
                for name, estimator in self._families.items()
            ]
        )

    def _build_bin_coordinates(self, family: str, lightcone: Lightcone, binning: Binning) -> xr.Dataset:
        redshift_index, order, index = np.nonzero(self._bin_masks[family])
        estimator, cylindrical = self._families[family], family == "cps"
        redshifts = compute_central_redshifts(
            lightcone, binning.channel_edges[[0, -1]] if cylindrical else binning.channel_edges
        )
        middles = compute_bin_centres(binning.perp_edges)
        k_perp = middles[index // len(middles)] if cylindrical else np.full(len(index), np.nan)
        return xr.Dataset(
            coords={
                "family": ("bin", np.full(len(index), family)),
                "multipole": ("bin", 2 * order),
                "redshift": ("bin", redshifts[redshift_index], {"units": "1"}),
                "k": ("bin", estimator.k[redshift_index, index], {"units": "1/Mpc"}),
                "k_perp": ("bin", k_perp, {"units": "1/Mpc"}),
            }
        )


def find_bin_indices(statistic: str, bins: xr.Dataset) -> np.ndarray:
    """Return the indices of `statistic` in the data vector with coordinates `bins`."""
    if statistic == "eps-multipoles":
        return np.flatnonzero(bins.family.values == "eps")
    return np.flatnonzero((bins.family.values == statistic) & (bins.multipole.values == 0))


def find_monopole_indices(bins: xr.Dataset) -> np.ndarray:
    """Return, for each of the `bins` of one statistic, the index of the monopole at the same redshift and k."""
    is_same_bin = (bins.redshift.values[:, None] == bins.redshift.values) & (bins.k.values[:, None] == bins.k.values)
    return np.where(bins.multipole.values == 0, np.arange(len(is_same_bin)), is_same_bin.argmax(1))
