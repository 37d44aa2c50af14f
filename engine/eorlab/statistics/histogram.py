"""One-point statistics: the distribution of brightness temperature, and its evolution with redshift."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.provenance import build_provenance
from eorlab.statistics.ionisation import format_no_bubbles_message, ionised_cells


def histogram(cone: Lightcone, bins: int | Sequence[float] | np.ndarray = 60) -> xr.Dataset:
    """Measure the probability density of the brightness temperature.

    Parameters
    ----------
    cone
        Flagged channels are excluded.
    bins
        A number of uniform bins, or edges in mK.

    Returns
    -------
    xarray.Dataset
        Over ``temperature`` in mK: ``density`` in 1/mK, and the number of ``cells``.

    Examples
    --------
    >>> eorlab.histogram(eorlab.demo(), 20).density.shape
    (20,)
    """
    cube = cone.unflagged_values()[..., ~cone.flagged] if cone.flagged.any() else cone.unflagged_values()
    try:
        edges = np.histogram_bin_edges([float(cube.min()), float(cube.max())], bins)
    except ValueError:
        raise EorlabError(f"bins must be a positive count, or rising edges in mK; got {bins}.") from None
    cell_counts = np.histogram(cube, edges)[0]
    columns = {
        "temperature": (edges[:-1] + edges[1:]) / 2,
        "temperature_low": edges[:-1],
        "temperature_high": edges[1:],
    }
    return xr.Dataset(
        {
            "density": ("temperature", cell_counts / (cube.size * np.diff(edges)), {"units": "1/mK"}),
            "cells": ("temperature", cell_counts, {"units": "1"}),
        },
        {name: ("temperature", values, {"units": "mK"}) for name, values in columns.items()},
        build_provenance(bins=bins),
    )


def history(cone: Lightcone, ionised_mk: float | None = None) -> xr.Dataset:
    """Measure the mean temperature and the ionisation in each channel of a lightcone.

    Parameters
    ----------
    cone
        Measured values are NaN in its flagged channels.
    ionised_mk
        Count every cell within this many mK of the ionised level. By default, only the cells of sharp bubbles count.

    Returns
    -------
    xarray.Dataset
        Over ``redshift``: ``mean_temperature`` in mK; ``neutral_fraction``, the true volume average, only if the
        lightcone records it; and ``ionised_cell_fraction``, the fraction of fully ionised cells, only if they can be
        identified. That fraction excludes partly ionised cells. The attribute ``left_out`` gives the reason if either
        is missing.

    Examples
    --------
    >>> list(eorlab.history(eorlab.simulate(cells=16)))
    ['mean_temperature', 'neutral_fraction', 'ionised_cell_fraction']
    """
    return measure_channel_statistics(cone, ionised_cells(cone, ionised_mk), ionised_mk)


def measure_channel_statistics(
    lightcone: Lightcone, ionised: np.ndarray | None, ionised_mk: float | None
) -> xr.Dataset:
    """Return `history` for `ionised`, the result of `ionised_cells` with `ionised_mk`."""
    flag_offsets = np.where(lightcone.flagged, np.nan, 0)
    curves = {
        "mean_temperature": (
            "redshift",
            lightcone.unflagged_values().mean((0, 1), float) + flag_offsets,
            {"units": "mK"},
        )
    }
    reasons = []
    if lightcone.neutral_fraction is None:
        reasons.append(f"{lightcone.name} records no neutral fraction, which brightness temperature cannot determine.")
    else:
        curves["neutral_fraction"] = ("redshift", lightcone.neutral_fraction, {"units": "1"})
    if ionised is None:
        reasons.append(format_no_bubbles_message(lightcone))
    else:
        curves["ionised_cell_fraction"] = ("redshift", ionised.mean((0, 1)) + flag_offsets, {"units": "1"})
    return xr.Dataset(
        curves,
        {"redshift": ("redshift", lightcone.redshifts, {"units": "1"})},
        build_provenance(ionised_mk=ionised_mk) | ({"left_out": " ".join(reasons)} if reasons else {}),
    )
