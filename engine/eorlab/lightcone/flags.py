"""Detect the channels of a cube that contain no data."""

import numpy as np

# The number of unflagged channels on each side of an empty run that are used to measure the rate of change.
NEIGHBOUR_CHANNEL_COUNT = 8
# Structure has vanished if at most this fraction of a channel's cells, or of the neighbouring variance, remains.
MAX_RESIDUAL_FRACTION = 0.03
# The neutral fraction may reach zero in a step of up to this multiple of the largest neighbouring step.
MAX_STEP_RATIO = 2.0


def find_flagged_channels(cube: np.ndarray, neutral_fraction: np.ndarray | None = None) -> np.ndarray:
    """Return a mask of the all-NaN or empty channels of `cube`, which has axes (x, y, line of sight).

    An empty channel is constant across the sky. So is a fully ionised one, but there the structure decays over the
    adjacent channels, whereas at a flag it ends abruptly. An empty channel is not flagged where the true
    `neutral_fraction`, if given, is close to 0.

    Examples
    --------
    >>> from eorlab.lightcone.flags import find_flagged_channels
    >>> cube = np.random.default_rng(0).normal(size=(8, 8, 5))
    >>> cube[..., 1], cube[..., 3] = np.nan, 0
    >>> find_flagged_channels(cube).tolist()
    [False, True, False, True, False]
    """
    is_nan, is_empty = np.zeros((2, cube.shape[2]), bool)
    # Testing one row excludes nearly every channel, which avoids a pass over the cube.
    candidates = np.flatnonzero(np.isnan(cube[0]).all(0) | (cube[0] == cube[0, 0]).all(0))
    planes = cube[..., candidates]
    is_nan[candidates], is_empty[candidates] = np.isnan(planes).all((0, 1)), (planes == planes[0, 0]).all((0, 1))
    unflagged = np.flatnonzero(~(is_nan | is_empty))
    if len(unflagged) < 2:  # a test pattern, such as one bright plane
        return is_nan
    if neutral_fraction is not None:
        is_empty &= neutral_fraction > MAX_RESIDUAL_FRACTION
    for run in find_runs(is_empty):
        sides = (
            unflagged[unflagged < run[0]][::-1][:NEIGHBOUR_CHANNEL_COUNT],
            unflagged[unflagged > run[-1]][:NEIGHBOUR_CHANNEL_COUNT],
        )
        is_empty[run] = not all(
            _has_vanishing_structure(cube[..., side], cube[0, 0, run[0]]) for side in sides if side.size
        )
    return is_nan | is_empty


def find_runs(mask: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each run of consecutive True values in `mask`.

    Examples
    --------
    >>> from eorlab.lightcone.flags import find_runs
    >>> find_runs(np.array([True, True, False, True]))
    [array([0, 1]), array([3])]
    """
    channels = np.flatnonzero(mask)
    return np.split(channels, np.flatnonzero(np.diff(channels) > 1) + 1) if channels.size else []


def _has_vanishing_structure(planes: np.ndarray, value: float) -> bool:
    """Return whether the structure in `planes` decays towards the first plane, which adjoins one equal to `value`."""
    planes = planes.reshape(-1, planes.shape[2]).T
    if len(np.unique(planes)) == 2:  # a binary ionisation map, whose bubble edges may be planar
        return True
    # If channel means were subtracted, ionised cells differ from `value`, but they are the majority in such planes.
    ionised_values = value if (planes[0] == value).any() else np.quantile(planes, 0.5, 1, method="lower", keepdims=True)
    neutral_fractions, variance = (planes != ionised_values).mean(1), planes.var(1, float)
    max_step = abs(np.diff(neutral_fractions)).max(initial=0)
    # On a small sky, a single row of cells exceeds MAX_RESIDUAL_FRACTION.
    threshold = max(MAX_RESIDUAL_FRACTION, planes.shape[1] ** -0.5, MAX_STEP_RATIO * max_step)
    return bool(neutral_fractions[0] <= threshold or variance[0] <= MAX_RESIDUAL_FRACTION * variance.max())
