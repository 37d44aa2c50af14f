"""The time and memory of whole realisations, each in a fresh process.

    python benchmarks/synthesis.py [--device cuda] [--scaling] [--beside CHECKOUT]

--beside times another version of eorlab in the same run, from a directory that holds its source.
"""

import argparse
import resource
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

DEMO = (128, 128, 170)
PAPER_STEPS = 30  # of its 2000, which all cost the same
SCALING = ((64, 64, 100), (256, 256, 400))


def time_realisation(cube, preset, device):
    """Seconds in each stage, with set-up counted in the first and the result in the last, and peak bytes."""
    import torch

    import eorlab
    from eorlab.runtime.allocator import allow_retuning

    allow_retuning()  # as `eorlab synth` does
    lightcone = eorlab.Lightcone.from_box(cube, 1.5625, 9.0)
    seconds, last = Counter(), time.perf_counter()
    settings = eorlab.SynthesisSettings(
        preset=preset, device=device, iterations=PAPER_STEPS if preset == "paper" else None
    )
    if preset == "paper" and "match_brightness" in settings.param:
        settings.match_brightness = "no"
    warnings.filterwarnings("ignore", "The published method adds speckle")
    run = eorlab.Synthesis(lightcone, settings)
    for step in run.steps():
        if run.finished:
            run.result()
        # So few steps of the published descent would be dominated by its set-up, which counts as the fit instead.
        is_overhead = preset == "paper" and (not seconds or run.finished)
        seconds["learning" if is_overhead else step.stage] += (now := time.perf_counter()) - last
        last = now
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1e3)
    peak = torch.cuda.max_memory_allocated(run.device) if run.device.type == "cuda" else resident
    return eorlab.__version__, seconds, peak


def main():
    from timing import resize_demo, run_in_subprocess

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--beside", type=Path)
    options = parser.parse_args()

    def print_timing(shape, preset):
        version, seconds, peak = run_in_subprocess(
            time_realisation, resize_demo(shape).brightness_temp, preset, options.device
        )
        total, further, cells = seconds.total(), seconds.total() - seconds["learning"], np.prod(shape)
        print(
            f"{version} {preset}, {' × '.join(map(str, shape))}: {total:.1f} s, {peak / 1e9:.2f} GB",
            f"  {', '.join(f'{stage} {spent:.1f} s' for stage, spent in seconds.items())}",
            f"  without the fit: {further:.1f} s, {1e9 * further / (cells * np.log2(cells)):.0f} ns per N log₂ N",
            sep="\n",
            flush=True,
        )
        return np.array([total, further])

    current_seconds = {preset: print_timing(DEMO, preset) for preset in ("preview", "default", "paper")}
    for shape in SCALING if options.scaling else ():
        print_timing(shape, "default")
    if options.beside:
        # A fresh process inherits the path.
        sys.path[:0] = [str(options.beside / directory) for directory in ("engine", "assets")]
        for preset, seconds in current_seconds.items():
            first, further = print_timing(DEMO, preset) / seconds
            print(f"{preset}: {first:.2f} times as fast with the fit, and {further:.2f} times without.")


if __name__ == "__main__":
    main()
