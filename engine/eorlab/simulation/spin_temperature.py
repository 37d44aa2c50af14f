"""The spin temperature of each cell, from the thermal history and the star formation around the cell.

The heat and the Lyman-α intensity are linear in the star formation, so each is one convolution of it.
"""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import ndimage

from eorlab.simulation.density import compute_box_wavenumbers, from_fourier, to_fourier
from eorlab.simulation.ionisation import ExcursionSet, build_interpolation_matrix
from eorlab.simulation.linear_theory import CMB_TEMPERATURE_K, LinearTheory
from eorlab.simulation.radiation import REDSHIFTS, compute_shells
from eorlab.simulation.settings import ModelSettings
from eorlab.simulation.sources import MIN_DENSITY, build_stellar_model
from eorlab.simulation.thermal_history import ThermalHistory, compute_adiabatic_temperature

# Unheated gas has T ∝ density^ADIABATIC_DENSITY_INDEX. Compton scattering at early times keeps this below 2/3.
ADIABATIC_DENSITY_INDEX = 0.58
# X-ray heat grows as this power of the flux, since gas with more free electrons converts more of it to heat.
HEAT_FLUX_INDEX = 1.08
MIN_FLUX = 0.02
MIN_AVERAGING_MPC = 150.0
# The convolution kernels are computed at redshifts about this far apart in ln(1 + z), and interpolated.
KERNEL_STEP = 0.25
WAVENUMBER_COUNT = 512
MIN_WAVENUMBER = 1e-4  # 1/Mpc
HYPERFINE_TEMPERATURE_K = 0.0682
EINSTEIN_COEFFICIENT = 2.85e-15  # 1/s


class ThermalModel:
    """Computes the thermal state of one seed's matter for any source model."""

    def __init__(self, ionisation: ExcursionSet) -> None:
        self._ionisation, self._matter = ionisation, ionisation.matter

    def compute_star_formation(self, model: ModelSettings) -> tuple[np.ndarray, float]:
        """Return the star formation of the full box over its mean, and the mean relative density at which it occurs."""
        collapsed = self._ionisation.compute_source_field(build_stellar_model(model))
        star_formation = collapsed * self._density
        rate, collapsed_fraction = (self._average_locally(field) for field in (star_formation, collapsed))
        star_formation /= rate
        return star_formation, float(np.mean(rate / collapsed_fraction))

    def compute_fields(self, star_formation: np.ndarray, history: ThermalHistory) -> tuple[np.ndarray, np.ndarray]:
        """Return T_CMB / T_S and the fraction that X-rays have ionised, for the neutral gas of each visible cell."""
        volume = self._matter.volume
        redshifts, log_density = volume.slice_redshifts, self._log_density[..., : volume.depth]
        modes = to_fourier(star_formation)
        x_rays, lyman_alpha = (
            self._convolve(modes, response) for response in (history.x_ray_response, history.lyman_alpha_response)
        )
        heat = np.exp(np.log(x_rays) * np.float32(HEAT_FLUX_INDEX))
        temperature = heat * history.interpolate(history.x_ray_heat_k, redshifts)
        temperature += lyman_alpha * history.interpolate(history.lyman_alpha_heat_k, redshifts)
        temperature += self._adiabatic_k
        lyman_alpha *= history.interpolate(history.coupling, redshifts)
        x_rays *= history.interpolate(history.electron_fraction, redshifts)
        return compute_cmb_over_spin(volume.theory, redshifts, temperature, lyman_alpha, log_density), x_rays

    def _average_locally(self, field: np.ndarray) -> np.ndarray:
        """Return the mean of `field` in the box, or for each slice of a deep box, in a cube around it."""
        volume, slice_means = self._matter.volume, field.mean(0).mean(0)
        length = round(max(volume.shape[0] * volume.cell_mpc, MIN_AVERAGING_MPC) / volume.slice_mpc)
        if volume.coeval_redshift is not None or len(slice_means) < 2 * length:
            return np.asarray(slice_means.mean(keepdims=True))
        return np.asarray(ndimage.correlate1d(slice_means, np.full(length, 1 / length)))

    def _convolve(self, modes: np.ndarray, response: np.ndarray) -> np.ndarray:
        """Return the flux in each visible cell over its mean, for the star formation `modes` and shell `response`."""
        volume, flux = self._matter.volume, np.ones((), np.float32)
        for redshift_index, windows, slice_weights in self._kernel_nodes:
            kernel = (windows @ response[redshift_index]).astype(np.float32).take(self._wavenumber_indices, mode="wrap")
            flux = flux + from_fourier(modes * kernel, volume.shape)[..., : volume.depth] * slice_weights
        return np.maximum(flux, np.float32(MIN_FLUX), out=flux)

    @cached_property
    def _kernel_nodes(self) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """For each kernel: its index in `REDSHIFTS`, the transform of each shell over (k, shell), and slice weights."""
        volume = self._matter.volume
        epochs = np.log1p(volume.slice_redshifts)
        count = max(1, round((epochs[-1] - epochs[0]) / KERNEL_STEP))
        nodes = epochs[0] + (epochs[-1] - epochs[0]) * (np.arange(count) + 0.5) / count
        indices = abs(np.log1p(REDSHIFTS) - nodes[:, None]).argmin(1)
        radii, widths = compute_shells(volume.theory)
        k = self._wavenumbers[:, None] / np.pi
        # The first wavenumber is the box mean, which the thermal history already holds.
        is_fluctuation = np.arange(WAVENUMBER_COUNT)[:, None] > 0
        return [
            (index, np.sinc(k * radii[index]) * np.sinc(k * widths[index] / 2) * is_fluctuation, weights)
            for index, weights in zip(indices, build_interpolation_matrix(epochs, nodes).T, strict=True)
        ]

    @cached_property
    def _wavenumbers(self) -> np.ndarray:
        max_wavenumber = np.pi * np.linalg.norm(1 / np.array(self._matter.volume.cell_sizes_mpc))
        return np.geomspace(MIN_WAVENUMBER, max_wavenumber, WAVENUMBER_COUNT)

    @cached_property
    def _wavenumber_indices(self) -> np.ndarray:
        volume = self._matter.volume
        kx, ky, kz = compute_box_wavenumbers(volume.shape, volume.cell_sizes_mpc)
        log_k = np.log((kx**2 + ky**2 + kz**2).clip(MIN_WAVENUMBER**2) / MIN_WAVENUMBER**2) / 2
        return np.rint(log_k / np.log(self._wavenumbers[1] / MIN_WAVENUMBER)).astype(np.intp)

    @cached_property
    def _density(self) -> np.ndarray:
        """The density of the full box over its mean. The padding has the growth factor of the last visible slice."""
        matter = self._matter
        growth = np.pad(matter.growth, (0, matter.volume.shape[2] - len(matter.growth)), "edge").astype(np.float32)
        return np.asarray((1 + matter.density * growth).clip(MIN_DENSITY))

    @cached_property
    def _log_density(self) -> np.ndarray:
        return np.asarray(np.log(self._density))

    @cached_property
    def _adiabatic_k(self) -> np.ndarray:
        volume = self._matter.volume
        compression = np.exp(self._log_density[..., : volume.depth] * np.float32(ADIABATIC_DENSITY_INDEX))
        return np.asarray(compression * compute_adiabatic_temperature(volume.slice_redshifts).astype(np.float32))


def compute_cmb_over_spin(
    theory: LinearTheory, redshifts: np.ndarray, temperature_k: np.ndarray, coupling: np.ndarray, log_density: Any
) -> np.ndarray:
    """Return T_CMB / T_S for a kinetic `temperature_k` and a Lyman-α `coupling` x_α / S_α, with `redshifts` last.

    S_α is that of Chuzhoy and Shapiro (2006), the colour temperature that of Hirata (2006), and the rate of collisions
    between hydrogen atoms the fit of Kuhlen, Madau and Montgomery (2006).
    """
    cmb_k, density = CMB_TEMPERATURE_K * (1 + redshifts), theory.compute_hydrogen_density(redshifts)
    gunn_peterson_depth = 1.34e-7 * density / theory.compute_hubble_rate(redshifts)
    scattering = (-0.803 * np.cbrt(1e-6 * gunn_peterson_depth)).astype(np.float32)
    collisions = np.log(3.1e-11 * density * HYPERFINE_TEMPERATURE_K / (EINSTEIN_COEFFICIENT * cmb_k)).astype(np.float32)
    inverse, log_temperature = 1 / temperature_k, np.log(temperature_k)
    total = coupling * np.exp(scattering * np.exp((log_density - 2 * log_temperature) * (1 / 3)))
    total *= np.maximum(1 - 0.4055 * inverse, 0)
    total += np.exp(collisions + log_density + 0.357 * log_temperature - 32 * inverse)
    return np.asarray((1 + total * inverse * cmb_k.astype(np.float32)) / (1 + total))


def compute_brightness_mk(saturated_mk: np.ndarray, cmb_over_spin: np.ndarray) -> np.ndarray:
    """Return the brightness of gas whose brightness with saturated heating is `saturated_mk`, at any optical depth."""
    cmb_mk = 1000 * CMB_TEMPERATURE_K
    # 1 − exp(−τ) = 2t / (1 + t) for t = tanh(τ / 2). It is as precise as `expm1`, which NumPy does not vectorise.
    tangent = np.tanh(saturated_mk * cmb_over_spin * (0.5 / cmb_mk))
    return np.asarray((2 * cmb_mk / cmb_over_spin - 2 * cmb_mk) * tangent / (1 + tangent))
