"""Convert a dirty image and its noise to sky modes in mK, whose power is that of the signal under the primary beam."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from eorlab.fourier import compute_k_perp
from eorlab.recovery.imaging.leakage import PSF_TERMS, LeakageImages, build_smooth_basis, predict_leakage
from eorlab.recovery.imaging.psf import compute_transfer, compute_windowed_transfer, resize_centred
from eorlab.recovery.imaging.window import SkyWindow
from eorlab.telescope.deconvolution import MIN_RESPONSE
from eorlab.telescope.operator import compute_sky_modes, project_out_maps

# The leakage templates are fitted separately in annuli with this ratio of outer to inner k⊥.
TEMPLATE_ANNULUS_RATIO = 2.0
# The uv weights are flattened down to about this fraction of their peak.
FLATTENING_FLOOR = 0.05


@dataclass(frozen=True, eq=False)
class CalibratedModes:
    """The sky modes of the `data`, the `noise` and a surrogate of the remaining `leakage`, divided by `transfer`."""

    data: np.ndarray
    noise: np.ndarray | None
    leakage: np.ndarray | None
    transfer: np.ndarray


class DirtyImage:
    """An `image` with its `noise` realisation and centred `psf`, over (x, y, unflagged channel).

    `window` is None for a periodic image without a primary beam.
    """

    def __init__(
        self,
        image: np.ndarray,
        noise: np.ndarray | None,
        psf: np.ndarray | None,
        window: SkyWindow | None,
        frequencies_mhz: np.ndarray,
        *,
        is_periodic: bool,
    ) -> None:
        self._image, self._noise, self._psf, self._leakage = image, noise, psf, None
        self._basis = build_smooth_basis(frequencies_mhz, PSF_TERMS)
        if psf is not None and window is not None and not is_periodic:
            # An imager normalises each channel by its sum of weights. Undoing that leaves less to model.
            transfer = compute_windowed_transfer(psf, window).real
            gains = _measure_channel_gains(transfer).astype(np.float32)
            image, psf = image / gains.astype(float), psf / gains
            leakage = predict_leakage(image, psf, window.primary_beam.mean(2), frequencies_mhz)
            # A taper mixes neighbouring modes, which biases a steep spectrum. So the weights are flattened first.
            flatten_weights = _build_flattening_filter(transfer.mean(2))
            self._image, self._psf = flatten_weights(image), flatten_weights(resize_centred(psf, image.shape[:2]))
            self._noise = None if noise is None else flatten_weights(noise / gains)
            self._leakage = LeakageImages(
                list(map(flatten_weights, leakage.templates)), flatten_weights(leakage.surrogate)
            )

    def calibrate(self, window: SkyWindow | None) -> CalibratedModes:
        """Return the modes under `window`, normalised so that the signal keeps its power."""
        transfer = self._compute_transfer(window)
        is_sampled = abs(transfer) >= MIN_RESPONSE * abs(transfer).max()
        divisor, scale = np.where(is_sampled, transfer, abs(transfer).max()), 1 if window is None else window.rms

        def transform_cube(cube: np.ndarray) -> np.ndarray:
            tapered = cube if window is None else project_out_maps(cube * window.taper[..., None], window.mean_maps)
            return compute_sky_modes(tapered) / scale

        data, noise = (
            transform_cube(self._image),
            None if self._noise is None else (transform_cube(self._noise) / divisor).astype(np.complex64),
        )
        if self._leakage is None:
            return CalibratedModes(data / divisor, noise, None, transfer * is_sampled)
        # The templates account for the channel-to-channel changes of the gain on the smooth part.
        smooth, smooth_divisor = self._smooth_spectra(data), self._smooth_spectra(divisor)
        *templates, surrogate = (
            (modes - self._smooth_spectra(modes)).astype(np.complex64)
            for modes in map(transform_cube, [*self._leakage.templates, self._leakage.surrogate])
        )
        rough = _subtract_templates(data - smooth, smooth, templates)
        is_sampled &= abs(smooth_divisor) >= MIN_RESPONSE * abs(transfer).max()
        return CalibratedModes(
            smooth / np.where(is_sampled, smooth_divisor, divisor) + rough / divisor,
            noise,
            (surrogate / divisor).astype(np.complex64),
            transfer * is_sampled,
        )

    def _compute_transfer(self, window: SkyWindow | None) -> np.ndarray:
        if self._psf is None:
            return np.ones((1, 1, 1))
        if window is None or self._leakage is None:
            return compute_transfer(resize_centred(self._psf, self._image.shape[:2]))
        return compute_windowed_transfer(self._psf, window)

    def _smooth_spectra(self, modes: np.ndarray) -> np.ndarray:
        return np.asarray(modes @ self._basis @ self._basis.T)


def _measure_channel_gains(transfer: np.ndarray) -> np.ndarray:
    """Return the factor on each channel that best matches `transfer` to its mean, on the scales of foregrounds."""
    mean = transfer.mean(2)
    weights = mean / _compute_mode_radii(transfer).clip(2) ** 2
    return np.asarray(np.tensordot(weights, transfer, 2) / np.vdot(weights, mean))


def _build_flattening_filter(transfer: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a filter for non-periodic cubes that divides by the radial envelope of `transfer`, over sky modes."""
    radii = np.rint(_compute_mode_radii(transfer)).astype(int).ravel()
    profile = np.bincount(radii, transfer.ravel()) / np.bincount(radii).clip(1)
    envelope = np.maximum.accumulate(profile[::-1])[::-1].clip(0) / profile.max()
    gains = 1 / ndimage.gaussian_filter1d(envelope + FLATTENING_FLOOR, 1, mode="mirror")

    def filter_cube(cube: np.ndarray) -> np.ndarray:
        nx, ny, _ = cube.shape
        cosine_radii = np.hypot(np.arange(nx)[:, None], np.arange(ny) * nx / ny) / 2
        coefficients = fft.dctn(cube, axes=(0, 1), workers=-1)
        coefficients *= np.interp(cosine_radii, np.arange(len(gains)), gains)[..., None]
        return np.asarray(fft.idctn(coefficients, axes=(0, 1), overwrite_x=True, workers=-1))

    return filter_cube


def _subtract_templates(rough: np.ndarray, smooth: np.ndarray, templates: list[np.ndarray]) -> np.ndarray:
    """Subtract from the `rough` modes the best fit of `templates`, and of `smooth` times a gain for each channel."""
    rough = rough - templates[0]
    annuli = (np.log(_compute_mode_radii(rough).clip(2)) / np.log(TEMPLATE_ANNULUS_RATIO)).astype(int)
    for annulus in np.unique(annuli):
        # Differences between channels suppress the signal and the wedge.
        inside = annuli == annulus
        target = np.diff(rough[inside])
        scales = np.linalg.norm(target, axis=1, keepdims=True).clip(1e-30)
        # Real and imaginary parts are separate observations of real coefficients.
        design = np.empty((len(templates), 2 * target.size))
        for row, template in zip(design, templates, strict=True):
            row[:] = (np.diff(template[inside]) / scales).ravel().view(float)
        normal_matrix, projections = design @ design.T, design @ (target / scales).ravel().view(float)
        # The prior on each coefficient has unit variance.
        coefficients = np.linalg.solve(normal_matrix + np.eye(len(templates)) / target.shape[1], projections)
        rough[inside] -= sum(value * cube[inside] for value, cube in zip(coefficients, templates, strict=True))
    weighted = smooth.conj() / np.square(abs(rough)).mean(2, keepdims=True).clip(1e-60)
    information = (weighted * smooth).real
    rough -= smooth * (np.sum(weighted * rough, (0, 1)).real / information.sum((0, 1)))
    # The gain absorbs one real degree of freedom of the signal and noise, mostly from the brightest modes.
    return np.asarray(rough / np.sqrt(1 - information / information.sum((0, 1)) / 2))


def _compute_mode_radii(modes: np.ndarray) -> np.ndarray:
    """Return the k⊥ of each sky mode in `modes`, in units of about the fundamental."""
    return compute_k_perp((len(modes), 2 * modes.shape[1] - 1), 2 * np.pi / len(modes), real=True)
