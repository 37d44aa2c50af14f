"""Detect an ancillary cube that an image needs and that was not given."""

import numpy as np
from scipy import ndimage

from eorlab.errors import EorlabError
from eorlab.fourier import compute_k_perp
from eorlab.lightcone import Lightcone
from eorlab.recovery.imaging.leakage import PSF_TERMS, build_smooth_basis

# The standard deviations of a difference of Gaussians, in Mpc. It passes scales that the signal fills uniformly.
BAND_PASS_MPC = (4.0, 10.0)
DEPTH_SMOOTHING_MPC = 2.0
# The radii of the central disc and of the outskirts, as fractions of the image's side.
INNER_RADIUS, OUTER_RADIUS = 0.25, 0.45
MAX_VARIANCE_CONTRAST = 1.6
MIN_SIGNAL_SIGMAS = 5.0
# The mean image is dominated by foregrounds if its variance exceeds that of the spectrally rough part by this factor.
MIN_FOREGROUND_RATIO = 30.0
# The noise of a weighted image is this many times as strong on large scales as on small ones.
MIN_WEIGHTED_NOISE_RATIO = 3.0


def check_no_primary_beam(image: Lightcone, values: np.ndarray, noise: np.ndarray | None) -> None:
    """Raise `EorlabError` if the sky in `values`, the unflagged channels of `image`, fades away from the centre."""
    x, y = np.ix_(*((np.arange(size) - size // 2) / size for size in values.shape[:2]))
    radius, octant = np.hypot(x, y), (np.arctan2(x, y) * 4 / np.pi + 0.5) % 8 // 1
    sectors = [(radius < INNER_RADIUS) & (octant // 2 == index) for index in range(4)]
    sectors += [(radius > OUTER_RADIUS) & (octant == index) for index in range(8)]
    if not all(sector.any() for sector in sectors):
        return

    def filter_sky(cube: np.ndarray) -> np.ndarray:
        fine, coarse = (
            ndimage.gaussian_filter(
                cube, max(deviation, index * image.cell_size_mpc) / image.cell_size_mpc, axes=(0, 1)
            )
            for index, deviation in enumerate(BAND_PASS_MPC)
        )
        return np.asarray(fine - coarse)

    def compute_rough_variance(cube: np.ndarray) -> np.ndarray:
        rough = ndimage.gaussian_filter1d(cube - cube @ basis @ basis.T, DEPTH_SMOOTHING_MPC / image.cell_sizes_mpc[2])
        return np.asarray(np.square(filter_sky(rough)).mean(2))

    basis = build_smooth_basis(image.frequencies_mhz[~image.flagged], PSF_TERMS)

    variance, mean_power = compute_rough_variance(values), np.square(filter_sky(values.mean(2, float)))
    profiles = []
    if mean_power.mean() > MIN_FOREGROUND_RATIO * variance.mean():
        profiles.append(np.array([np.median(mean_power[sector]) for sector in sectors]))
    noise_variance = np.zeros_like(variance) if noise is None else compute_rough_variance(noise)
    excess, noise_levels = (
        np.array([plane[sector].mean() for sector in sectors]) for plane in (variance - noise_variance, noise_variance)
    )
    if excess[:4].mean() > MIN_SIGNAL_SIGMAS * noise_levels.std():
        profiles.append(excess)
    for profile in profiles:
        inner, outer = profile[:4], profile[4:]
        if inner.min() > outer.max() and inner.mean() > MAX_VARIANCE_CONTRAST * outer.mean():
            raise EorlabError(
                f"The sky in {image.name} is attenuated by a primary beam: its variance at the edge is "
                f"{max(outer.mean() / inner.mean(), 0):.0%} of that at the centre. Pass the beam (`primary_beam`), or "
                "the station diameter (`station_diameter_m`), which is 0 for an image that needs no correction."
            )


def is_weighted_noise(noise_variance: np.ndarray) -> bool:
    """Return whether `noise_variance`, over (sky mode, channel), falls with k⊥ as in a weighted or tapered image."""
    variance = np.where(noise_variance < np.inf, noise_variance, 0).mean(2)
    radii = compute_k_perp((len(variance), 2 * variance.shape[1] - 1), np.pi, real=True)  # 1 at Nyquist
    levels = [variance[(radii > low) & (radii <= 2 * low)] for low in (1 / 16, 1 / 8, 1 / 4, 1 / 2)]
    means = [level.mean() for level in levels if level.size]
    return bool(means[0] > MIN_WEIGHTED_NOISE_RATIO * means[-1] and means[0] > means[1 % len(means)])
