"""Station positions, uv coverage, and noise and foreground spectra, as xarray datasets."""

import numpy as np
import xarray as xr
from scipy import fft

from eorlab.lightcone import Lightcone
from eorlab.provenance import build_provenance
from eorlab.statistics.binning import MAX_BINS, MIN_CHANNELS
from eorlab.statistics.evolving import CubeSpectra
from eorlab.statistics.power import (
    Bins,
    ModePower,
    build_taper_window,
    compute_bin_edges,
    compute_sky_rings,
    divide_or_nan,
    find_bin_indices,
)
from eorlab.statistics.wedge import build_wedge
from eorlab.telescope.coverage import count_baselines
from eorlab.telescope.foregrounds import sample_foreground_modes
from eorlab.telescope.layout import load_stations
from eorlab.telescope.noise import compute_thermal_variance
from eorlab.telescope.sensitivity import compute_station_sensitivity, get_sensitivity_name
from eorlab.telescope.settings import ObserveSettings


def array_summary(cone: Lightcone, settings: ObserveSettings) -> xr.Dataset:
    """Return the station positions, and the sensitivity of one station at the frequencies of `cone`."""
    east, north, _ = load_stations(settings)[0].T
    return xr.Dataset(
        {
            "east": ("station", east, {"units": "m"}),
            "north": ("station", north, {"units": "m"}),
            "sensitivity": (
                "frequency",
                compute_station_sensitivity(cone.frequencies_mhz, settings),
                {"units": "m^2/K"},
            ),
        },
        {"frequency": ("frequency", cone.frequencies_mhz, {"units": "MHz"})},
        build_provenance(**settings.as_dict()) | {"sensitivity_model": get_sensitivity_name(settings)},
    )


def uv_coverage(cone: Lightcone, settings: ObserveSettings, channel: int | None = None) -> xr.Dataset:
    """Return the baseline count per uv cell in `channel`, by default the central one. Unsampled cells are NaN."""
    channel = cone.shape[2] // 2 if channel is None else channel
    counts = _expand_half_plane(count_baselines(cone, settings)[..., channel], cone.shape[1])
    counts[0, 0] = 0
    pixel_rad = cone.cell_size_mpc / cone.distances_mpc[channel]
    return xr.Dataset(
        {
            "baselines": (
                ("u", "v"),
                fft.fftshift(np.where(counts >= settings.min_baselines, counts, np.nan)),
                {"units": "1"},
            )
        },
        {
            name: (name, fft.fftshift(fft.fftfreq(cell_count, pixel_rad)), {"units": "wavelengths"})
            for name, cell_count in zip("uv", cone.shape, strict=False)
        }
        | {"frequency": ((), cone.frequencies_mhz[channel], {"units": "MHz"})},
        build_provenance(**settings.as_dict(), channel=channel),
    )


def noise_spectrum(cone: Lightcone, settings: ObserveSettings, bins: Bins = 12) -> xr.Dataset:
    """Return the spherical spectra of `cone` and of the analytic noise, outside any wedge and before smoothing.

    Parameters
    ----------
    cone
        The signal, before it is observed.
    settings
        The array and the observation.
    bins
        A number of logarithmic bins, or edges in 1/Mpc.

    Returns
    -------
    xarray.Dataset
        Three Δ² in mK², over ``k``. ``signal`` is that of `cone`. ``noise`` is the mean over sampled modes, which the
        spectrum of a noise cube gives. ``error`` is the scatter over seeds of ``signal_spectra(observed).whole()``,
        which weights modes by inverse variance. It is NaN where that has no estimate.

    Examples
    --------
    >>> from eorlab.telescope.summary import noise_spectrum
    >>> list(noise_spectrum(eorlab.simulate(cells=16), eorlab.ObserveSettings()))
    ['signal', 'noise', 'error', 'modes']
    """
    signal = ModePower.from_lightcone(cone, wedge=build_wedge(settings))
    k = np.hypot(signal.k_perp[:, None], signal.k_par)
    edges = compute_bin_edges(bins, k)
    spectrum = signal.bin_spherical(edges)

    variance = compute_thermal_variance(cone, settings)
    power = variance * (cone.cell_size_mpc**2 * np.gradient(cone.distances_mpc)).astype("f4")
    sampled = power < np.inf
    ring = compute_sky_rings(cone.shape[:2], cone.cell_size_mpc)[1]
    # Each sky mode is weighted by the fraction of channels in which it is sampled.
    half_planes = (sampled.mean(2), np.where(sampled, power, 0).mean(2))
    modes, total = (
        np.bincount(
            find_bin_indices(k, edges).ravel(),
            (
                signal.modes
                * (np.bincount(ring, _expand_half_plane(half_plane, cone.shape[1]).ravel()) / np.bincount(ring))[
                    :, None
                ]
            ).ravel(),
            len(edges),
        )[:-1]
        for half_plane in half_planes
    )
    to_delta2 = spectrum.k.values**3 / (2 * np.pi**2)
    curves = {
        "signal": spectrum.delta2.values,
        "noise": to_delta2 * divide_or_nan(total, modes),
        "error": _compute_forecast_error(cone, edges, settings, variance),
    }
    return xr.Dataset(
        {name: ("k", values, {"units": "mK^2"}) for name, values in curves.items()}
        | {"modes": ("k", modes, {"units": "1"})},
        spectrum.coords,
        build_provenance(**settings.as_dict(), bins=bins) | {"sensitivity_model": get_sensitivity_name(settings)},
    )


def foreground_spectrum(cone: Lightcone, seed: int = 0, bins: int = 12) -> xr.Dataset:
    """Return the cylindrical power in mK² Mpc³ of the ``foregrounds`` that `observe` adds, and of the ``signal``.

    Both are tapered along the line of sight, since the discontinuity between the ends of the band would otherwise leak
    into every k∥.
    """
    window = build_taper_window("blackmanharris", cone.shape[2])
    cubes = {
        "foregrounds": fft.irfft2(sample_foreground_modes(cone, seed), cone.shape[:2], (0, 1), "ortho", workers=-1),
        "signal": _fill_flagged_channels(cone),
    }
    power = {}
    for name, cube in cubes.items():
        spectrum = ModePower.from_lightcone(cone.replace(brightness_temp=cube * window, metadata={})).bin_cylindrical(
            bins, bins
        )
        power[name] = spectrum.power
    return xr.Dataset(power, attrs=build_provenance(seed=seed, bins=bins))


def _compute_forecast_error(
    lightcone: Lightcone, edges: np.ndarray, settings: ObserveSettings, variance: np.ndarray
) -> np.ndarray:
    if lightcone.shape[2] < MIN_CHANNELS or len(edges) > MAX_BINS + 1:
        return np.full(len(edges) - 1, np.nan)
    spectrum = CubeSpectra(lightcone, edges, wedge=build_wedge(settings), noise=variance, forecast=True).whole()
    return (spectrum.forecast_error * spectrum.k**3 / (2 * np.pi**2)).values


def _fill_flagged_channels(lightcone: Lightcone) -> np.ndarray:
    """Replace each flagged channel with the nearest unflagged one, which suffices for order-of-magnitude ratios."""
    unflagged_indices = np.flatnonzero(~lightcone.flagged)
    return lightcone.unflagged_values()[
        ..., unflagged_indices[abs(np.arange(lightcone.shape[2])[:, None] - unflagged_indices).argmin(1)]
    ]


def _expand_half_plane(half_plane: np.ndarray, ny: int) -> np.ndarray:
    """Expand a real, even function of the sky mode from the rfft2 `half_plane` to the full plane of `ny` columns."""
    return np.concatenate([half_plane, half_plane[-np.arange(len(half_plane)), (ny - 1) // 2 : 0 : -1]], axis=1)
