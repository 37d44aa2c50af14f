"""Conversions between redshift, frequency and comoving distance."""

from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from eorlab.errors import EorlabError

REST_FREQUENCY_MHZ = 1420.405751768
LIGHT_SPEED_KM_S = 299792.458
BOLTZMANN_JY_M2_PER_K = 1380.649
MAX_REDSHIFT = 1000.0


def compute_frequency(redshift: ArrayLike, rest_frequency_mhz: float = REST_FREQUENCY_MHZ) -> Any:
    """Return the observed frequency in MHz at `redshift` of a line, by default the 21-cm line."""
    return rest_frequency_mhz / (1 + np.asarray(redshift, float))


def compute_wavelength(redshift: ArrayLike, rest_frequency_mhz: float = REST_FREQUENCY_MHZ) -> Any:
    """Return the observed wavelength in metres at `redshift` of a line, by default the 21-cm line."""
    return LIGHT_SPEED_KM_S / (1e3 * compute_frequency(redshift, rest_frequency_mhz))


def compute_redshift(frequency_mhz: ArrayLike, rest_frequency_mhz: float = REST_FREQUENCY_MHZ) -> Any:
    return rest_frequency_mhz / np.asarray(frequency_mhz, float) - 1


@dataclass(frozen=True)
class Cosmology:
    """Flat ΛCDM, with the radiation and neutrinos of Planck 2018, whose values are the defaults.

    Parameters
    ----------
    h
        H₀ / (100 km/s/Mpc).
    omega_m, omega_b
        The present-day densities of matter and of baryons, in units of the critical density.
    assumed
        Whether this is a default, used because the data specify no cosmology.
    sigma_8
        The RMS linear density today in spheres of 8 Mpc/h.
    n_s
        The primordial spectral index.

    Examples
    --------
    >>> round(float(eorlab.Cosmology(h=0.7).distance(8)))
    8828
    """

    h: float = 0.6766
    omega_m: float = 0.30966
    omega_b: float = 0.04897
    assumed: bool = field(default=False, compare=False)
    _: KW_ONLY
    sigma_8: float = 0.8102
    n_s: float = 0.9665

    def __post_init__(self) -> None:
        if not (0.2 <= self.h <= 2 and 0 <= self.omega_b <= self.omega_m <= 1 and self.omega_m > 0):
            raise EorlabError(f"h (H0/100) must be in [0.2, 2], with 0 ≤ Ωb ≤ Ωm ≤ 1 and Ωm > 0; got {self}.")
        if not (0 < self.sigma_8 <= 3 and 0 < self.n_s <= 2):
            raise EorlabError(
                f"sigma_8 must be in (0, 3] and n_s in (0, 2]; got sigma_8={self.sigma_8:g} and n_s={self.n_s:g}."
            )

    def __str__(self) -> str:
        """Format the background parameters. Stored workspaces hash this text, so its format is fixed."""
        return f"h = {self.h:g}, Ωm = {self.omega_m:g}, Ωb = {self.omega_b:g}"

    def to_astropy(self) -> Any:
        """Return the equivalent astropy `FlatLambdaCDM`.

        Examples
        --------
        >>> type(eorlab.Cosmology().to_astropy()).__name__
        'FlatLambdaCDM'
        """
        return _build_astropy_model(self)

    def distance(self, redshift: ArrayLike) -> Any:
        """Compute the comoving distance to `redshift`, in Mpc.

        Parameters
        ----------
        redshift
            A scalar or array, from 0 to 1000.

        Examples
        --------
        >>> round(float(eorlab.Cosmology().distance(8)))
        9132
        """
        return _build_distance_splines(self)[0](np.log1p(np.asarray(redshift)))[()]

    def redshift_at(self, distance_mpc: ArrayLike) -> Any:
        """Compute the redshift at the comoving distance `distance_mpc`.

        Parameters
        ----------
        distance_mpc
            A scalar or array, in comoving Mpc.

        Examples
        --------
        >>> round(float(eorlab.Cosmology().redshift_at(9000)), 2)
        7.57
        """
        return np.expm1(_build_distance_splines(self)[1](distance_mpc))

    def distance_at_mean_frequency(self, redshifts: np.ndarray) -> float:
        """Compute the comoving distance in Mpc at the mean frequency of `redshifts`.

        This distance converts between an image's pixel angle and its cell size.

        Parameters
        ----------
        redshifts
            The redshift of each channel.

        Examples
        --------
        >>> round(eorlab.Cosmology().distance_at_mean_frequency(np.array([7, 9])))
        9099
        """
        return float(self.distance(compute_redshift(compute_frequency(redshifts).mean())))

    def redshifts_around(self, centre: float, channels: int, depth_mpc: float) -> np.ndarray:
        """Compute the redshifts of channels that are evenly spaced in comoving distance around `centre`.

        Parameters
        ----------
        centre
            The redshift at the midpoint of the channels.
        channels
            The number of channels.
        depth_mpc
            The channel spacing, in comoving Mpc.

        Examples
        --------
        >>> eorlab.Cosmology().redshifts_around(8, 3, 30).round(2).tolist()
        [7.9, 8.0, 8.1]
        """
        return self.redshift_at(self.distance(centre) + (np.arange(channels) - (channels - 1) / 2) * depth_mpc)

    def neutral_brightness_mk(self, redshift: ArrayLike) -> Any:
        """Compute the brightness temperature in mK of heated neutral gas at the mean density.

        Parameters
        ----------
        redshift
            A scalar or array, from 0 to 1000.

        Examples
        --------
        >>> round(float(eorlab.Cosmology().neutral_brightness_mk(8)), 1)
        25.7
        """
        baryons, matter = self.omega_b * self.h**2, self.omega_m * self.h**2
        return 27 * baryons / 0.023 * np.sqrt(0.15 / matter * (1 + np.asarray(redshift)) / 10)

    def hubble(self, redshift: ArrayLike) -> Any:
        """Compute the Hubble parameter H(z), in km/s/Mpc.

        Parameters
        ----------
        redshift
            A scalar or array, from 0 to 1000.

        Examples
        --------
        >>> round(float(eorlab.Cosmology().hubble(0)), 2)
        67.66
        """
        return 100 * self.h * self.to_astropy().efunc(redshift)

    def mpc_per_mhz(self, redshift: ArrayLike) -> Any:
        """Compute |dr/dν|, the comoving distance per unit frequency, in Mpc/MHz.

        Parameters
        ----------
        redshift
            A scalar or array, from 0 to 1000.

        Examples
        --------
        >>> round(float(eorlab.Cosmology().mpc_per_mhz(8)), 1)
        16.7
        """
        return LIGHT_SPEED_KM_S * (1 + np.asarray(redshift)) ** 2 / (self.hubble(redshift) * REST_FREQUENCY_MHZ)


ASSUMED_COSMOLOGY = Cosmology(assumed=True)


@lru_cache(maxsize=32)
def _build_astropy_model(cosmology: Cosmology) -> Any:
    from astropy.cosmology import FlatLambdaCDM  # The import takes almost 1 s.

    return FlatLambdaCDM(
        100 * cosmology.h, cosmology.omega_m, Tcmb0=2.7255, Neff=3.046, m_nu=[0, 0, 0.06], Ob0=cosmology.omega_b
    )


@lru_cache(maxsize=32)
def _build_distance_splines(cosmology: Cosmology) -> tuple[Any, Any]:
    """Build splines of distance against ln(1 + z) and of its inverse. astropy's per-redshift integral is slow."""
    from scipy.interpolate import CubicSpline

    log_scale = np.linspace(0, np.log1p(MAX_REDSHIFT), 600)
    slope = LIGHT_SPEED_KM_S * np.exp(log_scale) / cosmology.hubble(np.expm1(log_scale))
    distance = CubicSpline(log_scale, slope).antiderivative()
    return distance, CubicSpline(distance(log_scale), log_scale)


def compute_bin_edges(centres: np.ndarray) -> np.ndarray:
    """Return the midpoints between adjacent `centres`, extended by half a step at each end."""
    centres = np.r_[2 * centres[0] - centres[1], centres, 2 * centres[-1] - centres[-2]]
    return (centres[1:] + centres[:-1]) / 2
