"""Device handling. The `meta` device checks tensor placement on any machine; the CUDA tests need a GPU."""

import os
import subprocess

import numpy as np
import pytest
import torch
from distributed import LocalCluster
from torch.overrides import TorchFunctionMode, redispatch_function

import eorlab
from eorlab.recovery.api import iter_recovery
from eorlab.recovery.constrained import sample_constrained_realisation
from eorlab.recovery.unet import training, training_data
from eorlab.recovery.unet.maps import map_band
from eorlab.recovery.unet.network import RecoveryUNet
from eorlab.runtime.devices import choose_device, use_torch_threads
from eorlab.scattering.bank import WaveletBank
from eorlab.scattering.fourier import compute_half_spectrum, compute_power_terms
from eorlab.scattering.transform import ScatteringTransform
from eorlab.synthesis.autoregressive.lattice import SamplingPass
from eorlab.synthesis.presets import Stages, allocate_steps
from eorlab.synthesis.state import SynthesisState, map_tensors
from lightcones import EORLAB_EXECUTABLE, create_white_noise, load_demo_cutout

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
HOST_READS = {"cpu", "numpy", "item", "tolist", "__bool__", "__float__", "__int__", "__index__"}


def collect_tensors(value):
    tensors = []
    map_tensors(value, tensors.append)
    return tensors + [tensor for item in value if isinstance(item, list) for tensor in collect_tensors(tuple(item))]


class MockGpuMode(TorchFunctionMode):
    """Makes `meta` behave like a GPU: rejects mixed-device operands, and counts and stubs each read by the host."""

    read_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.__name__ in HOST_READS and args[0].is_meta:
            self.read_count += 1
            return function(torch.linspace(1, 2, args[0].numel()).view(args[0].shape).to(args[0].dtype))
        devices = {tensor.device.type for tensor in collect_tensors((*args, *kwargs.values())) if tensor.dim()}
        assert len(devices) < 2, f"{function.__name__} mixes {devices}"
        if function is torch.autograd.grad:
            with self:  # also intercept eorlab's custom backward passes
                return redispatch_function(function, types, args, kwargs)
        return function(*args, **kwargs)


def test_mock_gpu_detects_mixed_devices_and_counts_host_reads():
    gpu_tensor, host_tensor = torch.ones(3, device="meta"), torch.ones(3)
    with MockGpuMode() as gpu:
        for mix_devices in (lambda: gpu_tensor[host_tensor.long()], lambda: torch.cat([gpu_tensor, host_tensor])):
            with pytest.raises(AssertionError, match="mixes"):
                mix_devices()
        assert (gpu_tensor.sum().item(), len(gpu_tensor.tolist()), bool(gpu_tensor.any()), gpu.read_count) == (
            1,
            3,
            True,
            3,
        )


@pytest.mark.parametrize(
    ("preset", "make_target"),
    [("default", load_demo_cutout), ("default", create_white_noise), ("paper", load_demo_cutout)],
)
def test_every_stage_keeps_tensors_on_device_and_reads_only_loss(preset, make_target, monkeypatch):
    monkeypatch.setattr("eorlab.synthesis.stages.coarse_optimisation.ITERATIONS_PER_STEP", 1)
    monkeypatch.setattr("eorlab.synthesis.stages.refinement.SOFT_EDGE_ITERATIONS", 1)
    sampling_passes = [SamplingPass(4, 0, 0), SamplingPass(2, 1, 0), SamplingPass(1, 1, 0), SamplingPass(1, 2, 0)]
    monkeypatch.setattr("eorlab.synthesis.stages.sampler.iter_sampling_passes", lambda: sampling_passes)
    monkeypatch.setattr("eorlab.synthesis.stages.coarse_sampling.STEPS_PER_ROUND", 1)
    steps, state = dict.fromkeys(allocate_steps(preset, None), 2), SynthesisState()
    monkeypatch.setattr("eorlab.synthesis.presets.allocate_steps", lambda *_: steps)
    with MockGpuMode() as gpu:
        stages = Stages(make_target((16, 16, 16)), eorlab.SynthesisSettings(preset=preset), torch.device("meta"))
        for name in steps:
            state, _ = stages[name].advance(state, 0, np.random.default_rng(0))
            gpu.read_count = 0
            state, _ = stages[name].advance(state, 1, np.random.default_rng(1))
            assert gpu.read_count <= 1, name
            assert {tensor.device.type for tensor in collect_tensors((state,))} == {"meta"}, name


def test_mock_gpu_detects_mixed_devices_in_backward_pass(monkeypatch):
    monkeypatch.setattr("eorlab.scattering.fourier._get_multiplicities", lambda device, size: torch.ones(size // 2 + 1))
    with MockGpuMode(), pytest.raises(AssertionError, match="mixes"):
        cube = torch.ones(4, 4, 4, device="meta", requires_grad=True)
        torch.autograd.grad(compute_power_terms(compute_half_spectrum(cube)).sum(), cube)


def test_torch_out_of_memory_error_becomes_eorlab_error():
    with pytest.raises(eorlab.EorlabError, match="The GPU ran out of memory"), use_torch_threads(1):
        raise torch.OutOfMemoryError


def test_auto_device_skips_unsupported_gpu(monkeypatch):
    """A nonexistent extra GPU simulates one for which the PyTorch build has no kernels."""
    gpu_count = torch.cuda.device_count()
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpu_count + 1)
    assert choose_device("auto") == torch.device("cuda:0" if gpu_count else "cpu")
    with pytest.raises(eorlab.EorlabError, match="cannot compute on cuda"):
        choose_device(f"cuda:{gpu_count}")


def test_memory_check_queries_selected_gpu(monkeypatch):
    monkeypatch.setattr("eorlab.synthesis.api.choose_device", lambda name: torch.device("cuda:1"))
    monkeypatch.setattr("eorlab.runtime.devices.get_free_gpu_memory", lambda device: 1e6 * device.index)
    with pytest.raises(eorlab.EorlabError, match=r"on cuda:1 needs about .* 0.001 GB is available.*`device='cpu'`"):
        eorlab.Synthesis(load_demo_cutout())


@needs_cuda
@pytest.mark.parametrize("settings", [{}, {"cosmic_variance": True}, {"preset": "paper"}])
def test_synthesis_on_cuda_is_deterministic(settings):
    lightcone = load_demo_cutout((48, 48, 48))
    first, second = (eorlab.synthesise(lightcone, device="cuda", iterations=40, **settings) for _ in range(2))
    assert np.array_equal(first.brightness_temp, second.brightness_temp)
    assert not torch.are_deterministic_algorithms_enabled()


@needs_cuda
def test_scattering_values_and_gradient_match_on_cpu_and_cuda():
    def compute_on_device(device):
        cube = torch.tensor(load_demo_cutout((32, 32, 32)).brightness_temp, device=device, requires_grad=True)
        values = ScatteringTransform(WaveletBank(cube.shape), cube.device)(cube)
        values = torch.cat([part.flatten() for part in values])
        return values.detach().cpu(), torch.autograd.grad(values.square().sum(), cube)[0].cpu()

    for expected, actual in zip(compute_on_device("cpu"), compute_on_device("cuda"), strict=True):
        assert (actual - expected).norm() < 1e-3 * expected.norm()


@needs_cuda
@pytest.mark.parametrize("resume_device", ["cuda", "cpu"])
def test_cuda_checkpoint_resumes_on_either_device_and_matches_target_power(resume_device, tmp_path):
    lightcone = load_demo_cutout((48, 48, 48))
    run = eorlab.Synthesis(lightcone, eorlab.SynthesisSettings(device="cuda", iterations=160))
    next(step for step in run.steps() if step.stage == "growing")
    run.save_checkpoint(tmp_path / "run.npz")
    resumed = eorlab.Synthesis.resume(lightcone, tmp_path / "run.npz", resume_device)
    assert next(resumed.steps()).done == run.done + 1
    list(resumed.steps())
    actual, expected = (
        eorlab.spherical_power(realisation, np.geomspace(0.15, 2, 7)).power
        for realisation in (resumed.result(), lightcone)
    )
    np.testing.assert_allclose(actual, expected, rtol=0.1)


@needs_cuda
def test_synthesis_out_of_gpu_memory_raises_eorlab_error():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2e7 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(eorlab.EorlabError, match="The GPU ran out of memory"):
            eorlab.synthesise(eorlab.demo(), device="cuda", iterations=5)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture(scope="module")
def observation():
    return eorlab.observe(eorlab.simulate(cells=24, side_mpc=72, z_max=7.77, n_ion=15))


@pytest.mark.parametrize("message", ["CUDA error: out of memory", "cuFFT error: CUFFT_ALLOC_FAILED"])
def test_cuda_library_allocation_failure_raises_eorlab_error(message):
    with pytest.raises(eorlab.EorlabError, match="The GPU ran out of memory"), use_torch_threads(1):
        raise RuntimeError(message)


def test_recovery_checks_gpu_memory_before_allocating(observation, monkeypatch):
    recovered = eorlab.finish(iter_recovery(observation, eorlab.RecoverySettings(device="cpu")))
    gpu = torch.device("cuda:1")
    monkeypatch.setattr("eorlab.runtime.devices.get_free_gpu_memory", lambda device: 1e6)
    monkeypatch.setattr("eorlab.recovery.constrained.choose_device", lambda name: gpu)
    for call in (lambda: map_band(recovered.models[0], None, gpu), lambda: sample_constrained_realisation(recovered)):
        with pytest.raises(eorlab.EorlabError, match=r"on cuda:1 needs about .* 0.001 GB is available.*`device='cpu'`"):
            call()
    assert not torch.are_deterministic_algorithms_enabled()


@needs_cuda
def test_recovery_on_cuda_is_deterministic_and_matches_cpu(observation):
    first, second, expected = (eorlab.recover(observation, device=device) for device in ("cuda", "cuda", "cpu"))
    for name in ("signal", "ionised_probability"):
        np.testing.assert_array_equal(first[name], second[name])
        assert np.linalg.norm(first[name] - expected[name]) < 0.01 * np.linalg.norm(expected[name])
    assert not torch.are_deterministic_algorithms_enabled()


@needs_cuda
def test_separation_on_cuda_is_deterministic(observation):
    settings = eorlab.RecoverySettings(device="cuda")
    first, second = (next(eorlab.separate(observation, 1, 3, settings)).brightness_temp for _ in range(2))
    assert np.isfinite(first).all()
    np.testing.assert_array_equal(first, second)


@needs_cuda
def test_recovery_memory_estimates_bound_peak_on_cuda(monkeypatch):
    estimates = []
    monkeypatch.setattr("eorlab.runtime.devices.require_memory", lambda needed, *_: estimates.append(needed))
    large_observation = eorlab.observe(eorlab.simulate(cells=96, side_mpc=288, z_min=7.5, z_max=8.5, n_ion=17))
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    recovered = eorlab.finish(iter_recovery(large_observation, eorlab.RecoverySettings(device="cuda")))
    assert torch.cuda.max_memory_allocated() - baseline < max(estimates)
    sample_constrained_realisation(recovered)
    assert torch.cuda.max_memory_allocated() - baseline < estimates[-1]


@needs_cuda
def test_recovery_out_of_gpu_memory_raises_eorlab_error():
    large_observation = eorlab.observe(eorlab.simulate(cells=96, side_mpc=288, z_min=7.5, z_max=8.5, n_ion=17))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2e7 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(eorlab.EorlabError, match="The GPU ran out of memory"):
            eorlab.recover(large_observation, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@needs_cuda
def test_recovery_training_on_cuda_is_deterministic(monkeypatch):
    monkeypatch.setattr(training_data, "SHAPES", [(16, 16)])
    for module in (training_data, training):
        monkeypatch.setattr(module, "SIGNALS_PER_SEED", 1)
    dataset, weights = [training_data.simulate_training_sample(0)], []
    for _ in range(2):
        torch.manual_seed(0)
        network = eorlab.finish(training.train_network(RecoveryUNet((8, 8, 8), 1), dataset, 5, torch.device("cuda")))
        weights.append(torch.nn.utils.parameters_to_vector(network.parameters()))
    assert torch.equal(*weights)


@needs_cuda
def test_client_without_gpu_synthesises_on_cuda_workers(tmp_path):
    eorlab.save(lightcone := load_demo_cutout(), tmp_path / "target.h5")
    arguments = ["synth", "target.h5", "--out=made", "--device=cuda", "--iterations=20"]
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        command = [EORLAB_EXECUTABLE, *arguments, f"--scheduler={cluster.scheduler_address}"]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    actual = eorlab.load(tmp_path / "made" / "realisation-000.h5")
    assert actual.metadata["synthesis"]["settings"]["device"] == "cuda"
    expected = eorlab.synthesise(lightcone, device="cuda", iterations=20)
    np.testing.assert_array_equal(actual.brightness_temp, expected.brightness_temp)
