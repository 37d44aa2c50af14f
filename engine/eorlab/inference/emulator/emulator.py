"""Trained emulators: the mean of each statistic as a function of the parameters, and its likelihood."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy import optimize

from eorlab.errors import EorlabError
from eorlab.inference.datasets.campaign_config import CampaignConfig
from eorlab.inference.emulator.calibration import interpolate_calibration
from eorlab.inference.emulator.covariance import Covariance, NoiseLevel
from eorlab.inference.emulator.mlp import Network
from eorlab.inference.npe.estimator import PosteriorEstimator
from eorlab.inference.posterior.likelihood import Likelihood
from eorlab.inference.prior import Prior
from eorlab.inference.summaries.protocol import SPECTRA
from eorlab.inference.summaries.spectra import find_bin_indices, find_monopole_indices
from eorlab.io.results import load_results, save_results
from eorlab.io.storage import PathLike, StoredFormat
from eorlab.provenance import build_provenance
from eorlab.simulation.settings import MODEL, GridSettings
from eorlab_assets import ASSETS

EMULATOR = StoredFormat("emulator", 1)
PRETRAINED_EMULATOR_PATH = ASSETS / "emulator.h5"
# With fewer mocks than this for each bin, the data are compressed until there are enough.
MIN_MOCKS_PER_BIN = 3
SEARCH_POINTS = 4096
# An uninformative network has a validation R² near 0, and can reach a few hundredths from sampling noise.
MIN_R2 = 0.1
# In unit coordinates; large enough for a derivative in single precision.
FINITE_DIFFERENCE_STEP = 1e-3


@dataclass(frozen=True, eq=False)
class StatisticEmulator:
    """`errors` is the RMS fractional validation error of each bin, and `r2` the mean validation R² over bins.

    `calibration` comes from `fit_calibration`. Emulators stored without one use Hotelling's p-value.
    """

    name: str
    setup: CampaignConfig
    network: Network
    covariance: Covariance
    errors: np.ndarray
    r2: float
    calibration: xr.Dataset | None = None

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return the mean data vector in mK² Mpc³ for rows of parameter `values`, which must lie in the prior."""
        self.setup.prior.check_contains(values)
        return self.network(self.setup.prior.to_unit_cube(values))

    @cached_property
    def positions(self) -> np.ndarray:
        return find_bin_indices(self.name, self.setup.spectra.bins)

    @cached_property
    def bins(self) -> xr.Dataset:
        return self.setup.spectra.bins.isel(bin=self.positions).drop_vars("family")

    @property
    def error(self) -> float:
        return float(np.sqrt(np.mean(self.errors**2)))

    @property
    def is_predictive(self) -> bool:
        return self.r2 >= MIN_R2

    def build_likelihood(
        self,
        data: np.ndarray,
        noise: NoiseLevel | None = None,
        prior: Prior | None = None,
        *,
        field: float = 1.0,
        diagonal: bool = False,
    ) -> Likelihood:
        """Build the likelihood of `data` with the best-fitting model's covariance, for a survey of `field` boxes.

        `diagonal` selects the published likelihood: a Gaussian with the variances of the signal over `field`, the
        noise and the emulator. Its intervals are too narrow, so it is for comparison only.
        """
        if not self.is_predictive:
            raise EorlabError(
                f"This emulator's {SPECTRA[self.name]} predicts nothing: its validation R² is {self.r2:.2f}, "
                f"and the minimum is {MIN_R2:g}. Train it again from its campaign (eorlab train)."
            )
        spectra, best_index = self._search_spectra, 0
        for _ in range(3):
            error_scale = compute_error_scale(spectra[best_index], self.network.floor, self._monopoles)
            signal, cross, thermal, mocks = self.covariance.compute_terms(error_scale, noise)
            if diagonal:
                variances = signal.diagonal() / field + thermal.diagonal() + (self.errors * error_scale) ** 2
                likelihood = Likelihood(self, prior or self.setup.prior, data, np.diag(variances))
            else:
                covariance = (signal + cross + thermal) / field
                projection = self._compute_projection(covariance, mocks // MIN_MOCKS_PER_BIN)
                likelihood = Likelihood(self, prior or self.setup.prior, data, covariance, mocks, projection)
                likelihood.noise_fraction = float(1 - np.mean(signal.diagonal() / (field * covariance.diagonal())))
                if self.calibration is not None:
                    likelihood.null_distribution, likelihood.temperature = interpolate_calibration(
                        self.calibration, likelihood.noise_fraction
                    )
            best_index, previous_index = int(np.nanargmin(likelihood.compute_chi2(spectra))), best_index
            if best_index == previous_index:
                break
        return likelihood

    def minimise_chi2(self, likelihood: Likelihood) -> float:
        """Return the minimum χ² inside the prior of `likelihood`."""
        prior = likelihood.prior
        starts = self._search_coordinates[:, prior.free]
        is_full_prior = (prior.low == self.setup.prior.low).all() and (prior.high == self.setup.prior.high).all()
        start = starts[
            np.nanargmin(
                likelihood.compute_chi2(self._search_spectra if is_full_prior else self(prior.from_unit_cube(starts)))
            )
        ]

        def compute_residuals(unit_coordinates: np.ndarray) -> np.ndarray:
            return likelihood.compute_residuals(self(prior.from_unit_cube(unit_coordinates)))

        def compute_jacobian(unit_coordinates: np.ndarray) -> np.ndarray:
            steps = np.copysign(FINITE_DIFFERENCE_STEP, 0.5 - unit_coordinates)
            stencil = compute_residuals(
                unit_coordinates + steps * np.eye(len(unit_coordinates) + 1, len(unit_coordinates))
            )
            return (stencil[:-1] - stencil[-1]).T / steps

        return 2 * float(
            optimize.least_squares(compute_residuals, start, compute_jacobian, (0, 1), ftol=1e-3, max_nfev=30).cost
        )

    def _compute_projection(self, covariance: np.ndarray, max_components: int) -> np.ndarray | None:
        """Return the `max_components` directions of largest prior variance relative to the errors, or None for all."""
        if max_components >= len(covariance):
            return None
        errors = np.sqrt(covariance.diagonal())
        return (
            np.linalg.eigh(self._prior_covariance / np.outer(errors, errors))[1][:, -max_components:] / errors[:, None]
        )

    @cached_property
    def _monopoles(self) -> np.ndarray:
        return find_monopole_indices(self.bins)

    @cached_property
    def _prior_covariance(self) -> np.ndarray:
        return np.cov(self._search_spectra.T)

    @cached_property
    def _search_spectra(self) -> np.ndarray:
        return self.network(self._search_coordinates)

    @cached_property
    def _search_coordinates(self) -> np.ndarray:
        """Uniform random points in the unit cube, the first at its centre."""
        unit_coordinates = np.random.default_rng(0).random((SEARCH_POINTS, len(self.setup.prior.names)))
        unit_coordinates[0] = 0.5
        return unit_coordinates


def compute_error_scale(spectra: np.ndarray, floor: np.ndarray, monopoles: np.ndarray) -> np.ndarray:
    """Return the scale of each bin's errors: the monopole of `spectra` added in quadrature to `floor`."""
    return np.hypot(spectra, floor)[..., monopoles]


@dataclass(frozen=True, eq=False)
class Emulator:
    """The networks that `train` fits to a campaign, for use by `infer` and `forecast`.

    Attributes
    ----------
    setup
        The grid, the bins, the arrays and the prior.
    statistics
        For each spectrum, a function from rows of parameters to its mean in mK² Mpc³. ``emulator[name]`` gives one.
    settings
        The campaign and training settings, and under "left_out" the R² of networks excluded as not predictive.
    estimators
        The posterior estimator for each summary and each observation in which it was measured.

    Examples
    --------
    >>> eorlab.shipped_emulator()["eps"](np.array([[12e8, 23.5, 17.0]])).shape
    (1, 46)
    """

    setup: CampaignConfig
    statistics: dict[str, StatisticEmulator]
    settings: dict[str, Any]
    estimators: dict[str, dict[str, PosteriorEstimator]] = field(default_factory=dict)

    @cached_property
    def grid(self) -> GridSettings | None:
        """The grid of the campaign, or None if it came from another simulator or an earlier model of `simulate`."""
        campaign = self.settings["campaign"]
        return (
            GridSettings(**{name: campaign[name] for name in GridSettings.get_fields()})
            if campaign.get("model") == MODEL
            else None
        )

    @property
    def is_of_an_earlier_model(self) -> bool:
        """Whether the campaign came from an earlier model of the built-in simulator."""
        return "points" in self.settings["campaign"] and self.grid is None

    def __getitem__(self, statistic: str) -> StatisticEmulator:
        if statistic not in self.statistics:
            reason = ", as its network predicted nothing" if statistic in self.settings.get("left_out", ()) else ""
            raise EorlabError(f"This emulator has no {statistic}{reason}. Choose from: {', '.join(self.names)}.")
        return self.statistics[statistic]

    def get_estimators(self, statistic: str) -> dict[str, PosteriorEstimator]:
        if statistic not in self.estimators:
            raise EorlabError(
                f"This emulator has no {statistic}. Choose from {', '.join(self.names)}, or run a campaign with it "
                "(`summaries`)."
            )
        return self.estimators[statistic]

    @property
    def names(self) -> list[str]:
        """The available statistics. The first is the default: the largest joint summary, or else a spectrum."""
        return [*sorted(self.estimators, key=lambda name: -name.count("+")), *self.statistics]

    @cached_property
    def fingerprint(self) -> str:
        last_layers = b"".join(model.network.weights[-1].tobytes() for model in self.statistics.values())
        estimators = (estimator for cases in self.estimators.values() for estimator in cases.values())
        last_layers = last_layers or b"".join(estimator.stored.weights_out.values.tobytes() for estimator in estimators)
        return hashlib.sha256(last_layers).hexdigest()[:16]

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the emulator to `path`. An existing file is replaced only if `overwrite` is set."""
        groups = {"setup": self.setup.to_dataset()}
        for name, cases in self.estimators.items():
            groups |= {f"summaries/{name}/{case}": estimator.stored for case, estimator in cases.items()}
        for name, model in self.statistics.items():
            dataset = model.network.to_dataset().merge(model.covariance.to_dataset())
            if model.calibration is not None:
                groups[f"{name}/calibration"] = model.calibration
            groups[name] = dataset.assign(errors=("bin", model.errors, {"units": "1"})).assign_attrs(r2=model.r2)
        save_results(path, groups, EMULATOR, attributes=build_provenance(**self.settings), overwrite=overwrite)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Load the file at `path`, written by `save` or ``eorlab train``."""
        tree = load_results(path, EMULATOR)
        try:
            config = CampaignConfig.from_dataset(tree["setup"].to_dataset())
            statistics = {
                name: _read_statistic_emulator(name, config, group)
                for name, group in tree.children.items()
                if name in SPECTRA
            }
            estimators = {
                name: {case: PosteriorEstimator(group.to_dataset()) for case, group in cases.children.items()}
                for name, cases in tree.children.get("summaries", xr.DataTree()).children.items()
            }
            return cls(config, statistics, json.loads(tree.attrs["settings"]), estimators)
        except (KeyError, AttributeError) as error:
            raise EorlabError(f"{path} is an incomplete emulator file. Recreate it with `eorlab train`.") from error


def _read_statistic_emulator(name: str, config: CampaignConfig, group: xr.DataTree) -> StatisticEmulator:
    dataset = group.to_dataset()
    calibration = group["calibration"].to_dataset() if "calibration" in group.children else None
    parts = Network.from_dataset(dataset), Covariance.from_dataset(dataset), dataset.errors.values, float(dataset.r2)
    return StatisticEmulator(name, config, *parts, calibration)


@cache
def shipped_emulator() -> Emulator:
    """Load the pretrained emulator of the spectra for the default grid of `simulate`, and SKA-Low's AA* and AA4.

    Examples
    --------
    >>> eorlab.shipped_emulator().setup.prior.names
    ('m_min', 'n_ion', 'r_mfp')
    """
    return Emulator.load(PRETRAINED_EMULATOR_PATH)
