"""An imager that shares no code with eorlab's telescope model.

Each channel's PSF is summed over baselines at their exact positions, out to every lag between a source and a pixel.
With w = 0, its convolution with the sky equals gridding the visibilities, including chromatic mode mixing, sidelobes
of sources outside the image, and edges that are not periodic. Cubes have axes (channel, x, y), in Jy/beam.
"""

import numpy as np
from astropy.cosmology import Planck18
from astropy.io import fits
from scipy import fft, special

from eorlab_assets import ASSETS

LIGHT_SPEED_M_MHZ = 299.792458
REST_MHZ = 1420.405752


def compute_tracks(layout="aastar", step_count=8, station_stride=1):
    """Return (u, v) in metres over 4 hours at declination −30°."""
    positions = np.loadtxt(ASSETS / f"ska_low_{layout}.csv", delimiter=",", skiprows=2)[::station_stride, :2]
    first, second = np.triu_indices(len(positions), 1)
    east, north = (positions[first] - positions[second]).T
    hour_angle = np.radians(np.linspace(-30, 30, step_count))[:, None]
    latitude, declination = np.radians([-26.8, -30])
    meridian = -north * np.sin(latitude)
    u = meridian * np.sin(hour_angle) + east * np.cos(hour_angle)
    v = np.sin(declination) * (east * np.sin(hour_angle) - meridian * np.cos(hour_angle))
    return np.column_stack([u.ravel(), (v + north * np.cos(latitude) * np.cos(declination)).ravel()])


def sum_fringes(cycles_per_pixel, weights, size):
    """Return the sum of `weights` times the fringes of `cycles_per_pixel`, on a centred square of `size` pixels."""
    rows, columns = np.exp(2j * np.pi * cycles_per_pixel.T[..., None] * (np.arange(size) - size // 2))
    return ((rows.T * weights) @ columns).real


class Imager:
    """Images a sky of `sky_pixels` with `weighting`, which counts baselines on a grid of `weight_pixels`."""

    def __init__(self, tracks_m, frequencies_mhz, cell_mpc, sky_pixels, weighting, weight_pixels, grid=sum_fringes):
        self.frequencies_mhz, self.sky_pixels, size = frequencies_mhz, sky_pixels, 2 * sky_pixels
        self.pixel_rad = cell_mpc / Planck18.comoving_distance(REST_MHZ / frequencies_mhz.mean() - 1).value
        scales = self.pixel_rad * frequencies_mhz / LIGHT_SPEED_M_MHZ
        tracks_m = tracks_m[np.hypot(*tracks_m.T) * scales.max() < 0.45]
        self.psf, self._noise_density = np.empty((2, len(scales), size, size))
        for channel, scale in enumerate(scales):
            cycles = tracks_m * scale * np.sign(tracks_m[:, :1])
            _, cells, counts = np.unique(np.rint(cycles * weight_pixels) @ [1e4, 1], False, True, True)
            divisors = {"natural": counts**0, "briggs": 1 + counts / np.median(counts), "uniform": counts}[weighting]
            weights = 1 / divisors[cells] / np.sum(1 / divisors[cells])
            self.psf[channel] = grid(cycles, weights, size)
            fine_cells = np.rint(cycles * size).astype(int) % size @ [size, 1]
            self._noise_density[channel] = np.bincount(fine_cells, weights**2, size**2).reshape(size, size)
        self._transfer = fft.rfft2(fft.ifftshift(self.psf, (1, 2)))
        self._jy_per_mk = (2 * 1.380649 * scales**2)[:, None, None]

    def sample_foreground(self, rms_mk, rng):
        """Return synchrotron with `rms_mk` at 150 MHz, and one power-law point source for every 110 pixels."""
        size, ratios = self.sky_pixels, self.frequencies_mhz / 150
        k = np.hypot(*np.ix_(*[fft.fftfreq(size)] * 2))
        fields = fft.ifft2(fft.fft2(rng.normal(size=(2, size, size))) * np.where(k > 0, k, np.inf) ** -1.2).real
        amplitude, index = fields / fields.std((1, 2), keepdims=True)
        sky = rms_mk * amplitude * ratios[:, None, None] ** (-2.55 + 0.02 * index)
        for x, y in rng.integers(size, size=(size**2 // 110, 2)):
            sky[:, x, y] += 2 * rms_mk * min(rng.pareto(1.2) + 1, 100) * ratios ** rng.normal(-2.8, 0.15)
        return sky

    def make_cubes(
        self, signal_mk, foreground_k, beam_fwhm_pixels, pixels, seed, visibility_noise_jy=None, gain_drift=0
    ):
        """Return the image, noise, psf and primary_beam of the central `pixels`, and the truth in mK.

        The default noise is that of 1000 hours, for a station whose field is `beam_fwhm_pixels` wide. The gain of each
        baseline takes a random walk along frequency, in steps of `gain_drift`.
        """
        rng, size, mhz = np.random.default_rng(seed), self.sky_pixels, self.frequencies_mhz[:, None, None]
        radius = np.hypot(*np.ix_(*[np.arange(size) - size // 2] * 2))
        argument = 3.233 * radius / beam_fwhm_pixels * mhz / mhz.mean() + 1e-9
        beam = (2 * special.j1(argument) / argument) ** 2
        signal_mk = np.broadcast_to(signal_mk, beam.shape)
        sky = (signal_mk + self.sample_foreground(1e3 * foreground_k, rng)) * beam * self._jy_per_mk
        inner, centre = (
            (..., *[slice(middle - pixels // 2, middle + pixels // 2)] * 2) for middle in (size // 2, size)
        )
        image = fft.irfft2(fft.rfft2(sky, (2 * size,) * 2) * self._transfer)[inner]
        if visibility_noise_jy is None:
            sefd_jy = 2761.3 * (100 + 60 * (300 / mhz) ** 2.55) / (1134 * np.minimum(1, (110 / mhz) ** 2))
            field_ratio = beam_fwhm_pixels * self.pixel_rad * 38 * mhz / (1.03 * LIGHT_SPEED_M_MHZ)
            visibility_noise_jy = field_ratio * sefd_jy / np.sqrt(4e6 * np.diff(mhz, axis=0).mean() * 1000 * 3600 / 8)
        draws = rng.standard_normal((*self.psf.shape, 2), np.float32).view(np.complex64)[..., 0]
        noise = fft.fft2(np.sqrt(self._noise_density).astype(np.float32) * draws).real * visibility_noise_jy
        if gain_drift:
            walks = rng.standard_normal((*self.psf.shape, 2)).view(complex)[..., 0].cumsum(0)
            amplitudes = abs(fft.fft2(sky, (2 * size,) * 2)) * np.sqrt(self._noise_density.mean(0))
            image = image + gain_drift * fft.fft2(amplitudes * walks).real[inner]
        return {
            "image": image + noise[:, :pixels, :pixels],
            "noise": noise[:, size : size + pixels, size : size + pixels],
            "psf": self.psf[centre],
            "primary_beam": beam[inner],
            "truth": signal_mk[inner],
        }

    def write_cubes(self, directory, cubes, **cards):
        """Write each of `cubes` as NAME.fits in `directory`, with no BMAJ, and return the paths by name."""
        paths = {name: directory / f"{name}.fits" for name in cubes}
        for name, cube in cubes.items():
            header = build_header(cube.shape[1], self.pixel_rad, self.frequencies_mhz)
            header.update({"BUNIT": {"primary_beam": "", "truth": "mK"}.get(name, "JY/BEAM")} | cards)
            fits.writeto(paths[name], cube.swapaxes(1, 2).astype(np.float32), header, overwrite=True)
        return paths


def build_header(pixels, pixel_rad, frequencies_mhz):
    header, pixel_deg = fits.Header(), np.degrees(pixel_rad)
    axes = [
        ("RA---SIN", 60.0, -pixel_deg, pixels // 2 + 1, "deg"),
        ("DEC--SIN", -30.0, pixel_deg, pixels // 2 + 1, "deg"),
        ("FREQ", 1e6 * frequencies_mhz[0], 1e6 * np.diff(frequencies_mhz).mean(), 1, "Hz"),
    ]
    for number, axis in enumerate(axes, 1):
        keys = (f"{key}{number}" for key in ("CTYPE", "CRVAL", "CDELT", "CRPIX", "CUNIT"))
        header.update(dict(zip(keys, axis, strict=True)))
    return header
