"""Thermal noise: P_N = r² r′ (λ² T_sys / A_eff)² / (2 t n(u)), with n(u) the density of baselines.

Arrays over sky modes have the layout of `rfft2(cube, axes=(0, 1))`: (nx, ny // 2 + 1, channels).
"""

import numpy as np
from scipy import fft

from eorlab.cosmology import compute_wavelength
from eorlab.errors import EorlabError
from eorlab.fourier import compute_k_perp
from eorlab.lightcone import Lightcone
from eorlab.telescope.coverage import count_baselines
from eorlab.telescope.elevation import compute_track_efficiency
from eorlab.telescope.sensitivity import compute_station_sensitivity
from eorlab.telescope.settings import ObserveSettings

POLARISATIONS = 2
FWHM_PER_SIGMA = np.sqrt(8 * np.log(2))
# Keeps the noise independent of a simulation or synthesis that was given the same seed.
NOISE_STREAM = 0x5CA


def noise_variance(cone: Lightcone, settings: ObserveSettings) -> np.ndarray:
    """Return ⟨|rfft2(noise, norm="ortho")|²⟩ in mK², after sky smoothing and before wedge removal.

    Multiplied by the voxel volume, it is the noise power. It is infinite for unsampled modes and at k⊥ = 0.

    Parameters
    ----------
    cone
        Only its grid is used.
    settings
        The array and the observation.

    Examples
    --------
    >>> cone = eorlab.Lightcone.from_box(np.zeros((8, 8, 4)), 20.0, 8.0)
    >>> from eorlab.telescope.noise import noise_variance
    >>> noise_variance(cone, eorlab.ObserveSettings()).shape
    (8, 5, 4)
    """
    if settings.resolution_mhz:
        raise EorlabError(
            f"Smoothing along frequency (resolution_mhz={settings.resolution_mhz:g}) correlates the noise of adjacent "
            "channels and attenuates the signal. Observe the lightcone again without it (`resolution_mhz`)."
        )
    variance = compute_thermal_variance(cone, settings)
    if settings.resolution_arcmin:
        np.multiply(variance, compute_beam_transfer(cone, settings) ** 2, out=variance, where=np.isfinite(variance))
    return variance


def noise_cube(cone: Lightcone, settings: ObserveSettings, seed: int = 0) -> np.ndarray:
    """Sample the thermal noise of an observation, in mK, before smoothing and wedge removal.

    Parameters
    ----------
    cone
        Only its grid is used.
    settings
        The array and the observation.
    seed
        `observe` adds this same noise for the same seed.

    Examples
    --------
    >>> cone = eorlab.Lightcone.from_box(np.zeros((8, 8, 4)), 20.0, 8.0)
    >>> eorlab.noise_cube(cone, eorlab.ObserveSettings(hours=100)).shape
    (8, 8, 4)
    """
    modes = sample_noise_modes(compute_thermal_variance(cone, settings), cone.shape[1], seed)
    return fft.irfft2(modes, cone.shape[:2], (0, 1), "ortho", overwrite_x=True, workers=-1)


def compute_thermal_variance(lightcone: Lightcone, settings: ObserveSettings) -> np.ndarray:
    """Return `noise_variance` before smoothing."""
    counts = count_baselines(lightcone, settings)
    kelvin_sr = compute_wavelength(lightcone.redshifts) ** 2 / compute_station_sensitivity(
        lightcone.frequencies_mhz, settings
    )
    effective_hours = settings.hours * compute_track_efficiency(settings)
    sample_count = POLARISATIONS * 3600 * effective_hours * 1e6 * abs(np.gradient(lightcone.frequencies_mhz))
    pixel_sr = (lightcone.cell_size_mpc / lightcone.distances_mpc) ** 2
    baseline_variance = (1e3 * kelvin_sr / pixel_sr) ** 2 / (sample_count * lightcone.shape[0] * lightcone.shape[1])
    sampled = counts >= settings.min_baselines
    sampled[0, 0] = False
    if not sampled.any():
        raise EorlabError(
            f"No baseline of this array samples the scales of {lightcone.name} "
            f"({lightcone.cell_size_mpc:.3g} Mpc cells). Check that the layout is in metres, or lower min_baselines."
        )
    unsampled = np.full(counts.shape, np.inf, np.float32)
    return np.divide(baseline_variance.astype(np.float32), counts, out=unsampled, where=sampled)


def sample_noise_modes(variance: np.ndarray, ny: int, seed: int) -> np.ndarray:
    """Sample Gaussian sky modes with `variance` for a sky of `ny` columns. Modes with infinite variance are 0."""
    amplitude = np.sqrt(variance / 2, out=np.zeros_like(variance), where=variance < np.inf)
    # The inverse transform keeps only the Hermitian half of the self-conjugate columns.
    amplitude[:, [0, -1] if ny % 2 == 0 else [0]] *= np.float32(np.sqrt(2))
    normal = np.random.default_rng([validate_seed(seed), NOISE_STREAM]).standard_normal(
        (*variance.shape, 2), np.float32
    )
    modes = normal.view(np.complex64)[..., 0]
    modes *= amplitude
    return modes


def validate_seed(seed: int) -> int:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise EorlabError(f"seed must be an integer, 0 or more; got {seed!r}.")
    return int(seed)


def compute_sky_wavenumbers(lightcone: Lightcone) -> np.ndarray:
    """Return the k⊥ of each sky mode of `lightcone`, in 1/Mpc."""
    return compute_k_perp(lightcone.shape[:2], lightcone.cell_size_mpc, real=True)


def compute_beam_transfer(lightcone: Lightcone, settings: ObserveSettings) -> np.ndarray:
    """Return the transfer function of the Gaussian with FWHM `settings.resolution_arcmin`, per sky mode and channel."""
    sigma_mpc = np.radians(settings.resolution_arcmin / 60) * lightcone.distances_mpc / FWHM_PER_SIGMA
    return np.exp(-0.5 * (compute_sky_wavenumbers(lightcone)[..., None] * sigma_mpc).astype(np.float32) ** 2)
