"""The training and validation splits of a campaign, and the network size that they support."""

import numpy as np

from eorlab.errors import EorlabError
from eorlab.inference.datasets.campaign import Campaign
from eorlab.inference.emulator.emulator import MIN_MOCKS_PER_BIN

# A design with at least this many points uses the published layer widths and training fraction.
LARGE_DESIGN_POINTS = 500
PUBLISHED_LAYERS = (256, 256, 128, 128, 64)
TRAINING_FRACTION = 0.7
FOLD_COUNT = 5


class Splits:
    """The design points of `campaign`, and the held-out mocks from which the covariance is estimated.

    `validation_masks` is over (network, point), and the first network is the final one. For a small design it trains
    on all points, and `FOLD_COUNT` further networks cross-validate it.
    """

    def __init__(self, campaign: Campaign, seed: int) -> None:
        runs, prior = campaign.runs, campaign.setup.prior
        is_mock, points = runs.mock.values, runs.point.values
        self.has_separate_design = len(np.unique(points[~is_mock], axis=0)) >= 10
        self.design_mask = ~is_mock if self.has_separate_design else np.ones_like(is_mock)
        unique_points, self.point_indices = np.unique(points[self.design_mask], axis=0, return_inverse=True)
        self.unit_coordinates = prior.to_unit_cube(unique_points)
        order = np.random.default_rng(seed).permutation(len(unique_points))
        self.hidden_layers: tuple[int, ...]
        if len(unique_points) >= LARGE_DESIGN_POINTS:
            self.hidden_layers, self.validation_masks = (
                PUBLISHED_LAYERS,
                order[None] >= round(TRAINING_FRACTION * len(unique_points)),
            )
        else:
            self.hidden_layers = (int(np.clip(len(unique_points) // 4, 16, 64)),) * 2
            self.validation_masks = order % FOLD_COUNT == np.arange(-1, FOLD_COUNT)[:, None]
        self.training_mask, self.is_validated = ~self.validation_masks[0], self.validation_masks.any(0)
        self.model_indices = self.validation_masks.argmax(0)  # for each point, the network that holds it out

        rows = is_mock if self.has_separate_design else is_mock & self.is_validated[self.point_indices]
        self.mocks = runs.isel(run=rows)
        self.mock_model_indices = (
            np.zeros(rows.sum(), int) if self.has_separate_design else self.model_indices[self.point_indices[rows]]
        )
        self.mock_coordinates = prior.to_unit_cube(self.mocks.point.values)
        self.mock_point_count = len(np.unique(self.mock_coordinates, axis=0))
        seed_count, min_seed_count = len(set(self.mocks.seed.values)), MIN_MOCKS_PER_BIN * max(4, len(prior.names) + 1)
        if seed_count < min_seed_count:
            raise EorlabError(
                f"The campaign has {seed_count} independent mocks outside the training set, and the covariance needs "
                f"{min_seed_count}. Run it with more realisations."
            )
