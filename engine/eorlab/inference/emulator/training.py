"""Train an emulator of each statistic's ensemble mean on a campaign, and estimate its covariance."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.inference.datasets.campaign import Campaign
from eorlab.inference.emulator.adam_trainer import EmulatorTrainer
from eorlab.inference.emulator.calibration import fit_calibration
from eorlab.inference.emulator.covariance import Covariance
from eorlab.inference.emulator.emulator import Emulator, StatisticEmulator, compute_error_scale
from eorlab.inference.emulator.held_out_fits import fit_held_out_mocks
from eorlab.inference.emulator.mlp import Network
from eorlab.inference.emulator.splits import Splits
from eorlab.inference.npe.estimator import PosteriorEstimator
from eorlab.inference.npe.estimator_fit import TRAINING_STEPS, fit_posterior_estimator
from eorlab.inference.settings import TrainSettings
from eorlab.inference.summaries.protocol import SPECTRA, normalise_statistic_name, split_statistic
from eorlab.inference.summaries.spectra import find_bin_indices, find_monopole_indices
from eorlab.io.checkpoint import Checkpoint
from eorlab.io.storage import PathLike, StoredFormat, check_output_absent
from eorlab.runtime.steps import CompletedRun, GeneratorResult, Progress

TRAINING_CHECKPOINT = StoredFormat("training checkpoint", 2)
EPOCHS_PER_STEP = 25
# Fractions of each bin's RMS power over the design. Multipoles cross zero, so their floor is higher.
MONOPOLE_FLOOR = 0.05
MULTIPOLE_FLOOR = 0.5
# Distinct mock points per component of the sample variance correction. With fewer in total, the mocks are local.
POINTS_PER_COMPONENT = 100
MAX_COMPONENTS = 30
CORRECTION_ITERATIONS = 6


def train(
    campaign: Campaign, settings: TrainSettings | None = None, out: PathLike | None = None, *, overwrite: bool = False
) -> CompletedRun[Progress, Emulator]:
    """Train an emulator of each spectrum and a posterior network for each summary, and calibrate them.

    Each network is sized to the campaign and stops early when its validation loss no longer improves. A statistic
    with a validation R² below 0.1 is excluded; `EorlabError` is raised if all are.

    Parameters
    ----------
    campaign
        From `run_campaign` or `Campaign.load`.
    settings
        The statistics, the maximum number of epochs and the seed.
    out
        The output path of the emulator. An interrupted run resumes from a checkpoint beside it.
    overwrite
        Replace `out`, and any checkpoint of another run.

    Returns
    -------
    CompletedRun
        Its ``result`` is the `Emulator`, and its steps hold the losses at every 25 epochs.

    Examples
    --------
    >>> emulator = eorlab.train(eorlab.Campaign.load("campaign")).result  # doctest: +SKIP
    """
    return CompletedRun(iter_training(campaign, settings, out, overwrite=overwrite))


def iter_training(
    campaign: Campaign, settings: TrainSettings | None = None, out: PathLike | None = None, *, overwrite: bool = False
) -> Generator[Progress, None, Emulator]:
    """Run `train` one step at a time, for a live display or to stop early.

    Parameters
    ----------
    campaign, settings, out, overwrite
        As for `train`.

    Yields
    ------
    Progress
        The ``statistic``, ``epoch``, ``training_loss`` and ``test_loss``, every 25 epochs.
        The generator returns the `Emulator`.

    Examples
    --------
    >>> for step in eorlab.iter_training(eorlab.Campaign.load("campaign"), out="emulator.h5"):  # doctest: +SKIP
    ...     print(step.statistic, step.epoch, step.test_loss)
    """
    settings = settings or TrainSettings()
    if out is not None:
        check_output_absent(out, overwrite)
    names, summaries = _select_statistics(campaign, settings)
    network_count = len(names) + len(summaries) * len(campaign.setup.cases)
    splits = Splits(campaign, settings.seed)
    training_settings = settings.as_dict() | {"statistics": settings.statistics or ",".join(SPECTRA)}
    checkpoint = Checkpoint(out, TRAINING_CHECKPOINT, campaign=campaign.fingerprint, **training_settings)
    saved, statistics, excluded_r2 = checkpoint.read(restart=overwrite), {}, {}
    # Checkpoints of format 1 predate early stopping, so training restarts.
    saved = {} if "descent" in saved and "best" not in saved["descent"] else saved
    for index, name in enumerate(names):
        training_set, keys = (
            _StatisticTrainingSet(campaign, splits, name),
            [f"{name} {n}" for n in range(len(splits.validation_masks))],
        )
        if keys[0] not in saved:
            trainer = EmulatorTrainer(splits, training_set.spectra, training_set.floor, settings.epochs, settings.seed)
            if "descent" in saved:
                trainer.restore(saved.pop("descent"))
            for step in trainer.iter_epochs(EPOCHS_PER_STEP):
                checkpoint.save_if_due(partial(_get_checkpoint_state, saved, trainer))
                yield _report_network(step, name, index, network_count, settings.epochs)
            saved |= {key: network.to_dataset() for key, network in zip(keys, trainer.export_networks(), strict=True)}
        model = training_set.build_emulator([Network.from_dataset(saved[key]) for key in keys])
        if model.is_predictive:
            statistics[name] = model
        else:
            excluded_r2[name] = model.r2
    estimators: dict[str, dict[str, PosteriorEstimator]] = {name: {} for name in summaries}
    for index, (name, case) in enumerate(product(summaries, campaign.setup.cases), len(names)):
        if (key := f"{name}, {case}") not in saved:
            fitting = GeneratorResult(
                _fit_summary_estimator(campaign, name, case, min(TRAINING_STEPS, settings.epochs))
            )
            for step in fitting:
                yield _report_network(step, name, index, network_count, settings.epochs)
            saved[key] = fitting.result.stored
            checkpoint.save_if_due(saved.copy)
        estimators[name][case] = PosteriorEstimator(saved[key])
    if not statistics and not estimators:
        checkpoint.remove()
        raise EorlabError(
            f"The emulator predicts nothing: its best validation R² is {max(excluded_r2.values()):.2f}. "
            "Check that each row's parameters belong to its lightcone, or train on more or larger lightcones, "
            "over wider ranges or for more epochs (`epochs`)."
        )
    record = {"campaign": campaign.settings, "training": training_settings, "left_out": excluded_r2}
    emulator = Emulator(campaign.setup, statistics, record, estimators)
    if out is not None:
        emulator.save(out, overwrite=overwrite)
    checkpoint.remove()
    return emulator


def _report_network(step: Progress, statistic: str, index: int, network_count: int, epochs: int) -> Progress:
    """Convert the `step` of network `index` to the progress of the whole run, in which each counts `epochs`."""
    metrics = {
        "statistic": statistic,
        "epoch": step.done,
        "training_loss": step.training_loss,
        "test_loss": step.test_loss,
    }
    return Progress(index * epochs + epochs * step.done // step.total, network_count * epochs, "Training", metrics)


def _get_checkpoint_state(finished: dict[str, xr.Dataset], trainer: EmulatorTrainer) -> dict[str, xr.Dataset]:
    return {**finished, "descent": trainer.to_dataset()}


def _select_statistics(campaign: Campaign, settings: TrainSettings) -> tuple[list[str], list[str]]:
    """Return the requested spectra that have more bins than there are parameters, and the requested summaries."""
    config = campaign.setup
    default_statistics = ",".join([*SPECTRA, *config.summaries, "+".join(config.summaries)]).rstrip(",")
    names = list(dict.fromkeys(map(normalise_statistic_name, (settings.statistics or default_statistics).split(","))))
    summaries = [name for name in names if name not in SPECTRA]
    if missing := [part for name in summaries for part in split_statistic(name) if part not in config.summaries]:
        raise EorlabError(f"The campaign did not measure {missing[0]}. Run one that does (`summaries`).")
    spectra = [
        name
        for name in names
        if name in SPECTRA and len(find_bin_indices(name, config.spectra.bins)) > len(config.prior.names)
    ]
    if not spectra and not summaries:
        raise EorlabError("The campaign's grid is too coarse for these statistics. Run one with more cells or bins.")
    return spectra, summaries


def _fit_summary_estimator(
    campaign: Campaign, statistic: str, case: str, steps: int
) -> Generator[Any, None, PosteriorEstimator]:
    """Train on the mocks only if they span the prior, since the design's few seeds understate the cosmic variance."""
    runs, config = campaign.runs, campaign.setup
    point = np.unique(runs.point.values, axis=0, return_inverse=True)[1]
    mocks_span_prior = len(set(point[runs.mock.values])) > point.max() / 3
    rows = runs.mock.values if mocks_span_prior else np.ones(len(point), bool)
    groups = runs.seed.values[rows] if mocks_span_prior and len(set(point[rows])) == rows.sum() else point[rows]
    features = np.concatenate([runs[f"{part}, {case}"].values[rows] for part in split_statistic(statistic)], 2)
    values = np.hstack([runs[name].values[rows] for name in ("point", "derived") if name in runs])
    return fit_posterior_estimator(features, values, config.targets, len(config.prior.names), groups, steps)


class _StatisticTrainingSet:
    """The training targets of the statistic `name`: at each design point, the mean spectrum over its seeds."""

    def __init__(self, campaign: Campaign, splits: Splits, name: str) -> None:
        self._name, self._splits, self._config = name, splits, campaign.setup
        self._positions = find_bin_indices(name, campaign.setup.spectra.bins)
        bins = campaign.setup.spectra.bins.isel(bin=self._positions)
        self._monopoles = find_monopole_indices(bins)
        sums = np.zeros((len(splits.unit_coordinates), len(self._positions)))
        np.add.at(sums, splits.point_indices, campaign.runs.signal.values[splits.design_mask][:, self._positions])
        self.spectra = sums / np.bincount(splits.point_indices)[:, None]
        rms_power = np.sqrt(np.mean(self.spectra[splits.training_mask] ** 2, 0))[self._monopoles]
        if not (rms_power > 0).all():
            raise EorlabError(
                f"A bin of {name} has zero power in every lightcone of the campaign. Check that they contain a signal."
            )
        self.floor = (rms_power * np.where(bins.multipole.values, MULTIPOLE_FLOOR, MONOPOLE_FLOOR)).astype(np.float32)

    def build_emulator(self, networks: list[Network]) -> StatisticEmulator:
        """Build the emulator from `networks[0]`, with each point's error from the network that held it out."""
        splits, mocks = self._splits, self._splits.mocks.isel(bin=self._positions)
        truth = self.spectra[splits.is_validated]
        residuals = (
            _predict_spectra(networks, splits.unit_coordinates, splits.model_indices)[splits.is_validated] - truth
        )
        errors = residuals / compute_error_scale(truth, self.floor, self._monopoles)
        r2 = float(1 - np.mean(np.mean(residuals**2, 0) / truth.var(0)))
        if splits.has_separate_design:
            count = min(MAX_COMPONENTS, splits.mock_point_count // POINTS_PER_COMPONENT)
            networks = [correct_sample_variance(networks[0], splits.mock_coordinates, mocks.signal.values, count)]
        means = _predict_spectra(networks, splits.mock_coordinates, splits.mock_model_indices)
        error_scales = compute_error_scale(means, self.floor, self._monopoles)
        local = splits.has_separate_design and splits.mock_point_count < POINTS_PER_COMPONENT

        def estimate_covariance(rows: np.ndarray | slice) -> Covariance:
            return Covariance.estimate(mocks.isel(run=rows), means[rows], error_scales[rows], errors if local else None)

        rms = np.sqrt(np.mean(errors**2, 0))
        model = StatisticEmulator(self._name, self._config, networks[0], estimate_covariance(slice(None)), rms, r2)
        if not model.is_predictive:
            return model
        fold_models = [replace(model, network=network) for network in networks]
        fits = fit_held_out_mocks(fold_models, mocks, splits.mock_model_indices, estimate_covariance)
        return replace(model, calibration=fit_calibration(fits, local=local))


def correct_sample_variance(
    network: Network, unit_coordinates: np.ndarray, mocks: np.ndarray, component_count: int
) -> Network:
    """Correct `network` for the sample variance of the design's few seeds, using the spectra `mocks` of other seeds.

    Points with common seeds constrain differences between models almost without noise, but not their offset. The mean
    residual at `unit_coordinates` is regressed on `component_count` principal components of the last hidden layer.
    """
    features = network.compute_features(unit_coordinates).astype(float)
    centre = features.mean(0)
    components = np.linalg.svd(features - centre, full_matrices=False)[2][:component_count].T
    basis = np.column_stack([(features - centre) @ components, np.ones(len(unit_coordinates))])
    for _ in range(CORRECTION_ITERATIONS):
        means = network(unit_coordinates)
        # Divide by the derivative of sinh. A fit in asinh space would estimate the median, not the mean.
        coefficients = np.linalg.lstsq(basis, (mocks - means) / np.hypot(means, network.floor))[0]
        coefficients /= abs(basis @ coefficients).max(0).clip(1)  # a longer Gauss-Newton step can diverge
        network = network.with_output_shifted(
            components @ coefficients[:-1], coefficients[-1] - centre @ components @ coefficients[:-1]
        )
    return network


def _predict_spectra(networks: list[Network], unit_coordinates: np.ndarray, network_indices: np.ndarray) -> np.ndarray:
    """Evaluate `networks[network_indices[i]]` at each point `unit_coordinates[i]`."""
    return np.array([network(unit_coordinates) for network in networks])[
        network_indices, np.arange(len(unit_coordinates))
    ]
