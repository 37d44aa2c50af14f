"""The target of the `paper` preset: its Gaussianised field, and the modes that a realisation copies from it."""

import warnings

import numpy as np
from scipy import fft, ndimage

from eorlab.fourier import compute_wavenumber_grid
from eorlab.lightcone import Lightcone
from eorlab.scattering.bank import build_wavelet_bank
from eorlab.synthesis.fields.quantiles import PublishedQuantileMap, compute_normal_scores, match_histogram
from eorlab.synthesis.settings import SynthesisSettings
from eorlab.synthesis.target_properties import find_periodic_axes

# Above this fraction of cells at one value, the quantile transform is not invertible.
MAX_TIED_FRACTION = 0.01
# The limit on `estimate_roughness_excess`.
MAX_ROUGHNESS_EXCESS = 1.5
# Weights, by Gaussian width in cells, of the averages that order tied cells.
TIE_BREAKING_WEIGHTS = {1.5: 1.0, 5: 0.3}


class PublishedTarget:
    """The fields of a target on (x, y, z), for descent on scattering statistics.

    `brightness` is the cube to match, in units of `std` mK, and `gaussianised` holds its normal scores.
    `matches_brightness` is whether the loss also constrains the field after the inverse transform.
    """

    def __init__(self, lightcone: Lightcone, settings: SynthesisSettings) -> None:
        self.bank, self.std = build_wavelet_bank(lightcone), float(lightcone.brightness_temp.std(dtype=float))
        self.periodic_axes = find_periodic_axes(lightcone.brightness_temp, settings)
        k_perp, k_par = _compute_wavenumbers(lightcone)
        # A product of two band-pass filters has little response where either wavenumber is below its first centre.
        self.copied_modes = np.minimum(k_perp / self.bank.k_perp[0], k_par / self.bank.k_par[0]) < 1 - 1e-9
        self.matches_brightness = settings.match_brightness == "yes"
        if not self.matches_brightness:
            self.brightness = filter_above_nyquist(lightcone).brightness_temp / np.float32(self.std)
            quantile_map = PublishedQuantileMap(np.sort(self.brightness, None))
            self.gaussianised = quantile_map.to_normal(self.brightness)
            cause = _describe_speckle_cause(lightcone.brightness_temp, self.brightness, self.gaussianised)
            if cause and settings.match_brightness == "no":
                warnings.warn(
                    f"The published method adds speckle to {lightcone.name}, because {cause}. "
                    "Use `match_brightness='yes'`, or the default preset.",
                    stacklevel=2,
                )
            self.matches_brightness = bool(cause) and settings.match_brightness == "auto"
        if self.matches_brightness:
            self.brightness = (lightcone.brightness_temp / np.float64(self.std)).astype(np.float32)
            self.gaussianised = _gaussianise_with_ties(self.brightness, self.periodic_axes)
        self.sorted_brightness = np.sort(self.brightness, None)

    def copy_modes(self, field: np.ndarray) -> np.ndarray:
        """Return `field` with the target's modes where the wavelets have little response."""
        return fft.irfftn(np.where(self.copied_modes, fft.rfftn(self.gaussianised), fft.rfftn(field)), field.shape)

    def to_mk_cube(self, gaussianised: np.ndarray) -> np.ndarray:
        """Invert the quantile transform, giving each cell of `gaussianised` the target's value of the same rank."""
        values = match_histogram(gaussianised.ravel(), self.sorted_brightness)
        return values.reshape(gaussianised.shape) * np.float32(self.std)


def filter_above_nyquist(lightcone: Lightcone) -> Lightcone:
    """Return `lightcone` without its modes beyond the Nyquist radius."""
    (k_perp, k_par), (cell_size_mpc, _, depth_mpc) = _compute_wavenumbers(lightcone), lightcone.cell_sizes_mpc
    is_inside = np.hypot(k_perp * cell_size_mpc, k_par * depth_mpc) <= np.pi
    return lightcone.replace(
        brightness_temp=fft.irfftn(fft.rfftn(lightcone.brightness_temp) * is_inside, lightcone.shape)
    )


def estimate_roughness_excess(brightness: np.ndarray, gaussianised: np.ndarray) -> float:
    """Return the mean squared gradient of `gaussianised` with random phases, inverted, over that of `brightness`."""
    noise = fft.rfftn(np.random.default_rng(0).standard_normal(brightness.shape, np.float32))
    surrogate = fft.irfftn(abs(fft.rfftn(gaussianised)) * noise / (abs(noise) + 1e-30), brightness.shape)
    inverted = match_histogram(surrogate.ravel(), np.sort(brightness, None)).reshape(brightness.shape)
    actual, expected = (
        sum(np.square(np.diff(cube, axis=axis)).mean(dtype=float) for axis in range(3))
        for cube in (inverted, brightness)
    )
    return float(actual / expected)


def _describe_speckle_cause(cube: np.ndarray, brightness: np.ndarray, gaussianised: np.ndarray) -> str | None:
    """Return why matching only `gaussianised`, the scores of the filtered `cube` `brightness`, fails; or None."""
    tied_fraction = np.unique(cube, return_counts=True)[1].max() / cube.size
    if tied_fraction > MAX_TIED_FRACTION:
        return f"{tied_fraction:.0%} of its cells have one value"
    if (excess := estimate_roughness_excess(brightness, gaussianised)) > MAX_ROUGHNESS_EXCESS:
        return f"the inverse quantile transform multiplies its small-scale power by about {excess:.1f}"
    return None


def _gaussianise_with_ties(cube: np.ndarray, periodic_axes: str) -> np.ndarray:
    """Return the normal scores of `cube`. Tied cells are ordered by a local mean, so that bubbles stay smooth."""
    modes = ["wrap" if axis in periodic_axes else "nearest" for axis in "xyz"]
    local_mean = np.sum(
        [weight * ndimage.gaussian_filter(cube, width, mode=modes) for width, weight in TIE_BREAKING_WEIGHTS.items()], 0
    )
    return match_histogram((cube + 1e-5 * local_mean.astype(float)).ravel(), compute_normal_scores(cube.size)).reshape(
        cube.shape
    )


def _compute_wavenumbers(lightcone: Lightcone) -> tuple[np.ndarray, np.ndarray]:
    """Return k⊥ and k∥ in 1/Mpc, which broadcast to the real FFT of `lightcone`."""
    cell_size_mpc, _, depth_mpc = lightcone.cell_sizes_mpc
    kx, ky, kz = compute_wavenumber_grid(lightcone.shape, (cell_size_mpc, cell_size_mpc, depth_mpc), 2)
    return np.hypot(kx, ky), kz
