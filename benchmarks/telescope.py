"""SKA-Low noise beside tools21cm's, for time and for value: AA*, 1000 h, 128³ cells of 2.24 Mpc at z = 8.

python benchmarks/telescope.py
"""

from itertools import pairwise

import numpy as np
import tools21cm
from scipy import fft
from timing import measure_min_seconds

import eorlab
from eorlab.telescope.coverage import count_baselines
from eorlab.telescope.noise import compute_sky_wavenumbers, noise_cube, noise_variance

CELLS, MIDDLE = 128, 64


def main() -> None:
    lightcone, settings = eorlab.Lightcone.from_box(np.zeros((CELLS,) * 3), 2.24, 8.0), eorlab.ObserveSettings()
    redshift, depth_mhz = lightcone.redshifts[MIDDLE], abs(np.gradient(lightcone.frequencies_mhz))[MIDDLE]
    # tools21cm has a cosmology of its own, so it is given the box that spans the same angle.
    box = lightcone.sides_mpc[0] * tools21cm.z_to_cdist(redshift) / lightcone.distances_mpc[MIDDLE]
    peer_options = {
        "subarray_type": tools21cm.get_SKA_Low_layout("AA*", "xyz", verbose=False),
        "boxsize": box,
        "verbose": False,
    }

    uv_maps = []
    eorlab_seconds = measure_min_seconds(lambda: count_baselines(lightcone, settings), 1)
    peer_seconds = measure_min_seconds(
        lambda: uv_maps.append(tools21cm.get_uv_map(CELLS, redshift, **peer_options)[0]), 1
    )
    print(
        f"uv coverage   {eorlab_seconds:6.3f} s for {CELLS} channels   "
        f"tools21cm {peer_seconds:6.2f} s for one   {peer_seconds / eorlab_seconds:.0f}×"
    )

    def draw_peer_noise() -> np.ndarray:
        """What its noise_cube_coeval does, less that function's one-second pause."""
        maps = [
            tools21cm.noise_map(CELLS, redshift, depth_mhz, uv_map=uv_maps[0], seed=s, **peer_options)
            for s in range(CELLS)
        ]
        return tools21cm.jansky_2_kelvin(np.stack(maps, -1), redshift, boxsize=box)

    eorlab_seconds, peer_seconds = (
        measure_min_seconds(lambda: noise_cube(lightcone, settings, 0)),
        measure_min_seconds(draw_peer_noise),
    )
    print(
        f"noise cube    {eorlab_seconds:6.3f} s                    "
        f"tools21cm {peer_seconds:6.2f} s           {peer_seconds / eorlab_seconds:.0f}×"
    )

    variance, half = noise_variance(lightcone, settings), np.s_[:, : CELLS // 2 + 1]
    counts, peer_counts = count_baselines(lightcone, settings)[..., MIDDLE], 2 * uv_maps[0][half]
    window = np.fft.fftshift(tools21cm.signal_window(CELLS, "blackmanharris", ndim=2)) ** 2
    window = (window + np.roll(window[::-1, ::-1], 1, (0, 1)))[half] / 2
    eorlab_power, peer_power = (
        abs(fft.rfft2(cube, axes=(0, 1), norm="ortho")) ** 2
        for cube in (noise_cube(lightcone, settings, 0), draw_peer_noise())
    )
    peer_ratio, k = peer_power.mean(2) / variance[..., MIDDLE], compute_sky_wavenumbers(lightcone)
    print("\nRatios to eorlab's analytic values, over the cells that are sampled in every channel:")
    print("k⊥ [1/Mpc]    eorlab cube   tools21cm baselines   tools21cm cube   the same without its taper")
    for low, high in pairwise((0.02, 0.1, 0.2, 0.4, 0.8, 1.2)):
        cells = (k >= low) & (k < high) & np.isfinite(variance).all(2) & (peer_counts > settings.min_baselines)
        ratios = (
            (eorlab_power / variance)[cells].mean(),
            peer_counts[cells].sum() / counts[cells].sum(),
            peer_ratio[cells].mean(),
            (peer_ratio[cells] / window[cells]).mean(),
        )
        print(f"{low:4} to {high}" + "".join(f"{ratio:18.3f}" for ratio in ratios))


if __name__ == "__main__":
    main()
