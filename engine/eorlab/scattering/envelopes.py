"""The spectra of |W| for the wavelets that share a sky grid, and their adjoint.

Each ring is transformed to real space on the sky once, so its wavelets need only line-of-sight transforms. Spectra
have shape (ring, k∥ ≥ 0, sky mode) and intermediates (pixel, k∥), so that every transform is contiguous.
"""

from collections.abc import Iterable, Iterator

from torch import Tensor, fft

from eorlab.scattering.grids import LineOfSightFilter

# Keeps the gradient of the modulus finite where a coefficient is exactly zero, as it is inside a large bubble.
MODULUS_FLOOR = 1e-30


def iter_envelopes(
    rings: Tensor, sky_shape: tuple[int, int], los_filters: list[LineOfSightFilter]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, for each of `los_filters`, the zero-mean spectrum of |W| and the cosine and sine of the phase of W."""
    pixels = _to_pixels(rings, sky_shape, "forward")
    for los_filter in los_filters:
        parts = fft.irfft(
            pixels[:, : los_filter.filters.shape[2]] * los_filter.filters, los_filter.cell_count, norm="forward"
        )
        modulus = parts[0].square().addcmul_(parts[1], parts[1]).add_(MODULUS_FLOOR).sqrt_()
        phases = parts.div_(modulus)
        spectra = _to_modes(fft.rfft(modulus, norm="forward"), sky_shape, "forward")
        spectra[:, 0, 0] = 0
        yield spectra, phases


def apply_envelope_adjoint(
    gradients: Iterable[tuple[LineOfSightFilter, Tensor, Tensor]], sky_shape: tuple[int, int]
) -> Tensor:
    """Return the gradient for the rings, from `gradients`: (filter, envelope gradient, phases), longest filter first.

    Gradients are Fourier transforms of real-space gradients. The envelope gradients and phases are overwritten.
    """
    total = None
    for los_filter, spectra, phases in gradients:
        spectra[:, 0, 0] = 0
        parts = fft.rfft(phases.mul_(fft.irfft(_to_pixels(spectra, sky_shape, "backward"), los_filter.cell_count)))
        real, imaginary = los_filter.filters.conj_physical()
        if total is None:
            total = parts[0] * real
        else:
            total[:, : parts.shape[2]].addcmul_(parts[0], real)
        total[:, : parts.shape[2]].addcmul_(parts[1], imaginary)
    assert total is not None
    return _to_modes(total, sky_shape, "backward")


def _to_pixels(spectra: Tensor, sky_shape: tuple[int, int], norm: str) -> Tensor:
    planes = fft.ifft2(spectra.unflatten(2, sky_shape), norm=norm)
    # Two short-stride transposes are more cache-efficient than one long-stride transpose.
    return planes.transpose(1, 2).contiguous().mT.flatten(0, 2)


def _to_modes(pixels: Tensor, sky_shape: tuple[int, int], norm: str) -> Tensor:
    return fft.fft2(pixels.unflatten(0, (-1, *sky_shape)).movedim(3, 1).contiguous(), norm=norm).flatten(2)
