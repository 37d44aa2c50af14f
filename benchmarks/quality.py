"""The `paper` preset against `default`, on any lightcones, by the scores of `eorlab validate`.

    python benchmarks/quality.py FILE [FILE ...] --out FOLDER [-n 3] [--paper-iterations 300] [--altered]

With --altered, `default` alone is scored on smoothed, noisy, partly ionised and cut-out copies of each file.
The realisations are kept in FOLDER, and a rerun makes only those that are missing.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

import eorlab

COLUMNS = {
    "3D power": ["power_3d"],
    "cylindrical": ["power_cylindrical"],
    "ionised cells": ["ionised_cell_fraction"],
    **{f"M{order}": [f"m{order}_xy", f"m{order}_xz"] for order in range(3)},
    "bubble sizes": ["bubble_sizes"],
    "bispectrum": ["bispectrum"],
    "likeness": ["likeness_to_target", "likeness_to_sibling"],
}
ALTERATIONS = {
    "smoothed over 1 cell": lambda cube: gaussian_filter(cube, 1),
    "with 3 mK of noise": lambda cube: cube + np.random.default_rng(0).normal(0, 3, cube.shape),
    "partly ionised": lambda cube: cube + 0.05 * gaussian_filter(cube, 3) + 0.01,
    "cut to 3/4 of each side": lambda cube: cube[: cube.shape[0] * 3 // 4, : cube.shape[1] * 3 // 4],
}


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def score_preset(name, lightcone, directory, count, **settings):
    settings = eorlab.SynthesisSettings(**settings)
    eorlab.synthesise_ensemble(lightcone, directory, count, settings)
    errors = eorlab.validate(lightcone, directory, twins=1)["scorecard"].error
    worst = [float(errors.reindex(score=names).max()) for names in COLUMNS.values()]
    print_row(name, f"`{settings.preset}`", *("" if np.isnan(error) else f"{error:.1f}" for error in worst))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("-n", type=int, default=3, help="default realisations; the paper preset makes one")
    parser.add_argument("--paper-iterations", type=int, default=300)
    parser.add_argument("--altered", action="store_true")
    options = parser.parse_args()
    print_row("target", "preset", *COLUMNS)
    print_row(*["---"] * (len(COLUMNS) + 2))
    for file in options.files:
        lightcone, stem = eorlab.load(file), options.out / file.stem
        if options.altered:
            for name, alter in ALTERATIONS.items():
                altered = lightcone.replace(brightness_temp=alter(lightcone.brightness_temp))
                score_preset(f"{file.stem}, {name}", altered, f"{stem}-{name.split()[0]}", options.n)
        else:
            score_preset(file.stem, lightcone, f"{stem}-paper", 1, preset="paper", iterations=options.paper_iterations)
            score_preset(file.stem, lightcone, f"{stem}-default", options.n)


if __name__ == "__main__":
    main()
