import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

import eorlab
from lightcones import EORLAB_EXECUTABLE, create_white_noise, load_demo_cutout

pytestmark = pytest.mark.slow

TARGET_SHAPE = 16, 16, 20
SETTINGS = {"threads": 1, "device": "cpu", "iterations": 8, "seed": 10}
OPTIONS = [f"--{name}={value}" for name, value in SETTINGS.items()]


@pytest.fixture
def target(tmp_path):
    eorlab.save(load_demo_cutout(TARGET_SHAPE), tmp_path / "target.h5")
    return tmp_path / "target.h5"


@cache
def synthesise_alone(**settings):
    return eorlab.synthesise(load_demo_cutout(TARGET_SHAPE), **settings)


def assert_matches_single_runs(directory, count, **overrides):
    assert sorted(path.name for path in directory.glob("[!.]*")) == [f"realisation-{i:03d}.h5" for i in range(count)]
    for index in range(count):
        expected = synthesise_alone(**SETTINGS | overrides | {"seed": 10 + index})
        assert np.array_equal(
            eorlab.load(directory / f"realisation-{index:03d}.h5").brightness_temp, expected.brightness_temp
        )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def run_process(*arguments):
    with subprocess.Popen([str(argument) for argument in arguments], stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def test_local_ensemble_rerun_synthesises_only_missing_realisations(run_cli, target, tmp_path):
    directory = tmp_path / "out"
    assert "Made 3 of 3" in run_cli("synth", target, "--out", directory, "-n", 3, *OPTIONS).err
    (directory / "realisation-001.h5").unlink()
    original_mtime = (directory / "realisation-000.h5").stat().st_mtime_ns
    assert "Made 1 of 3" in run_cli("synth", target, "--out", directory, "-n", 3, *OPTIONS).err
    assert (directory / "realisation-000.h5").stat().st_mtime_ns == original_mtime
    assert_matches_single_runs(directory, 3)


def test_synth_rejects_directory_with_different_target_or_settings(run_cli, target, tmp_path):
    directory, other_target = tmp_path / "out", tmp_path / "other.h5"
    eorlab.save(create_white_noise((16, 16, 20)), other_target)
    run_cli("synth", target, "--out", directory, *OPTIONS)
    original_files = {path: path.read_bytes() for path in directory.iterdir()}
    for file, option, message in [
        (other_target, "--seed=10", "made from another target"),
        (target, "--seed=11", "seed (then 10, now 11)"),
        (target, "--preset=preview", "preset (then default, now preview)"),
        (target, "--periodic=xy", "periodic (then auto, now xy)"),
    ]:
        result = run_cli("synth", file, "--out", directory, "-n", 2, *OPTIONS, option)
        assert result.code == 1
        assert message in result.err
    assert {path: path.read_bytes() for path in directory.iterdir()} == original_files


def test_ensemble_completes_after_worker_is_killed(target, tmp_path):
    directory, settings = tmp_path / "out", eorlab.SynthesisSettings(**SETTINGS)
    cluster_options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=0, **cluster_options) as cluster, Client(cluster, set_as_default=False) as client:
        worker = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, "--no-nanny"]
        worker += ["--nthreads=1", "--no-dashboard", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]
        with run_process(*worker) as killed_worker, run_process(*worker):
            client.wait_for_workers(2, timeout=120)
            for step in eorlab.iter_ensemble(eorlab.load(target), directory, 5, settings, cluster.scheduler_address):
                if step.written:
                    killed_worker.kill()
            assert len(client.nthreads()) == 1
    assert step.done == step.total
    assert_matches_single_runs(directory, 5)


@pytest.mark.parametrize("checkpoint", [".fit.checkpoint", ".realisation-000.checkpoint"])
def test_killed_synthesis_resumes_from_checkpoint(checkpoint, target, tmp_path):
    directory, overrides = tmp_path / "out", {"iterations": 40}
    script = (
        "from eorlab.synthesis import ensemble; from eorlab_dashboard.cli.app import main; "
        "ensemble.CHECKPOINT_INTERVAL_S = 0; main()"
    )
    with run_process(sys.executable, "-c", script, "synth", target, "--out", directory, *OPTIONS, "--iterations=40"):
        wait_until((directory / checkpoint).exists)
    assert not list(directory.glob("*.h5"))
    lightcone, settings = eorlab.load(target), eorlab.SynthesisSettings(**SETTINGS | overrides)
    completed_steps = eorlab.Synthesis.resume(lightcone, directory / checkpoint).done
    steps = list(eorlab.iter_ensemble(lightcone, directory, 1, settings))
    assert steps[0].done == completed_steps + 1 > 1
    assert_matches_single_runs(directory, 1, **overrides)


def test_unreachable_scheduler_error_includes_address(target, tmp_path, run_cli, monkeypatch):
    monkeypatch.setattr("eorlab.runtime.cluster.CONNECT_TIMEOUT_S", 0.2)
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        closed_address = cluster.scheduler_address
    result = run_cli("synth", target, "--out", tmp_path / "out", "--scheduler", closed_address, *OPTIONS)
    assert result.code == 1
    assert f"No dask scheduler answers at {closed_address}" in result.err


def test_installed_command_reports_missing_file_without_traceback(tmp_path):
    result = subprocess.run(
        [EORLAB_EXECUTABLE, "synth", "nothing.npz", "--out", "out"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "nothing.npz" in result.stderr
    assert "Traceback" not in result.stderr


def test_directory_lock_rejects_concurrent_command(run_cli, target, tmp_path):
    directory = tmp_path / "out"
    first = eorlab.iter_ensemble(eorlab.load(target), directory, 1, eorlab.SynthesisSettings(**SETTINGS))
    next(first)
    result = run_cli("synth", target, "--out", directory, *OPTIONS)
    assert (result.code, "Another eorlab command" in result.err) == (1, True)
    list(first)
    assert "1 already there" in run_cli("synth", target, "--out", directory, *OPTIONS).err
    assert_matches_single_runs(directory, 1)


def test_rerun_with_different_cosmology_is_rejected(run_cli, target, tmp_path):
    directory = tmp_path / "out"
    run_cli("synth", target, "--out", directory, *OPTIONS)
    for removed in (None, directory / "realisation-000.h5"):
        (directory / ".fit.checkpoint").rename(tmp_path / "fit") if removed is None else removed.unlink()
        result = run_cli("synth", target, "--out", directory, *OPTIONS, "--omega-m=0.25")
        assert (result.code, ", now 0.25)" in result.err) == (1, True)
        shutil.copy(tmp_path / "fit", directory / ".fit.checkpoint")
    with pytest.raises(eorlab.EorlabError, match="differs in omega_m"):
        eorlab.Synthesis.resume(eorlab.load(target, omega_m=0.25), tmp_path / "fit")


def test_oversized_ensemble_is_rejected_with_size_estimate(run_cli, target, tmp_path, monkeypatch):
    result = run_cli("synth", target, "--out", tmp_path / "out", "-n", 10**9)
    assert (result.code, "would take 2.05e+4 GB" in result.err) == (1, True)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=10**6))
    assert "0.001 GB is free" in run_cli("synth", target, "--out", tmp_path / "out", "-n", 100).err
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
@pytest.mark.parametrize("interrupt_phase", ["workers start", "workers run"])
def test_sigint_stops_ensemble_without_traceback(interrupt_phase, target, tmp_path):
    directory = tmp_path / "out"
    arguments = [EORLAB_EXECUTABLE, "synth", str(target), "--out", str(directory), "-n", "500", *OPTIONS]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            children = psutil.Process(process.pid).children
            wait_until(
                lambda: len(children()) > 1 if interrupt_phase == "workers start" else any(directory.glob("*.h5"))
            )
            workers = children()
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            stderr = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in stderr, "Stopped" in stderr) == (130, False, True), stderr
    wait_until(lambda: all(not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE for worker in workers))
    assert all(eorlab.load(file).shape == (16, 16, 20) for file in directory.glob("*.h5"))


def test_workers_limit_threads_and_do_not_reimport_main_script(tmp_path):
    (tmp_path / "script.py").write_text("""
import os
import numpy, threadpoolctl
from eorlab.runtime import cluster

def get_thread_counts(item):
    import numpy
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

cluster.get_cpu_count, cluster.MAX_PENDING_TASKS = lambda: 2, 2
with cluster.connect_client(None, 2) as client:
    print(sorted(cluster.submit_tasks(client, get_thread_counts, range(5))), "OPENBLAS_NUM_THREADS" in os.environ)
""")
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    run = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.stdout == f"{[(item, {1}) for item in range(5)]} False\n", run.stderr
