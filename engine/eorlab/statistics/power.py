"""Power spectra of a whole lightcone: spherical, cylindrical and on planes.

P = V ⟨|T(k)|²⟩ with T(k) the mean of T(x) exp(−ik·x), so white noise has P = variance × cell volume.
A mode and its conjugate count as two. Bins include their lower edge, and the last bin includes both edges.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy import fft, sparse

from eorlab.errors import EorlabError
from eorlab.fourier import compute_mode_indices, compute_mode_multiplicities, compute_wavenumbers
from eorlab.lightcone import Lightcone
from eorlab.provenance import build_provenance
from eorlab.statistics.foregrounds import MIN_FILTER_RESPONSE, ForegroundTemplates
from eorlab.statistics.wedge import Wedge

# An upper limit is the measurement plus this many standard deviations.
LIMIT_SIGMAS = 2.0
Bins = int | Sequence[float] | np.ndarray
TAPERS = (None, "blackmanharris")
PLANES = {"xy": (0, 1), "xz": (0, 2)}


def planar_power(cone: Lightcone, plane: str = "xy", bins: Bins = 10, *, taper: str | None = None) -> xr.Dataset:
    """Measure the 2D power spectrum of a lightcone's planes, averaged over them.

    Parameters
    ----------
    cone
        No noise is subtracted from it.
    plane
        "xy" for the sky, or "xz" for planes along the line of sight.
    bins
        A number of logarithmic bins in k, or their edges in 1/Mpc.
    taper
        "blackmanharris", to suppress the discontinuity between opposite faces, or None.

    Returns
    -------
    xarray.Dataset
        Over ``k`` in 1/Mpc: ``power`` in mK² Mpc², ``delta2`` = k²P/2π in mK², and the number of ``modes``.

    Examples
    --------
    >>> eorlab.planar_power(eorlab.demo(), "xy").power.units
    'mK^2 Mpc^2'
    """
    if plane not in PLANES:
        raise EorlabError(f"plane must be xy or xz; got {plane!r}.")
    cone, axes = cone.trimmed, PLANES[plane]
    cone.require_one_cell_size()
    normal_axis = 3 - sum(axes)
    row_count, column_count = (cone.shape[axis] for axis in axes)
    cell_sizes = [cone.cell_sizes_mpc[axis] for axis in axes]
    unflagged_fraction = 1 - cone.flagged.mean()  # a flagged xy plane has no power
    power = (
        _compute_squared_modulus(compute_rfft(cone, axes, taper)).mean(normal_axis, dtype=float)
        * cell_sizes[0]
        * cell_sizes[1]
        / unflagged_fraction
    )
    k = np.hypot(
        compute_wavenumbers(row_count, cell_sizes[0])[:, None],
        compute_wavenumbers(column_count, cell_sizes[1], real=True),
    )
    modes = np.broadcast_to(compute_mode_multiplicities(column_count), k.shape)
    spectrum = _bin_radially(k, power * modes, modes, bins, "mK^2 Mpc^2")
    spectrum["delta2"] = (spectrum.power * spectrum.k**2 / (2 * np.pi)).assign_attrs(units="mK^2")
    return spectrum.assign_attrs(build_provenance(plane=plane, bins=bins, taper=taper), noise_subtracted=0)


@dataclass(frozen=True)
class ModePower:
    """Power summed over the modes with equal k⊥ and |k∥|. It takes one FFT, after which any binning is cheap."""

    k_perp: np.ndarray
    k_par: np.ndarray
    summed_power: np.ndarray
    modes: np.ndarray
    settings: dict[str, Any]

    @classmethod
    def from_lightcone(cls, lightcone: Lightcone, taper: str | None = None, wedge: Wedge | None = None) -> Self:
        lightcone = lightcone.trimmed
        cell_size, _, depth = lightcone.cell_sizes_mpc
        k_perp, ring_indices = compute_sky_rings(lightcone.shape[:2], cell_size)
        k_par = compute_wavenumbers(lightcone.shape[2], depth, real=True)
        weight = np.tile(compute_mode_multiplicities(lightcone.shape[2]), (len(k_perp), 1))
        if wedge is None:
            power = _sum_by_ring(
                ring_indices, len(k_perp), _compute_squared_modulus(compute_rfft(lightcone, (0, 1, 2), taper))
            )
        else:
            power, is_measured = _compute_power_outside_wedge(wedge, lightcone, taper)
            weight *= is_measured
        weight[0, 0] = 0
        modes = np.bincount(ring_indices)[:, None] * weight
        return cls(k_perp, k_par, power * (weight * cell_size**2 * depth), modes, {"taper": taper, "wedge": wedge})

    def bin_spherical(self, bins: Bins) -> xr.Dataset:
        k = np.hypot(self.k_perp[:, None], self.k_par)
        spectrum = _bin_radially(k, self.summed_power, self.modes, bins, "mK^2 Mpc^3")
        spectrum["delta2"] = (spectrum.power * spectrum.k**3 / (2 * np.pi**2)).assign_attrs(units="mK^2")
        return spectrum.assign_attrs(build_provenance(bins=bins, **self.settings), noise_subtracted=0)

    def bin_cylindrical(self, perp_bins: Bins, par_bins: Bins) -> xr.Dataset:
        perp_edges, par_edges = compute_bin_edges(perp_bins, self.k_perp), compute_bin_edges(par_bins, self.k_par)
        perp, par = (
            (find_bin_indices(k, edges) == np.arange(len(edges) - 1)[:, None]).astype(float)
            for k, edges in ((self.k_perp, perp_edges), (self.k_par, par_edges))
        )
        modes = (perp @ self.modes @ par.T).astype(int)
        axes = ("k_perp", "k_par")
        return xr.Dataset(
            {
                "power": (axes, divide_or_nan(perp @ self.summed_power @ par.T, modes), {"units": "mK^2 Mpc^3"}),
                "modes": (axes, modes, {"units": "1"}),
            },
            build_bin_coordinates("k_perp", perp_edges) | build_bin_coordinates("k_par", par_edges),
            build_provenance(perp_bins=perp_bins, par_bins=par_bins, **self.settings) | {"noise_subtracted": 0},
        )


def compute_sky_rings(shape: Sequence[int], cell_size_mpc: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted unique k⊥ of a sky grid of `shape`, and the index into them of each flattened FFT mode."""
    nx, ny = shape
    ix, iy = (compute_mode_indices(n) for n in shape)
    squares, ring_indices = np.unique(((ix[:, None] * ny) ** 2 + (iy * nx) ** 2).ravel(), return_inverse=True)
    return 2 * np.pi * np.sqrt(squares) / (nx * ny * cell_size_mpc), ring_indices


def compute_bin_edges(bins: Bins, k: np.ndarray) -> np.ndarray:
    """Return `bins` as edges or, if it is a count, logarithmic edges that cover every nonzero `k`."""
    if isinstance(bins, int | np.integer) and 1 <= bins <= 10_000:
        return np.geomspace(k[k > 0].min() * (1 - 1e-9), k.max() * (1 + 1e-9), bins + 1)
    edges = np.asarray(bins, float)
    if edges.ndim != 1 or len(edges) < 2 or not (np.diff(edges) > 0).all() or edges[0] < 0:
        raise EorlabError(f"bins must be a count from 1 to 10000, or rising edges in 1/Mpc; got {bins}.")
    return edges


def find_bin_indices(k: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the bin index of each `k`, or the bin count for a `k` outside `edges`."""
    index = np.searchsorted(edges, k, "right") - 1 - (k == edges[-1])
    return np.where(index < 0, len(edges) - 1, index)


def compute_bin_centres(edges: np.ndarray) -> np.ndarray:
    """Return the geometric mean of adjacent `edges`, or the arithmetic mean for a bin that starts at zero."""
    low, high = edges[:-1], edges[1:]
    products, halves, is_logarithmic = low * high, high / 2, low > 0
    return np.where(is_logarithmic, np.sqrt(products), halves)


def get_bin_edges(result: xr.Dataset, name: str) -> np.ndarray:
    """Return the bin edges of coordinate `name` in `result`: the inverse of `build_bin_coordinates`."""
    return np.asarray(np.r_[result[f"{name}_low"].values, result[f"{name}_high"].values[-1]])


def build_bin_coordinates(name: str, edges: np.ndarray, centres: np.ndarray | None = None) -> dict[str, Any]:
    """Build the coordinates `name`, `name_low` and `name_high`. Missing `centres` default to the bin midpoints."""
    midpoints = compute_bin_centres(edges)
    centres = midpoints if centres is None else np.where(np.isnan(centres), midpoints, centres)
    columns = {name: centres, f"{name}_low": edges[:-1], f"{name}_high": edges[1:]}
    return {key: (name, values, {"units": "1/Mpc"}) for key, values in columns.items()}


def divide_or_nan(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    is_nonempty = count > 0
    divisor = np.where(is_nonempty, count, np.nan)
    return total / divisor


def _bin_radially(k: np.ndarray, summed_power: np.ndarray, modes: np.ndarray, bins: Bins, units: str) -> xr.Dataset:
    edges = compute_bin_edges(bins, k)
    index = find_bin_indices(k, edges).ravel()
    count, power, k_sum = (
        np.bincount(index, (values * (k > 0)).ravel(), len(edges))[:-1] for values in (modes, summed_power, k * modes)
    )
    return xr.Dataset(
        {
            "power": ("k", divide_or_nan(power, count), {"units": units}),
            "modes": ("k", count.astype(int), {"units": "1"}),
        },
        build_bin_coordinates("k", edges, divide_or_nan(k_sum, count)),
    )


def compute_rfft(lightcone: Lightcone, axes: tuple[int, ...] = (0, 1, 2), taper: str | None = None) -> np.ndarray:
    """Compute the real FFT / √N over `axes` after subtracting the mean. The `taper` preserves the mean power."""
    cube = _subtract_mean_and_taper(lightcone, axes, taper, axes)
    if 2 in axes and not lightcone.is_even_in_distance:
        kernel = build_fourier_kernel(lightcone.distances_mpc).view(np.float32)
        los_transform = (
            (cube.reshape(-1, lightcone.shape[2]) @ kernel).view(np.complex64).reshape(*lightcone.shape[:2], -1)
        )
        return fft.fftn(los_transform, axes=axes[:-1], norm="ortho", overwrite_x=True, workers=-1)
    return fft.rfftn(cube, axes=axes, norm="ortho", workers=-1)


def build_fourier_kernel(distances_mpc: np.ndarray) -> np.ndarray:
    """Build the real-DFT matrix for channels at `distances_mpc`. Resampling them would suppress small scales."""
    channel_count, depth = len(distances_mpc), np.diff(distances_mpc).mean()
    phases = np.outer(distances_mpc - distances_mpc[0], compute_wavenumbers(channel_count, depth, real=True))
    kernel = np.exp(-1j * phases) * (np.gradient(distances_mpc) / depth / np.sqrt(channel_count))[:, None]
    return kernel.astype(np.complex64)


def _subtract_mean_and_taper(
    lightcone: Lightcone, axes: tuple[int, ...], taper: str | None, tapered_axes: tuple[int, ...]
) -> np.ndarray:
    cube = (
        lightcone.usable_values("A Fourier transform along the line of sight")
        if 2 in axes
        else lightcone.unflagged_values()
    )
    cube = cube - cube.mean(axes, float, keepdims=True).astype(np.float32)
    for axis in tapered_axes if taper else ():
        cube *= np.expand_dims(build_taper_window(taper, lightcone.shape[axis]), tuple(range(1, 3 - axis)))
    return cube


def build_taper_window(taper: str | None, cell_count: int) -> np.ndarray:
    """Build the window `taper` of length `cell_count`, normalised to a mean square of 1."""
    if taper not in TAPERS:
        raise EorlabError(f"taper must be blackmanharris or None; got {taper!r}.")
    if taper is None:
        return np.ones(cell_count, np.float32)
    from scipy.signal.windows import blackmanharris  # scipy.signal is slow to import

    window = blackmanharris(cell_count)
    return (window / np.sqrt(np.mean(window**2))).astype(np.float32)


def _compute_power_outside_wedge(
    wedge: Wedge, lightcone: Lightcone, taper: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return |T|² outside `wedge`, summed per (ring, k∥) with foregrounds removed, and the mask of valid entries."""
    cell_size, _, depth = lightcone.cell_sizes_mpc
    k_perp, ring_indices = compute_sky_rings(lightcone.shape[:2], cell_size)
    k_par = compute_wavenumbers(lightcone.shape[2], depth, real=True)
    edge, horizon = (
        region.edge(k_perp, lightcone.central_redshift, lightcone.cosmology) for region in (wedge, wedge.horizon)
    )
    is_measured, first_clean = k_par >= edge[:, None], np.searchsorted(k_par, edge)
    is_measured[0] = False  # the monopole is the brightest foreground, and interferometers do not measure it
    rows, row_rings = _extract_sky_modes(
        _subtract_mean_and_taper(lightcone, (0, 1, 2), taper, (0, 1)), ring_indices, is_measured.any(1)
    )
    channel_count, foregrounds = lightcone.shape[2], ForegroundTemplates(lightcone)
    kernel = (build_fourier_kernel(lightcone.distances_mpc) * build_taper_window(taper, channel_count)[:, None]).view(
        np.float32
    )
    # The white-noise response of each kernel column, accumulated over the k∥ at and above each cutoff.
    mode_responses = (
        _compute_squared_modulus(fft.rfft(kernel.astype(float), axis=0, norm="ortho"))
        * compute_mode_multiplicities(channel_count)[:, None]
    )
    cumulative_response, response = mode_responses[::-1].cumsum(0)[::-1], np.zeros(is_measured.shape)
    for first_index in np.unique(first_clean[is_measured.any(1)]):
        rings, clean_mask = first_clean == first_index, k_par >= k_par[first_index]
        leakage_basis, row_mask = (
            foregrounds.compute_leakage_basis(clean_mask, horizon[rings].max() * depth),
            rings[row_rings],
        )
        filtered = fft.irfft(fft.rfft(rows[row_mask].astype(float)) * clean_mask, channel_count)
        rows[row_mask] = filtered - filtered @ leakage_basis @ leakage_basis.T
        transmitted = cumulative_response[first_index] - np.square(leakage_basis.T.astype(np.float32) @ kernel).sum(0)
        response[rings] = transmitted[::2] + transmitted[1::2]
    power = _sum_by_ring(row_rings, len(k_perp), _compute_squared_modulus((rows @ kernel).view(np.complex64)))
    return power / response.clip(MIN_FILTER_RESPONSE), is_measured & (response >= MIN_FILTER_RESPONSE)


def _extract_sky_modes(
    cube: np.ndarray, ring_indices: np.ndarray, ring_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the real and imaginary parts of the sky modes in `ring_mask` as rows, and each row's ring index."""
    nx, ny, _ = cube.shape
    ring_indices = ring_indices.reshape(nx, ny)[:, : ny // 2 + 1]
    # Only short baselines have modes above the wedge, so most of the sky transform is skipped.
    ring_indices = ring_indices[:, : np.flatnonzero(ring_mask[ring_indices].any(0)).max(initial=0) + 1]
    partial_transform = fft.rfft(cube, axis=1, norm="ortho", workers=-1)[:, : ring_indices.shape[1]]
    counts = compute_mode_multiplicities(ny)[: ring_indices.shape[1], None]
    weights = np.sqrt(counts, dtype=np.float32)
    mask: np.ndarray = ring_mask[ring_indices]
    modes, rings = fft.fft(partial_transform * weights, axis=0, norm="ortho", workers=-1)[mask], ring_indices[mask]
    return np.concatenate([modes.real, modes.imag]), np.tile(rings, 2)


def _sum_by_ring(ring_indices: np.ndarray, ring_count: int, power: np.ndarray) -> np.ndarray:
    membership = sparse.csr_array(
        (np.ones(ring_indices.size, np.float32), (ring_indices, np.arange(ring_indices.size))),
        (ring_count, ring_indices.size),
    )
    return membership @ power.reshape(ring_indices.size, power.shape[-1])


def _compute_squared_modulus(transform: np.ndarray) -> np.ndarray:
    power = np.square(transform.real)
    power += np.square(transform.imag)
    return power
