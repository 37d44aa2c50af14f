"""Predict the signal and the ionised probability in each band, and blend the bands."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr

from eorlab.lightcone import Lightcone
from eorlab.recovery.bands import compute_blend_weights
from eorlab.recovery.foregrounds.covariance_model import BandCovarianceModel
from eorlab.recovery.signal_model import compute_fiducial_power
from eorlab.recovery.unet.grid import WorkingGrid
from eorlab.recovery.unet.network import RecoveryUNet, load_pretrained_network
from eorlab.recovery.unet.response import FIDUCIAL_NEUTRAL_MK, Response, compute_map_weight, compute_response
from eorlab.recovery.unet.training_data import CELL_SIZE_PROBABILITIES, HOURS_RANGE, REDSHIFT_RANGE
from eorlab.runtime.blas import use_single_blas_thread
from eorlab.runtime.devices import check_gpu_memory, choose_device, use_device
from eorlab.runtime.memory import get_memory_budget

# The power of unheated gas, as a multiple of the fiducial power at `REFERENCE_WAVENUMBERS`, is below this.
MAX_RELATIVE_POWER = 800.0
REFERENCE_WAVENUMBERS = np.array([0.1, 0.2, 0.3])  # 1/Mpc
# The largest measured fraction of the fiducial signal in the training data, at k⊥ and k∥ of 0.4 to 0.7 /Mpc.
MAX_SMALL_SCALE_FRACTION = 0.5
# The network is not trained on pixels with a `Response.map_weight` far below this.
MIN_MAP_WEIGHT = 0.3
MIN_SIDE_MPC = 70.0
# Below this `Response.bubble_scale_fraction`, the probabilities were miscalibrated on another code's lightcones.
MIN_BUBBLE_SCALE_FRACTION = 0.25
# GPU memory per cell of the working grid: twice the peak size of the network's tensors.
GPU_BYTES_PER_CELL = 300
HOST_BYTES_PER_CELL = 300
GPU_WORKSPACE_BYTES = 2e8  # for the CUDA libraries


class RecoveredMaps(NamedTuple):
    """The `signal` in mK, each cell's `ionised_probability`, and `warnings` about data outside the training domain."""

    signal: np.ndarray
    ionised_probability: np.ndarray
    warnings: list[str]


def map_sub_band(
    lightcone: Lightcone, models: Sequence[BandCovarianceModel], device_name: str, *, is_detected: bool
) -> tuple[xr.Dataset | None, list[str]]:
    """Return the maps on the grid of `lightcone`, which `models` cover but for its flagged ends, and any warnings."""
    device, window = choose_device(device_name), models[0].band.measurement.window
    signal, probability = np.zeros(lightcone.shape, np.float32), np.full(lightcone.shape, 0.5, np.float32)
    sensitivity = (
        np.ones(lightcone.shape[:2])
        if window is None
        else compute_map_weight(torch.from_numpy(window.weights)[None])[0].numpy()
    )
    warnings = []
    if is_detected:
        required_bytes = HOST_BYTES_PER_CELL * max(math.prod(WorkingGrid(model.band).shape) for model in models)
        if required_bytes > get_memory_budget():
            return None, [
                f"The maps are omitted, since they need about {required_bytes / 1e9:.3g} GB. Crop the sky (`crop`)."
            ]
        maps = join_band_maps(models, [map_band(model, load_pretrained_network(device), device) for model in models])
        # Where the window hides the sky, the maps return to the means of their channels.
        means = np.tensordot(sensitivity / sensitivity.sum(), maps.ionised_probability, 2)
        fade = (sensitivity[..., None] / MIN_MAP_WEIGHT).clip(0, 1)
        blended = means + (maps.ionised_probability - means) * fade
        live_band = lightcone.live_band
        signal[..., live_band], probability[..., live_band] = maps.signal * fade, blended
        probability[..., : live_band.start], probability[..., live_band.stop :] = means[0], means[-1]
        if maps.warnings:
            warnings.append(f"The data are outside the network's training domain: {'; '.join(maps.warnings)}.")
    axes = "x", "y", "channel"
    variables = {
        "signal": (axes, signal, {"units": "mK"}),
        "ionised_probability": (axes, probability, {"units": "1"}),
        "map_weight": (axes[:2], sensitivity.astype(np.float32), {"units": "1"}),
    }
    return xr.Dataset(variables), warnings


@use_single_blas_thread()
def map_band(model: BandCovarianceModel, network: RecoveryUNet, device: torch.device) -> RecoveredMaps:
    band = model.band
    shape = (*band.measurement.lightcone.shape[:2], len(band.unflagged))
    if not band.sampled_rings:
        return RecoveredMaps(
            np.zeros(shape, np.float32), np.full(shape, np.nan, np.float32), ["one band has no usable modes"]
        )
    grid = WorkingGrid(band)
    response, data = compute_response(band, grid, model.contaminant_covariances)
    check_band_memory([response], GPU_BYTES_PER_CELL * math.prod(grid.shape), band.measurement.lightcone.name, device)
    fiducial_power = compute_fiducial_power(REFERENCE_WAVENUMBERS) * (grid.neutral_mk.mean() / FIDUCIAL_NEUTRAL_MK) ** 2
    relative_power = float(np.mean(model.compute_signal_power(0.0, REFERENCE_WAVENUMBERS) / fiducial_power))
    with torch.no_grad(), use_device(device):
        response, data = response.to(device), data.to(device)
        if relative_power > MAX_RELATIVE_POWER or model.has_residual_foregrounds:
            signal = response.apply_wiener_filter(data, grid.shape, 1 / max(relative_power, 1))[0].cpu().numpy()
            warning = (
                f"the signal has {relative_power:.3g} times the fiducial power, and is too bright or contaminated, "
                "so the map is a Wiener filter estimate without probabilities. Check the unit (`unit`) and the cleaning"
            )
            return RecoveredMaps(grid.to_band_mk(signal), np.full(shape, np.nan, np.float32), [warning])
        signal, probability = (
            output[0].cpu().numpy() for output in network.predict_posterior_mean(data, response, grid.shape)
        )
    probability, warnings = grid.interpolate_to_band(probability), _find_domain_warnings(model, grid, response)
    if response.bubble_scale_fraction < MIN_BUBBLE_SCALE_FRACTION:
        probability = np.full(shape, np.nan, np.float32)
        warnings.append("too little signal is measured on bubble scales, so ionised_probability is NaN")
    return RecoveredMaps(grid.to_band_mk(signal), probability, warnings)


def check_band_memory(responses: Sequence[Response], working_bytes: float, name: str, device: torch.device) -> None:
    """Raise `EorlabError` if `device` is a GPU that cannot hold `responses` and `working_bytes` more."""
    response_bytes = sum(tensor.nbytes for response in responses for tensor in response)
    required_bytes = response_bytes + working_bytes + GPU_WORKSPACE_BYTES
    check_gpu_memory(required_bytes, f"Recovering {name}", "Crop the sky", device)


def join_band_maps(models: Sequence[BandCovarianceModel], maps: Sequence[RecoveredMaps]) -> RecoveredMaps:
    signals, probabilities, warnings = zip(*maps, strict=True)
    return RecoveredMaps(
        blend_bands(models, signals),
        blend_bands(models, probabilities).clip(0, 1),
        list(dict.fromkeys(chain(*warnings))),
    )


def blend_bands(models: Sequence[BandCovarianceModel], band_cubes: Sequence[np.ndarray]) -> np.ndarray:
    """Combine `band_cubes` into one cube, with tapered weights where the bands of `models` overlap."""
    bands = [model.band for model in models]
    cube = np.zeros(bands[0].measurement.lightcone.shape, np.float32)
    for band, band_cube, weights in zip(bands, band_cubes, compute_blend_weights(bands), strict=True):
        cube[..., band.channels] += band_cube * weights
    return cube


def _find_domain_warnings(model: BandCovarianceModel, grid: WorkingGrid, response: Response) -> list[str]:
    band, (min_cell_mpc, max_cell_mpc) = (
        model.band,
        (0.9 * min(CELL_SIZE_PROBABILITIES), 1.1 * max(CELL_SIZE_PROBABILITIES)),
    )
    warnings = {
        f"it was trained on z = {REDSHIFT_RANGE[0]:g} to {REDSHIFT_RANGE[1]:g}": not (
            REDSHIFT_RANGE[0] - 0.25 <= band.redshifts.mean() <= REDSHIFT_RANGE[1] + 0.25
        ),
        f"it was trained on cells of {min(CELL_SIZE_PROBABILITIES):g} to {max(CELL_SIZE_PROBABILITIES):g} Mpc": not all(
            min_cell_mpc <= size <= max_cell_mpc for size in (band.cell_mpc, band.depth_mpc)
        ),
        f"it was trained on volumes more than {MIN_SIDE_MPC:g} Mpc across": (
            min(grid.cell_sizes_mpc * grid.shape) < MIN_SIDE_MPC
        ),
        f"the noise is lower than in {HOURS_RANGE[1]:g} hours of SKA-Low": response.small_scale_response**2
        > MAX_SMALL_SCALE_FRACTION,
    }
    return [warning for warning, applies in warnings.items() if applies]
