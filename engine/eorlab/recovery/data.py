"""Convert an observation to calibrated sky modes, with noise variances from its record or its ancillary cubes.

Arrays over sky modes have the layout of `rfft2(cube, axes=(0, 1), norm="ortho")`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import ndimage

from eorlab.errors import EorlabError
from eorlab.io.beam_record import BEAM_KEY, get_beam_area_pixels
from eorlab.lightcone import Lightcone
from eorlab.recovery.ancillary import Cube, load_observation, to_matching_lightcone, to_primary_beam
from eorlab.recovery.imaging.calibration import CalibratedModes, DirtyImage
from eorlab.recovery.imaging.checks import check_no_primary_beam, is_weighted_noise
from eorlab.recovery.imaging.psf import is_periodic_psf, normalise_psf
from eorlab.recovery.imaging.window import SkyWindow, is_periodic_image
from eorlab.statistics.wedge import Wedge, build_wedge
from eorlab.telescope.deconvolution import estimate_rounding_variance, find_unrecoverable_modes
from eorlab.telescope.noise import sample_noise_modes
from eorlab.telescope.observation import check_not_synthesised_observation, get_observation_settings, recorded
from eorlab.telescope.operator import ObservationOperator
from eorlab.telescope.settings import ObserveSettings

# A sky mode with less than this fraction of the typical noise power is unsampled: it holds only rounding error.
MIN_NOISE_POWER_FRACTION = 1e-11
MIN_SKY_CELLS = 8
MIN_UNFLAGGED_CHANNELS = 8
# The noise added to a noise-free observation, as a fraction of its thermal noise variance.
NOISE_FLOOR = 0.1
MAX_CHANNEL_CORRELATION = 0.15  # of the noise in adjacent channels
RECORD, NOISE_CUBE, STOKES_V, TWO_HALVES = "the record", "a noise cube", "Stokes V", "two halves"
CHANNEL_DIFFERENCES = "differences between channels"
# The normalised fourth difference, which passes only the highest k∥.
DIFFERENCE_KERNEL = np.array([1, -4, 6, -4, 1]) / np.sqrt(70)
# Removing the mean of a windowed sky takes much of the power of these sky modes, so they are excluded.
FUNDAMENTAL_MODES = [1, -1, 0], [0, 0, 1]
PER_CHANNEL_FIELDS = ("modes", "variance", "noise_modes", "leakage_modes")


@dataclass(frozen=True, eq=False)
class Measurement:
    """The deconvolved sky `modes` of `lightcone` and their noise `variance`, which is infinite where unsampled.

    If there are `noise_modes`, they are one noise realisation and `variance` is their squared modulus. The modes in
    `removed_wedge` and the spectra in the columns of `smoothing_null_space` are absent from the data.

    With a `window`, `modes` are those of the sky times the window over its RMS.
    `leakage_modes` have the statistics of the PSF's remaining leakage, up to a factor.
    """

    lightcone: Lightcone
    modes: np.ndarray
    variance: np.ndarray
    noise_source: str
    noise_modes: np.ndarray | None = None
    removed_wedge: Wedge | None = None
    smoothing_null_space: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)
    window: SkyWindow | None = None
    leakage_modes: np.ndarray | None = None
    is_periodic: bool = True

    @property
    def is_noise_estimated(self) -> bool:
        return self.noise_modes is not None

    @property
    def trimmed(self) -> Measurement:
        """The measurement without its leading and trailing flagged channels."""
        return self.select_channels(self.lightcone.live_band)

    def select_channels(self, channels: slice) -> Measurement:
        """Return the measurement of a range of `channels`."""
        arrays = {name: values for name in PER_CHANNEL_FIELDS if (values := getattr(self, name)) is not None}
        changes: dict[str, Any] = {name: np.ascontiguousarray(values[..., channels]) for name, values in arrays.items()}
        return replace(
            self,
            lightcone=self.lightcone.select_channels(channels),
            smoothing_null_space=None if self.smoothing_null_space is None else self.smoothing_null_space[channels],
            window=self.window and self.window.select_channels(channels),
            **changes,
        )

    def build_operator(self, noise_variance: np.ndarray) -> ObservationOperator:
        """Return the operator that maps a sky on the grid of `lightcone` to `modes`, with `noise_variance` in them."""
        operator = ObservationOperator(self.lightcone.shape[:2], noise_variance, self.lightcone.flagged)
        if (window := self.window) is None:
            return operator
        return replace(
            operator,
            noise_variance=noise_variance / np.mean(window.taper**2, dtype=np.float32),
            primary_beam=(window.primary_beam / window.rms.clip(1e-9)).astype(np.float32),
            taper=window.taper.astype(np.float32),
            removed_maps=window.mean_maps.astype(np.float32),
        )

    @cached_property
    def channel_gains(self) -> np.ndarray:
        """The relative noise variance of each channel, as a median over sky modes to resist outliers."""
        unflagged = ~self.lightcone.flagged
        rows = self.variance[..., unflagged].reshape(-1, unflagged.sum())
        rows = rows[np.isfinite(rows).all(1)]
        gains = np.ones(len(unflagged))
        gains[unflagged] = np.median(rows / rows.mean(1, keepdims=True), 0)
        return gains


def build_measurement(
    lightcone: Lightcone,
    noise: Cube | None = None,
    other_half: Cube | None = None,
    psf: Cube | None = None,
    primary_beam: Cube | None = None,
) -> Measurement:
    """Calibrate `lightcone` with its observation record, or with its ancillary cubes. See `recover`."""
    lightcone.check_21cm_line("Recovery")
    check_not_synthesised_observation(lightcone)
    lightcone.require_one_cell_size()
    if noise is not None and other_half is not None:
        raise EorlabError(
            "The noise is given twice. Pass either a noise cube (`noise`) or a second data split (`other_half`)."
        )
    _check_size(lightcone)
    cubes = load_observation(lightcone, noise=noise, other_half=other_half, psf=psf, primary_beam=primary_beam)[1]
    if noise is None and other_half is None:
        if settings := get_observation_settings(lightcone):
            if cubes:
                raise EorlabError(
                    f"The observation record of {lightcone.name} already specifies its smoothing and its beam. Omit "
                    "the PSF (`psf`) and the primary beam (`primary_beam`)."
                )
            return _from_record(lightcone, settings)
        if not cubes and BEAM_KEY not in lightcone.metadata:
            raise EorlabError(
                f"{lightcone.name} has no record of its noise. If it is a simulation, observe it first. Otherwise pass "
                "a noise cube (`noise`), a second data split (`other_half`), or at least its PSF (`psf`)."
            )
    return _from_cubes(lightcone, cubes)


def _check_size(lightcone: Lightcone) -> None:
    if min(lightcone.shape[:2]) < MIN_SKY_CELLS or (~lightcone.flagged).sum() < MIN_UNFLAGGED_CHANNELS:
        raise EorlabError(
            f"{lightcone.name} is too small for recovery: it has shape {lightcone.shape} and "
            f"{(~lightcone.flagged).sum()} unflagged channels. The minimum is {MIN_SKY_CELLS} cells per sky "
            f"axis and {MIN_UNFLAGGED_CHANNELS} unflagged channels."
        )


def _from_record(lightcone: Lightcone, settings: ObserveSettings) -> Measurement:
    operator, notes = ObservationOperator.from_settings(lightcone, settings), []
    modes, variance, smoothing_null_space = operator.deconvolve(lightcone)
    if recorded(lightcone) is None:
        variance *= NOISE_FLOOR
        modes += sample_noise_modes(variance, lightcone.shape[1], 0)
        notes.append(f"{lightcone.name} has no noise, so that of {settings.hours / NOISE_FLOOR:g} hours was added.")
    variance[..., lightcone.flagged] = np.inf
    return Measurement(lightcone, modes, variance, RECORD, None, build_wedge(settings), smoothing_null_space, notes)


def _from_cubes(lightcone: Lightcone, cubes: Mapping[str, Any]) -> Measurement:
    lightcone, noise, source = _split_noise(lightcone, cubes)
    _check_size(lightcone)
    unflagged = ~lightcone.flagged
    image = lightcone.unflagged_values()[..., unflagged]
    psf = normalise_psf(to_matching_lightcone(lightcone, cubes["psf"], "psf"), lightcone) if "psf" in cubes else None
    is_periodic = is_periodic_image(image) and (psf is None or is_periodic_psf(psf, lightcone.shape[:2]))
    window, notes = None, []
    if "primary_beam" in cubes:
        window = SkyWindow.from_beam(to_primary_beam(lightcone, cubes["primary_beam"]), is_periodic=is_periodic)
    elif not is_periodic or "pixel_rad" in lightcone.metadata:
        check_no_primary_beam(lightcone, image, noise)
    if window is None and not is_periodic:
        window = SkyWindow.from_beam(np.broadcast_to(np.float32(1), lightcone.shape), is_periodic=False)
        notes.append("No primary beam was given (`primary_beam`), so the results describe the apparent sky.")

    frequencies, unflagged_window = lightcone.frequencies_mhz[unflagged], window and window.select_channels(unflagged)
    dirty_image = DirtyImage(image, noise, psf, unflagged_window, frequencies, is_periodic=is_periodic)
    measurement = _measure_image(
        lightcone, dirty_image.calibrate(unflagged_window), source, estimate_rounding_variance(image), window
    )
    if psf is None and BEAM_KEY in lightcone.metadata:
        if is_weighted_noise(measurement.variance):
            raise EorlabError(
                f"{lightcone.name} is in Jy/beam, and its noise shows uv weights that BMAJ does not describe, so its "
                "flux scale is unknown. Pass its PSF (`psf`)."
            )
        notes.append("No PSF was given (`psf`), so the flux scale is from the header's beam, and may be wrong.")
    return replace(measurement, notes=notes, is_periodic=is_periodic)


def _measure_image(
    lightcone: Lightcone, calibrated: CalibratedModes, source: str, rounding_variance: float, window: SkyWindow | None
) -> Measurement:
    unflagged = ~lightcone.flagged
    variance = _estimate_variance(calibrated, source, rounding_variance)
    if window:
        variance[FUNDAMENTAL_MODES] = np.inf

    def restore_flagged(values: np.ndarray | None, fill: float = 0) -> Any:
        if values is None or unflagged.all():
            return values
        padded = np.full((*values.shape[:2], len(unflagged)), fill, values.dtype)
        padded[..., unflagged] = values
        return padded

    return Measurement(
        lightcone,
        restore_flagged(calibrated.data),
        restore_flagged(variance, np.inf),
        source,
        restore_flagged(calibrated.noise),
        window=window,
        leakage_modes=restore_flagged(calibrated.leakage),
    )


def _split_noise(lightcone: Lightcone, cubes: Mapping[str, Any]) -> tuple[Lightcone, np.ndarray | None, str]:
    """Return the data with the flags of both cubes, a noise realisation in its unflagged channels, and its source."""
    if not (name := next((name for name in ("noise", "other_half") if name in cubes), None)):
        return lightcone, None, CHANNEL_DIFFERENCES
    other = to_matching_lightcone(lightcone, cubes[name], name)
    lightcone, noise = lightcone.with_flags(other.flagged), other.unflagged_values()
    own_area, other_area = get_beam_area_pixels(lightcone), get_beam_area_pixels(other)
    if own_area is not None and other_area is not None:  # both were in Jy per the same true beam
        noise = noise * (other_area / own_area).astype(np.float32)
    source = STOKES_V if other.metadata.get("stokes") == "V" else NOISE_CUBE
    if name == "other_half":
        source, noise = TWO_HALVES, (lightcone.unflagged_values() - noise) / 2
        lightcone = lightcone.replace(brightness_temp=lightcone.brightness_temp - noise)
    if not (noise := noise[..., ~lightcone.flagged]).any():
        raise EorlabError(
            f"There is no noise in {source}: every value is 0. Pass independent data splits or a noise cube."
        )
    return lightcone, noise, source


def _estimate_variance(calibrated: CalibratedModes, source: str, rounding_variance: float) -> np.ndarray:
    """Return the noise variance of each calibrated mode, or infinity. `rounding_variance` is that of the image."""
    if calibrated.noise is None:
        variance = _estimate_difference_variance(calibrated.data)
    else:
        variance = np.square(abs(calibrated.noise)).astype(np.float32)
    image_variance = variance * np.square(abs(calibrated.transfer))
    is_missing = image_variance <= MIN_NOISE_POWER_FRACTION * np.quantile(image_variance[..., ::4], 0.99)
    is_missing[0, 0] = True
    if calibrated.noise is not None:
        _check_independent_channels(np.where(is_missing, 0, calibrated.noise), source)
    peak_gain = abs(calibrated.transfer).max()
    is_missing |= find_unrecoverable_modes(
        calibrated.transfer / peak_gain, variance.mean(2, keepdims=True), rounding_variance / peak_gain**2
    )
    variance[is_missing] = np.inf
    return variance


def _estimate_difference_variance(modes: np.ndarray) -> np.ndarray:
    """Estimate the noise variance of `modes` from their highest k∥, as a product of a sky map and a smooth spectrum."""
    margin, coordinates = len(DIFFERENCE_KERNEL) // 2, np.linspace(-1, 1, modes.shape[2])
    power = np.square(abs(ndimage.convolve1d(modes, DIFFERENCE_KERNEL)[..., margin:-margin]))
    levels = power.mean(2).clip(1e-30)
    gains = np.mean(power / levels[..., None], (0, 1))
    spectrum = np.exp(np.polyval(np.polyfit(coordinates[margin:-margin], np.log(gains), 1), coordinates))
    return np.asarray(levels[..., None] * spectrum / spectrum[margin:-margin].mean(), np.float32)


def _check_independent_channels(noise_sky_modes: np.ndarray, source: str) -> None:
    products = noise_sky_modes[..., 1:] * noise_sky_modes[..., :-1].conj()
    cosines = np.cos(np.angle(products[products != 0]))
    if cosines.size and abs(cosines.mean()) > MAX_CHANNEL_CORRELATION + 4 / np.sqrt(cosines.size):
        raise EorlabError(
            f"The noise from {source} is correlated between adjacent channels (mean phase cosine "
            f"{cosines.mean():.2f}). The data must not be smoothed along frequency, and the noise must contain no "
            "signal or foreground."
        )
