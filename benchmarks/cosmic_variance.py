"""The scatter of realisations with --cosmic-variance, beside that of true seeds of the target's model.

Also how far the mean bispectrum of three plain realisations is from the target's, in units of the seeds' scatter.

    python benchmarks/cosmic_variance.py --out FOLDER [-n 24] [--real FOLDER_OF_SEEDS] [--models early middle]

--real takes lightcones of one model from another code. The first is the target, and the rest are the truth.
The realisations are kept in FOLDER, and a rerun makes only those that are missing.
"""

import argparse
from pathlib import Path

import numpy as np

import eorlab
from eorlab.io.load import list_lightcone_files

GRID = {"cells": 64, "side_mpc": 192, "channels": 64, "z_min": 7.5, "z_max": 8.14}
MODELS = {
    "early": {"m_min": 6e8, "n_ion": 11, "r_mfp": 25},
    "middle": {"m_min": 2.5e9, "n_ion": 40, "r_mfp": 12, "slope": 0.2},
}
TRUE_SEEDS = 100
ROWS = ("power_3d", "power_cylindrical", "m0", "m1", "m2", "ionised_cell_fraction", "bubble_sizes", "bispectrum")


def compute_parameter_errors(matrix):
    """Of the amplitude and the slope of the 3D power, from 0.1 to 1 h/Mpc, by generalised least squares."""
    k = np.array([float(label.split()[-1]) for label in matrix.place.values])
    used = np.flatnonzero((k > 0.067) & (k < 0.68))
    responses = matrix.target.values[used] * np.log(k[used] / 0.2) ** np.arange(2)[:, None]
    count = matrix.attrs["count"]
    inverse = np.linalg.inv(matrix.covariance.values[np.ix_(used, used)]) * (count - len(used) - 2) / (count - 1)
    return np.diag(np.linalg.inv(responses @ inverse @ responses.T)) ** 0.5


def compare_scatter(name, target, truth, directory, count, **settings):
    eorlab.synthesise_ensemble(target, directory, count, eorlab.SynthesisSettings(cosmic_variance=True, **settings))
    validations = [eorlab.validate(target, lightcones, twins=0) for lightcones in (directory, truth)]
    ratios = [
        float((validations[0][row].scatter / validations[1][row].scatter.where(lambda value: value > 0)).median())
        for row in ROWS
    ]
    synthetic_errors, true_errors = (
        compute_parameter_errors(value["covariance"].assign_attrs(count=value["histogram"].sizes["realisation"]))
        for value in validations
    )
    eorlab.synthesise_ensemble(target, directory / "held", 3, eorlab.SynthesisSettings(**settings))
    constrained = eorlab.validate(target, directory / "held", twins=0)["bispectrum"]
    distances = abs(constrained["mean"] - constrained.target) / validations[1]["bispectrum"].scatter
    ionised_fraction = float(validations[0]["ionised_cell_fraction"].target)
    cells = " | ".join(f"{value:.2f}" for value in (*ratios, *synthetic_errors / true_errors))
    print(f"| {name}, {ionised_fraction:.0%} ionised | {cells} |", flush=True)
    within = f"{int((distances < 2).sum())} of {int(distances.count())}"
    print(f"Without the option, {within} bins of the bispectrum are within 2σ; the worst is {distances.max():.1f}σ.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("-n", type=int, default=24)
    parser.add_argument("--real", type=Path)
    parser.add_argument("--models", nargs="*", default=list(MODELS), choices=MODELS)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    print(f"| target | {' | '.join(ROWS)} | error of amplitude | of slope |")
    if options.real:
        first, *others = list_lightcone_files(options.real)
        compare_scatter(
            options.real.name, eorlab.load(first), others, options.out / "real", options.n, threads=options.threads
        )
    for name in options.models:
        target, *truth = (eorlab.simulate(seed=500 + seed, **GRID, **MODELS[name]) for seed in range(TRUE_SEEDS + 1))
        compare_scatter(name, target, truth, options.out / name, options.n, threads=options.threads)
