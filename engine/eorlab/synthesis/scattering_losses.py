"""The losses of the `paper` preset, before and after the inverse quantile transform."""

import numpy as np
import torch
from torch import Tensor, fft

from eorlab.scattering.bank import WaveletBank
from eorlab.scattering.covariances import Covariances, compute_normalisation
from eorlab.scattering.fourier import compute_half_spectrum, to_los_first
from eorlab.scattering.second_layer import compute_second_layer_normalisation
from eorlab.scattering.transform import ScatteringTransform
from eorlab.scattering.windowed import compute_windowed_covariances
from eorlab.synthesis.fields.bands import Bands
from eorlab.synthesis.fields.quantiles import QuantileMap, compute_normal_scores
from eorlab.synthesis.fields.ranking import sort_indices_by_group
from eorlab.synthesis.published_target import PublishedTarget

TERM_NAMES = ("C11", "C11′", "C00", "Re C01", "Im C01")
HISTOGRAM_WEIGHT = 1000.0
# As a fraction of the power of white noise. Without it, the bands that a filter has emptied would dominate the loss.
BAND_POWER_FLOOR = 1e-2
# S4 divides C00 among the second wavelets. With this factor on the residuals, the two have comparable losses.
SECOND_LAYER_SCALE = 5.0


class ScatteringLoss:
    """The squared distance of a field's normalised statistics from those of the (x, y, z) cube `target`.

    The target's covariances are averaged away from the ends of `cropped_axes`.
    """

    def __init__(
        self,
        transform: ScatteringTransform,
        bank: WaveletBank,
        target: np.ndarray,
        cropped_axes: tuple[int, ...],
        with_spectra: bool,
    ) -> None:
        self._transform, self._with_spectra = transform, with_spectra
        device = transform.grids.multiplicities.device
        self._expected = self._measure(to_los_first(target, device))
        if cropped_axes:
            # The reduced grids need a periodic cube, so the effect of the crop is measured on the full grid.
            cropped, uncropped = (
                compute_windowed_covariances(torch.tensor(target), bank, axes) for axes in (cropped_axes, ())
            )
            for name, after, before in zip(TERM_NAMES, cropped, uncropped, strict=True):
                self._expected[name] = self._expected[name] + (after - before).to(device)
        factors = compute_normalisation(Covariances(*(self._expected[name] for name in TERM_NAMES)), bank)
        self._factors = dict(zip(TERM_NAMES, factors, strict=True))
        if with_spectra:
            self._factors["S3, S4"] = (
                SECOND_LAYER_SCALE * compute_second_layer_normalisation(factors.c00, bank)[..., None]
            )

    def __call__(self, field: Tensor) -> dict[str, Tensor]:
        return {
            name: ((values - self._expected[name]) * self._factors[name]).square().sum()
            for name, values in self._measure(field).items()
        }

    def _measure(self, field: Tensor) -> dict[str, Tensor]:
        if not self._with_spectra:
            return dict(zip(TERM_NAMES, self._transform(field), strict=True))
        covariances, second_layer = self._transform.compute_spectra(field)
        return dict(zip(TERM_NAMES, covariances, strict=True)) | {"S3, S4": torch.view_as_real(second_layer)}


class BrightnessLoss:
    """The constraints after the inverse quantile transform, and a preconditioner for them.

    Besides the scattering statistics, it matches the power in bands that cover the modes that the wavelets omit. It
    holds the histogram of the Gaussianised field too, or the descent would supply power from a few outliers.
    """

    def __init__(
        self, transform: ScatteringTransform, target: PublishedTarget, device: torch.device, with_spectra: bool
    ) -> None:
        self._quantile_map = QuantileMap(target.sorted_brightness, device)
        self._scattering_loss = ScatteringLoss(transform, target.bank, target.brightness, (), with_spectra)
        brightness, gaussianised = (to_los_first(cube, device) for cube in (target.brightness, target.gaussianised))
        cell_sizes = target.bank.cell_sizes_mpc
        self._bands = Bands(brightness.shape, cell_sizes[2] / cell_sizes[0], device)
        self._power_floor = BAND_POWER_FLOOR * self._bands.mode_counts / brightness.numel()
        self._log_amplitudes, self._gaussianised_log_amplitudes = map(self._measure_bands, (brightness, gaussianised))
        self._normal_scores = brightness.new_tensor(compute_normal_scores(brightness.numel()))
        power = (2 * self._gaussianised_log_amplitudes).exp() / self._bands.mode_counts * brightness.numel()
        self._preconditioner = (self._bands.interpolate_to_modes(power) + 1e-4) ** 0.25

    def __call__(self, field: Tensor) -> dict[str, Tensor]:
        brightness = self._quantile_map.from_normal(field)
        terms = {f"brightness {name}": value for name, value in self._scattering_loss(brightness).items()}
        scores = torch.empty_like(self._normal_scores).scatter_(0, sort_indices_by_group(field), self._normal_scores)
        return terms | {
            "brightness power": (2 * (self._measure_bands(brightness) - self._log_amplitudes)).square().sum(),
            "histogram": HISTOGRAM_WEIGHT * (field.flatten() - scores).square().mean(),
        }

    def apply_preconditioner(self, field: Tensor, power: int = 1) -> Tensor:
        """Filter `field` with the preconditioner raised to `power`."""
        return fft.irfftn(compute_half_spectrum(field) * self._preconditioner**power, field.shape, norm="forward")

    def match_spectrum(self, field: Tensor) -> Tensor:
        """Filter `field` to the power spectrum of the Gaussianised target."""
        log_gains = self._gaussianised_log_amplitudes - self._measure_bands(field)
        return field + self._bands.compute_filter_residual(compute_half_spectrum(field), log_gains)

    def _measure_bands(self, field: Tensor) -> Tensor:
        return self._bands.compute_log_amplitudes(compute_half_spectrum(field - field.mean()), self._power_floor)
