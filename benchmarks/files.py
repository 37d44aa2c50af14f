"""Taking a part of a large file, beside reading it whole with NumPy.

python benchmarks/files.py
"""

import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
from astropy.io import fits
from timing import measure_min_seconds

import eorlab

LORELI_SHAPE = (256, 256, 3072)


def print_timing(label: str, work: Callable[[], np.ndarray]) -> None:
    seconds = measure_min_seconds(work, 2)
    tracemalloc.start()
    shape = work().shape
    print(f"{label:46}{shape!s:18}{seconds:6.2f} s {tracemalloc.get_traced_memory()[1] / 1e6:6.0f} MB")
    tracemalloc.stop()


def time_loreli_loading(path: Path) -> None:
    with path.open("wb") as file:
        plane = np.random.default_rng(0).standard_normal(LORELI_SHAPE[1:], np.float32)
        for _ in range(LORELI_SHAPE[0]):
            plane.tofile(file)
    options = {"format": "loreli", "shape": LORELI_SHAPE, "box_size": 300, "z_range": (8.5, 9.5), "downsample": 2}
    print_timing("LoReLi II 256² × 3072, z range, halved: eorlab", lambda: eorlab.load(path, **options).brightness_temp)

    def read_full_file() -> np.ndarray:
        cube = np.fromfile(path, "<f4").reshape(LORELI_SHAPE)[..., 1075:1381]
        return cube.reshape(128, 2, 128, 2, -1, 2).mean((1, 3, 5))

    print_timing("the same: numpy.fromfile", read_full_file)


def time_fits_loading(path: Path) -> None:
    """The file is sparse, so the time leaves out the disk."""
    header = fits.PrimaryHDU(np.zeros((2, 2, 2), "f4")).header
    header.update(NAXIS1=2048, NAXIS2=2048, NAXIS3=901, BUNIT="Jy/beam", BMAJ=0.02, BMIN=0.02)
    header.update(CTYPE1="RA---SIN", CDELT1=-16 / 3600, CTYPE2="DEC--SIN", CDELT2=16 / 3600)
    header.update(CTYPE3="FREQ", CRVAL3=106e6, CDELT3=1e5, CRPIX3=1)
    with path.open("wb") as file:
        file.truncate(file.write(header.tostring().encode()) + 4 * 901 * 2048**2)
    options = {"z_range": (7.5, 8.5), "downsample": 8, "downsample_los": 1}
    print_timing("FITS 2048² × 901, z range, sky ÷ 8", lambda: eorlab.load(path, **options).brightness_temp)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        time_loreli_loading(Path(directory) / "loreli.dat")
        time_fits_loading(Path(directory) / "sdc3.fits")


if __name__ == "__main__":
    main()
