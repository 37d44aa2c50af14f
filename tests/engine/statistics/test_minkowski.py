"""Minkowski functionals, against independent implementations."""

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import euler_number

from eorlab import Lightcone
from eorlab.statistics.minkowski import compute_image_functionals, minkowski_functionals
from lightcones import load_demo_cutout
from paths import TEST_DATA_DIRECTORY


def compute_reference_functionals(image):
    a, b, c, d = (part.astype(int) for part in (image[:-1, :-1], image[1:, :-1], image[:-1, 1:], image[1:, 1:]))
    true_count = a + b + c + d
    differing_pairs = (a != b).sum() + (a != c).sum() + (a != d).sum() + (b != c).sum()
    corners = (true_count == 1).sum() - (true_count == 3).sum() + 2 * ((true_count == 2) & (a == d)).sum()
    return np.array([a.sum(), (np.sqrt(2) - 1) / 8 * differing_pairs, corners / (4 * np.pi)])


def test_functionals_match_quantimpy():
    for row in pd.read_csv(TEST_DATA_DIRECTORY / "quantimpy.csv", comment="#").itertuples():
        image = np.random.default_rng(row.seed).random((row.rows, row.columns)) < row.fraction
        np.testing.assert_allclose(compute_image_functionals(image, [0.5])[:, 0], [row.m0, row.m1, row.m2], atol=1e-8)


def test_euler_characteristic_matches_scikit_image():
    image = np.pad(load_demo_cutout((64, 64, 2)).brightness_temp[..., 0], 1, constant_values=-1)
    expected = [euler_number(image > threshold, connectivity=1) for threshold in (0, 15, 25)]
    np.testing.assert_allclose(np.pi * compute_image_functionals(image, [0, 15, 25])[2], expected, atol=1e-9)


@given(st.tuples(*[st.integers(2, 9)] * 3), st.booleans(), st.integers(0, 99))
def test_functionals_match_per_threshold_reference(shape, pad, seed):
    cube = np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32) / 10
    thresholds = [-1, -0.1, 0, 0.1, float(np.float32(0.2)), 1]
    result = minkowski_functionals(Lightcone.from_box(cube, 2.0, 8.0), thresholds, pad=pad)
    for plane, normal_axis in (("xy", 2), ("xz", 1)):
        images = [np.pad(image, int(pad), "symmetric") for image in np.moveaxis(cube.astype(float), normal_axis, 0)]
        area = 4 * images[0][1:, 1:].size
        expected = [
            np.mean([compute_reference_functionals(image > threshold) for image in images], 0) * [4, 2, 1] / area
            for threshold in thresholds
        ]
        np.testing.assert_allclose(result.sel(plane=plane).to_dataarray().T, expected, rtol=1e-5, atol=1e-12)
