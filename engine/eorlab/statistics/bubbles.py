"""Sizes of ionised regions, by the mean-free-path method."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.lightcone.recovered_maps import IONISED_PROBABILITY, map_to_lightcone
from eorlab.provenance import build_provenance
from eorlab.statistics.ionisation import format_no_bubbles_message, ionised_cells
from eorlab.statistics.power import compute_bin_centres


def bubble_sizes(
    cone: Lightcone | xr.Dataset, bins: int | Sequence[float] | np.ndarray = 20, *, ionised_mk: float | None = None
) -> xr.Dataset:
    """Measure the distance R from a point in an ionised region to the region's boundary or the lightcone's edge.

    Rays start at every point and follow all three axes. They are counted exactly from the run lengths of ionised
    cells, so there is no sampling noise.

    Parameters
    ----------
    cone
        It is an error if `ionised_cells` returns None for it, as for an observed or smoothed lightcone. For a result
        of `recover`, cells with ``ionised_probability`` above 0.5 and ``map_weight`` above 0.5 are ionised.
    bins
        A number of logarithmic bins, or edges in Mpc.
    ionised_mk
        Count every cell within this many mK of the ionised level, even in a noisy or smoothed lightcone.

    Returns
    -------
    xarray.Dataset
        Over ``size`` in Mpc: the ``distribution`` R dP/dR, and ``beyond``, the fraction of rays longer than
        ``size_low``.

    Examples
    --------
    >>> float(eorlab.bubble_sizes(eorlab.demo().between(8.5, 8.7)).beyond[0]) > 0.5
    True
    """
    if not isinstance(cone, Lightcone):
        is_mapped, cone = np.asarray(cone.get("map_weight", 1) > 0.5), map_to_lightcone(cone, IONISED_PROBABILITY)
        cone = cone.replace(brightness_temp=cone.brightness_temp * is_mapped[..., None])
    cone = cone.trimmed
    edges = compute_size_edges(cone, int(bins)) if isinstance(bins, int | np.integer) else np.asarray(bins, float)
    if edges.ndim != 1 or len(edges) < 2 or edges[0] <= 0 or not (np.diff(edges) > 0).all():
        raise EorlabError(f"bins must be a positive count, or rising positive edges in Mpc; got {bins}.")
    cone.usable_values("Measuring bubbles")
    if (ionised := ionised_cells(cone, ionised_mk)) is None:
        raise EorlabError(format_no_bubbles_message(cone))
    sizes = measure_ray_lengths(ionised, cone.cell_sizes_mpc, edges)
    return sizes.assign_attrs(build_provenance(bins=bins, ionised_mk=ionised_mk))


def measure_ray_lengths(ionised: np.ndarray, cell_sizes_mpc: Sequence[float], edges: np.ndarray) -> xr.Dataset:
    """Return the variables of `bubble_sizes` for the mask `ionised`, in the bins with `edges` in Mpc."""
    survival_fraction = np.mean(
        [_compute_survival_fraction(ionised, axis, edges / size) for axis, size in enumerate(cell_sizes_mpc)], 0
    )
    columns = {"size": compute_bin_centres(edges), "size_low": edges[:-1], "size_high": edges[1:]}
    return xr.Dataset(
        {
            "distribution": (
                "size",
                (survival_fraction[:-1] - survival_fraction[1:]) / np.diff(np.log(edges)),
                {"units": "1"},
            ),
            "beyond": ("size", survival_fraction[:-1], {"units": "1"}),
        },
        {name: ("size", values, {"units": "Mpc"}) for name, values in columns.items()},
    )


def compute_size_edges(lightcone: Lightcone, bins: int) -> np.ndarray:
    """Return the edges in Mpc of `bins` logarithmic bins, from half a cell to the longest side of `lightcone`."""
    return np.geomspace(min(lightcone.cell_sizes_mpc) / 2, max(lightcone.sides_mpc), max(bins, 0) + 1)


def _compute_survival_fraction(ionised: np.ndarray, axis: int, distances: np.ndarray) -> np.ndarray:
    """Return the fraction of rays along `axis` that are longer than each of `distances`, in cells."""
    rows = np.pad(np.moveaxis(ionised, axis, -1), [(0, 0), (0, 0), (1, 1)]).ravel()
    transitions = np.flatnonzero(rows[1:] != rows[:-1])
    run_counts = np.bincount(transitions[1::2] - transitions[::2])
    lengths = np.arange(len(run_counts))
    excess = lengths - distances[:, None]
    surviving_count, ionised_count = excess.clip(0) @ run_counts, int(lengths @ run_counts)
    return surviving_count / max(ionised_count, 1)
