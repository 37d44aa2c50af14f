"""Settings for the spectra derived from the MAPS."""

import param

from eorlab.settings import Settings

ESTIMATORS = ("direct", "least-squares")


class SpectrumSettings(Settings):
    """Options of `signal_spectra` and `Spectra.of`.

    Parameters
    ----------
    bins
        The number of logarithmic bins in k.
    redshift_bins
        By default, one for each 35 Mpc.
    published
        Use 10 bins from 0.03 to 5.47 /Mpc, at 32 redshifts.
    estimator
        "direct" or "least-squares", for the ePS.
    wedge_deg, wedge_buffer_h_mpc
        Exclude the `Wedge` with this angle and buffer. By default, no modes are excluded.

    Examples
    --------
    >>> eorlab.SpectrumSettings(bins=6, wedge_deg=90).bins
    6
    """

    bins = param.Integer(10, bounds=(1, 40), label="Bins in k", doc="Number of logarithmic bins in k.")
    redshift_bins = param.Integer(None, bounds=(1, 512), doc="Number of redshift bins. By default, one per 35 Mpc.")
    published = param.Boolean(
        False, label="Published bins", doc="Use the published bins: 10 from 0.03 to 5.47 /Mpc, at 32 redshifts."
    )
    estimator = param.Selector(
        objects=list(ESTIMATORS), doc="The ePS by cosine transform, or by weighted least squares."
    )
    wedge_deg = param.Number(
        None, bounds=(0, 90), doc="Leave out the foreground wedge, to this angle from the zenith; 90 is the horizon."
    )
    wedge_buffer_h_mpc = param.Number(0.1, bounds=(0, None), doc="Margin left out above the wedge, in h/Mpc.")
