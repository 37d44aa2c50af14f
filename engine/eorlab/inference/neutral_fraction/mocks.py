"""Observe the noise-free mocks of a grid as a lightcone was observed, and measure their summaries."""

import hashlib
from collections.abc import Sequence
from itertools import batched

import numpy as np
import xarray as xr

from eorlab.inference.neutral_fraction.sky_mocks import MockGrid, check_redshift_range, hash_identity
from eorlab.inference.neutral_fraction.source_prior import build_targets, compute_log_ratio, get_prior
from eorlab.inference.summaries.chunked_cube import ChunkedCube
from eorlab.inference.summaries.preprocessing import SummaryPreprocessor, compute_slice_weights
from eorlab.inference.summaries.protocol import measure_summaries, split_statistic
from eorlab.lightcone import Lightcone
from eorlab.recovery.foregrounds.covariance_model import BandCovarianceModel
from eorlab.telescope.elevation import compute_track_efficiency
from eorlab.telescope.observation import get_observation_settings, recorded
from eorlab.telescope.observed_band import get_wedge_redshift

# Comoving depth of one redshift bin of the history, and limits on the number of bins.
HISTORY_STEP_MPC = 50.0
MIN_HISTORY_STEPS = 3
MAX_HISTORY_STEPS = 32
# Stored cells whose summaries are measured in one call. Shorter calls leave threads waiting for the interpreter lock.
CELLS_PER_BATCH = 400_000


class MockConfig:
    """The configuration of the mocks of `lightcone`: their `grid`, and its flags, observation and fitted `foregrounds`.

    If `lightcone` is a range of the channels of `untrimmed`, the mocks are simulated for all of those.
    """

    def __init__(
        self,
        lightcone: Lightcone,
        mocks: int | None = None,
        foregrounds: Sequence[BandCovarianceModel] | None = None,
        segment_count: int = 1,
        *,
        assume_heated: bool = False,
        untrimmed: Lightcone | None = None,
    ) -> None:
        check_redshift_range(lightcone)
        observation_settings, has_noise = get_observation_settings(lightcone), recorded(lightcone) is not None
        self.preprocessor = SummaryPreprocessor(
            lightcone, observation_settings, noise=has_noise, flagged=lightcone.flagged, foregrounds=foregrounds
        )
        self.grid = MockGrid(
            lightcone if untrimmed is None else untrimmed, mocks, segment_count, assume_heated=assume_heated
        )
        first_channel = int(abs(self.grid.redshifts - lightcone.redshifts[0]).argmin())
        self.channels = slice(first_channel, first_channel + lightcone.shape[2])

        steps = int(np.clip(round(lightcone.sides_mpc[2] / HISTORY_STEP_MPC), MIN_HISTORY_STEPS, MAX_HISTORY_STEPS))
        self.channel_weights = compute_slice_weights(lightcone, steps)
        self.redshifts = lightcone.redshifts @ self.channel_weights
        self.prior = get_prior(assume_heated=assume_heated)
        self.targets = build_targets(self.prior, self.redshifts.tolist())
        self.identity = self.grid.identity | {
            "channels": [self.channels.start, self.channels.stop],
            "flagged": np.flatnonzero(lightcone.flagged),
            "observation": observation_settings
            and {name: _normalise_number(value) for name, value in observation_settings.as_dict().items()},
            "noise": has_noise,
        }
        if foregrounds:
            self.identity["cleaned_like"] = lightcone.fingerprint
        if observation_settings and (efficiency := compute_track_efficiency(observation_settings)) < 1:
            self.identity["track_efficiency"] = round(efficiency, 4)
        if observation_settings and observation_settings.wedge_deg is not None:
            self.identity["wedge_redshift"] = round(get_wedge_redshift(lightcone), 3)
        if foregrounds and not observation_settings:
            operator = self.preprocessor.operator
            arrays = (operator.noise_variance, operator.primary_beam, operator.taper, operator.removed_maps)
            self.identity["noise"] = [
                None if array is None else hashlib.sha256(array.tobytes()).hexdigest() for array in arrays
            ]
        self.key = hash_identity(self.identity)

    def compute_targets(self, sky_mocks: xr.Dataset) -> np.ndarray:
        """Return the true values of `targets` over (mock, target), for `sky_mocks` cut to `channels`."""
        neutral_fraction = sky_mocks.neutral_fraction.values
        weights = np.column_stack([self.channel_weights.mean(1), self.channel_weights])
        binned = [neutral_fraction @ weights]
        if not self.grid.assume_heated:
            binned.append(compute_log_ratio(neutral_fraction, sky_mocks.cmb_over_spin.values, weights))
        means, histories = [values[:, :1] for values in binned], [values[:, 1:] for values in binned]
        return np.hstack([sky_mocks.sources.values, *means, *histories])


def summarise_mocks(sky_mocks: xr.Dataset, config: MockConfig, summaries: Sequence[str]) -> xr.Dataset:
    """Observe `sky_mocks` with `config`, and return their `summaries`, true `targets` and `seed`."""
    sky_mocks, preprocessor = sky_mocks.isel(channel=config.channels), config.preprocessor
    columns = [sky_mocks[name].values for name in ("levels", "level_mk", "noise_seed")]
    observations = (
        preprocessor.build_chunks(preprocessor.observe_modes(preprocessor.compute_sky_modes(levels * level_mk), seed))
        for levels, level_mk, seed in zip(*columns, strict=True)
    )
    # Every chunk is summarised alone, so the chunks of several mocks can share one call.
    batches = [
        measure_summaries(
            summaries, ChunkedCube(np.concatenate([chunks.cubes for chunks in batch]), preprocessor.cell_sizes_mpc)
        )
        for batch in batched(observations, max(1, CELLS_PER_BATCH // columns[0][0].size), strict=False)
    ]
    dataset = xr.Dataset({"targets": (("mock", "target"), config.compute_targets(sky_mocks)), "seed": sky_mocks.seed})
    for name in summaries:
        features = np.concatenate([batch[name] for batch in batches])
        dimensions = "mock", "stretch", f"{name}_feature"
        dataset[name] = dimensions, features.reshape(-1, preprocessor.chunk_count, features.shape[1])
    return dataset


def concatenate_features(mocks: xr.Dataset, statistic: str) -> np.ndarray:
    """Return the features of `statistic` over (mock, chunk, feature)."""
    return np.concatenate([mocks[name].values for name in split_statistic(statistic)], 2)


def _normalise_number(value: object) -> object:
    """Convert an integer `value` to float, so that 1000 and 1000.0 hash equally."""
    return float(value) if isinstance(value, int) else value
