"""The statistics of realisations, against those of their targets."""

import numpy as np
import pytest
from scipy import ndimage

import eorlab
from lightcones import create_white_noise, load_demo_cutout
from small_syntheses import FAST_SETTINGS, synthesise_cube

pytestmark = pytest.mark.slow


def replace_values(lightcone, cube):
    return lightcone.replace(brightness_temp=cube)


def compute_power_ratio(realisation, target, edges):
    return (eorlab.spherical_power(realisation, edges).power / eorlab.spherical_power(target, edges).power).values


@pytest.fixture(scope="module")
def target_and_realisation():
    target = load_demo_cutout((48, 48, 48))
    return target, eorlab.synthesise(target, seed=1, threads=1, device="cpu")


def test_realisation_matches_target_histogram_and_power(target_and_realisation):
    target, realisation = target_and_realisation
    assert (realisation.brightness_temp == 0).mean() == pytest.approx((target.brightness_temp == 0).mean(), abs=0.005)
    probabilities = np.linspace(0.05, 0.999, 20)
    neutral_quantiles = [
        np.quantile(lightcone.brightness_temp[lightcone.brightness_temp > 0], probabilities)
        for lightcone in target_and_realisation
    ]
    np.testing.assert_allclose(*neutral_quantiles, rtol=0.01)
    np.testing.assert_allclose(compute_power_ratio(realisation, target, np.geomspace(0.15, 2, 7)), 1, atol=0.1)


def test_realisation_matches_target_morphology_and_surrogate_does_not(target_and_realisation):
    target, realisation = target_and_realisation

    def measure_edges_and_bubbles(lightcone):
        ionised = lightcone.brightness_temp < 5
        edge_fraction = np.diff(ionised, axis=0).mean()
        return edge_fraction, sum(ndimage.label(plane)[1] for plane in ionised.T)

    expected = measure_edges_and_bubbles(target)
    edge_fraction, bubble_count = measure_edges_and_bubbles(realisation)
    assert edge_fraction == pytest.approx(expected[0], rel=0.15)
    assert bubble_count == pytest.approx(expected[1], rel=0.25)  # about 14% too high for a target this small
    assert measure_edges_and_bubbles(eorlab.gaussian_twin(target, seed=1))[1] > 1.5 * expected[1]


def test_realisation_is_uncorrelated_with_target_on_small_scales(target_and_realisation):
    high_pass = [
        lightcone.brightness_temp - ndimage.gaussian_filter(lightcone.brightness_temp, 1.5)
        for lightcone in target_and_realisation
    ]
    cross_correlation = np.fft.irfftn(np.fft.rfftn(high_pass[0]) * np.fft.rfftn(high_pass[1]).conj())
    assert abs(cross_correlation).max() < 0.05 * np.linalg.norm(high_pass[0]) * np.linalg.norm(high_pass[1])


def test_realisation_metadata_records_target_version_and_settings(target_and_realisation, tmp_path):
    target, realisation = target_and_realisation
    eorlab.save(realisation, tmp_path / "new.h5")
    record = eorlab.load(tmp_path / "new.h5").metadata["synthesis"]
    assert record["target"] == target.fingerprint
    assert record["eorlab_version"] == eorlab.__version__
    assert (record["settings"]["seed"], record["settings"]["preset"]) == (1, "default")
    assert np.array_equal(realisation.redshifts, target.redshifts)


def test_realisation_preserves_ionised_fraction_evolution():
    lightcone = eorlab.simulate(cells=32, channels=96, z_min=6.2, z_max=10, seed=2)
    ionised_fractions = [
        [(quarter == 0).mean() for quarter in np.split(cube, 4, 2)]
        for cube in (lightcone.brightness_temp, synthesise_cube(lightcone, iterations=80))
    ]
    assert ionised_fractions[0][0] - ionised_fractions[0][-1] > 0.3
    np.testing.assert_allclose(*ionised_fractions, atol=0.03)


@pytest.mark.parametrize(
    ("shape", "depth"), [((32, 32, 96), 2), ((32, 32, 96), 4), ((40, 24, 64), 2), ((17, 19, 21), 2)]
)
def test_white_noise_target_of_any_shape_yields_white_noise(shape, depth):
    lightcone = create_white_noise(shape, depth=depth)
    realisation = eorlab.synthesise(lightcone, **FAST_SETTINGS | {"iterations": 30})
    assert realisation.shape == shape
    np.testing.assert_allclose(compute_power_ratio(realisation, lightcone, [0.4, 0.8, 1.5]), 1, atol=0.15)
    assert eorlab.spherical_power(realisation, [0.4, 1.5]).power.item() == pytest.approx(4 * depth, rel=0.05)


VARIANTS = {
    "smoothed": lambda cube: ndimage.gaussian_filter(cube, 1.5),
    "partly ionised": lambda cube: cube + 0.05 * ndimage.gaussian_filter(cube, 3) + 0.01,
    "noisy": lambda cube: cube + np.random.default_rng(0).normal(0, 5, cube.shape),
    "channel means removed": lambda cube: cube - cube.mean((0, 1)),
    "rounded": lambda cube: cube.astype(np.int16),
    "in microkelvin by mistake": lambda cube: cube * 1e3,
    "faint": lambda cube: cube * 1e-9,
    "absorbing": lambda cube: -cube,
    "two values": lambda cube: 20.0 * (cube > 0),
    "with ionised channels": lambda cube: cube * (cube > np.linspace(2, -1, cube.shape[2]) ** 3 * cube.max()),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_target_variants_preserve_variance_and_power(variant):
    lightcone = load_demo_cutout((32, 32, 32))
    lightcone = replace_values(lightcone, VARIANTS[variant](lightcone.brightness_temp))
    realisation = eorlab.synthesise(lightcone, **FAST_SETTINGS | {"iterations": 50})
    assert realisation.brightness_temp.std() == pytest.approx(lightcone.brightness_temp.std(), rel=0.05)
    np.testing.assert_allclose(compute_power_ratio(realisation, lightcone, [0.15, 0.35, 0.8]), 1, atol=0.25)


def test_partly_ionised_bubble_interiors_remain_smooth():
    def measure_interior_roughness(cube):
        interior_mask = ndimage.maximum_filter(cube, 3) < 2
        return abs(ndimage.laplace(cube))[interior_mask].mean()

    lightcone = load_demo_cutout((40, 40, 40))
    lightcone = replace_values(lightcone, VARIANTS["partly ionised"](lightcone.brightness_temp))
    assert measure_interior_roughness(synthesise_cube(lightcone, iterations=150)) < 3 * measure_interior_roughness(
        lightcone.brightness_temp
    )


def test_smoothed_target_zeros_form_few_connected_components():
    lightcone = load_demo_cutout((32, 32, 32))
    smooth = ndimage.gaussian_filter(lightcone.brightness_temp, 0.8)
    realisation = synthesise_cube(replace_values(lightcone, smooth), iterations=30, walls="soft")
    assert (realisation == 0).mean() == pytest.approx((smooth == 0).mean(), abs=1e-3)
    assert 0 < ndimage.label(realisation == 0)[1] < 3 * ndimage.label(smooth == 0)[1]


def test_realisation_is_periodic_only_if_target_is():
    def measure_boundary_jump(cube):
        return np.square(cube[0] - cube[-1]).mean() / np.square(np.diff(cube, axis=0)).mean()

    smooth = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(64, 32, 32)), 2, mode="wrap")
    periodic, cropped = (eorlab.Lightcone.from_box(cube, 2.0, 8.0) for cube in (smooth, smooth[:32]))
    assert measure_boundary_jump(synthesise_cube(periodic, iterations=50)) < 2
    assert measure_boundary_jump(synthesise_cube(cropped, iterations=50)) > 5
