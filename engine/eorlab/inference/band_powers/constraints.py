"""Constraints on the history from other probes: the Thomson optical depth, and the neutral fraction at a redshift."""

import re
from typing import NamedTuple

import numpy as np
from scipy import integrate

from eorlab.cosmology import Cosmology
from eorlab.errors import EorlabError
from eorlab.inference.band_powers.model import REDSHIFT_RANGE, compute_interpolation_weights
from eorlab.simulation.linear_theory import HELIUM_MASS_FRACTION

HISTORY_REDSHIFTS = np.geomspace(*REDSHIFT_RANGE, 12)
# Outside the emulator's range, the ionised fraction falls linearly from 1 and to 0 at these redshifts.
IONISED_REDSHIFT = 5.0
NEUTRAL_REDSHIFT = 20.0
HELIUM_REIONISATION_REDSHIFT = 3.5
# 3 c σ_T H0 / (8 π G m_H), for h = 1.
OPTICAL_DEPTH_SCALE = 0.0691
_NUMBER = r"(\d+\.?\d*|\.\d+)"
_CONSTRAINT = re.compile(rf"(?:tau|τ|x_?hi\((?:z=)?{_NUMBER}\))([=<>]){_NUMBER}(?:\+-|\+/-|±){_NUMBER}")


class Constraint(NamedTuple):
    """A Gaussian likelihood of the optical depth, or of x_HI at `redshift`. It is one-sided unless `relation` is =."""

    redshift: float | None
    relation: str
    value: float
    error: float

    def compute_residuals(self, predicted: np.ndarray) -> np.ndarray:
        residuals = (predicted - self.value) / self.error
        return residuals.clip(0 if self.relation == "<" else None, 0 if self.relation == ">" else None)


def parse_constraints(text: str) -> list[Constraint]:
    """Parse constraints separated by semicolons, such as "tau = 0.054 +- 0.007; x_HI(5.9) < 0.06 +- 0.05"."""
    constraints = []
    for part in filter(str.strip, text.split(";")):
        match = _CONSTRAINT.fullmatch("".join(part.lower().split()))
        if not match or float(match[3]) > 1 or not float(match[4]):
            raise EorlabError(
                f"Cannot parse the constraint {part.strip()!r}. Write it as 'tau = 0.054 +- 0.007' or "
                "'x_HI(5.9) < 0.06 +- 0.05', with a value of at most 1 and a positive error."
            )
        redshift = float(match[1]) if match[1] else None
        if redshift is not None and not REDSHIFT_RANGE[0] <= redshift <= REDSHIFT_RANGE[1]:
            raise EorlabError(
                f"The constraint {part.strip()!r} is outside z = {REDSHIFT_RANGE[0]:g} to {REDSHIFT_RANGE[1]:g}, "
                "which the emulator covers. Remove it."
            )
        constraints.append(Constraint(redshift, match[2], float(match[3]), float(match[4])))
    return constraints


def compute_optical_depth(neutral_fraction: np.ndarray) -> np.ndarray:
    """Return the Thomson optical depth for each row of `neutral_fraction`, which is at `HISTORY_REDSHIFTS`.

    Helium is singly ionised with hydrogen, and doubly below `HELIUM_REIONISATION_REDSHIFT`.
    """
    cosmology, redshifts = Cosmology(), np.linspace(0, NEUTRAL_REDSHIFT, 401)
    hydrogen, helium = 1 - HELIUM_MASS_FRACTION, HELIUM_MASS_FRACTION / 4
    electrons = hydrogen + helium * (1 + (redshifts < HELIUM_REIONISATION_REDSHIFT))
    expansion_rate = np.sqrt(cosmology.omega_m * (1 + redshifts) ** 3 + 1 - cosmology.omega_m)
    integrand = (
        OPTICAL_DEPTH_SCALE * cosmology.h * cosmology.omega_b * electrons * (1 + redshifts) ** 2 / expansion_rate
    )
    basis = compute_interpolation_weights(redshifts, np.r_[IONISED_REDSHIFT, HISTORY_REDSHIFTS, NEUTRAL_REDSHIFT])
    weights = integrate.trapezoid(integrand[:, None] * basis, redshifts, axis=0)
    return np.asarray(weights[0] + (1 - neutral_fraction) @ weights[1:-1])
