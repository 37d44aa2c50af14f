"""Spectra derived from a lightcone's MAPS: cylindrical (cPS), sliced (sPS) and evolving (ePS)."""

from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.provenance import build_provenance
from eorlab.runtime.memory import require_memory
from eorlab.statistics.binning import Binning, SpectrumBins
from eorlab.statistics.estimator import CylindricalBins, QuadraticEstimator, SphericalBins
from eorlab.statistics.inpainting import (
    MAX_FLAGGED_FRACTION,
    MAX_RELATIVE_SCATTER,
    InpaintedMaps,
    estimate_inpainting_error,
    inpaint_maps,
    project_out_flags,
)
from eorlab.statistics.maps import Annuli, subtract_noise
from eorlab.statistics.power import build_bin_coordinates, divide_or_nan
from eorlab.statistics.settings import ESTIMATORS, SpectrumSettings
from eorlab.statistics.transforms import LagTransform, SliceTransform, WedgeFilter, WedgeLeakageFilter
from eorlab.statistics.wedge import Wedge, build_wedge

POWER_UNITS = {"units": "mK^2 Mpc^3"}


class EstimatorSet:
    """The estimators for one grid and binning, built lazily."""

    def __init__(
        self,
        lightcone: Lightcone,
        binning: Binning,
        annuli: Annuli,
        estimator: str = "direct",
        wedge: WedgeFilter | None = None,
        noise: np.ndarray | None = None,
    ) -> None:
        if estimator not in ESTIMATORS:
            raise EorlabError(f"estimator must be {' or '.join(ESTIMATORS)}; got {estimator!r}.")
        self._build_estimator = partial(QuadraticEstimator, annuli, wedge=wedge, noise=noise)
        self._lightcone, self._channel_edges = lightcone, binning.channel_edges
        self._spherical_bins, self._cylindrical_bins = (
            SphericalBins(binning.k_edges),
            CylindricalBins(binning.perp_edges, binning.par_edges),
        )
        self._weighted = estimator == "least-squares"

    @cached_property
    def spherical(self) -> QuadraticEstimator:
        return self._build_estimator(self._full_band_transform, self._spherical_bins)

    @cached_property
    def cps(self) -> QuadraticEstimator:
        return self._build_estimator(self._full_band_transform, self._cylindrical_bins)

    @cached_property
    def sps(self) -> QuadraticEstimator:
        return self._build_estimator(SliceTransform(self._lightcone, self._channel_edges), self._spherical_bins)

    @cached_property
    def eps(self) -> QuadraticEstimator:
        return self._build_estimator(self.lag_transform, self._spherical_bins, multipoles=True)

    @cached_property
    def cylindrical_eps(self) -> QuadraticEstimator:
        return self._build_estimator(self.lag_transform, self._cylindrical_bins)

    @cached_property
    def lag_transform(self) -> LagTransform:
        return LagTransform(self._lightcone, self._channel_edges, self._weighted)

    @cached_property
    def _full_band_transform(self) -> SliceTransform:
        return SliceTransform(self._lightcone, self._channel_edges[[0, -1]])


class CubeSpectra:
    """The MAPS of a cube and the spectra derived from it. Observation metadata is ignored.

    The parameters are those of `eorlab.Spectra`. `bins` may also be a complete `Binning`.
    """

    def __init__(
        self,
        lightcone: Lightcone,
        bins: SpectrumBins | Binning = 10,
        *,
        redshift_bins: int | None = None,
        estimator: str = "direct",
        wedge: Wedge | None = None,
        noise: np.ndarray | None = None,
        forecast: bool = False,
    ) -> None:
        cube, flagged = lightcone.unflagged_values(), lightcone.flagged
        lightcone.require_one_cell_size()
        if flagged.mean() >= MAX_FLAGGED_FRACTION:
            lightcone.usable_values("With half of the channels flagged, a spectrum")
        self.cone = lightcone
        self.binning = bins if isinstance(bins, Binning) else Binning.from_lightcone(lightcone, bins, redshift_bins)
        sampled = mode_noise = None
        if noise is not None:
            sampled = np.isfinite(noise).all(2)
            noise = noise if noise[sampled].any() else None
        if noise is not None:
            mode_noise = noise.mean(2, float) * np.prod(lightcone.cell_sizes_mpc)
        # Splitting the annuli at the k edges keeps the k∥ = 0 modes, which dominate a thin slice, in the correct bins.
        edges = np.union1d(self.binning.annulus_edges, self.binning.k_edges)
        self.annuli = Annuli(lightcone.shape[:2], lightcone.cell_size_mpc, edges, sampled, mode_noise)
        maps_copy_count = (1 if wedge is None else 4) + 4 * bool(flagged.any())
        require_memory(
            2.5 * cube.nbytes + 4 * len(self.annuli) * lightcone.shape[2] ** 2 * maps_copy_count,
            "The MAPS of this lightcone",
            "Load a narrower redshift range, or crop or downsample it.",
        )
        wedge_filter = None if wedge is None else WedgeLeakageFilter(lightcone, self.annuli, wedge)
        self._noise = None if noise is None else self.annuli.compute_noise_power(noise).astype(np.float32)
        self.estimators = EstimatorSet(lightcone, self.binning, self.annuli, estimator, wedge_filter, self._noise)
        self._measure_maps(
            cube, wedge_filter.projectors if wedge_filter else None, subtract=noise is not None and not forecast
        )
        self._error_name = "forecast_error" if forecast else "power_error"
        self.attrs: dict[str, Any] = build_provenance(
            bins=self.binning.k_edges if isinstance(bins, Binning) else bins,
            redshift_bins=len(self.binning.channel_edges) - 1,
            estimator=estimator,
            wedge=wedge,
            noise_subtracted=noise is not None and not forecast,
            weights="uniform" if noise is None else "inverse variance",
            flagged_channels=np.flatnonzero(flagged),
        ) | {"noise_subtracted": int(noise is not None and not forecast)}

    def _measure_maps(self, cube: np.ndarray, projectors: np.ndarray | None, subtract: bool) -> None:
        """Filter `cube` with `projectors`, inpaint flagged channels and, if `subtract`, subtract the filtered noise."""
        flagged, modes, filters = self.cone.flagged, self.annuli.extract_sky_modes(cube), projectors
        if projectors is not None and flagged.any():
            filters = np.array([project_out_flags(projector, flagged) for projector in projectors], np.float32)
        # Filtering the modes before forming their products keeps float32 accurate with bright foregrounds.
        self._maps = self.annuli.compute_maps(
            modes if filters is None else [rows @ projector for rows, projector in zip(modes, filters, strict=True)]
        )
        self._inpainted = inpaint_maps(self._maps, flagged, projectors) if flagged.any() else None
        if self._inpainted:
            self._maps, self._gap_covariance = self._inpainted
        if self._noise is None:
            return
        diagonal = self._noise[:, None]
        if projectors is not None:
            self._noise = projectors * diagonal @ projectors
        if subtract and self._inpainted:
            filtered_noise = diagonal * np.diag(~flagged) if filters is None else filters * diagonal @ filters
            noise = inpaint_maps(filtered_noise, flagged, projectors)
            self._maps, self._gap_covariance = self._maps - noise.maps, self._gap_covariance - noise.covariance
        elif subtract and projectors is not None:
            self._maps -= self._noise
        elif subtract:
            subtract_noise(self._maps, self._noise)

    @classmethod
    def of(
        cls, cone: Lightcone, settings: SpectrumSettings, noise: np.ndarray | None = None, forecast: bool = False
    ) -> Self:
        """Measure the spectra of `cone` with the options in `settings`.

        Parameters
        ----------
        cone, noise, forecast
            As for `Spectra`.
        settings
            The bins, the estimator and the wedge.

        Examples
        --------
        >>> eorlab.Spectra.of(eorlab.demo().between(8.5, 8.7), eorlab.SpectrumSettings(bins=4)).whole().k.size
        4
        """
        return cls(
            cone,
            "published" if settings.published else settings.bins,
            redshift_bins=settings.redshift_bins,
            estimator=settings.estimator,
            wedge=build_wedge(settings),
            noise=noise,
            forecast=forecast,
        )

    def maps(self) -> xr.Dataset:
        """Return the multi-frequency angular power spectrum C_ℓ(ν₁, ν₂) in mK², with ℓ = k⊥ r at the band's centre.

        It is NaN for flagged channels.

        Examples
        --------
        >>> eorlab.Spectra(eorlab.demo().between(8.5, 8.7)).maps().power.dims
        ('ell', 'frequency_1', 'frequency_2')
        """
        distance = float(self.cone.distances_mpc[[0, -1]].mean())
        coordinates: dict[str, Any] = {
            "ell": ("ell", self.annuli.k_perp * distance, {"units": "1"}),
            "k_perp": ("ell", self.annuli.k_perp, {"units": "1/Mpc"}),
            "k_perp_low": ("ell", self.annuli.k_low, {"units": "1/Mpc"}),
            "k_perp_high": ("ell", self.annuli.k_high, {"units": "1/Mpc"}),
        }
        dims = ("frequency_1", "frequency_2")
        coordinates |= {axis: (axis, self.cone.frequencies_mhz, {"units": "MHz"}) for axis in dims}
        power = self._maps / np.float32(distance**2)
        power[:, self.cone.flagged] = power[..., self.cone.flagged] = np.nan
        variables = {
            "power": (("ell", *dims), power, {"units": "mK^2"}),
            "modes": ("ell", self.annuli.modes, {"units": "1"}),
        }
        return xr.Dataset(variables, coordinates, self.attrs)

    def whole(self) -> xr.Dataset:
        """Compute the spherical spectrum of the whole lightcone in mK² Mpc³, ignoring redshift evolution.

        Examples
        --------
        >>> eorlab.Spectra(eorlab.demo().between(8.5, 8.7)).whole().power.dims
        ('k',)
        """
        return self._build_spherical_dataset(self.estimators.spherical).isel(redshift=0)

    def cylindrical(self) -> xr.Dataset:
        """Compute the cPS: P(k⊥, k∥) of the whole lightcone, in mK² Mpc³.

        Examples
        --------
        >>> eorlab.Spectra(eorlab.demo().between(8.5, 8.7)).cylindrical().power.dims
        ('k_perp', 'k_par')
        """
        return self._build_cylindrical_dataset(self.estimators.cps).isel(redshift=0)

    def sliced(self) -> xr.Dataset:
        """Compute the sPS: the spherical spectrum of each redshift bin, treated as a periodic box, in mK² Mpc³.

        Examples
        --------
        >>> eorlab.Spectra(eorlab.demo().between(8.5, 8.7)).sliced().power.dims
        ('redshift', 'k')
        """
        return self._build_spherical_dataset(self.estimators.sps).assign_coords(self._build_redshift_coordinates())

    def evolving(self) -> xr.Dataset:
        """Compute the ePS in mK² Mpc³. Bins that the lags cannot resolve have NaN power but keep their mode count.

        Examples
        --------
        >>> eorlab.Spectra(eorlab.demo().between(8.5, 8.7)).evolving().power.dims
        ('redshift', 'k')
        """
        return self._assign_lag_coordinates(self._build_spherical_dataset(self.estimators.eps))

    def evolving_cylindrical(self) -> xr.Dataset:
        """Compute the ePS in cylindrical (k⊥, k∥) bins, in mK² Mpc³.

        Examples
        --------
        >>> eorlab.Spectra(eorlab.demo().between(8.5, 8.7)).evolving_cylindrical().power.dims
        ('redshift', 'k_perp', 'k_par')
        """
        return self._assign_lag_coordinates(self._build_cylindrical_dataset(self.estimators.cylindrical_eps))

    def _estimate_power(self, estimator: QuadraticEstimator) -> dict[str, np.ndarray]:
        """Apply `estimator`, returning the power and any multipoles and error, each with shape (redshift, bin)."""
        orders = estimator(self._maps).swapaxes(0, 1)
        estimates = dict(zip(("power", "quadrupole", "hexadecapole"), orders, strict=False))
        if self._noise is not None:
            estimates[self._error_name] = estimator.compute_errors(self._maps, self._noise)
        return self._apply_flag_error(estimates, estimator, self._inpainted) if self._inpainted else estimates

    def _apply_flag_error(
        self, estimates: dict[str, np.ndarray], estimator: QuadraticEstimator, inpainted: InpaintedMaps
    ) -> dict[str, np.ndarray]:
        """Add ``flag_error`` to `estimates`, and mask the bins in which it or the flagged fraction is too large."""
        flagged_fraction = np.array([[self.cone.flagged[channels].mean()] for channels in estimator.transform.slices])
        # The inpainting covariance propagates to an estimate in the same way as noise.
        inpainted_power = estimator(self._gap_covariance)[:, 0]
        scatter = np.hypot(
            estimator.compute_errors(*inpainted),
            estimate_inpainting_error(inpainted_power, estimates["power"], flagged_fraction),
        )
        if self._error_name in estimates:  # the noise is averaged over fewer channels
            estimates[self._error_name] /= np.sqrt(1 - flagged_fraction.clip(max=MAX_FLAGGED_FRACTION))
        tolerance = np.maximum(MAX_RELATIVE_SCATTER * abs(estimates["power"]), estimates.get(self._error_name, 0))
        is_reported = (flagged_fraction < MAX_FLAGGED_FRACTION) & (scatter <= tolerance)
        return {name: np.where(is_reported, values, np.nan) for name, values in estimates.items()} | {
            "flag_error": scatter
        }

    def _build_spherical_dataset(self, estimator: QuadraticEstimator) -> xr.Dataset:
        dims, weights = ("redshift", "k"), estimator.weights
        k = divide_or_nan(np.nansum(estimator.k * weights, 0), weights.sum(0))
        spectrum = xr.Dataset(
            {name: (dims, values, POWER_UNITS) for name, values in self._estimate_power(estimator).items()},
            build_bin_coordinates("k", self.binning.k_edges, k),
            self.attrs,
        )
        for name, power in (("delta2", "power"), ("delta2_error", "power_error")):
            if power in spectrum:
                spectrum[name] = (spectrum[power] * spectrum.k**3 / (2 * np.pi**2)).assign_attrs(units="mK^2")
        return _record_masked_bins(spectrum.assign(modes=(dims, estimator.modes, {"units": "1"})))

    def _build_cylindrical_dataset(self, estimator: QuadraticEstimator) -> xr.Dataset:
        perp_edges, par_edges = self.binning.perp_edges, self.binning.par_edges
        dims, shape = ("redshift", "k_perp", "k_par"), (-1, len(perp_edges) - 1, len(par_edges) - 1)
        spectrum = xr.Dataset(
            {
                name: (dims, values.reshape(shape), POWER_UNITS)
                for name, values in self._estimate_power(estimator).items()
            }
            | {"modes": (dims, estimator.modes.reshape(shape), {"units": "1"})},
            build_bin_coordinates("k_perp", perp_edges) | build_bin_coordinates("k_par", par_edges),
            self.attrs,
        )
        return _record_masked_bins(spectrum)

    def _assign_lag_coordinates(self, spectrum: xr.Dataset) -> xr.Dataset:
        transform = self.estimators.lag_transform
        return spectrum.assign_coords(
            **self._build_redshift_coordinates(),
            lags=("redshift", transform.lags, {"units": "channels"}),
            longest_lag=("redshift", [chunk.longest_lag_mpc for chunk in transform.chunks], {"units": "Mpc"}),
        )

    def _build_redshift_coordinates(self) -> dict[str, Any]:
        edges = self.binning.channel_edges
        channels = {"redshift_low": edges[:-1], "redshift_high": edges[1:] - 1}
        columns = {name: self.cone.redshifts[index] for name, index in channels.items()}
        columns["redshift"] = compute_central_redshifts(self.cone, edges)
        return {name: ("redshift", values, {"units": "1"}) for name, values in columns.items()}


def _record_masked_bins(spectrum: xr.Dataset) -> xr.Dataset:
    """Record in the ``left_out`` attribute of `spectrum` how many bins are masked because of flags."""
    if "flag_error" not in spectrum:
        return spectrum
    resolved = spectrum.flag_error.notnull()
    if not (masked_count := int((resolved & spectrum.power.isnull()).sum())):
        return spectrum
    return spectrum.assign_attrs(
        left_out=f"{masked_count} of {int(resolved.sum())} bins, which flagged channels could change by 10% or more "
        "(see flag_error). Wider bins (`bins`, `redshift_bins`) lose fewer."
    )


def compute_central_redshifts(lightcone: Lightcone, channel_edges: np.ndarray) -> np.ndarray:
    return np.interp(
        (channel_edges[:-1] + channel_edges[1:] - 1) / 2, np.arange(lightcone.shape[2]), lightcone.redshifts
    )
