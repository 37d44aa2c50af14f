"""A small network from summary features of a band to a few numbers, and its training."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from eorlab.ml.training import compute_rate_factor, iter_training_steps

HIDDEN_WIDTH = 64
STEP_COUNT = 600
BATCH_SIZE = 256
LEARNING_RATE = 3e-3
WEIGHT_DECAY = 1.0
WARM_UP_FRACTION = 0.03


class FeatureNetwork(nn.Module):
    """A perceptron with standardised inputs. Its outputs are 0 until it is trained."""

    feature_means: Tensor
    feature_deviations: Tensor

    def __init__(self, feature_count: int, output_count: int) -> None:
        super().__init__()
        self.register_buffer("feature_means", torch.zeros(feature_count))
        self.register_buffer("feature_deviations", torch.ones(feature_count))
        self.layers = nn.Sequential(
            nn.Linear(feature_count, HIDDEN_WIDTH),
            nn.SiLU(),
            nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH),
            nn.SiLU(),
            nn.Linear(HIDDEN_WIDTH, output_count),
        )
        for weight in self.layers[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers((features - self.feature_means) / self.feature_deviations)


def train_feature_network(
    network: FeatureNetwork,
    features: Tensor,
    compute_loss: Callable[[Tensor, Tensor], Tensor],
    generator: torch.Generator,
) -> None:
    """Train `network` in place to minimise `compute_loss(outputs, rows)`, over batches of the rows of `features`."""
    network.feature_means, network.feature_deviations = features.mean(0), features.std(0, correction=0).clip(1e-3)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY)
    step_count = min(STEP_COUNT, len(features))

    def take_step(step: int) -> Tensor:
        rows = torch.randint(len(features), (BATCH_SIZE,), generator=generator, device=features.device)
        loss = compute_loss(network(features[rows]), rows)
        rate_factor = compute_rate_factor(step, step_count, WARM_UP_FRACTION * step_count)
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * rate_factor
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss

    list(iter_training_steps(take_step, step_count, step_count))
