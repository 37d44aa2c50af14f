"""Linear perturbation theory: the matter power spectrum, its variance in spheres, and the growth factor."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from eorlab.cosmology import Cosmology
from eorlab.errors import EorlabError

CRITICAL_DENSITY = 2.775e11  # h² M☉/Mpc³
CMB_TEMPERATURE_K = 2.7255
HELIUM_MASS_FRACTION = 0.24
CM_PER_MPC = 3.0857e24
PROTONS_PER_SOLAR_MASS = 1.1888e57


@dataclass(frozen=True)
class LinearTheory:
    """The linear perturbations of `cosmology`, which includes their amplitude and tilt."""

    cosmology: Cosmology

    def __post_init__(self) -> None:
        if not 0 < self.cosmology.omega_b <= self.cosmology.omega_m / 2:
            raise EorlabError(
                f"The simulator cannot use omega_b={self.cosmology.omega_b:g} with omega_m={self.cosmology.omega_m:g}. "
                "Give an `omega_b` above 0 and at most half of `omega_m`."
            )

    def compute_power(self, k: ArrayLike) -> Any:
        """Return the matter power at z = 0 in Mpc³, for `k` in 1/Mpc."""
        return _compute_normalisation(self)[0] * _compute_unnormalised_power(self, np.asarray(k, float))

    def compute_variance(self, mass: np.ndarray | float) -> Any:
        """Return σ² of the density at z = 0, in top hats that enclose `mass` in M☉."""
        return np.exp(_compute_normalisation(self)[1](np.log(mass)))

    def compute_variance_slope(self, mass: np.ndarray | float) -> Any:
        """Return −dσ²/d ln M at `mass` in M☉."""
        return -self.compute_variance(mass) * _compute_normalisation(self)[1](np.log(mass), 1)

    def compute_enclosed_mass(self, radius_mpc: ArrayLike) -> Any:
        """Return the mean mass in M☉ of a sphere of `radius_mpc`."""
        density = CRITICAL_DENSITY * self.cosmology.h**2 * self.cosmology.omega_m
        return 4 / 3 * np.pi * density * np.asarray(radius_mpc) ** 3

    def compute_growth_factor(self, redshift: ArrayLike) -> Any:
        """Return the growth factor D at `redshift`, with D(0) = 1, from the fit of Carroll, Press and Turner (1992)."""

        def compute_suppression(omega_m: Any) -> Any:
            return omega_m / (omega_m ** (4 / 7) - (1 - omega_m) + (1 + omega_m / 2) * (1 + (1 - omega_m) / 70))

        return (
            compute_suppression(self._compute_omega_m(redshift))
            / compute_suppression(self.cosmology.omega_m)
            / np.add(1, redshift)
        )

    def compute_growth_rate(self, redshift: ArrayLike) -> Any:
        """Return d ln D / d ln a at `redshift`."""
        return self._compute_omega_m(redshift) ** 0.55

    def compute_hubble_rate(self, redshift: ArrayLike) -> Any:
        """Return H at `redshift` in 1/s, without radiation."""
        matter = self.cosmology.omega_m * np.add(1.0, redshift) ** 3
        return 1e7 * self.cosmology.h / CM_PER_MPC * np.sqrt(matter + 1 - self.cosmology.omega_m)

    @property
    def baryon_density(self) -> float:
        """The mean comoving density of baryons in M☉/Mpc³."""
        return CRITICAL_DENSITY * self.cosmology.h**2 * self.cosmology.omega_b

    def compute_hydrogen_density(self, redshift: ArrayLike) -> Any:
        """Return the mean proper density of hydrogen nuclei at `redshift` in 1/cm³."""
        comoving = self.baryon_density * (1 - HELIUM_MASS_FRACTION) * PROTONS_PER_SOLAR_MASS / CM_PER_MPC**3
        return comoving * np.add(1.0, redshift) ** 3

    def _compute_omega_m(self, redshift: ArrayLike) -> Any:
        matter = self.cosmology.omega_m * np.add(1.0, redshift) ** 3
        return matter / (matter + 1 - self.cosmology.omega_m)


def compute_top_hat_window(x: np.ndarray) -> np.ndarray:
    """Return the Fourier transform of a spherical top hat at `x` = kR."""
    return 3 * (np.sin(x) - x * np.cos(x)) / x**3


def _compute_unnormalised_power(theory: LinearTheory, k: np.ndarray) -> np.ndarray:
    """Return k^n_s T²(k), with the transfer function of Eisenstein and Hu (1999) and no massive neutrinos."""
    cosmology, theta = theory.cosmology, CMB_TEMPERATURE_K / 2.7
    matter, baryons = cosmology.omega_m * cosmology.h**2, cosmology.omega_b * cosmology.h**2
    baryon_fraction = baryons / matter
    z_equality = 2.5e4 * matter / theta**4
    z_drag = 1291 * matter**0.251 / (1 + 0.659 * matter**0.828)
    z_drag *= 1 + 0.313 * matter**-0.419 * (1 + 0.607 * matter**0.674) * baryons ** (0.238 * matter**0.223)
    sound_horizon = 44.5 * np.log(9.83 / matter) / np.sqrt(1 + 10 * baryons**0.75)
    growth_suppression_index, y_drag = (5 - np.sqrt(25 - 24 * baryon_fraction)) / 4, 1 + z_equality / (1 + z_drag)
    suppression = (
        (1 - baryon_fraction)
        * (1 - 0.4 * growth_suppression_index)
        * (1 - 0.553 * baryon_fraction + 0.126 * baryon_fraction**3)
        * y_drag**-growth_suppression_index
    )
    root = np.sqrt(
        suppression * (1 + growth_suppression_index / 2 * (1 + 1 / (7 * (3 - 4 * growth_suppression_index))) / y_drag)
    )
    q = k * theta**2 / (matter * (root + (1 - root) / (1 + (0.43 * k * sound_horizon) ** 4)))
    logarithm = np.log(np.e + 1.84 * root * q / (1 - 0.949 * baryon_fraction))
    return k**cosmology.n_s * (logarithm / (logarithm + (14.4 + 325 / (1 + 60.5 * q**1.11)) * q**2)) ** 2


@lru_cache(maxsize=32)
def _compute_normalisation(theory: LinearTheory) -> tuple[float, Any]:
    """Return the factor that normalises the power to σ₈, and a spline of ln σ² against ln M."""
    from scipy.interpolate import CubicSpline

    radii, x = np.geomspace(1e-3, 2e3, 80), np.geomspace(1e-6, 200, 2000)
    k = x / radii[:, None]
    variances = np.trapezoid(
        k**3 * _compute_unnormalised_power(theory, k) * compute_top_hat_window(x) ** 2, np.log(x)
    ) / (2 * np.pi**2)
    log_masses, log_variances = np.log(theory.compute_enclosed_mass(radii)), np.log(variances)
    log_mass_8 = np.log(theory.compute_enclosed_mass(8 / theory.cosmology.h))
    factor = theory.cosmology.sigma_8**2 / np.exp(CubicSpline(log_masses, log_variances)(log_mass_8))
    return float(factor), CubicSpline(log_masses, log_variances + np.log(factor))
