"""The simulator's parameters as controls."""

import param

from eorlab.settings import Settings
from eorlab.simulation.settings import PARAMETERS, SimulationSettings


def _create_bounded_parameter(name: str) -> param.Number:
    field = SimulationSettings.param[name]
    return param.Number(field.default, bounds=field.softbounds, label=field.label, doc=field.doc)


class ModelParameters(Settings):
    """Mixin that adds the simulator's parameters to a tab, bounded by their prior ranges."""

    m_min, n_ion, r_mfp = map(_create_bounded_parameter, PARAMETERS)
