"""Training data for the U-Net: simulated signals on random grids, with several random observations of each grid."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from eorlab.cosmology import Cosmology
from eorlab.lightcone import Lightcone
from eorlab.recovery.bands import Band
from eorlab.recovery.data import FUNDAMENTAL_MODES, Measurement
from eorlab.recovery.imaging.window import SkyWindow
from eorlab.recovery.signal_model import compute_fiducial_power
from eorlab.recovery.unet.grid import CELL_MPC, WorkingGrid
from eorlab.recovery.unet.response import compute_response
from eorlab.simulation.linear_theory import LinearTheory
from eorlab.simulation.model import Universe
from eorlab.simulation.source_prior import sample_prior
from eorlab.simulation.volume import Volume
from eorlab.telescope.noise import compute_thermal_variance
from eorlab.telescope.settings import ObserveSettings

FIRST_SEED = 5 * 10**12
# Working-grid sizes as (cells per sky axis, slices). Sample i uses entry i modulo their count.
SHAPES = (40, 64), (48, 48), (40, 64), (56, 32)
SIGNALS_PER_SEED = 12
OBSERVATIONS_PER_SEED = 6
# The probability of saturated heating, in addition to the prior's own.
HEATED_PROBABILITY = 0.25
# The probability of an image with a taper and a Gaussian primary beam, and the beam's FWHM over the field's side.
WINDOW_PROBABILITY = 0.35
BEAM_WIDTH_RANGE = (0.5, 2.5)
REDSHIFT_RANGE = (6.0, 12.0)
HOURS_RANGE = (40.0, 20000.0)
# The sampling probability of each simulation cell size in Mpc. Small cells are the most expensive.
CELL_SIZE_PROBABILITIES = {1.5: 0.08, 2.0: 0.16, 2.4: 0.14, 3.0: 0.42, 4.0: 0.12, 6.0: 0.08}


class TrainingSample(NamedTuple):
    """One seed's `signals` and `ionised` fractions on the working grid, and the fields of several `Response` tuples."""

    signals: np.ndarray
    ionised: np.ndarray
    responses: list[list[np.ndarray]]


def simulate_training_sample(index: int) -> TrainingSample:
    rng = np.random.default_rng([FIRST_SEED, index])
    volume = _sample_volume(*SHAPES[index % len(SHAPES)], rng)
    universe = Universe(volume, FIRST_SEED + index)
    models = (
        sample_prior(volume, rng, assume_heated=rng.random() < HEATED_PROBABILITY) for _ in range(SIGNALS_PER_SEED)
    )
    lightcones = [universe.lightcone(model, drift=drift) for model, drift in models]
    template = lightcones[0].replace(brightness_temp=rng.standard_normal(lightcones[0].shape, np.float32), metadata={})
    observation_settings = ObserveSettings(
        layout=str(rng.choice(["AA*", "AA4"], p=[0.75, 0.25])),
        sensitivity=str(rng.choice(["analytic", "SKAO"])),
        hours_per_day=rng.uniform(2, 6),
    )
    variance = compute_thermal_variance(template, observation_settings)
    responses: list[list[np.ndarray]] = []
    while len(responses) < OBSERVATIONS_PER_SEED:
        band = _sample_band(template, variance, rng)
        if len(band.sampled_rings) > 3:
            grid = WorkingGrid(band)
            responses.append(
                [
                    field[0].numpy()
                    for field in compute_response(band, grid, _sample_foreground_covariances(band, rng))[0]
                ]
            )
    signals = [grid.from_band_mk(lightcone.brightness_temp) for lightcone in lightcones]
    ionised = [grid.resample_from_band((lightcone.brightness_temp == 0).astype(np.float32)) for lightcone in lightcones]
    return TrainingSample(np.array(signals, np.float16), np.array(ionised, np.float16), responses)


def _sample_volume(sky_cells: int, slice_count: int, rng: np.random.Generator) -> Volume:
    cosmology = Cosmology()
    side = sky_cells * CELL_MPC * rng.uniform(0.945, 1.055)
    length = CELL_MPC * (slice_count + rng.uniform(-3.2, 3.2))
    cell_count = 4 * round(
        side / rng.choice(list(CELL_SIZE_PROBABILITIES), p=list(CELL_SIZE_PROBABILITIES.values())) / 4
    )
    depth = side / cell_count if rng.random() < 0.75 else _sample_log_uniform(rng, 1.5, 6)
    channel_count = round(length / depth)
    redshifts = cosmology.redshifts_around(
        rng.triangular(REDSHIFT_RANGE[0], 7.5, REDSHIFT_RANGE[1]), channel_count, length / channel_count
    )
    theory = LinearTheory(replace(cosmology, sigma_8=cosmology.sigma_8 * rng.uniform(0.96, 1.04)))
    return Volume.from_channels((cell_count, cell_count), side / cell_count, redshifts, theory)


def _sample_band(template: Lightcone, variance: np.ndarray, rng: np.random.Generator) -> Band:
    channel_count, flagged = template.shape[2], np.zeros(template.shape[2], bool)
    if rng.random() < 0.2:
        flagged = rng.random(channel_count) < rng.uniform(0, 0.15)
        for start in rng.integers(channel_count, size=rng.integers(3)):
            flagged[start : start + rng.integers(1, channel_count // 8 + 2)] = True
    hours = np.exp(rng.triangular(*np.log([HOURS_RANGE[0], 1000, HOURS_RANGE[1]])))
    modes = np.zeros(variance.shape, np.complex64)
    variance, window = variance * np.float32(1000 / hours), None
    if rng.random() < WINDOW_PROBABILITY:
        radii = np.hypot(*np.ix_(*((np.arange(size) - size // 2) / size for size in template.shape[:2])))
        beam = 0.5 ** np.square(2 * radii / _sample_log_uniform(rng, *BEAM_WIDTH_RANGE))
        window = SkyWindow.from_beam(np.broadcast_to(beam[..., None], template.shape), is_periodic=rng.random() < 0.1)
        variance = variance * np.mean(window.taper**2) / np.mean(window.weights**2)
        variance[FUNDAMENTAL_MODES] = np.inf
    measurement = Measurement(template.with_flags(flagged), modes, variance, "a mock", window=window)
    return Band(measurement, slice(0, channel_count), np.array([0, channel_count]))


def _sample_foreground_covariances(band: Band, rng: np.random.Generator) -> list[np.ndarray]:
    """Sample smooth emission and a wedge of random slope, amplitude and steepness; zero with probability 0.33."""
    unflagged_count = int(band.unflagged.sum())
    if rng.random() < 0.33:
        return [np.zeros((unflagged_count, unflagged_count)) for _ in band.sampled_rings]
    smooth = np.polynomial.legendre.legvander(np.linspace(-1, 1, len(band.unflagged)), 5)[band.unflagged]
    smooth = smooth * _sample_log_uniform(rng, 30, 3000) * _sample_log_uniform(rng, 0.003, 0.08) ** np.arange(6)
    slope, floor = np.exp(rng.triangular(*np.log([0.02, 0.25, 3.5]))), rng.choice([0, rng.uniform(0, 0.06)])
    brightness, angular_index = _sample_log_uniform(rng, 3, 1e4), rng.uniform(-3, 0)
    edge_steepness, foregrounds = _sample_log_uniform(rng, 3, 60), []
    for ring in band.sampled_rings:
        amplitude = compute_fiducial_power(0.1) * (ring.k / 0.1) ** angular_index
        relative_delay = band.delays.k / (floor + slope * ring.k * np.exp(0.08 * rng.standard_normal()))
        wedge = band.select_unflagged(
            band.delays.compute_covariance(
                brightness * amplitude / (1 + relative_delay.clip(max=1e3) ** edge_steepness)
            )
        )
        foregrounds.append(
            wedge + smooth @ smooth.T * amplitude / (band.cell_mpc**2 * band.depth_mpc * len(band.unflagged))
        )
    return foregrounds


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())
