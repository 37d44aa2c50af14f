"""A mock dirty image with its ancillary cubes, as an imager would write them."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import fft

from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.telescope.coverage import count_baselines
from eorlab.telescope.foregrounds import STATION_DIAMETER_M, sample_foreground_modes
from eorlab.telescope.noise import validate_seed
from eorlab.telescope.observation import check_observable
from eorlab.telescope.operator import ObservationOperator
from eorlab.telescope.primary_beam import compute_airy_beam
from eorlab.telescope.settings import ImagingSettings, ObserveSettings

# Separates the seed of the noise cube from that of the image.
NOISE_CUBE_SEED_OFFSET = 2**61


def observe_image(
    cone: Lightcone,
    settings: ObserveSettings | None = None,
    seed: int = 0,
    *,
    foregrounds: bool = False,
    **changes: Any,
) -> tuple[Lightcone, dict[str, Lightcone]]:
    """Simulate a dirty image of a lightcone, with a primary beam, uv weights and edges, and its ancillary cubes.

    Parameters
    ----------
    cone, settings, seed, foregrounds
        As for `observe`.
    **changes
        Any fields of `ObserveSettings`; ``weighting``, which is "natural", "briggs" or "uniform";
        ``station_diameter_m``, which sets the primary beam; and ``image_pixels``, the side of the central cut-out.

    Returns
    -------
    image : Lightcone
        In mK, with no observation record.
    cubes : dict of Lightcone
        Its ``noise``, ``psf`` and ``primary_beam``, as keyword arguments of `recover` and `infer`.

    Examples
    --------
    >>> from eorlab.telescope.imaging import observe_image
    >>> image, cubes = observe_image(eorlab.simulate(cells=32), weighting="briggs", image_pixels=24)
    >>> image.shape[:2], list(cubes)
    ((24, 24), ['noise', 'psf', 'primary_beam'])
    """
    imaging = ImagingSettings(**{name: changes.pop(name) for name in ImagingSettings.get_fields() if name in changes})
    settings = (settings or ObserveSettings()).replace(**changes)
    check_observable(cone, settings)
    if settings.wedge_deg is not None or settings.resolution_mhz:
        raise EorlabError("A dirty image has no wedge cut or channel smoothing. Omit `wedge_deg` and `resolution_mhz`.")
    if (size := imaging.image_pixels or 0) > min(cone.shape[:2]):
        raise EorlabError(f"image_pixels={size} exceeds the {min(cone.shape[:2])} cells of {cone.name}. Reduce it.")
    metadata = {key: value for key, value in cone.metadata.items() if key not in ("sky", "loaded_with")}
    cone, operator = cone.replace(metadata=metadata, notes=()), ObservationOperator.from_settings(cone, settings)
    transfer = _compute_uv_weights(
        count_baselines(cone, settings) * (operator.noise_variance < np.inf), imaging.weighting
    )
    transfer *= 1 if operator.transfer is None else operator.transfer
    transfer /= transfer.max((0, 1))
    rows, columns = (
        slice(side // 2 - size // 2, side // 2 - size // 2 + size) if size else slice(None) for side in cone.shape[:2]
    )
    diameter_m = STATION_DIAMETER_M if imaging.station_diameter_m is None else imaging.station_diameter_m
    beam = compute_airy_beam(cone, diameter_m)
    operator = replace(operator, primary_beam=beam, transfer=transfer, crop=(rows, columns))
    modes = operator.compute_apparent_modes(cone.unflagged_values())
    if foregrounds:
        modes += operator.compute_apparent_modes(
            fft.irfft2(sample_foreground_modes(cone, validate_seed(seed)), cone.shape[:2], (0, 1), "ortho")
        )

    def to_lightcone(cube: np.ndarray, **details: Any) -> Lightcone:
        return cone.replace(brightness_temp=np.where(cone.flagged, np.nan, cube), **details)

    cubes = {
        "noise": operator.compute_image(np.zeros_like(modes), validate_seed(seed) + NOISE_CUBE_SEED_OFFSET),
        "psf": fft.fftshift(fft.irfft2(transfer, cone.shape[:2], (0, 1)), (0, 1)),
        "primary_beam": beam[rows, columns],
    }
    image = to_lightcone(operator.compute_image(modes, seed))
    return image, {name: to_lightcone(cube, name=f"{cone.name}, {name}", metadata={}) for name, cube in cubes.items()}


def _compute_uv_weights(counts: np.ndarray, weighting: str | None) -> np.ndarray:
    """Return the summed weight in each uv cell and channel, for `counts` of baselines. Briggs's robustness is 0."""
    if weighting == "uniform":
        return (counts > 0).astype(np.float32)
    if weighting == "briggs":
        return np.asarray(counts / (1 + 25 * counts * counts.sum((0, 1)) / np.square(counts).sum((0, 1))))
    return counts
