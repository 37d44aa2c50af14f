"""Train the U-Net, with a new noise realisation at every step."""

from collections.abc import Generator, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from eorlab.io.storage import PathLike
from eorlab.ml.muon import MUON_STEP_RMS, Muon, initialise_moments
from eorlab.ml.training import compute_rate_factor, iter_training_steps
from eorlab.provenance import build_provenance
from eorlab.recovery.unet.calibration import calibrate_logits
from eorlab.recovery.unet.contrast import measure_contrast_features
from eorlab.recovery.unet.feature_network import FeatureNetwork, train_feature_network
from eorlab.recovery.unet.network import INPUT_SCALE, RecoveryUNet, compute_scale
from eorlab.recovery.unet.response import Response
from eorlab.recovery.unet.training_data import (
    OBSERVATIONS_PER_SEED,
    SIGNALS_PER_SEED,
    TrainingSample,
    simulate_training_sample,
)
from eorlab.runtime.cluster import map_tasks
from eorlab.runtime.devices import check_gpu_memory, choose_device, use_device
from eorlab.runtime.memory import require_memory
from eorlab.runtime.steps import Progress

BATCH_SIZE = 2
LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.05
REPORT_INTERVAL = 10
WARM_UP_FRACTION = 0.03
# Fractional augmentation of the signal and noise amplitudes, for differences between codes and noise-level errors.
GAIN_SCATTER = 0.05
NOISE_SCATTER = 0.02
INTERMEDIATE_LOSS_WEIGHT = 0.1
BYTES_PER_SEED = 25e6
# Signals are drawn equally often from this many ranges of the ionised fraction. The prior of the sources alone makes a
# third of them nearly neutral, and the network then takes the bubbles of a faint signal for heated gas.
IONISED_FRACTION_BINS = 10
MAX_CALIBRATION_SAMPLES = 2400
CALIBRATION_CELLS_PER_SAMPLE = 256

# The data, their response, the signals and the ionised fractions.
type Batch = tuple[Tensor, Response, Tensor, Tensor]


class TrainingDataset:
    """Training samples of one shape, stored on `device`."""

    def __init__(self, samples: Sequence[TrainingSample], device: torch.device) -> None:
        self.signals = torch.stack([torch.from_numpy(sample.signals).to(device) for sample in samples])
        self.ionised = torch.stack([torch.from_numpy(sample.ionised).to(device) for sample in samples])
        fractions = np.concatenate([sample.ionised.mean((1, 2, 3), float) for sample in samples])
        bins = np.minimum(fractions * IONISED_FRACTION_BINS, IONISED_FRACTION_BINS - 1).astype(int)
        self._cumulative_weights = torch.from_numpy(np.cumsum(1 / np.bincount(bins)[bins])).to(device)
        responses = [
            [torch.from_numpy(field).to(device) for field in response_fields]
            for sample in samples
            for response_fields in sample.responses
        ]
        fields = Response(*(_stack_padded(tensors) for tensors in zip(*responses, strict=True)))
        self.responses = fields._replace(
            relative_noise_variance=fields.relative_noise_variance.where(fields.mode_indices > 0, 1)
        )

    def sample_batch(self, batch_size: int, step: int, generator: torch.Generator) -> Batch:
        """Sample signals and observe them. `step` selects the flips, shifts and transpose."""
        device = self.signals.device
        levels = torch.rand(batch_size, generator=generator, device=device) * self._cumulative_weights[-1]
        rows = torch.searchsorted(self._cumulative_weights[:-1], levels)
        seed, signal = rows // SIGNALS_PER_SEED, rows % SIGNALS_PER_SEED
        observation = torch.randint(OBSERVATIONS_PER_SEED, (batch_size,), generator=generator, device=device)
        response = Response(*(field[seed * OBSERVATIONS_PER_SEED + observation] for field in self.responses))
        truths = torch.stack([self.signals[seed, signal], self.ionised[seed, signal]]).float()
        truths = truths.flip([axis for axis, bit in ((2, 1), (3, 2)) if step & bit]).roll(
            (step // 8, step // 64), (2, 3)
        )
        signals, ionised = (truths.transpose(2, 3) if step & 4 else truths).contiguous()
        gains = torch.randn(2, batch_size, 1, 1, 1, generator=generator, device=device)
        signals = response.subtract_sky_mean(signals) * (1 + GAIN_SCATTER * gains[0])
        white_noise = torch.randn(signals.shape, generator=generator, device=device) * (1 + NOISE_SCATTER * gains[1])
        return response.apply_forward_model(signals) + response.scale_noise(white_noise), response, signals, ionised


def retrain_network(
    output_path: PathLike,
    seed_count: int,
    step_count: int,
    batch_size: int,
    device: str,
    scheduler: str | None = None,
    *,
    workers: int | None = None,
    overwrite: bool = False,
) -> Generator[Progress]:
    """Simulate `seed_count` samples, train a new network for `step_count` steps, and save it to `output_path`."""
    torch_device, samples = choose_device(device), {}
    require_memory(seed_count * BYTES_PER_SEED, "Training the network", "Reduce `seeds`.")
    check_gpu_memory(seed_count * BYTES_PER_SEED, "Training the network", "Reduce `seeds`", torch_device)
    for index, sample in map_tasks(
        simulate_training_sample,
        range(seed_count),
        bytes_per_task=1e9,
        scheduler=scheduler,
        workers=workers,
    ):
        samples[index] = sample
        yield Progress(len(samples), seed_count + step_count, "Simulating")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = RecoveryUNet()
    for step in train_network(
        network, (samples[index] for index in range(seed_count)), step_count, torch_device, batch_size
    ):
        yield Progress(seed_count + step.done, seed_count + step_count, step.stage, step.metrics)
    network.save(
        output_path, build_provenance(seeds=seed_count, steps=step_count, batch=batch_size), overwrite=overwrite
    )


def train_network(
    network: RecoveryUNet,
    samples: Iterable[TrainingSample],
    step_count: int,
    device: torch.device,
    batch_size: int = BATCH_SIZE,
) -> Generator[Progress, None, RecoveryUNet]:
    by_shape: dict[tuple[int, ...], list[TrainingSample]] = {}
    for sample in samples:
        by_shape.setdefault(sample.signals.shape, []).append(sample)
    with use_device(device):
        datasets, network = [TrainingDataset(group, device) for group in by_shape.values()], network.to(device).train()
    sample_counts = torch.tensor([float(len(group)) for group in by_shape.values()])
    dataset_indices = torch.multinomial(sample_counts, step_count, True, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator(device).manual_seed(0)
    weights = {
        name: weight for name, weight in network.named_parameters() if not name.startswith(("classifier", "calibrator"))
    }
    rates = {
        name: LEARNING_RATE * MUON_STEP_RMS * max(weights[name].shape) ** 0.5 for name in network.list_hidden_matrices()
    }
    muon, moments = Muon(rates, LEARNING_RATE, LEARNING_RATE * WEIGHT_DECAY), initialise_moments(weights)
    features, signs = [], []

    def take_step(step: int) -> Tensor:
        with use_device(device):
            data, response, signals, ionised = datasets[dataset_indices[step]].sample_batch(batch_size, step, generator)
            features.append(measure_contrast_features(data, response, signals.shape[1:]))
            signs.append(compute_contrast_signs(signals, ionised))
            losses = compute_losses(network, data, response, signals, ionised)
            gradients = torch.autograd.grad(
                losses[-1] + INTERMEDIATE_LOSS_WEIGHT * sum(losses[:-1]), list(weights.values())
            )
            scale = 1 / torch.nn.utils.get_total_norm(gradients).clip(1)
            rate_factor = compute_rate_factor(step, step_count, WARM_UP_FRACTION * step_count)
            muon.update_weights(weights, moments, (scale * gradient for gradient in gradients), step, rate_factor)
        return losses[-1]

    yield from iter_training_steps(take_step, step_count, REPORT_INTERVAL)
    with use_device(device):
        train_classifier(network.classifier, torch.cat(features), torch.cat(signs) < 0, generator)
        batches = (
            datasets[index].sample_batch(batch_size, step, generator)
            for step, index in enumerate(dataset_indices[: MAX_CALIBRATION_SAMPLES // batch_size + 1])
        )
        train_calibrator(network.eval(), batches, generator)
    return network


def train_classifier(
    classifier: FeatureNetwork, features: Tensor, is_absorption: Tensor, generator: torch.Generator
) -> None:
    """Train `classifier` in place, on the `features` of the batches that the U-Net has seen."""

    def compute_loss(outputs: Tensor, rows: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs[:, 0], is_absorption[rows].float())

    train_feature_network(classifier, features, compute_loss, generator)


def train_calibrator(network: RecoveryUNet, batches: Iterable[Batch], generator: torch.Generator) -> None:
    """Train the calibrator of `network` in place, on random cells of its maps of `batches`."""
    columns = []
    with torch.no_grad():
        for data, response, signals, ionised in batches:
            signs = compute_contrast_signs(signals, ionised)
            _, logits, features = network.predict_with_features(data, response, signals.shape[1:], signs)
            size = (CALIBRATION_CELLS_PER_SAMPLE,)
            cells = torch.randint(logits[0].numel(), size, generator=generator, device=logits.device)
            cubes = logits, ionised, response.map_weight.expand_as(logits)
            columns.append([features, *(cube.flatten(1)[:, cells] for cube in cubes)])
    features, logits, ionised, weights = map(torch.cat, zip(*columns, strict=True))

    def compute_loss(coefficients: Tensor, rows: Tensor) -> Tensor:
        calibrated = calibrate_logits(logits[rows], coefficients)
        return functional.binary_cross_entropy_with_logits(calibrated, ionised[rows], weights[rows])

    train_feature_network(network.calibrator, features, compute_loss, generator)


def compute_contrast_signs(signals: Tensor, ionised: Tensor) -> Tensor:
    """Return 1 for each of the zero-mean `signals` that is darker where it is `ionised`, and −1 for the others."""
    return 1 - 2 * ((signals * ionised).sum((1, 2, 3)) > 0).float()


def compute_losses(
    network: RecoveryUNet, data: Tensor, response: Response, signals: Tensor, ionised: Tensor
) -> list[Tensor]:
    """Return the loss of each pass: the squared error of the scaled signal plus the cross-entropy of `ionised`."""
    scale, weights = compute_scale(data, response)[0], response.map_weight
    return [
        torch.mean(
            weights
            / weights.mean()
            * (
                2 * INPUT_SCALE * ((signal - signals) / scale).square()
                + functional.binary_cross_entropy_with_logits(logits, ionised, reduction="none")
            )
        )
        for signal, logits in network(data, response, signals.shape[1:], compute_contrast_signs(signals, ionised))
    ]


def _stack_padded(tensors: Sequence[Tensor]) -> Tensor:
    """Stack `tensors`, padding each with zero tiles to the largest tile count."""
    return torch.nn.utils.rnn.pad_sequence(list(tensors), batch_first=True)
