"""Training the U-Net."""

import numpy as np
import pytest
import torch

import eorlab
from eorlab.recovery.unet import training, training_data
from eorlab.recovery.unet.calibration import calibrate_logits
from eorlab.recovery.unet.contrast import FEATURE_COUNT
from eorlab.recovery.unet.feature_network import FeatureNetwork
from eorlab.recovery.unet.network import RecoveryUNet
from eorlab.recovery.unet.training import TrainingDataset, train_network


@pytest.fixture
def sample(monkeypatch):
    monkeypatch.setattr(training_data, "SHAPES", [(16, 16)])
    for module in (training_data, training):
        monkeypatch.setattr(module, "SIGNALS_PER_SEED", 1)
    return training_data.simulate_training_sample(0)


def test_training_reduces_loss_and_weights_round_trip(sample, tmp_path):
    torch.manual_seed(0)
    network = RecoveryUNet((8, 8, 8), 1)
    samples, device = [sample], torch.device("cpu")
    data, response, signals, ionised = TrainingDataset(samples, device).sample_batch(
        16, 0, torch.Generator().manual_seed(1)
    )

    def compute_loss():
        with torch.no_grad():
            logits = network(data, response, signals.shape[1:], training.compute_contrast_signs(signals, ionised))[-1][
                1
            ]
        return float(torch.nn.functional.binary_cross_entropy_with_logits(logits, ionised))

    initial_loss = compute_loss()
    eorlab.finish(train_network(network, samples, 40, device, 4))
    assert compute_loss() < 0.95 * initial_loss
    network.save(tmp_path / "network.h5", {})
    for saved, trained in zip(
        RecoveryUNet.load(tmp_path / "network.h5").parameters(), network.parameters(), strict=True
    ):
        torch.testing.assert_close(saved, trained.detach(), rtol=1e-3, atol=1e-6)


def test_classifier_learns_the_probability_of_a_logistic_model():
    generator = torch.Generator().manual_seed(0)
    features = 5 + 3 * torch.randn(8000, FEATURE_COUNT, generator=generator)
    expected = (features[:, 0] - 5).sigmoid()
    torch.manual_seed(0)
    training.train_classifier(
        classifier := FeatureNetwork(FEATURE_COUNT, 1), features, expected.bernoulli(generator=generator), generator
    )
    assert (classifier(features)[:, 0].sigmoid() - expected).abs().mean() < 0.1


def test_rare_ionised_fraction_is_drawn_as_often_as_a_common_one(sample):
    samples = [sample._replace(ionised=np.full_like(sample.ionised, fraction)) for fraction in (0, 0, 0, 0.5, 0, 1)]
    dataset = TrainingDataset(samples, torch.device("cpu"))
    fractions = dataset.sample_batch(300, 0, torch.Generator().manual_seed(0))[3].mean((1, 2, 3))
    np.testing.assert_allclose(fractions.unique(return_counts=True)[1], [100] * 3, atol=4 * np.sqrt(300 * 2 / 9))


def test_calibrator_recovers_a_known_slope_and_offset(sample):
    """The true probability is the network's, with half its logit, plus 1."""
    torch.manual_seed(0)
    network, generator = RecoveryUNet((8, 8, 8), 1).eval(), torch.Generator().manual_seed(0)
    data, response, signals, ionised = TrainingDataset([sample], torch.device("cpu")).sample_batch(64, 0, generator)
    signs = training.compute_contrast_signs(signals, ionised)
    with torch.no_grad():
        _, logits, features = network.predict_with_features(data, response, signals.shape[1:], signs)
    expected = (logits / 2 + 1).sigmoid()
    # The training reads each sign from the correlation of the true signal with the ionised fraction.
    signals = signs[:, None, None, None] * (expected.mean((1, 2, 3), keepdim=True) - expected)
    training.train_calibrator(network, [(data, response, signals, expected)] * 4, generator)
    actual = calibrate_logits(logits, network.calibrator(features)).sigmoid()
    assert (actual - expected).abs().mean() < 0.1 * (logits.sigmoid() - expected).abs().mean()
