"""Settings of the signal recovery."""

from typing import TYPE_CHECKING, Any

import param

from eorlab.errors import EorlabError
from eorlab.settings import Settings

if TYPE_CHECKING:
    import numpy as np

GAUSSIAN_PROCESS, PCA, WEDGE, NO_CLEANING = CLEANINGS = ("gp", "pca", "wedge", "none")
MAX_BINS = 40


class RecoverySettings(Settings):
    """The foreground cleaning method and the spectral bins of `recover`.

    Parameters
    ----------
    cleaning
        "gp" fits the foreground covariance to the data, and removes nothing if none is detected. "pca" removes
        principal components, "wedge" cuts the wedge, and "none" assumes that the data have no foregrounds.
    components
        The number of principal components that "pca" removes.
    wedge_deg, wedge_buffer_h_mpc
        The `Wedge` that "wedge" cuts.
    bins
        The number of logarithmic bins in k.
    k_edges, k_par_edges
        Bin edges that replace `bins`, as numbers or as text with commas. `k_edges` apply to k, k⊥ and, unless it has
        its own, k∥.
    k_unit
        The unit of those edges: "1/Mpc" or "h/Mpc".
    band_width_mhz
        Also report the spectra of bands of this width, from the lowest frequency.
    spectra_only
        Skip the maps, which take most of the memory.
    device
        Where the network runs: "auto", "cpu" or "cuda".

    Examples
    --------
    >>> eorlab.RecoverySettings(cleaning="pca", components=6).components
    6
    """

    cleaning = param.Selector(
        objects=list(CLEANINGS),
        doc="How foregrounds are removed: by a Gaussian process learned from the data, by PCA, or by the wedge cut.",
    )
    components = param.Integer(4, bounds=(1, 100), doc="Principal components that PCA removes.")
    wedge_deg = param.Number(90.0, bounds=(0, 90), doc="The wedge cut's angle from the zenith; 90 is the horizon.")
    wedge_buffer_h_mpc = param.Number(0.1, bounds=(0, None), doc="Margin cut above the wedge, in h/Mpc.")
    bins = param.Integer(10, bounds=(1, MAX_BINS), label="Bins in k", doc="Number of logarithmic bins in k.")
    k_edges = param.Parameter(None, label="Edges in k", doc="Bin edges in k, k⊥ and k∥, such as 0.1,0.2,0.4.")
    k_par_edges = param.Parameter(None, label="Edges in k∥", doc="Separate bin edges in k∥.")
    k_unit = param.Selector(objects=["1/Mpc", "h/Mpc"], label="Unit of the edges", doc="Unit of the bin edges.")
    band_width_mhz = param.Number(
        None, bounds=(0, None), inclusive_bounds=(False, True), doc="Also report the spectra of bands of this width."
    )
    spectra_only = param.Boolean(False, doc="Skip the maps, which take most of the memory.")
    device = param.String("auto", doc="Where the network runs: auto, cpu or cuda.")

    def get_bins(self, little_h: float) -> tuple[int | np.ndarray, np.ndarray | None]:
        """Return the bin count or the edges in 1/Mpc, and any separate edges in k∥, given `little_h`.

        Examples
        --------
        >>> eorlab.RecoverySettings(k_edges="0.2,0.4", k_unit="h/Mpc").get_bins(0.5)
        (array([0.1, 0.2]), None)
        """
        scale = little_h if self.k_unit == "h/Mpc" else 1.0
        edges, par_edges = (_parse_edges(name, getattr(self, name), scale) for name in ("k_edges", "k_par_edges"))
        return self.bins if edges is None else edges, par_edges


def _parse_edges(name: str, value: Any, scale: float) -> np.ndarray | None:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    import numpy as np  # The command line imports this module for its options.

    try:
        edges = np.array(value.replace(",", " ").split() if isinstance(value, str) else value, float)
    except TypeError, ValueError:
        edges = np.empty(0)
    is_rising = edges.ndim == 1 and 2 <= len(edges) <= MAX_BINS + 1 and (np.diff(edges) > 0).all()
    if not (is_rising and edges[0] >= 0 and edges[-1] < np.inf):
        raise EorlabError(f"`{name}` must be 2 to {MAX_BINS + 1} rising numbers from 0 upwards, not {value!r}.")
    return edges * scale
