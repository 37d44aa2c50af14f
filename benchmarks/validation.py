"""Validation statistics beside tools21cm, powerbox and QuantImPy.

    python benchmarks/validation.py [--quantimpy PYTHON]

QuantImPy needs NumPy 1, so it is installed in a temporary environment unless an interpreter that has it is given.
"""

import argparse
import subprocess
import tempfile
import venv
from pathlib import Path

import numpy as np
import powerbox
import tools21cm
from timing import measure_min_seconds

import eorlab
from eorlab.statistics.minkowski import compute_thresholds, minkowski_functionals

EDGES = np.geomspace(0.05, 2, 11)
QUANTIMPY = """
import sys, time
import numpy as np
from quantimpy import minkowski

work = np.load(sys.argv[1])
cube, thresholds = work["cube"], work["thresholds"]
start, means = time.perf_counter(), []
for across in (2, 1):
    planes = [np.pad(np.ascontiguousarray(plane), 1, "symmetric") for plane in np.moveaxis(cube, across, 0)]
    sums = [np.mean([minkowski.functionals(plane > t) for plane in planes], 0) for t in thresholds]
    means.append(np.array(sums) / planes[0][1:, 1:].size)
np.savez(sys.argv[2], means=means, seconds=time.perf_counter() - start)
"""


def print_comparison(
    work: str, peer: str, eorlab_result: float, peer_result: float, difference: float | None = None
) -> None:
    agreement = "" if difference is None else f"   values differ by {difference:.0e}"
    print(
        f"{work:22}{1e3 * eorlab_result:7.0f} ms   {peer:10}{1e3 * peer_result:7.0f} ms   "
        f"{peer_result / eorlab_result:5.1f}×{agreement}"
    )


def compare_power(lightcone: eorlab.Lightcone) -> None:
    cube, sides = lightcone.brightness_temp, list(lightcone.sides_mpc)
    eorlab_result = {
        "Spherical power": lambda: eorlab.spherical_power(lightcone, EDGES),
        "Cylindrical power": lambda: eorlab.cylindrical_power(lightcone, EDGES, EDGES),
    }
    peers = {
        ("Spherical power", "tools21cm"): lambda: tools21cm.power_spectrum_1d(cube, kbins=EDGES, box_dims=sides),
        ("Spherical power", "powerbox"): lambda: powerbox.get_power(cube, sides, bins=EDGES),
        ("Cylindrical power", "tools21cm"): lambda: tools21cm.power_spectrum_2d(
            cube, kbins=[EDGES] * 2, box_dims=sides
        ),
        ("Cylindrical power", "powerbox"): lambda: powerbox.get_power(cube, sides, bins=EDGES, res_ndim=2),
    }
    for (work, peer), peer_result in peers.items():
        print_comparison(work, peer, measure_min_seconds(eorlab_result[work]), measure_min_seconds(peer_result))


def compare_functionals(lightcone: eorlab.Lightcone, python: str, directory: Path) -> None:
    thresholds = compute_thresholds(lightcone, 41)
    np.savez(directory / "work.npz", cube=lightcone.brightness_temp.astype(float), thresholds=thresholds)
    subprocess.run([python, "-c", QUANTIMPY, directory / "work.npz", directory / "answers.npz"], check=True)
    peer_result = np.load(directory / "answers.npz")
    eorlab_result = minkowski_functionals(lightcone, thresholds).to_dataarray().values.transpose(1, 2, 0)
    per_pixel = eorlab_result * lightcone.cell_size_mpc ** np.arange(3)
    difference = (abs(per_pixel - peer_result["means"]) / abs(per_pixel).max(1, keepdims=True)).max()
    seconds = measure_min_seconds(lambda: minkowski_functionals(lightcone, thresholds))
    print_comparison("M0, M1, M2 × 41", "QuantImPy", seconds, float(peer_result["seconds"]), difference)


def install_quantimpy(directory: Path) -> str:
    venv.create(directory, with_pip=True)
    python = str(directory / "bin" / "python")
    subprocess.run([python, "-m", "pip", "install", "--quiet", "numpy==1.26.4", "quantimpy==0.2.6"], check=True)
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantimpy")
    arguments = parser.parse_args()
    demo = eorlab.demo()
    # Exactly cubic cells, which is all that QuantImPy's pixel units can be compared with.
    lightcone = eorlab.Lightcone.from_box(demo.brightness_temp, demo.cell_size_mpc, demo.central_redshift)
    print(lightcone.grid_summary)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        compare_power(lightcone)
        compare_functionals(lightcone, arguments.quantimpy or install_quantimpy(directory / "quantimpy"), directory)


if __name__ == "__main__":
    main()
