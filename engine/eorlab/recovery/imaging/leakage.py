"""The foreground leakage that a chromatic PSF causes in a non-periodic image.

Weights that change between channels spread a spectrally smooth sky to every k∥. The smooth sky is deconvolved from
the image and convolved with the spectrally rough part of each channel's PSF, which gives templates to subtract. The
sky outside the image and the PSF beyond its edge are unknown. Their mirror images stand in for them, and give a cube
that has the statistics of the remaining leakage.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np
import scipy  # loads its slow signal module on first use
from scipy import fft
from scipy.sparse.linalg import LinearOperator, cg

from eorlab.recovery.imaging.psf import resize_centred

SKY_TERMS = 3
PSF_TERMS = 5
DECONVOLUTION_ITERATIONS = 15
# The regularisation of the deconvolution, as a fraction of the peak gain.
DECONVOLUTION_RIDGE = 1e-2
# The width of the transition from the known PSF to its mirror image, as a fraction of the PSF's size.
MIRROR_BLEND_FRACTION = 0.125
# The width in pixels over which the long baselines are faded out at the edge of the PSF.
EDGE_PIXELS = 5
CHANNELS_PER_TRANSFORM = 16


class LeakageImages(NamedTuple):
    """Cubes on the image's grid: the `templates` of the leakage, and a `surrogate` of what they do not describe.

    The first template is from the known PSF. The second is from its continuation for weights that are constant in each
    uv cell of the imager's grid, which is periodic under a sinc envelope. The other two are their changes if the edges
    of the PSF are smoothed.
    """

    templates: list[np.ndarray]
    surrogate: np.ndarray


def build_smooth_basis(frequencies_mhz: np.ndarray, term_count: int) -> np.ndarray:
    """Return orthonormal polynomials over (channel, term), with at most one term for every three channels."""
    coordinates = (frequencies_mhz - frequencies_mhz.mean()) / np.ptp(frequencies_mhz)
    return np.linalg.qr(np.vander(coordinates, min(term_count, len(coordinates) // 3), increasing=True)).Q


def predict_leakage(
    image: np.ndarray, psf: np.ndarray, primary_beam: np.ndarray, frequencies_mhz: np.ndarray
) -> LeakageImages:
    """Predict the leakage in `image` for the centred `psf`, both over (x, y, channel). `primary_beam` is a plane."""
    padded_shape = 2 * image.shape[0], 2 * image.shape[1]
    psf = resize_centred(psf, tuple(np.minimum(psf.shape[:2], padded_shape)))
    sky_basis, psf_basis = (build_smooth_basis(frequencies_mhz, count) for count in (SKY_TERMS, PSF_TERMS))
    inner_sky = _deconvolve_sky(image @ sky_basis, psf.mean(2), padded_shape)
    inner_modes, outer_modes = (
        fft.rfft2(sky.astype(np.float32), padded_shape, (0, 1))
        for sky in (inner_sky, _mirror_sky(inner_sky, primary_beam))
    )
    smooth_psf, images = psf @ psf_basis, np.empty((5, *image.shape), np.float32)
    for start in range(0, image.shape[2], CHANNELS_PER_TRANSFORM):
        channels = slice(start, start + CHANNELS_PER_TRANSFORM)
        rough_psf = (psf[..., channels] - smooth_psf @ psf_basis[channels].T).astype(np.float32)
        sharp, faded = _extend_psf(rough_psf, padded_shape), _extend_psf(_smooth_edges(rough_psf), padded_shape)
        *transfers, mirrored, extended = (
            fft.rfft2(kernel, axes=(0, 1), workers=-1)
            for kernel in (*sharp[:2], faded[0] - sharp[0], faded[1] - sharp[1], *faded[2:])
        )
        inner, outer = (modes @ sky_basis[channels].T.astype(np.complex64) for modes in (inner_modes, outer_modes))
        for cube, modes in zip(
            images,
            chain((inner * transfer for transfer in transfers), [inner * mirrored + outer * extended]),
            strict=True,
        ):
            cube[..., channels] = fft.irfft2(modes, padded_shape, (0, 1), workers=-1)[: len(cube), : cube.shape[1]]
    return LeakageImages(list(images[:-1]), images[-1])


def _deconvolve_sky(images: np.ndarray, psf: np.ndarray, padded_shape: tuple[int, int]) -> np.ndarray:
    """Return the sky inside the field whose convolution with `psf` best gives `images`, over (x, y, term)."""
    lag_taper = np.outer(*(scipy.signal.windows.tukey(size, 0.5, sym=False) for size in psf.shape))
    gains = fft.rfft2(fft.ifftshift(resize_centred(psf * lag_taper, padded_shape))).real.clip(0)[..., None]
    gains += DECONVOLUTION_RIDGE * gains.max()

    def build_convolution(transfer: np.ndarray) -> LinearOperator:
        def convolve_sky(values: np.ndarray) -> np.ndarray:
            modes = fft.rfft2(values.reshape(images.shape), padded_shape, (0, 1)) * transfer
            return np.asarray(fft.irfft2(modes, padded_shape, (0, 1))[: len(images), : images.shape[1]].ravel())

        return LinearOperator((images.size,) * 2, convolve_sky, dtype=float)

    solution, _ = cg(
        build_convolution(gains), images.ravel(), maxiter=DECONVOLUTION_ITERATIONS, M=build_convolution(1 / gains)
    )
    return np.asarray(solution.reshape(images.shape))


def _mirror_sky(sky: np.ndarray, primary_beam: np.ndarray) -> np.ndarray:
    """Return `sky` reflected across the image's edges, on a periodic grid of twice its size, and 0 inside the image.

    The logarithm of `primary_beam` is extrapolated linearly from each edge.
    """
    nx, ny = primary_beam.shape
    padding = [(nx // 2, nx - nx // 2), (ny // 2, ny - ny // 2)]
    beam = primary_beam.clip(1e-3 * primary_beam.max())
    attenuation = np.square(np.pad(beam, padding, "edge") / np.pad(beam, padding, "symmetric")).clip(max=1)
    mirrored = np.pad(sky, [*padding, (0, 0)], "symmetric") * attenuation[..., None]
    mirrored = np.roll(mirrored, (-(nx // 2), -(ny // 2)), (0, 1))
    mirrored[:nx, :ny] = 0
    return mirrored


def _smooth_edges(psf: np.ndarray) -> np.ndarray:
    """Fade out the small scales of `psf` at its edges, where their truncation would alias to the short baselines."""
    for _ in range(2):
        taper = scipy.signal.windows.tukey(len(psf), 2 * EDGE_PIXELS / len(psf)).astype(np.float32)[:, None, None]
        smooth = (psf[:-2] + 2 * psf[1:-1] + psf[2:]) / 4
        smooth = np.concatenate([(2 * smooth[:1] + smooth[-1:]) / 3, smooth, (smooth[:1] + 2 * smooth[-1:]) / 3])
        psf = (smooth + taper * (psf - smooth)).swapaxes(0, 1)
    return psf


def _extend_psf(psf: np.ndarray, padded_shape: tuple[int, int]) -> list[np.ndarray]:
    """Return, in FFT order: `psf`; beyond it, its continuation and its mirror image; and it with its mirror image."""
    sizes = psf.shape[:2]
    lags = [fft.ifftshift(np.arange(size) - size // 2) for size in padded_shape]
    positions = [lag + size // 2 for lag, size in zip(lags, sizes, strict=True)]
    wrapped = psf[np.ix_(*(position % size for position, size in zip(positions, sizes, strict=True)))]
    folded = [
        np.minimum(position % (2 * size), (-1 - position) % (2 * size))
        for position, size in zip(positions, sizes, strict=True)
    ]
    extended = psf[np.ix_(*folded)]
    inside = np.outer(*(fold == position for fold, position in zip(folded, positions, strict=True)))
    radii = [abs(lag) / size for lag, size in zip(lags, sizes, strict=True)]
    envelope = np.outer(*(((1 - radius) / radius.clip(1e-9)).clip(0, 1) for radius in radii))
    beyond = ((np.maximum(radii[0][:, None], radii[1]) - 0.5) / MIRROR_BLEND_FRACTION + 0.5).clip(0, 1)
    factors = [factor[..., None].astype(np.float32) for factor in (inside, envelope * ~inside, beyond)]
    return [wrapped * factors[0], wrapped * factors[1], extended * factors[2], extended]
