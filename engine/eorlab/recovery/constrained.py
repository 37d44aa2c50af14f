"""Constrained realisations: cubes that fit the data and have the signal statistics that the posterior mean lacks.

A simulation fitted to the power and histogram of the data goes through the same forward model and network. Its
reconstruction residual is added to the map of the data. That cube u is then optimised to minimise ‖(Φ(u + n) − Φ(d)) /
σ‖², with Φ the scattering statistics, d the data, n noise realisations and σ their scatter (Delouis et al. 2022;
Régaldo-Saint Blancard et al. 2021). The data do not constrain the smallest scales, so a prior term keeps Φ(u) close to
that of the simulation.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy  # loads its slow stats module on first use
import torch
from scipy import fft, optimize
from torch import Tensor

from eorlab.errors import EorlabError
from eorlab.fourier import compute_wavenumber_grid
from eorlab.lightcone import Lightcone
from eorlab.ml.lbfgs import initialise_lbfgs, take_lbfgs_step
from eorlab.recovery.ancillary import Cube
from eorlab.recovery.api import RecoveryResult, iter_recovery
from eorlab.recovery.bands import MAX_BAND_LENGTH_MPC
from eorlab.recovery.foregrounds.covariance_model import BandCovarianceModel
from eorlab.recovery.settings import RecoverySettings
from eorlab.recovery.unet.grid import WorkingGrid
from eorlab.recovery.unet.maps import blend_bands, check_band_memory
from eorlab.recovery.unet.network import load_pretrained_network
from eorlab.recovery.unet.response import compute_response
from eorlab.runtime.blas import use_single_blas_thread
from eorlab.runtime.devices import choose_device, use_device
from eorlab.runtime.steps import finish
from eorlab.scattering.bank import WaveletBank
from eorlab.scattering.covariances import compute_normalisation, to_normalised_vector
from eorlab.scattering.transform import ScatteringTransform
from eorlab.simulation.model import Universe
from eorlab.simulation.settings import ModelSettings
from eorlab.simulation.sources import compute_photons_per_atom
from eorlab.statistics.power import ModePower, get_bin_edges
from eorlab.telescope.noise import validate_seed
from eorlab.version import __version__

FIRST_SEED = 7 * 10**12
# The search ranges of the reference simulation.
M_MIN_RANGE = (1e8, 3e10)  # M☉
PHOTONS_PER_ATOM_RANGE = (0.08, 2.5)
R_MFP_RANGE = (10, 30)  # Mpc
LOG_LX_RANGE = (37.5, 41.0)
# The heating is fitted if the map's neutral gas has less than this fraction of the brightness of heated gas.
MIN_HEATED_CONTRAST = 0.6
# The error of that contrast, as a constant and as a fraction of it.
CONTRAST_TOLERANCES = (0.1, 0.15)
# The contrast fixes the sign, so it counts as much as the correlated quantiles together.
CONTRAST_WEIGHT = 5.0
# The Halton points from which the start of the least-squares fit is selected.
START_POINTS_PER_PARAMETER = 7
MAX_EVALUATIONS = 6
QUANTILES = (0.002, 0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99, 0.998)
# The model error of the reference simulation, as a fraction of the power and of the range of the quantiles.
POWER_TOLERANCE = 0.15
QUANTILE_TOLERANCE = 0.005
NOISE_REALISATION_COUNT = 8
LBFGS_EVALUATIONS = 18
WAVELET_SCALE_COUNT = 4
# The scatter of the normalised scattering statistics between simulations.
PRIOR_SCATTER = 0.03
MATCHING_ITERATIONS = 3
# The thickness of the k shells in which power is matched, in fundamental modes.
SHELL_WIDTH_MODES = 2
# GPU memory per cell of the working grid: twice the peak size of the optimiser's tensors.
GPU_BYTES_PER_CELL = 900


def separate(
    cone: Lightcone,
    count: int = 1,
    seed: int = 0,
    settings: RecoverySettings | None = None,
    *,
    noise: Cube | None = None,
    other_half: Cube | None = None,
    psf: Cube | None = None,
    primary_beam: Cube | None = None,
) -> Iterator[Lightcone]:
    """Sample lightcones that are consistent with an observation and have the non-Gaussian statistics of its signal.

    Structure that the data do not constrain, such as the edges of small bubbles, comes from eorlab's simulator.

    Parameters
    ----------
    cone, settings, noise, other_half, psf, primary_beam
        As for `recover`.
    count
        The number of realisations.
    seed
        The seed of the first realisation. Realisation i uses ``seed + i``.

    Yields
    ------
    Lightcone
        In mK, with ionised cells at 0 and no noise.

    Examples
    --------
    >>> observation = eorlab.observe(eorlab.simulate(cells=24, side_mpc=72, z_max=7.77, n_ion=15))
    >>> next(eorlab.separate(observation)).shape == observation.shape
    True
    """
    recovered = finish(iter_recovery(cone, settings or RecoverySettings(), noise, other_half, psf, primary_beam))
    for index in range(count):
        yield sample_constrained_realisation(recovered, seed + index)


@use_single_blas_thread()
def sample_constrained_realisation(recovered: RecoveryResult, seed: int = 0) -> Lightcone:
    result, lightcone = recovered.result, recovered.measurement.lightcone
    if not recovered.models or "signal" not in result:
        raise EorlabError(
            f"No cubes can be separated from {lightcone.name}: they need the maps of a single band. Omit "
            "`spectra_only` and `band_width_mhz`, and select one band (`z_range`)."
        )
    if not result.detected or result.ionised_probability.isnull().any():
        raise EorlabError(
            f"No cubes can be separated from {lightcone.name}: no signal is detected, or ionised_probability is NaN. "
            "See the warnings of the recovery."
        )
    rng = np.random.default_rng([FIRST_SEED, validate_seed(seed)])
    device = choose_device(recovered.settings.device)
    with use_device(device):
        forward_models = [BandForwardModel(model, rng) for model in recovered.models]
        working_bytes = GPU_BYTES_PER_CELL * max(
            math.prod(forward_model.grid.shape) for forward_model in forward_models
        )
        check_band_memory(
            [forward_model.response for forward_model in forward_models], working_bytes, lightcone.name, device
        )
        for forward_model in forward_models:
            forward_model.response, forward_model.data = (
                forward_model.response.to(device),
                forward_model.data.to(device),
            )
        reference = _fit_reference_simulation(recovered, forward_models, FIRST_SEED + seed, rng.uniform(*R_MFP_RANGE))
        cube = blend_bands(
            recovered.models, [_sample_band(forward_model, reference) for forward_model in forward_models]
        )
    record = {"source": lightcone.name, "seed": int(seed), "eorlab_version": __version__}
    return recovered.lightcone.replace(
        brightness_temp=recovered.lightcone.untrimmed(
            _match_power_and_histogram(lightcone.replace(brightness_temp=reference), cube)
        ),
        name=f"{lightcone.name}, separated",
        metadata={"separation": record},
        notes=(),
    )


class BandForwardModel:
    """One band's data on the working grid, and the response and noise model with which to observe a simulation."""

    def __init__(self, model: BandCovarianceModel, rng: np.random.Generator) -> None:
        self.channels, self.grid, self._rng = model.band.channels, WorkingGrid(model.band), rng
        self.response, self.data = compute_response(model.band, self.grid, model.contaminant_covariances)

    def to_working_grid(self, cube: np.ndarray) -> Tensor:
        return torch.from_numpy(self.grid.from_band_mk(cube[..., self.channels]))[None].to(self.data.device)

    def sample_noise(self) -> Tensor:
        white_noise = torch.from_numpy(self._rng.standard_normal((1, *self.grid.shape), np.float32))
        return self.response.scale_noise(white_noise.to(self.data.device))

    def apply_wiener_filter(self, data: Tensor) -> Tensor:
        """Wiener filter `data`, since noisy baselines and foregrounds would otherwise dominate the statistics."""
        return self.response.apply_wiener_filter(data, self.grid.shape)

    def compute_quantiles(self, data: Tensor) -> np.ndarray:
        return np.quantile(self.apply_wiener_filter(data)[0, ::2, ::2].cpu().numpy(), QUANTILES)


def _fit_reference_simulation(
    recovered: RecoveryResult, forward_models: Sequence[BandForwardModel], seed: int, r_mfp: float
) -> np.ndarray:
    """Return the simulated cube that best fits the recovered power and the quantiles of the filtered data."""
    result, universe = recovered.result, Universe(lightcone := recovered.measurement.lightcone, seed)
    edges, power = get_bin_edges(result, "k"), result.power.values
    errors = np.hypot(result.power_error.values, POWER_TOLERANCE * power)
    targets = [
        (forward_model, forward_model.sample_noise(), forward_model.compute_quantiles(forward_model.data))
        for forward_model in forward_models
    ]

    contrast = _measure_neutral_contrast(result.signal.values, result.ionised_probability.values, recovered.lightcone)
    has_heating = bool(contrast < MIN_HEATED_CONTRAST)

    def simulate_cube(log_parameters: np.ndarray) -> np.ndarray:
        log_lx = float(log_parameters[2] / np.log(10)) if has_heating else None
        model = ModelSettings(m_min=float(np.exp(log_parameters[0])), r_mfp=r_mfp, log_lx=log_lx)
        photons = float(compute_photons_per_atom(model, universe.volume.theory, lightcone.central_redshift))
        n_ion = np.clip(model.n_ion * np.exp(log_parameters[1]) / photons, *ModelSettings.param.n_ion.bounds)
        return universe.lightcone(model.replace(n_ion=float(n_ion))).brightness_temp

    def compute_residuals(log_parameters: np.ndarray) -> np.ndarray:
        cube = simulate_cube(log_parameters)
        centred = lightcone.replace(brightness_temp=cube - cube.mean((0, 1)), metadata={})
        residuals = [
            np.nan_to_num((ModePower.from_lightcone(centred).bin_spherical(edges).power.values - power) / errors)
        ]
        if has_heating:
            error = np.hypot(CONTRAST_TOLERANCES[0], CONTRAST_TOLERANCES[1] * contrast)
            residuals.append(
                [(_measure_neutral_contrast(cube, cube == 0, lightcone) - contrast) / error * CONTRAST_WEIGHT]
            )
        for forward_model, noise, target_quantiles in targets:
            quantiles = forward_model.compute_quantiles(
                forward_model.response.apply_forward_model(forward_model.to_working_grid(cube)) + noise
            )
            residuals.append((quantiles - target_quantiles) / (QUANTILE_TOLERANCE * np.ptp(target_quantiles)))
        return np.concatenate(residuals)

    ranges = [M_MIN_RANGE, PHOTONS_PER_ATOM_RANGE, *[(10 ** LOG_LX_RANGE[0], 10 ** LOG_LX_RANGE[1])] * has_heating]
    low, high = np.log(np.array(ranges)).T
    start_count = START_POINTS_PER_PARAMETER * len(ranges) * (1 + has_heating)
    starts = low + (high - low) * scipy.stats.qmc.Halton(len(ranges), scramble=False).random(start_count + 1)[1:]
    start = min(starts, key=lambda log_parameters: np.square(compute_residuals(log_parameters)).sum())

    def compute_jacobian(log_parameters: np.ndarray) -> np.ndarray:
        """Use finite-difference steps large enough to change the ionisation state of many cells."""
        return optimize.approx_fprime(log_parameters, compute_residuals, (high - low) / 50)

    return simulate_cube(
        optimize.least_squares(
            compute_residuals, start, compute_jacobian, (low, high), xtol=3e-3, max_nfev=MAX_EVALUATIONS
        ).x
    )


def _measure_neutral_contrast(signal: np.ndarray, ionised: np.ndarray, lightcone: Lightcone) -> float:
    """Regress `signal` on 1 − `ionised`, in units of the brightness of heated gas. It is negative in absorption."""
    neutral = ionised.mean((0, 1)) - ionised
    heated_mk = lightcone.cosmology.neutral_brightness_mk(lightcone.central_redshift)
    return float(np.vdot(neutral, signal) / max(np.vdot(neutral, neutral), 1e-9) / heated_mk)


def _sample_band(forward_model: BandForwardModel, reference: np.ndarray) -> np.ndarray:
    mock, network = forward_model.to_working_grid(reference), load_pretrained_network(forward_model.data.device)
    observations = forward_model.data, forward_model.response.apply_forward_model(mock) + forward_model.sample_noise()
    with torch.no_grad():
        data_map, mock_map = (
            network.predict_posterior_mean(data, forward_model.response, forward_model.grid.shape)[0]
            for data in observations
        )
    correction = _match_scattering_statistics(data_map + mock - mock_map, mock, forward_model) - mock
    # Scales that the working grid does not resolve are taken from the reference simulation.
    band_reference = reference[..., forward_model.channels]
    return band_reference - band_reference.mean((0, 1)) + forward_model.grid.to_band_mk(correction[0].cpu().numpy())


def _match_scattering_statistics(start: Tensor, mock: Tensor, forward_model: BandForwardModel) -> Tensor:
    data, response, apply_filter = forward_model.data, forward_model.response, forward_model.apply_wiener_filter
    bank = WaveletBank(forward_model.grid.shape, (1, 1, 1), WAVELET_SCALE_COUNT)
    transform = ScatteringTransform(bank, start.device)

    def build_statistics_function(cube: Tensor) -> Callable[[Tensor], Tensor]:
        factors = compute_normalisation(transform(cube[0].movedim(2, 0)), bank, 1e-3)
        return lambda input_cube: to_normalised_vector(transform(input_cube[0].movedim(2, 0)), factors)

    compute_data_statistics, compute_signal_statistics = (
        build_statistics_function(apply_filter(data)),
        build_statistics_function(mock),
    )
    noiseless_data = response.apply_forward_model(start)
    noisy_statistics = torch.stack(
        [
            compute_data_statistics(apply_filter(noiseless_data + forward_model.sample_noise()))
            for _ in range(NOISE_REALISATION_COUNT)
        ]
    )
    target, prior = (
        compute_data_statistics(apply_filter(data))
        - noisy_statistics.mean(0)
        + compute_data_statistics(apply_filter(noiseless_data)),
        compute_signal_statistics(mock),
    )
    scatter = noisy_statistics.std(0) + PRIOR_SCATTER / 3

    def apply_perturbation(perturbation: Tensor) -> Tensor:
        """Add only the part of `perturbation` that the data do not constrain, to preserve well-measured modes."""
        return start + perturbation - apply_filter(response.apply_forward_model(perturbation))

    def compute_loss(perturbation: Tensor) -> dict[str, Tensor]:
        cube = apply_perturbation(perturbation)
        data_residuals = (compute_data_statistics(apply_filter(response.apply_forward_model(cube))) - target) / scatter
        prior_residuals = (compute_signal_statistics(cube) - prior) / PRIOR_SCATTER
        return {"data": data_residuals.square().sum(), "prior": prior_residuals.square().sum()}

    with torch.enable_grad():
        state = initialise_lbfgs(torch.zeros_like(start), compute_loss)
        for _ in range(LBFGS_EVALUATIONS):
            state = take_lbfgs_step(state, compute_loss)
    return apply_perturbation(state.position).detach()


def _match_power_and_histogram(reference: Lightcone, cube: np.ndarray) -> np.ndarray:
    """Alternately impose the power and histogram of `reference` on `cube`, giving sharp zero-valued bubbles."""
    values, (kx, ky, k_par) = (
        reference.brightness_temp,
        compute_wavenumber_grid(cube.shape, reference.cell_sizes_mpc, 2),
    )
    k = np.hypot(np.hypot(kx, ky), k_par)
    shells = np.rint(k * min(reference.sides_mpc) / (2 * np.pi * SHELL_WIDTH_MODES)).astype(np.int32)

    def compute_shell_power(modes: np.ndarray) -> np.ndarray:
        return np.bincount(shells.ravel(), np.square(abs(modes)).ravel()).clip(1e-30)

    # The channel means are not measured, so they follow a polynomial fit to those of the simulation.
    means, channel_indices = values.mean((0, 1)), np.arange(cube.shape[2])
    degree = min(2 + int(reference.sides_mpc[2] / MAX_BAND_LENGTH_MPC), 6)
    trend = np.polynomial.Polynomial.fit(channel_indices, means, degree)(channel_indices).astype(np.float32)
    target_power, sorted_values = compute_shell_power(fft.rfftn(values - means)), np.sort(values, None)
    for _ in range(MATCHING_ITERATIONS):
        modes = fft.rfftn(cube - cube.mean((0, 1)))
        modes *= np.sqrt(target_power / compute_shell_power(modes))[shells]
        order = np.argsort(fft.irfftn(modes, cube.shape) + trend, None)
        cube = np.empty(cube.shape, np.float32)
        cube.ravel()[order] = sorted_values
    return cube
