"""The channels of a large lightcone that a tab analyses first, to show a result within seconds."""

from eorlab.lightcone import Lightcone

PREVIEW_CELL_COUNT = 3e6
MIN_PREVIEW_CHANNELS = 48
# A larger preview would delay the full result by more than it gains.
MAX_PREVIEW_FRACTION = 1 / 3


def select_preview_channels(lightcone: Lightcone, channel: int) -> slice | None:
    """Return unflagged channels around `channel`, or None if `lightcone` needs no preview or has flags there."""
    nx, ny, channel_count = lightcone.shape
    count = max(MIN_PREVIEW_CHANNELS, int(PREVIEW_CELL_COUNT / (nx * ny)))
    start = max(0, min(channel - count // 2, channel_count - count))
    channels = slice(start, start + count)
    return None if count > MAX_PREVIEW_FRACTION * channel_count or lightcone.flagged[channels].any() else channels


def describe_preview(min_redshift: float, max_redshift: float) -> str:
    return f"z = {min_redshift:.2f} to {max_redshift:.2f} only, until the whole lightcone is ready"
