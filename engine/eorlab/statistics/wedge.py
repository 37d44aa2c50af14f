"""The region of the (k⊥, k∥) plane that smooth foregrounds contaminate."""

from typing import Self

import numpy as np
import param
from numpy.typing import ArrayLike

from eorlab.cosmology import LIGHT_SPEED_KM_S, Cosmology
from eorlab.settings import Settings


class Wedge(Settings):
    """The modes that smooth foregrounds contaminate: |k∥| < k⊥ sin θ · D H / (c (1 + z)) + b.

    Parameters
    ----------
    angle_deg
        θ: the maximum zenith angle of the foregrounds. The default, 90, is the horizon.
    buffer_h_mpc
        b: the margin above the wedge, in h/Mpc.

    Examples
    --------
    >>> from eorlab.statistics.wedge import Wedge
    >>> eorlab.Wedge(angle_deg=30)
    Wedge(angle_deg=30, buffer_h_mpc=0.1)
    """

    angle_deg = param.Number(90.0, bounds=(0, 90), doc="How far from the zenith foregrounds reach; 90 is the horizon.")
    buffer_h_mpc = param.Number(0.1, bounds=(0, None), doc="Margin above the wedge, in h/Mpc.")

    def edge(self, k_perp: ArrayLike, redshift: float, cosmology: Cosmology) -> np.ndarray:
        """Compute the lowest clean k∥ at each `k_perp`, in 1/Mpc.

        Parameters
        ----------
        k_perp
            In 1/Mpc.
        redshift, cosmology
            These determine the comoving distance D and the expansion rate H.

        Examples
        --------
        >>> round(float(eorlab.Wedge().edge(0.1, 8, eorlab.Cosmology())), 2)
        0.41
        """
        horizon = cosmology.distance(redshift) * cosmology.hubble(redshift) / (LIGHT_SPEED_KM_S * (1 + redshift))
        return np.asarray(k_perp) * horizon * np.sin(np.radians(self.angle_deg)) + self.buffer_h_mpc * cosmology.h

    @property
    def horizon(self) -> Self:
        """The wedge without its buffer."""
        return self.replace(buffer_h_mpc=0.0)


def build_wedge(settings: Settings) -> Wedge | None:
    """Build the wedge from `settings.wedge_deg` and `settings.wedge_buffer_h_mpc`, or None if the angle is None."""
    if settings.wedge_deg is None:
        return None
    return Wedge(angle_deg=settings.wedge_deg, buffer_h_mpc=settings.wedge_buffer_h_mpc)
