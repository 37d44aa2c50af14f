"""How well `eorlab.recover` does on lightcones that another code made, and how fast.

    python benchmarks/recovery.py maps DIRECTORY [--hours 1000] [--cases none,other,own] [--count 48]
    python benchmarks/recovery.py cubes DIRECTORY [--cases none,other] [--count 12]
    python benchmarks/recovery.py noise DIRECTORY
    python benchmarks/recovery.py speed

`real_cones.py` makes the directory.
"""

import argparse
import resource
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage
from timing import resize_demo, run_in_subprocess

import eorlab
from eorlab.io.load import list_lightcone_files
from eorlab.recovery.bands import split_into_bands
from eorlab.recovery.data import build_measurement
from eorlab.recovery.foregrounds.covariance_model import fit_band_model
from eorlab.recovery.power import compute_recovered_spectra
from eorlab.recovery.quadratic import BandPower
from eorlab.recovery.scores import compare_with_truth, compute_correlation

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
from independent_foregrounds import add_foregrounds, compute_wiener_map

FOREGROUND_CASES = {
    "other": {},
    "wide": {"slope": 1.0, "leak_mk": 300, "smooth_mk": 3e4},
    "ripple": {"ripple": 0.01},
    "smooth": {"leak_mk": 0},
}
SPECTRA = {"spherical": "", "cylindrical": "cylindrical_", "ePS": "evolving_"}
PROBABILITY_EDGES = np.linspace(0, 1, 11)


def create_observation(lightcone, case, seed, hours):
    observed = eorlab.observe(lightcone.replace(metadata={}), seed=seed, hours=hours, foregrounds=case == "own")
    return add_foregrounds(observed, seed, **FOREGROUND_CASES[case]) if case in FOREGROUND_CASES else observed


def compute_wiener_baseline(observed, case, hours):
    return compute_wiener_map(observed, eorlab.ObserveSettings(hours=hours), 0 if case == "none" else 4)


def compute_wedge_errors(observed):
    settings = eorlab.RecoverySettings(cleaning="wedge")
    powers = [BandPower(fit_band_model(band, settings)) for band in split_into_bands(build_measurement(observed))]
    return compute_recovered_spectra(observed, powers, settings.bins).power_error.values


def score_maps(lightcones, case, hours):
    rows, pulls, counts, error_ratios = (
        [],
        {name: [] for name in SPECTRA},
        np.zeros((3, len(PROBABILITY_EDGES) - 1)),
        [],
    )
    for seed, lightcone in enumerate(lightcones):
        observed, values = create_observation(lightcone, case, seed, hours), lightcone.brightness_temp
        result, linear = eorlab.recover(observed), compute_wiener_baseline(observed, case, hours)
        truth = compare_with_truth(result, lightcone)
        probabilities, ionised = result.ionised_probability.values, truth.ionised.values
        rows.append(
            {
                "r": float(truth.correlation),
                "r, linear": compute_correlation(linear, values - values.mean((0, 1))),
                "Matthews": float(truth.get("matthews", np.nan)),
                "Matthews, linear": compute_correlation(linear < np.quantile(linear, ionised.mean()), ionised),
                "error of the ionised share": abs(probabilities.mean() - ionised.mean()),
                "foregrounds found": result.foregrounds,
                "detected": result.detected,
                "warned": bool(result.warnings),
            }
        )
        counts += [
            np.histogram(probabilities, PROBABILITY_EDGES, weights=weights)[0]
            for weights in (None, probabilities.astype(float), 1.0 * ionised)
        ]
        for name, prefix in SPECTRA.items():
            power, error = result[f"{prefix}power"].values, result[f"{prefix}power_error"].values
            pull = (power - truth[f"{prefix}power"].values) / error
            pulls[name].append(pull[np.isfinite(pull)])
        if case != "none":
            error_ratios.append(result.power_error.values / compute_wedge_errors(observed))
    print(pd.DataFrame(rows).mean().round(3).to_string())
    print("the lowest Matthews coefficients:", np.sort([row["Matthews"] for row in rows])[:5].round(2))
    gaps = (counts[2] - counts[1]) / counts[0].clip(1)
    print("ionised less chance, by tenths:", gaps.round(3), f"at worst {abs(gaps).max():.3f}")
    for name, parts in pulls.items():
        pull = abs(np.concatenate(parts))
        print(f"{name}: {np.mean(pull < 1):.1%} of {pull.size} bins within 1σ, {np.mean(pull > 3):.1%} beyond 3σ")
    if error_ratios:
        print(
            "error over the wedge cut's, by bin:", pd.DataFrame(error_ratios).agg(["median", "max"]).round(2), sep="\n"
        )


def measure_morphology(cube, levels, cells):
    """The area above each level, and its perimeter, after smoothing and without each channel's mean."""
    above = ndimage.gaussian_filter(cube - cube.mean((0, 1)), cells, mode="wrap")[..., None] > levels
    return above.mean((0, 1, 2)), (above != np.roll(above, 1, 0)).mean((0, 1, 2))


def score_cubes(lightcones, case, hours):
    rows = []
    for seed, lightcone in enumerate(lightcones):
        observed, values, cells = (
            create_observation(lightcone, case, seed, hours),
            lightcone.brightness_temp,
            3 / lightcone.cell_size_mpc,
        )
        values = values - values.mean((0, 1))
        levels = np.linspace(*np.quantile(ndimage.gaussian_filter(values, cells, mode="wrap"), [0.005, 0.995]), 21)
        area, perimeter = measure_morphology(values, levels, cells)
        estimates = {
            "linear": compute_wiener_baseline(observed, case, hours),
            "separated": next(eorlab.separate(observed)).brightness_temp,
        }
        for name, cube in estimates.items():
            cube_area, cube_perimeter = measure_morphology(cube, levels, cells)
            errors = 100 * abs(cube_area - area).max(), 100 * abs(cube_perimeter - perimeter).max() / perimeter.max()
            rows.append((name, *errors, compute_correlation(cube - cube.mean((0, 1)), values)))
    print(pd.DataFrame(rows, columns=["cube", "area %", "perimeter %", "r"]).groupby("cube").mean().round(2))


def score_null_case(lightcones, case, hours):
    blank = lightcones[0].replace(brightness_temp=np.zeros(lightcones[0].shape))
    sigmas = np.array(
        [eorlab.recover(create_observation(blank, case, seed, hours)).significance for seed in range(len(lightcones))]
    )
    print(f"significance with no signal: {sigmas.mean():.2f} ± {sigmas.std():.2f}, at most {sigmas.max():.2f}")


def time_recovery(path):
    observed, start_time = eorlab.load(path), time.perf_counter()
    eorlab.recover(observed, device="cpu")
    seconds, usage = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_SELF)
    return f"{seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1e6:.2f} GB"


def observe_resized(shape, path):
    eorlab.save(eorlab.observe(resize_demo(shape), foregrounds=True), path, overwrite=True)


def print_timings():
    with tempfile.TemporaryDirectory() as directory:
        for shape in ((128, 128, 170), (256, 256, 425)):
            run_in_subprocess(observe_resized, shape, path := Path(directory) / "seen.h5")
            print(shape, run_in_subprocess(time_recovery, path), flush=True)


def measure_cpu_seconds(work):
    """The better of two runs, since the first pays for imports."""
    return min(timeit.repeat(work, timer=time.process_time, repeat=2, number=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["maps", "cubes", "noise", "speed"])
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--hours", type=float, default=1000)
    parser.add_argument("--cases", default="none,other,own", help=f"of none, own, {', '.join(FOREGROUND_CASES)}")
    parser.add_argument("--count", type=int, default=48)
    options = parser.parse_args()
    if options.what == "speed":
        sys.exit(print_timings())
    truths = [eorlab.load(path) for path in list_lightcone_files(options.directory)[: options.count]]
    for name in options.cases.split(","):
        print(f"\n{len(truths)} cones at {options.hours:g} h, foregrounds: {name}", flush=True)
        {"maps": score_maps, "cubes": score_cubes, "noise": score_null_case}[options.what](truths, name, options.hours)
