"""Tests that a detection must pass. Each gives a deviation in σ that is consistent with 0 for the 21-cm signal."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import fft

from eorlab.recovery.gain_errors import GainErrorFit
from eorlab.recovery.quadratic import BandPower, apply_quadratic_form
from eorlab.runtime.blas import use_single_blas_thread

MAX_SIGMAS = 4.0
# The slope in μ² that a signal may have.
ISOTROPY_TOLERANCE = 0.4
# The scatter of the fraction of the signal's power that lies in the outer half of a field.
OUTER_FRACTION_TOLERANCE = 0.05
# The error of that fraction from the filter, which spreads each pixel's power.
FILTER_SPREAD_ERROR = 0.025
# The leakage of a PSF rises towards the edge of the image, by about this factor over a uniform excess.
LEAKAGE_EDGE_FACTOR = 1.5


class NullTest(NamedTuple):
    """What a failure of a test means, and whether it `vetoes` a detection."""

    failure: str
    vetoes: bool


NULL_TESTS = {
    "noise cube": NullTest("the noise is not white along frequency, so it may contain sky", False),
    "noise level": NullTest(
        "the data have more white power than the noise; that excess is fitted and subtracted", False
    ),
    "foreground correlation": NullTest("the power is concentrated in the modes with bright foregrounds", True),
    "primary beam": NullTest("the power does not fade with the primary beam, as that of the sky does", True),
    "gain errors": NullTest("the power follows the foregrounds and not the primary beam, as gain errors do", True),
    "isotropy": NullTest("the power differs between the sky and the line of sight", True),
}


@use_single_blas_thread()
def run_null_tests(powers: Sequence[BandPower], gain_errors: GainErrorFit) -> xr.Dataset:
    """Return ``null_test_sigmas``, the largest deviation in any band of `powers`, and ``null_test_passed``.

    A test that does not apply is NaN, and passes.
    """
    sigmas = np.array([_test_band(power, gain_errors) for power in powers])
    largest = sigmas[np.nan_to_num(abs(sigmas), nan=-1).argmax(0), np.arange(len(NULL_TESTS))]
    return xr.Dataset(
        {
            "null_test_sigmas": ("null_test", largest, {"units": "1"}),
            "null_test_passed": ("null_test", ~(abs(largest) > MAX_SIGMAS), {"units": "1"}),
        },
        {"null_test": list(NULL_TESTS)},
    )


def list_failed_tests(result: xr.Dataset) -> dict[str, float]:
    """Return the deviation in σ of each null test that `result` failed, by name."""
    failed = result.null_test_sigmas[~result.null_test_passed.values]
    return dict(zip(failed.null_test.values.tolist(), failed.values.tolist(), strict=True))


def _test_band(power: BandPower, gain_errors: GainErrorFit) -> list[float]:
    measurement, model, beam_sigmas = power.band.measurement, power.model, _test_primary_beam(power)
    return [
        _test_noise_cube(power) if measurement.is_noise_estimated else np.nan,
        model.white_excess_sigmas if measurement.is_noise_estimated else np.nan,
        gain_errors.sigmas,
        beam_sigmas,
        (gain_errors.sigmas + beam_sigmas) / np.sqrt(2),
        power.anisotropy / np.hypot(power.anisotropy_error, ISOTROPY_TOLERANCE),
    ]


def _test_noise_cube(power: BandPower) -> float:
    """Apply the detection statistic to the noise realisation, less its expectation for white noise."""
    band, total, variance = power.band, 0.0, 0.0
    for ring, matrix in power.iter_detection_matrices():
        rows = band.get_modes(ring.mode_indices, band.measurement.noise_modes)
        rows = rows / np.sqrt(np.mean(abs(rows) ** 2 / ring.noise_variance, 1, keepdims=True))
        values = apply_quadratic_form(rows, matrix - np.diag(matrix.diagonal()))
        total, variance = total + values.sum(), variance + np.square(values).sum()
    return float(total / np.sqrt(variance / band.independent_fraction)) if variance else np.nan


def _test_primary_beam(power: BandPower) -> float:
    """Compare the detection statistic in the outer half of the field with the share that the beam gives the signal."""
    band, window = power.band, power.band.measurement.window
    if window is None or np.ptp(beam := window.primary_beam.mean(2)) == 0 or not band.sampled_rings:
        return np.nan
    is_outer = beam < np.quantile(beam, 0.5, weights=window.taper**2, method="inverted_cdf")
    modes = np.zeros((len(beam), beam.shape[1] // 2 + 1, len(band.channel_indices)), np.complex64)
    total = uniform = noise_variance = 0.0
    contaminants = map(np.add, power.model.excess_covariances, power.model.foregrounds, strict=True)
    for (ring, matrix), excess in zip(power.iter_detection_matrices(), contaminants, strict=True):
        values, vectors = np.linalg.eigh(matrix)
        rows = band.get_modes(ring.mode_indices) @ (vectors * np.sqrt(values.clip(0)) @ vectors.T)
        modes.reshape(-1, modes.shape[2])[ring.mode_indices] = rows
        noise, scales = matrix * ring.noise_variance, ring.relative_noise_variance
        total += np.square(abs(rows)).sum()
        uniform += scales.sum() * np.trace(noise) + LEAKAGE_EDGE_FACTOR * len(rows) * np.vdot(matrix, excess)
        noise_variance += np.square(scales).sum() * np.vdot(noise, noise.T) / band.independent_fraction
    if not total:
        return np.nan
    statistic = np.square(fft.irfft2(modes, beam.shape, (0, 1))).sum(2, float)
    actual, signal_share, uniform_share = (
        plane[is_outer].sum() / plane.sum() for plane in (statistic, window.weights**2, window.taper**2)
    )
    signal_fraction = max(1 - uniform / total, 0)
    expected = uniform_share + signal_fraction * (signal_share - uniform_share)
    error = np.linalg.norm(
        [OUTER_FRACTION_TOLERANCE * signal_fraction, FILTER_SPREAD_ERROR, np.sqrt(noise_variance) / total / 2]
    )
    return float(max(actual - expected, 0) / error) if signal_fraction else 0.0
