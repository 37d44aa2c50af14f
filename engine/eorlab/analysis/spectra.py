"""The public power spectra. Each corrects for the instrumental effects that `observe` recorded in the metadata."""

from typing import Any

import numpy as np
import xarray as xr
from scipy import fft

from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.statistics.binning import Binning, SpectrumBins
from eorlab.statistics.evolving import CubeSpectra
from eorlab.statistics.power import Bins, ModePower
from eorlab.statistics.settings import SpectrumSettings
from eorlab.statistics.wedge import Wedge, build_wedge
from eorlab.telescope.noise import noise_variance
from eorlab.telescope.observation import check_not_synthesised_observation, get_observation_settings, recorded
from eorlab.telescope.operator import ObservationOperator
from eorlab.telescope.sensitivity import get_sensitivity_name
from eorlab.telescope.settings import ObserveSettings


class Spectra(CubeSpectra):
    """A lightcone's MAPS, measured once, and the spectra derived from it. No estimate is clipped at zero.

    For an observation, the spectra estimate the signal: the recorded noise is subtracted, the beam is deconvolved, and
    unsampled modes and a removed wedge are excluded. Each spectrum has the attribute ``noise_subtracted``.

    Parameters
    ----------
    cone
        At least 8 channels. If any are flagged, each spectrum has a ``flag_error``: its scatter about the spectrum
        without flags. A bin is NaN if that exceeds both 2.5% and the noise error, or if half its channels are flagged.
    bins
        A number of logarithmic bins in k, edges in 1/Mpc, or "published".
    redshift_bins
        By default, one for each 35 Mpc.
    estimator
        "direct" or "least-squares", for the ePS.
    wedge
        Modes to exclude, together with the leakage of smooth foregrounds from them.
    noise
        The variance in mK² of each sky mode and channel. It is subtracted, modes are weighted by inverse variance, and
        each spectrum has a ``power_error``. Modes that are not sampled in every channel are excluded. It overrides the
        lightcone's observation metadata, and nothing is then deconvolved.
    forecast
        If True, the cube is noise-free. Nothing is subtracted, the weights are those for `noise`, and the predicted
        error is named ``forecast_error``.
    subtract_noise
        If False, ignore the observation metadata and measure the cube without corrections.

    Examples
    --------
    >>> eorlab.Spectra(eorlab.demo().with_flags([40, 41])).evolving().power.dims
    ('redshift', 'k')
    """

    def __init__(
        self,
        cone: Lightcone,
        bins: SpectrumBins | Binning = 10,
        *,
        redshift_bins: int | None = None,
        estimator: str = "direct",
        wedge: Wedge | None = None,
        noise: np.ndarray | None = None,
        forecast: bool = False,
        subtract_noise: bool = True,
    ) -> None:
        observation_settings = get_observation_settings(cone) if subtract_noise and noise is None else None
        if observation_settings is not None:
            wedge, forecast = _merge_wedges(wedge, build_wedge(observation_settings)), recorded(cone) is None
            cone, noise = _deconvolve_beam(cone, observation_settings)
        super().__init__(
            cone, bins, redshift_bins=redshift_bins, estimator=estimator, wedge=wedge, noise=noise, forecast=forecast
        )
        if observation_settings is not None:
            self.attrs["sensitivity_model"] = get_sensitivity_name(observation_settings)


def evolving_power(cone: Lightcone, bins: SpectrumBins = 10, **options: Any) -> xr.Dataset:
    """Measure the evolving power spectrum (ePS): the spherical spectrum at each redshift of a lightcone.

    Parameters
    ----------
    cone
        At least 8 channels. Flagged channels are excluded.
    bins
        A number of logarithmic bins in k, edges in 1/Mpc, or "published".
    **options
        Those of `Spectra`, such as ``redshift_bins``, ``wedge`` and ``subtract_noise``.

    Returns
    -------
    xarray.Dataset
        Over ``redshift`` and ``k`` in 1/Mpc: ``power``, ``quadrupole`` and ``hexadecapole`` in mK² Mpc³, and
        ``delta2`` in mK². A bin that cannot be measured is NaN. An observation gives the power of its signal
        with a ``power_error``, as the attribute ``noise_subtracted`` records.

    Examples
    --------
    >>> eorlab.evolving_power(eorlab.demo()).power.dims
    ('redshift', 'k')
    """
    return Spectra(cone, bins, **options).evolving()


def signal_spectra(cone: Lightcone, settings: SpectrumSettings | None = None, **changes: object) -> Spectra:
    """Measure the `Spectra` of the signal in a lightcone, with the options in `settings`.

    Parameters
    ----------
    cone
        Measured without corrections if it was not observed. A realisation of an observation is an error.
    settings, **changes
        The bins, the estimator and the wedge.

    Returns
    -------
    Spectra
        For a noisy lightcone they have a ``power_error`` in mK² Mpc³: the standard deviation of ``power`` due to noise.

    Examples
    --------
    >>> "power_error" in eorlab.signal_spectra(eorlab.observe(eorlab.simulate(cells=16))).whole()
    True
    """
    check_not_synthesised_observation(cone)
    return Spectra.of(cone, (settings or SpectrumSettings()).replace(**changes))


def spherical_power(
    cone: Lightcone,
    bins: Bins = 10,
    *,
    taper: str | None = None,
    wedge: Wedge | None = None,
    subtract_noise: bool = True,
) -> xr.Dataset:
    """Measure the spherical power spectrum of a whole lightcone, treated as a periodic box.

    Parameters
    ----------
    cone
        Flagged channels at the ends of the band are trimmed. With others, use ``Spectra(cone).whole()``.
    bins
        A number of logarithmic bins that cover every mode, or edges in 1/Mpc.
    taper
        "blackmanharris", to suppress the discontinuity between opposite faces, or None.
    wedge
        Modes to exclude, together with the leakage of smooth foregrounds from them.
    subtract_noise
        If False, measure an observation without correcting for its noise and smoothing.

    Returns
    -------
    xarray.Dataset
        Over ``k`` in 1/Mpc: ``power`` in mK² Mpc³, ``delta2`` = k³P/2π² in mK², and the number of ``modes``.
        An observation gives the power of its signal with a ``power_error``, as from `Spectra`, and takes no taper.
        The attribute ``noise_subtracted`` records which was measured.

    Examples
    --------
    >>> list(eorlab.spherical_power(eorlab.demo()))
    ['power', 'modes', 'delta2']
    """
    if needs_maps_estimator(cone, taper, subtract_noise=subtract_noise):
        return Spectra(cone, bins, wedge=wedge).whole()
    return ModePower.from_lightcone(cone, taper, wedge).bin_spherical(bins)


def cylindrical_power(
    cone: Lightcone,
    perp_bins: Bins = 10,
    par_bins: Bins = 10,
    *,
    taper: str | None = None,
    wedge: Wedge | None = None,
    subtract_noise: bool = True,
) -> xr.Dataset:
    """Measure P(k⊥, k∥) of a whole lightcone, treated as a periodic box.

    Parameters
    ----------
    cone
        Flagged channels are allowed only at the ends of the band.
    perp_bins, par_bins
        Numbers of logarithmic bins, which exclude k⊥ = 0 and k∥ = 0, or edges in 1/Mpc, which may start at 0.
    taper
        "blackmanharris", to suppress the discontinuity between opposite faces, or None.
    wedge
        Modes to exclude, together with the leakage of smooth foregrounds from them.
    subtract_noise
        If False, measure an observation without correcting for its noise and smoothing.

    Returns
    -------
    xarray.Dataset
        Over ``k_perp`` and ``k_par`` in 1/Mpc: ``power`` in mK² Mpc³, and the number of ``modes``.
        An observation gives the power of its signal with a ``power_error``, as from `Spectra`, and takes no taper.
        The attribute ``noise_subtracted`` records which was measured.

    Examples
    --------
    >>> eorlab.cylindrical_power(eorlab.demo(), 4, 5).power.shape
    (4, 5)
    """
    if needs_maps_estimator(cone, taper, subtract_noise=subtract_noise):
        return Spectra(cone, Binning.from_cylindrical_bins(cone, perp_bins, par_bins), wedge=wedge).cylindrical()
    return ModePower.from_lightcone(cone, taper, wedge).bin_cylindrical(perp_bins, par_bins)


def needs_maps_estimator(
    lightcone: Lightcone, taper: str | None, *, subtract_noise: bool = True, allow_flags: bool = False
) -> bool:
    """Return whether the spectra of `lightcone` need `Spectra` instead of one FFT. If so, a `taper` is rejected.

    They do if its noise is subtracted or, with `allow_flags`, if it has flagged channels inside its band.
    """
    is_observed = subtract_noise and get_observation_settings(lightcone) is not None
    if (is_needed := is_observed or (allow_flags and bool(lightcone.trimmed.flagged.any()))) and taper:
        raise EorlabError(
            f"The taper {taper!r} would mix the missing modes or channels of {lightcone.name} with the others. "
            "Leave out `taper`."
        )
    return is_needed


def _merge_wedges(first: Wedge | None, second: Wedge | None) -> Wedge | None:
    """Return the smallest wedge that contains both."""
    if first is None or second is None:
        return first or second
    return Wedge(
        angle_deg=max(first.angle_deg, second.angle_deg), buffer_h_mpc=max(first.buffer_h_mpc, second.buffer_h_mpc)
    )


def _deconvolve_beam(lightcone: Lightcone, observation_settings: ObserveSettings) -> tuple[Lightcone, np.ndarray]:
    """Return `lightcone` with the beam deconvolved, and the noise variance of its modes in mK²."""
    if observation_settings.resolution_mhz or not observation_settings.resolution_arcmin:
        return lightcone, noise_variance(lightcone, observation_settings)  # rejects smoothing along frequency
    modes, variance, _ = ObservationOperator.from_settings(lightcone, observation_settings).deconvolve(lightcone)
    cube = fft.irfft2(modes, lightcone.shape[:2], (0, 1), "ortho", workers=-1)
    return lightcone.replace(brightness_temp=np.where(lightcone.flagged, np.nan, cube)), variance
