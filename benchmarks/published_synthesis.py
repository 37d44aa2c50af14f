"""The errors of the published synthesis against the texture of its target.

    python benchmarks/published_synthesis.py [--cells 128] [--iterations 2000] [--device cuda] [--only NAME]

Each target is a variant of the stand-in of `eorlab reproduce synthesis`, and gets one realisation. "Flat" is the
fraction of cells within a tenth of a standard deviation of 0 mK. "Excess" is the factor by which the inverse quantile
transform raises the squared gradient of a Gaussian field with the Gaussianised target's spectrum.
"""

import argparse
import time
import warnings

import numpy as np

import eorlab
from eorlab.reproduction.textured_target import simulate_textured_target
from eorlab.synthesis.fields.quantiles import compute_normal_scores, match_histogram
from eorlab.synthesis.published_target import PublishedTarget, estimate_roughness_excess, filter_above_nyquist

SCORES = (["power_3d"], ["power_3d_tapered"], *([f"m{order}_xy", f"m{order}_xz"] for order in range(3)))


def randomise_phases(lightcone):
    """Return a cube with the histogram of `lightcone`, which is Gaussian after the quantile transform."""
    cube = lightcone.brightness_temp
    scores = match_histogram(cube.ravel(), compute_normal_scores(cube.size)).reshape(cube.shape)
    surrogate = eorlab.gaussian_twin(lightcone.replace(brightness_temp=scores), seed=1).brightness_temp
    return lightcone.replace(
        brightness_temp=match_histogram(surrogate.ravel(), np.sort(cube, None)).reshape(cube.shape)
    )


def add_noise(lightcone):
    cube = lightcone.brightness_temp
    return lightcone.replace(brightness_temp=cube + np.random.default_rng(1).normal(0, 0.3 * cube.std(), cube.shape))


def remove_evolution(lightcone):
    """Return `lightcone` with the trends of each channel's mean and deviation divided out."""
    cube, channels = lightcone.brightness_temp, np.arange(lightcone.shape[2])
    means, deviations = (
        np.polynomial.Polynomial.fit(channels, values, 3)(channels) for values in (cube.mean((0, 1)), cube.std((0, 1)))
    )
    return lightcone.replace(brightness_temp=(cube - means) / deviations * deviations.mean() + means.mean())


TARGETS = {
    "stand-in": simulate_textured_target,
    "no evolution": lambda cells: remove_evolution(simulate_textured_target(cells)),
    "random phases": lambda cells: randomise_phases(simulate_textured_target(cells)),
    "noise of 0.3 σ": lambda cells: add_noise(simulate_textured_target(cells)),
    "R_mfp 5 Mpc": lambda cells: simulate_textured_target(cells, r_mfp=5, n_ion=24),
    "R_mfp 17 Mpc": lambda cells: simulate_textured_target(cells, r_mfp=17, n_ion=21),
}


def score_target(name, lightcone, settings):
    target = filter_above_nyquist(lightcone)
    fields, cube = PublishedTarget(target, settings), target.brightness_temp
    run, start_time = eorlab.Synthesis(target, settings), time.process_time()
    losses = [step.loss for step in run.steps()]
    seconds = time.process_time() - start_time
    errors = eorlab.validate(target, [run.result()], twins=0)["scorecard"].error
    cells = [
        f"{(abs(cube) < 0.1 * cube.std()).mean():.0%}",
        f"{estimate_roughness_excess(fields.brightness, fields.gaussianised):.2f}",
        *(f"{errors.sel(score=scores).max():.1f}" for scores in SCORES),
        f"{np.log10(losses[0] / losses[-1]):.1f}",
        f"{seconds:.0f}",
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cells", type=int, default=128)
    parser.add_argument("--iterations", type=int, default=2000)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", choices=TARGETS)
    options = vars(parser.parse_args())
    cell_count, selected = options.pop("cells"), options.pop("only")
    warnings.filterwarnings("ignore", "The published method adds speckle")
    print("| target | flat | excess | 3D power | tapered | M0 | M1 | M2 | loss reduction | CPU s |")
    for target_name in [selected] if selected else TARGETS:
        synthesis_settings = eorlab.SynthesisSettings(preset="paper", match_brightness="no", **options)
        score_target(target_name, TARGETS[target_name](cell_count), synthesis_settings)
