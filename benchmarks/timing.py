"""What the benchmarks share."""

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import eorlab


def measure_min_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The shortest of `repeats` runs: the first pays for plans and imports, and noise only ever adds time."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def run_in_subprocess(function, *arguments):
    """In a process of its own, so that no measurement inherits the memory of another."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resize_demo(shape: tuple[int, int, int]) -> eorlab.Lightcone:
    """The demo, cut down or mirrored out to this shape."""
    demo = eorlab.demo()
    if shape == demo.shape:
        return demo
    cube = demo.brightness_temp[tuple(map(slice, shape))]
    cube = np.pad(
        cube, [(0, requested - cells) for requested, cells in zip(shape, cube.shape, strict=True)], "symmetric"
    )
    return eorlab.Lightcone.from_box(cube, demo.cell_size_mpc, 9.0, cosmology=demo.cosmology)
