"""How well `eorlab.recover` does on dirty images in FITS files, and how fast. It needs ducc0.

    python benchmarks/imager.py null [--count 40]
    python benchmarks/imager.py gains [--count 12]
    python benchmarks/imager.py power DIRECTORY [--count 12]
    python benchmarks/imager.py maps DIRECTORY [--count 24]
    python benchmarks/imager.py history DIRECTORY [--count 24]
    python benchmarks/imager.py peer DIRECTORY [--count 4]
    python benchmarks/imager.py scale [--count 6]

`real_cones.py` makes the directory of 64³ lightcones. `peer` also needs `ps_eor[ml-gpr]`. `scale` writes 5 GB for each
of `--count` bands.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from astropy.io import fits
from ducc0 import wgridder
from scipy import fft

import eorlab
from eorlab.io.load import list_lightcone_files
from eorlab.recovery.scores import compute_correlation

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
from dirty_images import LIGHT_SPEED_M_MHZ, Imager, build_header, compute_tracks

FREQUENCIES_MHZ = np.linspace(155.686, 167.107, 64)
EDGES = np.geomspace(0.1, 0.6, 6)  # 1/Mpc
FIRST_SEED = 8000
PEER_BASELINES = 50, 600  # wavelengths
# The (weighting, side of the weighting grid in pixels, time steps) of the images without signal.
NULL_IMAGERS = [
    ("natural", 64, 8),
    ("briggs", 64, 8),
    ("uniform", 64, 8),
    ("briggs", 128, 5),
    ("uniform", 96, 5),
    ("briggs", 48, 5),
    ("natural", 64, 5),
]


def compute_dirty_image(cycles_per_pixel, weights, size):
    pixel_rad, uvw = 1e-4, np.pad(cycles_per_pixel * 1e4, [(0, 0), (0, 1)])
    sizes = {"npix_x": size, "npix_y": size, "pixsize_x": pixel_rad, "pixsize_y": pixel_rad}
    return wgridder.vis2dirty(uvw=uvw, freq=np.array([299792458.0]), vis=weights[:, None] + 0j, epsilon=1e-9, **sizes)


@cache
def create_imager(weighting, weight_pixels=64, step_count=8):
    return Imager(
        compute_tracks("aastar", step_count), FREQUENCIES_MHZ, 3.0, 128, weighting, weight_pixels, compute_dirty_image
    )


def write_images(directory, imager, lightcone, foreground_k, seed, beam_fwhm_pixels=48, pixels=64, gain_drift=0):
    """Return the image's path, its ancillary paths and its cubes. `lightcone` is None for no signal."""
    signal = 0.0
    if lightcone:
        channels = abs(lightcone.frequencies_mhz - FREQUENCIES_MHZ[:, None]).argmin(1)
        signal = np.tile(np.moveaxis(lightcone.brightness_temp, 2, 0)[channels], (2, 2))
    cubes = imager.make_cubes(signal, foreground_k, beam_fwhm_pixels, pixels, FIRST_SEED + seed, gain_drift=gain_drift)
    paths = imager.write_cubes(directory, cubes)
    return paths["image"], {name: paths[name] for name in ("noise", "psf", "primary_beam")}, cubes


def measure_true_power(directory, cubes):
    """Return the power of the truth's fluctuations under the primary beam."""
    truth, beam = eorlab.load(directory / "truth.fits"), cubes["primary_beam"][::-1].transpose(1, 2, 0)
    apparent = (truth.brightness_temp - truth.brightness_temp.mean((0, 1))) * beam / np.sqrt(np.mean(beam**2))
    return eorlab.spherical_power(truth.replace(brightness_temp=apparent - apparent.mean((0, 1))), EDGES).power.values


def score_null_case(directory, _, count):
    rng, significances = np.random.default_rng(FIRST_SEED), []
    for index in range(count):
        options = NULL_IMAGERS[index % len(NULL_IMAGERS)]
        case = 3 * (100 / 3) ** rng.random(), index, rng.choice([32, 48, 72, 120]), rng.choice([48, 64, 64, 80])
        image, cubes, _ = write_images(directory, create_imager(*options), None, *case)
        result = eorlab.recover(image, **cubes, spectra_only=True)
        significances.append(result.significance)
        print(
            *options,
            *np.round(case),
            f"{result.significance:.1f}σ",
            result.null_test_sigmas.values.round(1),
            flush=True,
        )
    print(f"Mean {np.mean(significances):.2f}σ; the five highest: {np.sort(significances)[-5:].round(2)}")


def score_gain_errors(directory, _, count):
    """Recover images without signal, in which the gain of each baseline takes a random walk along frequency."""
    for seed in range(count):
        gain_drift, beam_fwhm_pixels = (0.01, 0.03, 0.1)[seed % 3], (48, 100)[seed % 2]
        image, cubes, _ = write_images(
            directory, create_imager("natural"), None, 3, seed, beam_fwhm_pixels, 64, gain_drift
        )
        result = eorlab.recover(image, **cubes, spectra_only=True)
        print(gain_drift, f"{result.significance:.1f}σ", result.null_test_sigmas.values.round(1), flush=True)


def score_power(directory, lightcones, _):
    for weighting, foreground_k in (("natural", 3), ("briggs", 3), ("briggs", 30), ("natural", 100)):
        rows, detected_count = [], 0
        for seed, lightcone in enumerate(lightcones):
            image, paths, cubes = write_images(directory, create_imager(weighting), lightcone, foreground_k, seed)
            result = eorlab.recover(image, **paths, bins=EDGES, spectra_only=True)
            rows.append(
                [measure_true_power(directory, cubes), result.power, result.power_error, result.power_upper_limit]
            )
            detected_count += result.detected
        truth, power, error, limit = np.moveaxis(np.array(rows), 1, 0)
        is_measured, ratios = np.isfinite(power), pd.DataFrame(power / truth)
        print(
            f"{weighting}, {foreground_k} K: {detected_count} of {len(rows)} detected; "
            f"{is_measured.mean():.0%} of bins measured, "
            f"{np.mean((abs(power - truth) < error)[is_measured]):.0%} within 1σ; "
            f"{np.mean((limit > truth)[np.isfinite(limit)]):.0%} of limits hold\n"
            f"  median ratio by bin {ratios.median().values.round(2)}, by image {ratios.T.median().values.round(2)}",
            flush=True,
        )


def score_maps(directory, lightcones, _):
    """Compare the map inside the half-power radius with those of the periodic cube, with and without foregrounds."""
    inside, rows = np.hypot(*np.ix_(*[np.arange(64) - 32] * 2)) < 24, []
    for seed, lightcone in enumerate(lightcones):
        image, paths, _ = write_images(directory, imager := create_imager("natural"), lightcone, 3, seed)
        truth = eorlab.load(directory / "truth.fits")
        foreground = imager.sample_foreground(3e3, np.random.default_rng(seed))[::-1, :64, :64].transpose(1, 2, 0)
        skies = truth.replace(brightness_temp=truth.brightness_temp + foreground), truth
        results = eorlab.recover(image, **paths), *(eorlab.recover(eorlab.observe(sky, seed=seed)) for sky in skies)
        true_values, *maps = (cube[inside] for cube in (truth.brightness_temp, *(r.signal.values for r in results)))
        rows.append(
            [compute_correlation(values - values.mean(0), true_values - true_values.mean(0)) for values in maps]
        )
        print(np.round(rows[-1], 3), "mean", np.mean(rows, 0).round(3), flush=True)
    print("Columns: the image; the periodic cube with the same foregrounds; without foregrounds")


def score_history(directory, lightcones, _):
    """Compare the mean neutral fraction that `infer` finds in each image with the truth."""
    rows = []
    for seed, lightcone in enumerate(lightcones):
        image, paths, _ = write_images(directory, create_imager("natural"), lightcone, 3, seed)
        truth, start_time = lightcone.neutral_fraction.mean(), time.perf_counter()
        posterior = eorlab.infer(image, **paths).sel(parameter="mean_neutral_fraction")
        is_covered = [np.ptp(np.sign(posterior[f"interval_{level}"].values - truth)) > 0 for level in (68, 95)]
        rows.append([posterior["median"].item() - truth, *is_covered])
        print(f"{truth:.3f}", np.round(rows[-1], 3), f"{time.perf_counter() - start_time:.0f} s", flush=True)
    errors, in_68, in_95 = np.transpose(rows)
    print(f"RMS {np.mean(errors**2) ** 0.5:.3f}, bias {errors.mean():+.3f}; in {in_68.mean():.0%}, {in_95.mean():.0%}")


def run_ps_eor(image, paths, pixel_rad, directory):
    """Return the power in mK² Mpc³ from ps_eor's default kernels and its quickest fit, the MAP from one start."""
    from ps_eor import datacube, pspec
    from ps_eor.ml_gpr import MLGPRConfigFile, MLGPRForegroundFitter

    fits.setval(paths["psf"], "WEIGHT", value=1e8)  # ps_eor needs a sum of weights, whose scale its fit absorbs
    window, little_h = datacube.WindowFunction(("tukey", 0.5), circular=False), eorlab.Cosmology().h
    data, noise = (
        datacube.CartDataCube.load_from_fits_image_and_psf(
            [str(path)],
            [str(paths["psf"])],
            *PEER_BASELINES,
            64 * pixel_rad,
            10,
            3.6e6,
            window_function=window,
            min_weight_ratio=0,
        )
        for path in (image, paths["noise"])
    )
    (path := directory / "fit.toml").write_text("sampler_method = 'map'\nmap.n_restarts = 1\nkern.uv_bins_du = 50\n")
    fitter = MLGPRForegroundFitter(MLGPRConfigFile.load_with_defaults(str(path)))
    result = fitter.run(data, fitter.process_noise_cube(noise))
    diameter_m = LIGHT_SPEED_M_MHZ / FREQUENCIES_MHZ.mean() / (48 * pixel_rad)
    estimator = pspec.PowerSpectraBuilder().get(
        data, umin=PEER_BASELINES[0], umax=PEER_BASELINES[1], du=50, primary_beam=f"ant_{diameter_m}_1_gaussian"
    )
    spectrum = result.get_ps_eor(estimator, EDGES / little_h, n_pick=5).get_ps3d()
    return 1e6 * spectrum.data * 2 * np.pi**2 / (little_h * spectrum.k_mean) ** 3


def compare_with_ps_eor(directory, lightcones, _):
    """Print the CPU time from the same files to a spherical spectrum, and its ratio to the truth in each bin."""
    for weighting, foreground_k in ("natural", 3), ("briggs", 3):
        imager, rows = create_imager(weighting), {"eorlab": [], "ps_eor": []}
        for seed, lightcone in enumerate(lightcones):
            image, paths, cubes = write_images(directory, imager, lightcone, foreground_k, seed)
            truth, start_time = measure_true_power(directory, cubes), time.process_time()
            power = eorlab.recover(image, **paths, bins=EDGES, spectra_only=True).power.values
            rows["eorlab"].append([(middle_time := time.process_time()) - start_time, *power / truth])
            power = run_ps_eor(image, paths, imager.pixel_rad, directory)
            rows["ps_eor"].append([time.process_time() - middle_time, *power / truth])
        for name, values in rows.items():
            seconds, *ratios = np.nanmedian(values, 0)
            print(f"{weighting}, {foreground_k} K, {name}: {seconds:.1f} s", np.round(ratios, 2), flush=True)


def measure_scale(directory, _, band_count):
    """Run the command on cubes with the grid of SKA Science Data Challenge 3a, which hold foregrounds and noise."""
    size, frequencies, rng = 2048, 196 - 0.1 * np.arange(150 * band_count)[::-1], np.random.default_rng(0)
    pixel_rad = np.radians(16 / 3600)
    wavelengths = np.hypot(fft.fftfreq(size, pixel_rad)[:, None], fft.rfftfreq(size, pixel_rad)).astype(np.float32)
    sky = fft.rfft2(rng.standard_normal((size, size), np.float32)) * 3e-3 / (1 + wavelengths / 50)
    header = fits.PrimaryHDU(np.zeros((1, 1, 1), np.float32), build_header(size, pixel_rad, frequencies)).header
    header.update(NAXIS1=size, NAXIS2=size, NAXIS3=len(frequencies), BUNIT="JY/BEAM")
    image, psf = (fits.StreamingHDU(directory / f"{name}.fits", header) for name in ("image", "psf"))
    for mhz in frequencies.tolist():
        weights = 1 / (1 + np.square(wavelengths * (300 / mhz / 300))) ** 2
        weights /= weights.mean()
        noise = (
            rng.standard_normal((*weights.shape, 2), np.float32).view(np.complex64)[..., 0] * np.sqrt(weights) * 0.02
        )
        image.write(fft.irfft2(sky * weights * (mhz / 150) ** -0.7 + noise))
        psf.write(fft.fftshift(fft.irfft2(weights)))
    image.close()
    psf.close()
    options = "--psf psf.fits --station-diameter-m 38 --crop 900 900 --band-width-mhz 15 --spectra-only --out found.h5"
    subprocess.run(["eorlab", "recover", "image.fits", *options.split()], cwd=directory, check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{band_count} bands: {usage.ru_utime + usage.ru_stime:.0f} s of CPU, {usage.ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    commands = {
        "null": (score_null_case, 40),
        "gains": (score_gain_errors, 12),
        "power": (score_power, 12),
        "maps": (score_maps, 24),
        "history": (score_history, 24),
        "peer": (compare_with_ps_eor, 4),
        "scale": (measure_scale, 6),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=list(commands))
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--count", type=int)
    arguments = parser.parse_args()
    run_command, default_count = commands[arguments.command]
    case_count = arguments.count or default_count
    truths = (
        [eorlab.load(path) for path in list_lightcone_files(arguments.directory)[:case_count]]
        if arguments.directory
        else []
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_command(Path(temporary_directory), truths, case_count)
