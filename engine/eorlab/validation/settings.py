"""Settings for the validation of an ensemble."""

import param

from eorlab.settings import Settings


class ValidationSettings(Settings):
    """Options for measuring realisations and their target.

    Parameters
    ----------
    twins : int
        The number of Gaussian fields with the target's spectrum to compare with.
    seed : int
        The random seed of the Gaussian twins.
    bins_per_decade : int
        Bins of the power spectra in each decade of k. There are edges at 0.1 and 1 h/Mpc.
    thresholds : int
        The number of Minkowski thresholds, uniform between the target's 0.1% and 99.9% quantiles.
    ionised_mk : float, optional
        Count as ionised every cell within this many mK of the ionised level. By default, only those of sharp bubbles.
    covariance : str
        The statistics whose covariance is computed, joined by "+".

    Examples
    --------
    >>> eorlab.ValidationSettings(twins=0).bins_per_decade
    8
    """

    twins = param.Integer(10, bounds=(0, 1000), doc="Gaussian fields with the target's spectrum to compare with.")
    seed = param.Integer(0, bounds=(0, None), doc="Seed of the Gaussian twins.")
    bins_per_decade = param.Integer(8, bounds=(2, 40), doc="Bins of the power spectra in each decade of k.")
    thresholds = param.Integer(41, bounds=(2, 255), doc="Thresholds of the Minkowski functionals.")
    ionised_mk = param.Number(
        None,
        bounds=(0, None),
        doc="Count cells within this many mK of the ionised level. By default, only the cells of sharp bubbles.",
    )
    covariance = param.String("power_3d", doc="The statistics whose covariance is saved, joined by +, as power_3d+m2.")
