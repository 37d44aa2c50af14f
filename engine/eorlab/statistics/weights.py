"""Inverse-variance weights for the modes of a noisy lightcone."""

import numpy as np

# A mode's variance is (noise + signal)². Estimating the signal from the data would bias the result, so this fixed Δ²
# in mK² is used. Its value affects the size of the errors, which are computed, but not the mean.
FIDUCIAL_DELTA2 = 10.0


def compute_inverse_variance_weights(noise_power: np.ndarray, k: np.ndarray) -> np.ndarray:
    """Return weights ∝ 1 / (noise + signal)² for modes of similar `k` in 1/Mpc, with `noise_power` in mK² Mpc³.

    A noise-free mode has weight 1.

    Examples
    --------
    >>> from eorlab.statistics.weights import compute_inverse_variance_weights
    >>> compute_inverse_variance_weights(np.array([0, 20 * np.pi**2]), np.array(1.0)).round(6).tolist()
    [1.0, 0.25]
    """
    return (1 + noise_power * k**3 / (2 * np.pi**2 * FIDUCIAL_DELTA2)) ** -2.0
