"""The recovery pipeline: build the measurement, model the foregrounds, estimate the power and predict the maps."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from eorlab.io.storage import PathLike
from eorlab.lightcone import Lightcone
from eorlab.recovery.ancillary import Cube, iter_load_observation
from eorlab.recovery.bands import split_into_bands
from eorlab.recovery.data import Measurement, build_measurement
from eorlab.recovery.foregrounds.covariance_model import BandCovarianceModel, fit_band_model
from eorlab.recovery.gain_errors import fit_gain_errors
from eorlab.recovery.null_tests import NULL_TESTS, list_failed_tests, run_null_tests
from eorlab.recovery.quadratic import DETECTION_SIGMAS, BandPower, combine_significances
from eorlab.recovery.result import SubBandResult, build_result
from eorlab.recovery.settings import RecoverySettings
from eorlab.recovery.sub_bands import select_sub_band, split_sub_bands
from eorlab.runtime.memory import require_memory
from eorlab.runtime.steps import GeneratorResult, Progress, finish

BYTES_PER_CELL = 60
IMAGE_BYTES_PER_CELL = 220  # with a PSF or a primary beam


@dataclass(frozen=True, eq=False)
class RecoveryResult:
    """The `result` of `recover`, with the covariance `models` of its bands. There are none if it has several sub-bands.

    `measurement` is that of the last sub-band, without the flagged channels at its ends.
    """

    result: xr.Dataset
    settings: RecoverySettings
    measurement: Measurement
    models: list[BandCovarianceModel]
    lightcone: Lightcone


def recover(
    cone: Lightcone | PathLike,
    settings: RecoverySettings | None = None,
    *,
    noise: Cube | None = None,
    other_half: Cube | None = None,
    psf: Cube | None = None,
    primary_beam: Cube | None = None,
    **changes: Any,
) -> xr.Dataset:
    """Recover the 21-cm signal, the ionised regions and the power spectra from noisy data with any foregrounds.

    Parameters
    ----------
    cone
        An observation, or the path of one. The output of `observe` needs no ancillary cubes. Each of those is a
        lightcone, an array in mK or a path, which is loaded with the options of `cone`. Flagged channels are excluded.
    settings
        The cleaning method, the bins and the bands. By default, a Gaussian process detects and removes foregrounds.
    noise
        A noise-only cube, or Stokes V. An image with no noise cube or other half uses differences between channels.
    other_half
        Instead of `noise`: the second data split, if `cone` is the first. The signal is recovered from their mean.
    psf
        The point-spread function in each channel, ideally twice as wide as the image. It sets the flux scale of an
        image in Jy/beam. For an image in any other unit, its peak gain is normalised to 1.
    primary_beam
        The power pattern by which the sky is attenuated, or the diameter of a station in metres.
    **changes
        Any fields of `RecoverySettings`, such as ``cleaning="pca"``. ``bins`` may also be edges.

    Returns
    -------
    xarray.Dataset
        On the grid of `cone`: ``signal`` in mK, minus each channel's mean, and ``ionised_probability``. Over ``k`` in
        1/Mpc: ``power`` and ``power_error`` in mK² Mpc³, which are NaN where ``measured`` is false, and the 2σ
        ``power_upper_limit``; the same three as ``delta2`` in mK²; ``power_covariance`` and ``window``. The power
        spectra also follow ``cylindrical_``, ``evolving_`` and, for several bands, ``band_``. ``null_test_sigmas``
        and ``null_test_passed`` report the null tests. The attributes say whether ``foregrounds`` were found, whether
        the signal is ``detected`` and with what ``significance``, and hold any ``warnings``, one to a line.

    Raises
    ------
    EorlabError
        If the noise has significantly more power than the data, or if the image shows a primary beam or uv weights
        that were not given.

    Examples
    --------
    >>> observation = eorlab.observe(eorlab.simulate(cells=32, side_mpc=96, z_max=7.85), foregrounds=True)
    >>> result = eorlab.recover(observation)
    >>> result.signal.shape == observation.shape, bool(result.foregrounds)
    (True, True)
    """
    if np.ndim(changes.get("bins", 0)):
        changes["k_edges"] = changes.pop("bins")
    settings = (settings or RecoverySettings()).replace(**changes)
    return finish(iter_recovery(cone, settings, noise, other_half, psf, primary_beam)).result


def iter_recovery(
    image: Lightcone | PathLike,
    settings: RecoverySettings,
    noise: Cube | None = None,
    other_half: Cube | None = None,
    psf: Cube | None = None,
    primary_beam: Cube | None = None,
) -> Generator[Progress, None, RecoveryResult]:
    settings.get_bins(1.0)  # rejects invalid edges before any file is read
    cubes = {"noise": noise, "other_half": other_half, "psf": psf, "primary_beam": primary_beam}
    lightcone, cubes = yield from iter_load_observation(image, None, cubes)
    channel_ranges, parts = split_sub_bands(lightcone, settings.band_width_mhz), []
    is_split = len(channel_ranges) > 1
    for index, channels in enumerate(channel_ranges):
        yield Progress(index, len(channel_ranges), "Calibrating")
        measurement = _calibrate_sub_band(*select_sub_band(lightcone, cubes, channels))
        steps = GeneratorResult(_iter_recover_sub_band(measurement, settings))
        yield from (Progress(index + step.done / step.total, len(channel_ranges), step.stage) for step in steps)
        parts.append(steps.result)
        if is_split:
            for power in steps.result.powers:
                power.band.release_modes()
    # The ancillary cubes may flag further channels, or change the data to the mean of two halves.
    lightcone = lightcone if is_split else measurement.lightcone
    result, powers = build_result(lightcone, parts, settings), parts[-1].powers
    yield Progress(len(channel_ranges), len(channel_ranges))
    models = [] if is_split else [power.model for power in powers]
    return RecoveryResult(result, settings, powers[-1].band.measurement, models, lightcone)


def _calibrate_sub_band(lightcone: Lightcone, cubes: Mapping[str, Any]) -> Measurement:
    bytes_per_cell = IMAGE_BYTES_PER_CELL if {"psf", "primary_beam"} & set(cubes) else BYTES_PER_CELL
    hint = "Crop it, downsample it or take a redshift range."
    require_memory(bytes_per_cell * lightcone.brightness_temp.size, f"Recovering {lightcone.name}", hint)
    return build_measurement(lightcone, **cubes)


def _iter_recover_sub_band(
    measurement: Measurement, settings: RecoverySettings
) -> Generator[Progress, None, SubBandResult]:
    bands, powers = split_into_bands(measurement.trimmed), []
    for index, band in enumerate(bands):
        yield Progress(index, 2 * len(bands), "Fitting the foregrounds")
        powers.append(BandPower(fit_band_model(band, settings)))
    models, gain_errors = [power.model for power in powers], fit_gain_errors(powers)
    significance, null_tests = combine_significances(powers), run_null_tests(powers, gain_errors)
    failures = list_failed_tests(null_tests)
    warnings = [
        f"The null test “{name}” fails at {abs(sigmas):.0f}σ: {NULL_TESTS[name].failure}."
        for name, sigmas in failures.items()
    ]
    is_vetoed = any(NULL_TESTS[name].vetoes for name in failures)
    if (
        any(model.has_foregrounds for model in models)
        and not measurement.is_periodic
        and measurement.leakage_modes is None
    ):
        is_vetoed = True
        warnings.append("The image has foregrounds and is not periodic, so their leakage needs its PSF (`psf`).")
    if any(model.has_residual_foregrounds for model in models):
        is_vetoed = False  # the cleaning that was chosen explains any failure
        warnings.append("Residual foregrounds remain, and are not included in the errors. Use `cleaning='gp'`.")
    if is_vetoed and significance > 0:
        warnings.append(f"The excess power of {significance:.1f}σ cannot be attributed to the signal.")
        significance = 0.0
    significance = min(significance, gain_errors.signal_fraction * significance)
    if not (is_detected := significance >= DETECTION_SIGMAS):
        warnings.append(
            f"No signal is detected ({significance:.1f}σ). The signal map is 0, the ionised probability is 0.5 in "
            "every cell, and the power gives upper limits."
        )
    for power in powers:
        power.has_only_limits = is_vetoed
    maps = None
    if not settings.spectra_only:
        from eorlab.recovery.unet.maps import map_sub_band  # loads torch

        yield Progress(1, 2, "Mapping")
        maps, map_warnings = map_sub_band(measurement.lightcone, models, settings.device, is_detected=is_detected)
        warnings += map_warnings
    return SubBandResult(powers, significance, null_tests, maps, warnings)
