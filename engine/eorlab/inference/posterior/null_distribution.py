"""The distribution of the minimum χ² under the null hypothesis that the model is correct."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # loads its slow stats module on first use
from scipy import optimize, special

# Upper bound on `tail`, equivalent to two denominator degrees of freedom.
MAX_TAIL = 0.5

type Numbers = float | np.ndarray


@dataclass(frozen=True)
class ChiSquareNullDistribution:
    """χ² as `scale` times Hotelling's T², with `tail` added to the inverse of the denominator's degrees of freedom."""

    scale: float = 1.0
    tail: float = 0.0

    def compute_p_value(self, chi2: Numbers, degrees_of_freedom: Numbers, mock_count: Numbers) -> np.ndarray:
        f_statistic, denominator_dof = self.to_f_statistic(chi2, degrees_of_freedom, mock_count)
        return np.asarray(special.fdtrc(degrees_of_freedom, denominator_dof, f_statistic))

    @classmethod
    def fit(cls, chi2: np.ndarray, degrees_of_freedom: np.ndarray, mock_count: np.ndarray) -> Self:
        """Fit `scale` and `tail` to the samples `chi2` by maximum likelihood."""

        def compute_cost(parameters: np.ndarray) -> float:
            f_statistic, denominator_dof = cls(np.exp(parameters[0]), parameters[1]).to_f_statistic(
                chi2.clip(1e-6), degrees_of_freedom, mock_count
            )
            return float(parameters[0] - scipy.stats.f.logpdf(f_statistic, degrees_of_freedom, denominator_dof).mean())

        optimum = optimize.minimize(compute_cost, [0.0, 0.02], bounds=[(-5, 5), (0, MAX_TAIL)]).x
        return cls(float(np.exp(optimum[0])), float(optimum[1]))

    def to_f_statistic(
        self, chi2: Numbers, degrees_of_freedom: Numbers, mock_count: Numbers
    ) -> tuple[Numbers, Numbers]:
        denominator_dof = mock_count - degrees_of_freedom
        return chi2 * denominator_dof / (degrees_of_freedom * (mock_count - 1) * self.scale), 1 / (
            1 / denominator_dof + self.tail
        )
