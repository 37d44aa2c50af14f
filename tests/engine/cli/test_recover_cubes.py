"""The directory that `recover --count` writes. A stub replaces the separation, which test_constrained.py covers."""

import pytest

import eorlab

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def observations(tmp_path_factory):
    directory = tmp_path_factory.mktemp("observations")
    lightcone = eorlab.simulate(cells=16, side_mpc=50, z_min=7.5, z_max=7.65, n_ion=17)
    for seed in (0, 1):
        eorlab.save(eorlab.observe(lightcone, seed=seed), directory / f"{seed}.h5")
    return directory / "0.h5", directory / "1.h5"


@pytest.fixture
def separated_seeds(monkeypatch):
    """The seed of each separation so far. The first attempt at seed 102 is interrupted."""
    seeds = []

    def copy_observation(recovered, seed):
        seeds.append(seed)
        if seed == 102 and seeds.count(seed) == 1:
            raise KeyboardInterrupt
        return recovered.measurement.lightcone.replace(metadata={"separation": {"seed": seed}})

    monkeypatch.setattr("eorlab.recovery.constrained.sample_constrained_realisation", copy_observation)
    return seeds


@pytest.fixture
def run_recover(run_cli, tmp_path, separated_seeds):
    return lambda *arguments: run_cli("recover", *arguments, "--out", tmp_path / "out.h5", "--cleaning", "none")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def test_overwrite_deletes_earlier_cubes_and_no_other_files(run_recover, observations, tmp_path):
    directory = tmp_path / "out-cubes"
    run_recover(observations[0], "-n", 3)
    (directory / "realisation-002.h5").copy(directory / "favourite.h5")
    (directory / "notes.txt").touch()
    assert run_recover(observations[1], "-n", 1, "--overwrite").code == 0
    assert set(read_files(directory)) == {"favourite.h5", "notes.txt", "realisation-000.h5"}
    assert eorlab.load(directory / "realisation-000.h5").fingerprint == eorlab.load(observations[1]).fingerprint


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_interrupted_run_resumes(options, run_recover, observations, separated_seeds, tmp_path, monkeypatch):
    monkeypatch.setattr("eorlab_dashboard.reports.write_recovery_report", lambda result, path, overwrite: path.touch())
    arguments = [observations[0], "-n", 4, "--seed", 100, "--report", tmp_path / "report.html", *options]
    assert run_recover(*arguments).code == 130
    assert "Wrote 2 separated cubes" in run_recover(*arguments).err
    assert separated_seeds == [100, 101, 102, 102, 103]
    cubes = [eorlab.load(path) for path in sorted((tmp_path / "out-cubes").glob("*.h5"))]
    assert [cube.metadata["separation"]["seed"] for cube in cubes] == [100, 101, 102, 103]


def test_recover_rejects_mismatched_run_and_leaves_files_unchanged(run_recover, observations, tmp_path):
    run_recover(observations[0], "-n", 1)
    (tmp_path / "unrelated.html").write_text("unrelated", encoding="utf-8")
    expected = read_files(tmp_path)
    for arguments, message in [
        ([observations[1]], "out.h5 already exists"),
        ([observations[0], "--bins", 5], "out.h5 already exists"),
        ([observations[0], "--seed", 1], "another observation, seed"),
        ([observations[0], "--report", tmp_path / "unrelated.html"], "unrelated.html already exists"),
    ]:
        result = run_recover(*arguments, "-n", 2)
        assert (result.code, message in result.err) == (1, True), result.err
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("name", ["realisation-000.h5", "realisation-007.h5"])
def test_recover_rejects_unrelated_lightcone_even_with_overwrite(name, run_recover, observations, tmp_path):
    eorlab.save(eorlab.load(observations[1]), tmp_path / "out-cubes" / name)
    expected = read_files(tmp_path)
    assert "is not a separated cube" in run_recover(observations[0], "-n", 1, "--overwrite").err
    assert read_files(tmp_path) == expected
