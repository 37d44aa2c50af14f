"""Linear compression of the network inputs, for training sets with too few mocks per input.

Principal components alone are insufficient: a summary with many noisy features dominates one with few informative ones.
"""

import numpy as np

# Retained in addition to the regressions, for information that is nonlinear in the inputs.
PRINCIPAL_COMPONENTS = 2
RIDGE_PENALTIES = np.logspace(-2, 3, 11)


def fit_linear_compression(inputs: np.ndarray, targets: np.ndarray, validation_mask: np.ndarray) -> np.ndarray:
    """Fit one linear compression per ensemble member: two principal components and one ridge regression per target.

    The leading principal components must come last in `inputs`. Rows in `validation_mask[member]` are excluded from
    that member's fit. Returns shape (member, input, 2 + target_count).
    """
    rows, principal = inputs.mean(1), np.eye(inputs.shape[2])[:, -PRINCIPAL_COMPONENTS:]
    return np.array(
        [np.hstack([principal, _fit_ridge_regressions(rows[~mask], targets[~mask])]) for mask in validation_mask],
        np.float32,
    )


def _fit_ridge_regressions(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Regress `targets` on `rows` with leave-one-out optimal penalties, scaled to outputs of unit variance."""
    rows, targets = rows - rows.mean(0), targets - targets.mean(0)
    left, singular_values, right = np.linalg.svd(rows, full_matrices=False)
    projected_targets, gains = left.T @ targets, singular_values / (singular_values**2 + RIDGE_PENALTIES[:, None])
    leverages = (gains * singular_values) @ (left**2).T + 1 / len(rows)
    residuals = (targets - left @ ((gains * singular_values)[..., None] * projected_targets)) / (1 - leverages)[
        ..., None
    ]
    weights = right.T @ (gains[np.square(residuals).sum(1).argmin(0)].T * projected_targets)
    return np.asarray(weights / ((rows @ weights).std(0) + 1e-6))
