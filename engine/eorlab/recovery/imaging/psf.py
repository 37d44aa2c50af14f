"""Centre and normalise a PSF, so that the image in mK is its convolution with the apparent sky in mK."""

import numpy as np
import scipy  # loads its slow signal module on first use
from scipy import fft

from eorlab.cosmology import BOLTZMANN_JY_M2_PER_K, compute_wavelength
from eorlab.errors import EorlabError
from eorlab.io.beam_record import get_beam_area_pixels
from eorlab.io.low_pass import LOW_PASS_KEY
from eorlab.lightcone import Lightcone
from eorlab.recovery.imaging.window import SkyWindow
from eorlab.telescope.operator import compute_sky_modes

# A peak in this range is that of a unit source, possibly between pixels. Any other PSF is rescaled to a peak of 1.
UNIT_PEAK_RANGE = (0.8, 1.05)
MAX_NEGATIVE_GAIN = 1e-4  # as a fraction of the peak gain
# The fraction of the lags that is attenuated at the edge of a truncated PSF.
LAG_TAPER_FRACTION = 0.25


def normalise_psf(psf: Lightcone, image: Lightcone) -> np.ndarray:
    """Return `psf` over (x, y, unflagged channel of `image`), with its peak at the centre.

    An image from Jy/beam takes its flux scale from the PSF, whatever beam area converted it to mK. For any other, the
    peak gain in each channel is 1.
    """
    if (psf.flagged & ~image.flagged).any():
        raise EorlabError(
            f"The PSF is flagged in channels where {image.name} has data. Flag those channels in the data, or pass "
            "a PSF for every channel."
        )
    options = psf.metadata.get("loaded_with", {})
    if "crop_origin" in options:
        raise EorlabError(
            f"The PSF was loaded with crop_origin={options['crop_origin']}, but must be cropped around its peak. "
            "Pass its path, or load it without crop_origin."
        )
    values, unflagged = psf.unflagged_values(), ~image.flagged
    scales = np.ones(len(unflagged))
    if (psf_area := get_beam_area_pixels(psf)) is not None:  # undo its conversion to mK
        pixel_sr = psf.metadata.get("pixel_rad", psf.cell_size_mpc / psf.distances_mpc) ** 2
        scales = 2e-3 * BOLTZMANN_JY_M2_PER_K * psf_area * pixel_sr / compute_wavelength(psf.redshifts) ** 2
    values, scales = values[..., unflagged], scales[unflagged]
    peak = np.array(np.unravel_index(values.sum(2).argmax(), values.shape[:2]))
    values = np.roll(values, np.array(values.shape[:2]) // 2 - peak, (0, 1))
    if not (peaks := values.max((0, 1))).min() > 0:
        raise EorlabError(f"The PSF has no positive peak in every channel of {image.name}. Pass the imager's PSF cube.")
    if (beam_area := get_beam_area_pixels(image)) is None:
        scales = 1 / abs(compute_transfer(values)).max((0, 1))
    else:
        # Downsampling lowers the peak but preserves the flux scale.
        is_downsampled = "downsample" in options or LOW_PASS_KEY in psf.metadata
        has_unit_flux = is_downsampled or UNIT_PEAK_RANGE[0] < np.median(peaks * scales) < UNIT_PEAK_RANGE[1]
        scales = (scales if has_unit_flux else 1 / peaks) / beam_area[unflagged]
    values *= scales
    return values


def is_periodic_psf(psf: np.ndarray, sky_shape: tuple[int, int]) -> bool:
    """Return whether the centred `psf` can be that of a periodic image. Truncation makes some of its gains negative."""
    if psf.shape[:2] != sky_shape:
        return max(np.subtract(psf.shape[:2], sky_shape)) <= 0
    gains = compute_transfer(psf[..., :: max(psf.shape[2] // 4, 1)])
    is_real = abs(gains.imag).max() < MAX_NEGATIVE_GAIN * gains.real.max()
    return not (is_real and gains.real.min() < -MAX_NEGATIVE_GAIN * gains.real.max())


def compute_transfer(psf: np.ndarray) -> np.ndarray:
    """Return the gain of each sky mode and channel for the centred `psf`, on a periodic sky of its size."""
    return np.asarray(compute_sky_modes(fft.ifftshift(psf, (0, 1))) * np.sqrt(np.prod(psf.shape[:2])))


def compute_windowed_transfer(psf: np.ndarray, window: SkyWindow) -> np.ndarray:
    """Return the gain of each sky mode of a non-periodic image: the uv weights, smoothed as `window` mixes modes."""
    shape = window.taper.shape
    lag_taper = np.outer(*(scipy.signal.windows.tukey(size, LAG_TAPER_FRACTION, sym=False) for size in shape))
    return compute_transfer(resize_centred(psf, shape) * (window.compute_autocorrelation() * lag_taper)[..., None])


def resize_centred(cube: np.ndarray, sky_shape: tuple[int, ...]) -> np.ndarray:
    """Crop or zero-pad the sky axes of `cube` to `sky_shape`, keeping the central pixel at the centre."""
    resized, common = np.zeros((*sky_shape, *cube.shape[2:]), cube.dtype), np.minimum(cube.shape[:2], sky_shape)
    source, target = (
        tuple(
            slice(size // 2 - width // 2, size // 2 - width // 2 + width)
            for size, width in zip(shape, common, strict=False)
        )
        for shape in (cube.shape, sky_shape)
    )
    resized[target] = cube[source]
    return resized
