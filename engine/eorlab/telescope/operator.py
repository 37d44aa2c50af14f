"""The linear map from a sky to its data, with its adjoint, its noise and its inverse.

Arrays over sky modes have the layout of `rfft2(cube, axes=(0, 1), norm="ortho")`.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import fft, ndimage

from eorlab.errors import EorlabError
from eorlab.fourier import compute_wavenumbers
from eorlab.lightcone import Lightcone
from eorlab.statistics.wedge import build_wedge
from eorlab.telescope.deconvolution import (
    MIN_RESPONSE,
    compute_channel_weights,
    estimate_rounding_variance,
    find_unrecoverable_modes,
    invert_channel_smoothing,
)
from eorlab.telescope.noise import (
    compute_beam_transfer,
    compute_sky_wavenumbers,
    compute_thermal_variance,
    sample_noise_modes,
)
from eorlab.telescope.observed_band import get_wedge_redshift
from eorlab.telescope.settings import ObserveSettings

# Smaller cubes, such as mocks, are transformed on one thread, since starting more costs more than it saves.
MIN_THREADED_CELLS = 2**18
CHANNELS_PER_TRANSFORM = 32
# A map is dependent on the others if its singular value is below this fraction of the largest.
MIN_MAP_INDEPENDENCE = 1e-4


class Deconvolution(NamedTuple):
    """Sky `modes` and their noise `variance`. The spectra in the columns of `smoothing_null_space` are not restored."""

    modes: np.ndarray
    variance: np.ndarray
    smoothing_null_space: np.ndarray | None


@dataclass(frozen=True, eq=False)
class ObservationOperator:
    """data = A · sky + noise, for cubes in mK with `sky_shape` pixels. A field that is None is the identity.

    The stages are, in order:

    - `primary_beam`, over (x, y, channel), multiplies the sky.
    - Sky modes whose `noise_variance` is infinite are removed, and the others get noise of that variance in mK².
    - `outside_wedge`, over (sky mode, k∥ in FFT order), selects the modes that are kept.
    - `transfer`, over (sky mode, channel), applies the uv weights.
    - `channel_response`, over (sky channel, data channel), is a Gaussian of FWHM `resolution_mhz`.
    - `taper`, over (x, y), multiplies the image. The span of `removed_maps`, over (x, y, map), is projected out of it.
    - `crop` selects its pixels.
    - `flagged` channels are set to 0.
    """

    sky_shape: tuple[int, int]
    noise_variance: np.ndarray
    flagged: np.ndarray
    primary_beam: np.ndarray | None = None
    outside_wedge: np.ndarray | None = None
    transfer: np.ndarray | None = None
    channel_response: np.ndarray | None = None
    resolution_mhz: float = 0.0
    taper: np.ndarray | None = None
    removed_maps: np.ndarray | None = None
    crop: tuple[slice, slice] = (slice(None), slice(None))

    @classmethod
    def from_settings(cls, lightcone: Lightcone, settings: ObserveSettings) -> Self:
        """Build the operator with which `observe` applies `settings` on the grid of `lightcone`."""
        outside_wedge = None
        if (wedge := build_wedge(settings)) is not None:
            k_par = abs(compute_wavenumbers(lightcone.shape[2], lightcone.cell_sizes_mpc[2]))
            edge = wedge.edge(compute_sky_wavenumbers(lightcone), get_wedge_redshift(lightcone), lightcone.cosmology)
            outside_wedge = k_par >= edge[..., None]
        fwhm_mhz = settings.resolution_mhz
        return cls(
            lightcone.shape[:2],
            compute_thermal_variance(lightcone, settings),
            lightcone.flagged,
            outside_wedge=outside_wedge,
            transfer=compute_beam_transfer(lightcone, settings) if settings.resolution_arcmin else None,
            channel_response=compute_channel_weights(lightcone, fwhm_mhz) if fwhm_mhz else None,
            resolution_mhz=fwhm_mhz,
        )

    def apply(self, sky: np.ndarray, seed: int | None = None) -> np.ndarray:
        """Return the data cube of `sky`, with the noise of `seed`, or without noise if that is None."""
        return self.compute_image(self.compute_apparent_modes(sky), seed)

    def apply_adjoint(self, data: np.ndarray) -> np.ndarray:
        """Return Aᵀ · `data`, on the grid of the sky."""
        image = np.zeros((*self.sky_shape, data.shape[2]), data.dtype)
        image[self.crop] = np.where(self.flagged, 0, data)
        image = _multiply(project_out_maps(image, self.removed_maps), self._taper_cube)
        modes = self._to_modes(image if self.channel_response is None else image @ self.channel_response.T)
        modes = self.remove_wedge(_multiply(modes, None if self.transfer is None else self.transfer.conj()))
        return _multiply(self._to_cube(modes * (self.noise_variance < np.inf)), self.primary_beam)

    def apply_noise_covariance(self, data: np.ndarray) -> np.ndarray:
        """Return N · `data`, with N the covariance in mK² of the noise in the data cube."""
        instrument = replace(self, primary_beam=None)
        variance = np.where(self.noise_variance < np.inf, self.noise_variance, 0)
        return instrument.compute_image(self._to_modes(instrument.apply_adjoint(data)) * variance)

    def compute_apparent_modes(self, sky: np.ndarray) -> np.ndarray:
        """Return the sky modes of the cube `sky` times the primary beam."""
        return self._to_modes(_multiply(sky, self.primary_beam))

    def compute_image(self, apparent_modes: np.ndarray, seed: int | None = None) -> np.ndarray:
        """Return the data cube for `apparent_modes`, with the noise of `seed`, or without noise if that is None."""
        image = self._to_cube(_multiply(self._measure_modes(apparent_modes, seed), self.transfer))
        image = _multiply(image if self.channel_response is None else image @ self.channel_response, self._taper_cube)
        image = project_out_maps(image, self.removed_maps)
        image[..., self.flagged] = 0
        return image[self.crop]

    def apply_to_modes(self, sky_modes: np.ndarray, seed: int | None = None) -> np.ndarray:
        """Return the sky modes of `apply`, before the crop. Without a beam or taper, this needs no transform."""
        if any(stage is not None for stage in (self.primary_beam, self.taper, self.removed_maps)):
            return self._to_modes(replace(self, crop=(slice(None),) * 2).apply(self._to_cube(sky_modes), seed))
        modes = _multiply(self._measure_modes(sky_modes, seed), self.transfer)
        return (modes if self.channel_response is None else modes @ self.channel_response) * ~self.flagged

    def remove_wedge(self, modes: np.ndarray) -> np.ndarray:
        """Return `modes` without the k∥ inside the wedge."""
        if self.outside_wedge is None:
            return modes
        spectrum = fft.fft(modes, workers=-1)
        spectrum *= self.outside_wedge
        return fft.ifft(spectrum, overwrite_x=True, workers=-1)

    def deconvolve(self, observation: Lightcone) -> Deconvolution:
        """Undo the channel response and the uv weights of `observation`, as far as its float32 values allow."""
        cube = observation.unflagged_values()
        modes, variance, null_space = compute_sky_modes(cube), self.noise_variance.copy(), None
        rounding_variance = estimate_rounding_variance(cube)
        if self.channel_response is not None:
            inverse, null_space = invert_channel_smoothing(
                observation, self.resolution_mhz, float(variance.min()), rounding_variance
            )
            if not (rank := observation.shape[2] - null_space.shape[1]):
                raise EorlabError(
                    f"No channel of {observation.name} can be deconvolved for resolution_mhz={self.resolution_mhz:g}. "
                    "Select the redshift range before observing, or observe with less smoothing."
                )
            modes = modes @ inverse
            rounding_variance *= np.square(inverse).sum() / rank
        if self.transfer is not None:
            modes /= np.where(abs(self.transfer) < MIN_RESPONSE, MIN_RESPONSE, self.transfer)
            variance[find_unrecoverable_modes(self.transfer, variance, rounding_variance)] = np.inf
        return Deconvolution(modes, variance, null_space)

    def downsample(self, sky_shape: tuple[int, int]) -> Self:
        """Return the operator for the same sky on `sky_shape` pixels, which must be even. It keeps the lowest modes."""
        if self.crop != (slice(None),) * 2:
            raise ValueError(f"An operator with crop={self.crop} cannot be downsampled.")
        mode_fields = {name: getattr(self, name) for name in ("outside_wedge", "transfer")}
        image_fields = {name: getattr(self, name) for name in ("primary_beam", "taper", "removed_maps")}
        variance_scale = np.float32(np.prod(sky_shape) / np.prod(self.sky_shape))
        changes: dict[str, Any] = {
            **{name: crop_sky_modes(values, sky_shape) for name, values in mode_fields.items() if values is not None},
            **{name: _resample_sky(values, sky_shape) for name, values in image_fields.items() if values is not None},
        }
        variance = crop_sky_modes(self.noise_variance, sky_shape) * variance_scale
        return replace(self, sky_shape=sky_shape, noise_variance=variance, **changes)

    @property
    def _taper_cube(self) -> np.ndarray | None:
        return None if self.taper is None else self.taper[..., None]

    def _measure_modes(self, apparent_modes: np.ndarray, seed: int | None) -> np.ndarray:
        modes = apparent_modes * (self.noise_variance < np.inf)
        if seed is not None:
            modes += sample_noise_modes(self.noise_variance, self.sky_shape[1], seed)
        return self.remove_wedge(modes)

    def _to_modes(self, cube: np.ndarray) -> np.ndarray:
        return fft.rfft2(cube, axes=(0, 1), norm="ortho", workers=_count_fft_workers(cube))

    def _to_cube(self, modes: np.ndarray) -> np.ndarray:
        return fft.irfft2(modes, self.sky_shape, (0, 1), "ortho", workers=_count_fft_workers(modes))


def compute_sky_modes(cube: np.ndarray) -> np.ndarray:
    """Fourier transform each channel of `cube` in double precision, since foregrounds can be 10⁵ times the signal."""
    modes = np.empty((cube.shape[0], cube.shape[1] // 2 + 1, cube.shape[2]), complex)
    for start in range(0, cube.shape[2], CHANNELS_PER_TRANSFORM):
        channels = slice(start, start + CHANNELS_PER_TRANSFORM)
        modes[..., channels] = fft.rfft2(cube[..., channels].astype(float), axes=(0, 1), norm="ortho", workers=-1)
    return modes


def project_out_maps(cube: np.ndarray, maps: np.ndarray | None) -> np.ndarray:
    """Subtract from each channel of `cube` its least-squares fit of `maps`, which have shape (x, y, map)."""
    if maps is None:
        return cube
    columns = maps.reshape(-1, maps.shape[2]).astype(float)
    coefficients = np.linalg.pinv(columns, MIN_MAP_INDEPENDENCE) @ cube.reshape(len(columns), -1)
    return np.asarray(cube - (columns @ coefficients).reshape(cube.shape), cube.dtype)


def crop_sky_modes(modes: np.ndarray, sky_shape: tuple[int, int]) -> np.ndarray:
    """Return the entries of `modes` that a sky of the same extent and `sky_shape` pixels has."""
    return modes[np.r_[: (sky_shape[0] + 1) // 2, -(sky_shape[0] // 2) : 0], : sky_shape[1] // 2 + 1]


def _multiply(values: np.ndarray, factor: np.ndarray | None) -> np.ndarray:
    return values if factor is None else values * factor


def _resample_sky(values: np.ndarray, sky_shape: tuple[int, int]) -> np.ndarray:
    """Interpolate the smooth `values` to `sky_shape` pixels, with pixel 0 fixed, as cropping the modes does."""
    steps = np.r_[np.divide(values.shape[:2], sky_shape), [1] * (values.ndim - 2)]
    return ndimage.affine_transform(
        values, steps, output_shape=(*sky_shape, *values.shape[2:]), order=1, mode="nearest"
    )


def _count_fft_workers(values: np.ndarray) -> int:
    return -1 if values.size >= MIN_THREADED_CELLS else 1
