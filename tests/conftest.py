import gc
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from eorlab_dashboard.cli.app import main

pytest_plugins = ["app_fixtures"]

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# As in the server: each garbage collection traverses every imported module, so collect less often.
gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Redirect the cache, so that no test reads or writes the user's mocks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EORLAB_CACHE", str(tmp_path_factory.mktemp("cache")))
        # Expensive fixtures are shared between the xdist workers of a run.
        base_directory = tmp_path_factory.getbasetemp()
        patch.setenv(
            "EORLAB_TEST_FOLDER", str(base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory)
        )
        yield


@dataclass
class CliResult:
    code: int
    out: str
    err: str


@pytest.fixture(scope="session")
def reference_data_directory():
    """The optional reference data directory, next to the checkout."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip(f"the reference data directory {directory} does not exist")
    return directory


@pytest.fixture
def run_cli(capsys):
    """Run `eorlab ...` in this process."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CliResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_command


def pytest_itemcollected(item):
    """Mark every test that uses the `browser` fixture, directly or through another fixture."""
    if "browser" in item.fixturenames:
        item.add_marker(pytest.mark.browser)


def pytest_collection_finish():
    """Exempt the imported modules from garbage collection, as the server does."""
    gc.freeze()
