"""Read a `Cosmology` from eorlab's records and from 21cmFAST's parameters."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from eorlab.cosmology import Cosmology

# The simulator's default. Before `Cosmology` had sigma_8 and n_s, only the simulator wrote these densities.
PLANCK_2013 = Cosmology(0.6704, 0.3183, 0.04902, sigma_8=0.8347, n_s=0.9619)
# The primordial amplitude A_s, at k = 0.05 /Mpc, of the default `Cosmology`.
PLANCK_2018_AMPLITUDE = 2.105e-9
_21CMFAST_NAMES = {"hlittle": "h", "OMm": "omega_m", "OMb": "omega_b", "SIGMA_8": "sigma_8", "POWER_INDEX": "n_s"}


def read_cosmology_record(record: Mapping[str, Any], metadata: Mapping[str, Any] | None = None) -> Cosmology:
    """Build a `Cosmology` from its stored fields.

    Records of eorlab 0.3.1 and earlier have no `sigma_8` or `n_s`. These are then taken from the `metadata` of the
    lightcone, which name the code that made it, or else from the Planck release with the record's densities.
    """
    cosmology = Cosmology(**record)
    if "sigma_8" in record:
        return cosmology
    simulation, parameters = (_get_mapping(metadata or {}, key) for key in ("simulation", "made_with"))
    if "model" in simulation:
        # `simulate` recorded both values. A `Universe` built from a lightcone recorded neither, and used Planck 2018's.
        return replace(cosmology, **{name: simulation[name] for name in ("sigma_8", "n_s") if name in simulation})
    if (original := read_21cmfast_cosmology(parameters)) is not None:
        return replace(cosmology, sigma_8=original.sigma_8, n_s=original.n_s)
    candidate = replace(cosmology, sigma_8=PLANCK_2013.sigma_8, n_s=PLANCK_2013.n_s)
    return candidate if candidate == PLANCK_2013 else cosmology


def read_21cmfast_cosmology(parameters: Mapping[str, Any], tables: Mapping[str, Any] | None = None) -> Cosmology | None:
    """Build a `Cosmology` from 21cmFAST's `cosmo_params` and version 4's `cosmo_tables`, or None without densities.

    An unset SIGMA_8 or POWER_INDEX has 21cmFAST's default, which is Planck 2018's.
    """
    values = {
        name: float(parameters[key]) for key, name in _21CMFAST_NAMES.items() if isinstance(parameters.get(key), Real)
    }
    if not {"h", "omega_m", "omega_b"} <= values.keys():
        return None
    cosmology = Cosmology(assumed=False, **values)
    if "sigma_8" in values:
        return cosmology
    amplitude = parameters.get("A_s")
    if tables and "ps_norm" in tables:
        if tables.get("USE_SIGMA_8", True):
            return replace(cosmology, sigma_8=float(tables["ps_norm"]))
        amplitude = tables["ps_norm"]
    if isinstance(amplitude, Real):
        return replace(cosmology, sigma_8=estimate_sigma_8(cosmology, float(amplitude)))
    return cosmology


def estimate_sigma_8(cosmology: Cosmology, amplitude: float) -> float:
    """Convert the primordial `amplitude` A_s to σ₈, by power laws in the densities normalised to Planck 2018."""

    def compute_scaling(model: Cosmology) -> float:
        densities = (model.omega_b * model.h**2) ** -0.333 * (model.omega_m * model.h**2) ** 0.563
        return float(densities * (3.123 * model.h) ** (model.n_s / 2 - 0.5) * model.h**0.693 * model.omega_m**0.236)

    reference = Cosmology()
    scaling = compute_scaling(cosmology) / compute_scaling(reference)
    return float(reference.sigma_8 * scaling * (amplitude / PLANCK_2018_AMPLITUDE) ** 0.5)


def _get_mapping(metadata: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = metadata.get(key)
    return value if isinstance(value, Mapping) else {}
