"""Time three commands from nothing to a posterior, and a long chain against one emulator call per walker."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import emcee
import numpy as np
import torch
from timing import measure_min_seconds

import eorlab
from eorlab.inference.emulator.emulator import shipped_emulator
from eorlab.inference.emulator.measured_vector import measure_signal
from eorlab.inference.emulator.mlp import standardise_inputs
from eorlab.inference.posterior.likelihood import Likelihood
from eorlab.inference.posterior.sampler import iter_chain
from eorlab.inference.spectrum_fit import build_likelihood

WALKERS, STEPS = 48, 6000

with tempfile.TemporaryDirectory() as directory:
    start = time.perf_counter()
    for command in ("simulate --out a.h5", "observe a.h5 --out b.h5", "infer b.h5 --json"):
        arguments = [Path(sys.executable).with_name("eorlab"), *command.split()]
        printed = subprocess.run(arguments, cwd=directory, capture_output=True, check=True).stdout
    converged = json.loads(printed)["diagnostics"]["converged"]
    print(f"simulate, observe and infer: {time.perf_counter() - start:.1f} s, {'' if converged else 'not '}converged")

emulator = shipped_emulator()
likelihood = build_likelihood(measure_signal(eorlab.observe(eorlab.simulate()), emulator.setup), emulator, "eps")
positions = next(iter_chain(likelihood, WALKERS, 100, 0)).unit_coordinates[-1]


def build_torch_likelihood(network):
    """The emulator as it was trained."""
    layers = [torch.nn.Linear(*weights.shape) for weights in network.weights]
    for layer, weights, biases in zip(layers, network.weights, network.biases, strict=True):
        layer.weight.data, layer.bias.data = torch.tensor(weights.T).contiguous(), torch.tensor(biases)
    module = torch.nn.Sequential(*[part for layer in layers for part in (layer, torch.nn.SiLU())][:-1])

    @torch.inference_mode()
    def predict_spectra(values):
        inputs = torch.from_numpy(standardise_inputs(likelihood.prior.to_unit_cube(values)))
        return np.sinh(module(inputs).numpy()) * network.floor

    return Likelihood(predict_spectra, likelihood.prior, likelihood.data, likelihood.covariance, likelihood.mocks)


def sample_without_batching(target):
    sampler = emcee.EnsembleSampler(WALKERS, 3, lambda unit_coordinates: target(unit_coordinates[None])[0])
    sampler.run_mcmc(emcee.State(positions, random_state=np.random.RandomState(0).get_state()), STEPS)


fast = measure_min_seconds(lambda: list(iter_chain(likelihood, WALKERS, STEPS, 0)))
print(f"{WALKERS} walkers × {STEPS} steps: {fast:.2f} s")
for name, target in (
    ("the PyTorch network", build_torch_likelihood(emulator["eps"].network)),
    ("its NumPy copy", likelihood),
):
    np.testing.assert_allclose(target(positions), likelihood(positions), rtol=1e-3)
    slow = measure_min_seconds(partial(sample_without_batching, target), 1)
    print(f"One call per walker to {name}: {slow:.1f} s, {slow / fast:.1f} times as long")
