"""Time every feature through Python, the command line and the browser, on three sizes of lightcone.

    python benchmarks/everything.py [--sizes small demo large] [--parts python commands browser]

Prints Markdown tables. A figure over its target on the demo is marked with an exclamation mark.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import measure_min_seconds, resize_demo, run_in_subprocess

import eorlab

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))

from browser_driver import BrowserPage, launch_chromium, serve_app
from eorlab_dashboard.app.lab import find_tab_classes
from eorlab_dashboard.export import export_figure
from eorlab_dashboard.plots.slices import sky_slice
from lightcones import EORLAB_EXECUTABLE

TABS = list(find_tab_classes())
SIZES = {"small": (32, 32, 40), "demo": (128, 128, 170), "large": (256, 256, 425)}
SIMULATED_CELLS = {"small": 32, "demo": 128, "large": 276}
TARGETS_S = {
    "--help": 0.3,
    "info": 1.5,
    "validate, 30 realisations": 30,
    "first picture": 3,
    "slider, median": 0.1,
    "slider during a synthesis, median": 0.25,
    "simulation slider, median": 0.1,
    "Play, one frame": 0.05,
    "tab switch, slowest tab": 0.5,
    **{f"first visit to {title}, computing included": 2 for title in TABS},
}


def time_once(work):
    return measure_min_seconds(work, 1)


def time_python(size, lightcone, directory):
    twin, seeds = eorlab.gaussian_twin(lightcone), iter(range(9))
    quick = {
        "load": lambda: eorlab.load(directory / "cone.h5"),
        "spherical_power": lambda: eorlab.spherical_power(lightcone),
        "minkowski_functionals": lambda: eorlab.minkowski_functionals(lightcone),
        "evolving_power": lambda: eorlab.evolving_power(lightcone),
        "scattering_statistics": lambda: eorlab.scattering_statistics(lightcone),
        "simulate, new seed": lambda: eorlab.simulate(seed=next(seeds), cells=SIMULATED_CELLS[size]),
        "the same with a spin temperature": lambda: eorlab.simulate(
            seed=next(seeds), cells=SIMULATED_CELLS[size], log_lx=39.5
        ),
        "observe": lambda: eorlab.observe(lightcone),
        "a figure as PDF": lambda: export_figure(sky_slice(lightcone, 0), "pdf"),
    }
    yield from ((name, measure_min_seconds(work, 2)) for name, work in quick.items())
    yield "synthesise, preview", time_once(lambda: eorlab.synthesise(lightcone, preset="preview"))
    yield (
        "the same with cosmic variance",
        time_once(lambda: eorlab.synthesise(lightcone, preset="preview", cosmic_variance=True)),
    )
    yield "validate, 1 realisation and 10 twins", time_once(lambda: eorlab.validate(lightcone, [twin]))
    contaminated = eorlab.observe(lightcone, foregrounds=True)
    yield "recover, with foregrounds", time_once(lambda: eorlab.recover(contaminated))
    if size == "demo":
        observed = eorlab.observe(eorlab.simulate())
        yield "infer, on a shipped set-up", time_once(lambda: eorlab.infer(observed))
        yield "infer, HERA's limits", time_once(lambda: eorlab.infer(eorlab.load_published_limits("HERA")))


def time_commands(size, lightcone, directory):
    def run(line):
        """Seconds, and the peak of memory in GB."""
        start_time = time.perf_counter()
        with (directory / "log").open("w") as log:
            process = subprocess.Popen([EORLAB_EXECUTABLE, *line.split()], cwd=directory, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError((directory / "log").read_text())
        return time.perf_counter() - start_time, usage.ru_maxrss / 1e6

    yield "--help", min(run("--help")[0] for _ in range(3))
    yield "info", min(run("info cone.h5")[0] for _ in range(3))
    lines = {
        "convert, to FITS": "convert cone.h5 cone.fits",
        "stats": "stats cone.h5 --out stats.h5",
        "synth, preview": "synth cone.h5 --out made --preset preview",
        "validate --report": "validate cone.h5 made --report validation.html",
        "simulate": f"simulate --out simulated.h5 --cells {SIMULATED_CELLS[size]}",
        "observe": "observe simulated.h5 --out observed.h5",
        "recover": "recover observed.h5 --out found.h5",
    }
    if size == "demo":
        lines |= {"infer": "infer observed.h5", "infer --report": "infer observed.h5 --report inference.html"}
        lines |= {
            "infer, band powers": "infer found.h5",
            "observe, a dirty image": "observe simulated.h5 --out image.fits --weighting natural --foregrounds",
            "recover, that image": "recover image.fits --noise image-noise.fits --psf image-psf.fits "
            "--primary-beam image-beam.fits --out image.h5",
        }
    yield from ((name, run(line)[0]) for name, line in lines.items())
    for count in (5, 30) if size != "large" else ():
        (directory / str(count)).mkdir()
        for index in range(count):
            (directory / str(count) / f"{index}.h5").hardlink_to(directory / "made" / "realisation-000.h5")
        seconds, peak = run(f"validate cone.h5 {count}")
        yield f"validate, {count} realisations", seconds
        yield f"its peak memory with {count}, in GB", peak


def time_browser(size, lightcone, directory):
    def time_slider(label, plot):
        keys = ["ArrowRight", "ArrowLeft"] * 10
        return statistics.median(page.measure_slider_latency_ms(label, plot, key) for key in keys) / 1000

    with serve_app("cone.h5", cwd=directory) as server, launch_chromium() as launched:
        page = BrowserPage(launched, server.url, timeout_ms=600_000, poll_ms=15)
        page.context.unroute_all()
        # Enough realisations that one is still being made when Stop is timed.
        yield "first picture", time_once(lambda: page.open("synthesis.count=9").wait_for_plot("^Sky"))
        for title in TABS[1:]:
            start_time = time.perf_counter()
            yield f"first visit to {title}, computing included", page.measure_tab_latency_ms(title) / 1000
            if title in ("Validation", "Recovery"):
                page.page.get_by_text(re.compile("until the .* ready")).wait_for(state="hidden")
                page.wait_until_rendered()
                yield f"the same until {title} is complete", time.perf_counter() - start_time
        rounds = [[page.measure_tab_latency_ms(title) for title in TABS] for _ in range(3)]
        yield "tab switch, slowest tab", np.median(rounds, axis=0).max() / 1000
        page.measure_tab_latency_ms(TABS[0])
        yield "slider, median", time_slider("Channel", "^Sky")
        page.click("Play")
        yield "Play, one frame", page.measure_frame_interval_ms("^Sky") / 1000
        page.click("Play")
        page.click("Synthesis")
        page.click("Start")
        page.wait_for_iteration()
        yield "slider during a synthesis, median", time_slider("Channel", "^Forming")
        stop = page.get_button("Stop")
        yield "Stop", time_once(lambda: (stop.click(), stop.wait_for(state="hidden")))
        if size == "demo":
            page.click("Lightcone")
            page.click("Simulate")
            page.wait_for_plot("^Sky, z = 8.0")
            yield "simulation slider, median", time_slider("N_ion", "^Sky")


def format_timing(name, size, seconds):
    over = size == "demo" and seconds > TARGETS_S.get(name, np.inf)
    return f"{seconds:.3g}" + (" !" if over else "")


def measure_interface(part, size):
    figures = {}
    with tempfile.TemporaryDirectory() as directory:
        eorlab.save(lightcone := resize_demo(SIZES[size]), Path(directory, "cone.h5"))
        for name, seconds in part(size, lightcone, Path(directory)):
            figures[name] = format_timing(name, size, seconds)
            print(f"{part.__name__}, {size}, {name}: {figures[name]}", file=sys.stderr)
    return figures


def main():
    parts = {"python": time_python, "commands": time_commands, "browser": time_browser}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    options = parser.parse_args()
    for part in options.parts:
        rows = {}
        for size in options.sizes:
            for name, figure in run_in_subprocess(measure_interface, parts[part], size).items():
                rows.setdefault(name, {})[size] = figure
        print(
            f"\n| {part}, in seconds | {' | '.join(options.sizes)} | target |\n|{' --- |' * (len(options.sizes) + 2)}"
        )
        for name, row in rows.items():
            figures = " | ".join(row.get(size, "") for size in options.sizes)
            print(f"| {name} | {figures} | {TARGETS_S.get(name, '')} |", flush=True)


if __name__ == "__main__":
    main()
