"""The likelihood of a table of band powers: Gaussian for detections, and that of HERA for upper limits."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from scipy import linalg, special

from eorlab.inference.band_powers.constraints import HISTORY_REDSHIFTS, Constraint, compute_optical_depth
from eorlab.inference.band_powers.geometry import TableGeometry
from eorlab.inference.band_powers.model import emulate_state
from eorlab.inference.prior import Prior
from eorlab.statistics.power import LIMIT_SIGMAS

# The fractional error of the simulator and the emulator, chosen for coverage on 21cmFAST's lightcones: one
# part is common to all k, and one varies over K_CORRELATION_LENGTH in ln k and grows beyond RESOLUTION_K.
AMPLITUDE_ERROR = 0.07
SHAPE_ERROR = 0.07
K_CORRELATION_LENGTH = 0.7
RESOLUTION_K = 0.5  # 1/Mpc
QUADRUPOLE_ERROR = 0.15
REDSHIFT_CORRELATION_LENGTH = 2.0
# The factor on those errors when the spin temperature is modelled too.
HEATING_ERROR_FACTOR = 2.0
# The sample variance of the amplitude, beyond that of Gaussian modes, in a volume of REFERENCE_VOLUME_MPC3.
NON_GAUSSIAN_ERROR = 0.04
REFERENCE_VOLUME_MPC3 = 200.0**3


class TableLikelihood:
    """A `LogDensity` for the bins `is_fitted` of `band_powers` and for `constraints`.

    Sample variance and the model's error are fractions of the power, which `set_reference_power` fixes.
    `variance_scale` multiplies the covariance. `constraint_count` counts the detections and the constraints, and
    `redshift_count` the evaluations of the emulator for each sample.
    """

    def __init__(
        self,
        band_powers: xr.Dataset,
        is_fitted: np.ndarray,
        prior: Prior,
        constraints: Sequence[Constraint],
        *,
        assume_heated: bool,
        sky_area_deg2: float,
    ) -> None:
        self.prior, self.parameters, self.failures = prior, int(prior.free.sum()), 0
        self.geometry, self._constraints, self._assume_heated = TableGeometry(band_powers), constraints, assume_heated
        self._power, self._error = band_powers.power.values, band_powers.power_error.values
        self._is_limit = is_fitted & band_powers.is_upper_limit.values
        self.is_detection = is_fitted & ~self._is_limit
        covariance = band_powers.covariance.values if "covariance" in band_powers else np.diag(self._error**2)
        detections = np.ix_(self.is_detection, self.is_detection)
        modes, volumes = self.geometry.compute_mode_counts(sky_area_deg2)
        error_factor = 1 if assume_heated else HEATING_ERROR_FACTOR
        fractional = error_factor**2 * _build_model_covariance(band_powers, self.geometry, volumes) + np.diag(2 / modes)
        self._data_covariance, self._fractional_covariance = covariance[detections], fractional[detections]
        self.constraint_count, self.variance_scale = int(self.is_detection.sum()) + len(constraints), 1.0
        constraint_redshifts = (len(HISTORY_REDSHIFTS) if item.redshift is None else 1 for item in constraints)
        self.redshift_count = len(self.geometry.redshift_nodes) + sum(constraint_redshifts)
        # The errors of `eorlab stats` are those of the noise alone, without its product with the signal.
        self._cross_error = (self._error * np.sqrt(8 / modes) * band_powers.attrs.get("is_noise_weighted", 0))[
            self.is_detection
        ]
        limits = self._power + LIMIT_SIGMAS * self._error
        self._limit_error = np.sqrt(self._error**2 + fractional.diagonal() * limits.clip(0) ** 2)[self._is_limit]
        self.set_reference_power(abs(self._power) + self._error)

    def set_reference_power(self, power: np.ndarray) -> None:
        """Scale the fractional errors by `power`, an estimate of the signal in each bin."""
        # Data far above every model would otherwise give a χ² so large that sampling takes minutes to reject them.
        reference = np.maximum(power, (self._power - 5 * self._error) / 5)[self.is_detection]
        covariance = self._data_covariance + np.outer(reference, reference) * self._fractional_covariance
        covariance += np.diag(self._cross_error * abs(reference))
        system = np.column_stack([self.geometry.design_matrix[self.is_detection], self._power[self.is_detection]])
        # The triangular factor gives the same χ² with at most one row for each of the emulator's outputs.
        whitened = linalg.solve_triangular(linalg.cholesky(covariance, lower=True), system, lower=True)
        self._system = np.linalg.qr(whitened, "r")

    def __call__(self, unit_coordinates: np.ndarray) -> np.ndarray:
        is_inside = (abs(unit_coordinates - 0.5) <= 0.5).all(1)
        residuals, excesses = self.compute_residuals(self.prior.from_unit_cube(unit_coordinates[is_inside]))
        log_probability = np.full(len(unit_coordinates), -np.inf)
        # Integrating over a uniform non-negative systematic gives the normal distribution function.
        log_probability[is_inside] = special.log_ndtr(-excesses).sum(1) - (residuals**2).sum(1) / 2
        return log_probability

    def compute_residuals(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each row of `values`, the whitened residuals and the model's excess over each limit, in σ."""
        multipoles = self._emulate_multipoles(values)
        residuals = [(multipoles @ self._system[:, :-1].T - self._system[:, -1]) / self.variance_scale**0.5]
        for constraint in self._constraints:
            redshifts = HISTORY_REDSHIFTS if constraint.redshift is None else np.array([constraint.redshift])
            history = emulate_state(values, redshifts, self._assume_heated).neutral_fraction
            predicted = compute_optical_depth(history)[:, None] if constraint.redshift is None else history
            residuals.append(constraint.compute_residuals(predicted))
        limited_power = multipoles @ self.geometry.design_matrix[self._is_limit].T
        return np.hstack(residuals), (limited_power - self._power[self._is_limit]) / self._limit_error

    def predict_power(self, values: np.ndarray) -> np.ndarray:
        """Return the expected power in mK² Mpc³, over (row of `values`, bin)."""
        return np.asarray(self._emulate_multipoles(values) @ self.geometry.design_matrix.T)

    def _emulate_multipoles(self, values: np.ndarray) -> np.ndarray:
        multipoles = emulate_state(values, self.geometry.redshift_nodes, self._assume_heated).multipoles
        return multipoles.reshape(len(values), self.geometry.design_matrix.shape[1]).astype(float)


def _build_model_covariance(band_powers: xr.Dataset, geometry: TableGeometry, volumes: np.ndarray) -> np.ndarray:
    """Return the fractional covariance from the model's error, and from non-Gaussian variance in `volumes` Mpc³."""
    k, redshifts = band_powers.k.values, band_powers.redshift.values
    shape_error = SHAPE_ERROR * np.sqrt(1 + (k / RESOLUTION_K) ** 4)
    k_correlation = _compute_correlation(np.log(k), K_CORRELATION_LENGTH)
    varying = np.outer(shape_error, shape_error) + QUADRUPOLE_ERROR**2 * np.outer(geometry.legendre, geometry.legendre)
    model = (AMPLITUDE_ERROR**2 + varying * k_correlation) * _compute_correlation(
        redshifts, REDSHIFT_CORRELATION_LENGTH
    )
    amplitude = NON_GAUSSIAN_ERROR * np.sqrt(REFERENCE_VOLUME_MPC3 / volumes)
    is_same_band = geometry.band_indices[:, None] == geometry.band_indices
    return np.asarray(model + np.outer(amplitude, amplitude) * k_correlation * is_same_band)


def _compute_correlation(coordinates: np.ndarray, length: float) -> np.ndarray:
    """Return the Matérn 3/2 correlation between `coordinates`."""
    distances = np.sqrt(3) * abs(coordinates[:, None] - coordinates) / length
    return np.asarray((1 + distances) * np.exp(-distances))
