"""Train on a small suite with one seed a row, and check the emulator on lightcones that are not in the suite."""

import tempfile
from pathlib import Path

import numpy as np

import eorlab
from eorlab.inference.emulator.calibration import is_covered
from eorlab.inference.emulator.measured_vector import measure_signal
from eorlab.inference.posterior.importance import draw_importance_samples

ROWS, FRESH = 120, 200
GRID = {"cells": 48, "side_mpc": 143.35, "z_min": 7.76, "z_max": 8.25}
# The lowest and highest log M_min, N_ion and R_mfp.
PRIORS = {"published": ([9, 16.21, 15], [9.47, 30.21, 25]), "wide": ([8.5, 10, 5], [9.8, 40, 30])}


def iter_simulations(limits, seeds):
    for seed in seeds:
        values = np.random.default_rng(seed).uniform(*limits)
        yield values, eorlab.simulate(**GRID, m_min=10 ** values[0], n_ion=values[1], r_mfp=values[2], seed=seed)


def train_suite_emulator(limits, directory):
    lines = ["file,log_m_min,n_ion,r_mfp,seed"]
    for seed, (values, lightcone) in enumerate(iter_simulations(limits, range(ROWS))):
        eorlab.save(lightcone, directory / f"{seed}.h5")
        lines.append(",".join(map(str, [f"{seed}.h5", *values, seed])))
    (directory / "table.csv").write_text("\n".join(lines))
    source = eorlab.OwnLightcones(directory, directory / "table.csv")
    campaign = eorlab.run_campaign(directory / "campaign", source, workers=0).result
    return eorlab.train(campaign, eorlab.TrainSettings(statistics="eps")).result["eps"]


def compute_p_value_and_ranks(model, lightcone, truth):
    measured = measure_signal(lightcone, model.setup)
    likelihood = model.build_likelihood(measured.vector[model.positions], measured.noise)
    unit_coordinates, weights = draw_importance_samples(likelihood, np.random.default_rng(0))
    return likelihood.compute_p_value(model.minimise_chi2(likelihood)), *(
        weights @ (unit_coordinates < model.setup.prior.to_unit_cube(truth))
    )


print("| prior | R² | case | p < 0.001 | p < 0.05 | p > 0.9 | in 68% | least | in 95% |\n" + "| --- " * 9 + "|")
for name, limits in PRIORS.items():
    with tempfile.TemporaryDirectory() as directory:
        model = train_suite_emulator(limits, Path(directory))
    fits = {"no noise": [], "1000 h": []}
    for seed, (truth, lightcone) in enumerate(iter_simulations(limits, range(ROWS, ROWS + FRESH))):
        fits["no noise"].append(compute_p_value_and_ranks(model, lightcone, truth))
        fits["1000 h"].append(compute_p_value_and_ranks(model, eorlab.observe(lightcone, seed=ROWS + seed), truth))
    for case, rows in fits.items():
        p, ranks = np.array(rows)[:, 0], np.array(rows)[:, 1:]
        in_68 = is_covered(ranks, 68).mean(0)
        fractions = p < 0.001, p < 0.05, p > 0.9, in_68, in_68.min(), is_covered(ranks, 95)
        cells = " | ".join(f"{100 * np.mean(fraction):.1f}" for fraction in fractions)
        print(f"| {name} | {model.r2:.2f} | {case} | {cells} |")
