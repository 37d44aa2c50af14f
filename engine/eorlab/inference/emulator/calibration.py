"""Calibrate p-values and credible intervals with fits to held-out mocks.

Hotelling's distribution for χ² assumes Gaussian spectra and a correctly scaled covariance. Real spectra have heavier
tails, so its scale and tail are fitted. A network trained on few rows also has spurious gradients, which narrow the
intervals, so the log likelihood is divided by the lowest temperature that reaches `MIN_COVERAGE`.
"""

import numpy as np
import xarray as xr

from eorlab.inference.posterior.null_distribution import ChiSquareNullDistribution

TEMPERATURES = np.geomspace(1, 8, 13)
# For the 68% and 95% intervals: within about one standard error, for 120 mocks of three parameters.
MIN_COVERAGE = {68: 0.66, 95: 0.935}
VALIDATION_FOLD_COUNT = 4


def fit_calibration(fits: xr.Dataset, *, local: bool = False) -> xr.Dataset:
    """Fit the `scale`, `tail` and `temperature` of each case to `fits`, the result of `fit_held_out_mocks`.

    `p_value` and `rank` are cross-validated: each mock's come from a calibration on the other folds. If the mocks are
    `local` to a few points, they cannot measure coverage over the prior: temperature is 1 and scale is at least 1.
    """

    def calibrate_case(chi2_data: np.ndarray, ranks: np.ndarray) -> tuple[ChiSquareNullDistribution, int]:
        null_distribution = ChiSquareNullDistribution.fit(*chi2_data)
        if local:
            return ChiSquareNullDistribution(max(null_distribution.scale, 1), null_distribution.tail), 0
        coverage = np.array([is_covered(ranks, level).mean((0, 2)) for level in MIN_COVERAGE])
        # For prior-dominated intervals, sampling noise can keep the coverage below the target at every temperature.
        target_coverage = np.minimum(list(MIN_COVERAGE.values()), coverage[:, -1] - 0.01)
        return null_distribution, int((coverage >= target_coverage[:, None]).all(0).argmax())

    all_chi2_data = np.stack([fits[name].values for name in ("chi2", "freedom", "mocks")], 1)
    p_values, calibrated_ranks, rows = np.empty(fits.chi2.shape), np.empty(fits["rank"][:, :, 0].shape), []
    for case, (chi2_data, ranks) in enumerate(zip(all_chi2_data, fits["rank"].values, strict=True)):
        for fold_mask in np.arange(len(ranks)) % VALIDATION_FOLD_COUNT == np.arange(VALIDATION_FOLD_COUNT)[:, None]:
            null_distribution, temperature_index = calibrate_case(chi2_data[:, ~fold_mask], ranks[~fold_mask])
            p_values[case, fold_mask], calibrated_ranks[case, fold_mask] = (
                null_distribution.compute_p_value(*chi2_data[:, fold_mask]),
                ranks[fold_mask, temperature_index],
            )
        null_distribution, temperature_index = calibrate_case(chi2_data, ranks)
        rows.append(
            (
                null_distribution.scale,
                null_distribution.tail,
                TEMPERATURES[temperature_index],
                float(fits.noise_share[case].mean()),
            )
        )
    columns = zip(("scale", "tail", "temperature", "noise_share"), np.transpose(rows), strict=True)
    return xr.Dataset({name: ("case", values) for name, values in columns}, {"case": fits.case.values}).assign(
        p_value=(("case", "held_out"), p_values), rank=(("case", "held_out", "parameter"), calibrated_ranks)
    )


def interpolate_calibration(calibration: xr.Dataset, noise_fraction: float) -> tuple[ChiSquareNullDistribution, float]:
    """Interpolate the null distribution and temperature at `noise_fraction`, the noise's part of the variance."""
    scale, tail, temperature = (
        float(np.interp(noise_fraction, calibration["noise_share"].values, calibration[name].values))
        for name in ("scale", "tail", "temperature")
    )
    return ChiSquareNullDistribution(scale, tail), temperature


def is_covered[Ranks: (np.ndarray, xr.DataArray)](ranks: Ranks, level: int) -> Ranks:
    """Return whether the central `level`% interval contains a true value with posterior mass `ranks` below it."""
    return abs(ranks - 0.5) <= level / 200
