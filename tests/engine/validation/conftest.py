"""Fixtures that the tests of eorlab.validation share."""

import pytest

import eorlab
from eorlab.validation.surrogates import gaussian_twin
from lightcones import load_demo_cutout


@pytest.fixture(scope="session")
def target():
    return load_demo_cutout((32, 32, 40))


@pytest.fixture
def data_directory(target, tmp_path):
    eorlab.save(target, tmp_path / "target.h5")
    for index in range(2):
        eorlab.save(gaussian_twin(target, index), tmp_path / "out" / f"realisation-{index:03}.h5")
    (tmp_path / "out" / ".checkpoint.h5").write_text("not a lightcone")
    return tmp_path
