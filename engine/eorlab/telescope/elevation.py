"""The elevation of the field along its track, and the resulting loss of collecting area."""

import numpy as np

from eorlab.telescope.layout import load_stations
from eorlab.telescope.settings import ObserveSettings

# A quoted sensitivity applies to a field that transits the zenith and is tracked for at most this many hours a day.
REFERENCE_TRACK_HOURS = 6.0
TRACK_SAMPLE_COUNT = 256


def compute_track_efficiency(settings: ObserveSettings) -> float:
    """Return the factor in (0, 1] by which the projection of the stations reduces the effective integration time.

    An aperture array's area is proportional to cos(zenith angle), so an optimally weighted time sample has a weight of
    cos². The factor is the mean weight along the track of `settings`, over that along the reference track.
    """
    latitude_deg = load_stations(settings)[1]
    actual = compute_zenith_cosines(latitude_deg, settings.declination_deg, settings.hours_per_day)
    reference = compute_zenith_cosines(latitude_deg, latitude_deg, min(settings.hours_per_day, REFERENCE_TRACK_HOURS))
    return min(1.0, float(np.mean(actual**2) / np.mean(reference**2)))


def compute_zenith_cosines(latitude_deg: float, declination_deg: float, track_hours: float) -> np.ndarray:
    """Return cos(zenith angle) at evenly spaced times from transit to the end of a track that is centred on transit."""
    latitude, declination = np.radians([latitude_deg, declination_deg])
    hour_angles = np.radians(np.linspace(0, 7.5 * track_hours, TRACK_SAMPLE_COUNT))
    return np.sin(latitude) * np.sin(declination) + np.cos(latitude) * np.cos(declination) * np.cos(hour_angles)


def from_unprojected(settings: ObserveSettings) -> ObserveSettings:
    """Return the settings whose noise equals that of `settings` in a stored file that ignored the projection."""
    efficiency = compute_track_efficiency(settings)
    return settings if efficiency == 1 else settings.replace(hours=settings.hours / efficiency)
