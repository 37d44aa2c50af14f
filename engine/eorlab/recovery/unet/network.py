"""A U-Net that refines a map over several passes, each conditioned on the data residual of the previous map."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from eorlab.io.results import load_results, save_results
from eorlab.io.storage import PathLike, StoredFormat
from eorlab.ml.weights import weights_from_dataset, weights_to_dataset
from eorlab.recovery.unet.calibration import MAP_FEATURE_COUNT, calibrate_logits, measure_map_features
from eorlab.recovery.unet.contrast import FEATURE_COUNT, measure_contrast_features
from eorlab.recovery.unet.feature_network import FeatureNetwork
from eorlab.recovery.unet.response import CONDITION_COUNT, Response
from eorlab.runtime.devices import has_fast_bfloat16, use_device
from eorlab_assets import ASSETS

NETWORK_FORMAT = StoredFormat("recovery network", 4)
PRETRAINED_PATH = ASSETS / "recovery.h5"
WIDTHS = (16, 24, 32)  # features at the fine, middle and coarse resolutions
CONTEXT_WIDTH = 64
PASS_COUNT = 2
# The residual is input through two Wiener filters, for signals stronger and weaker than the fiducial one.
NOISE_TO_SIGNAL_SCALES = (0.3, 3.0)
# Scales the signal, in units of the brightness of neutral gas, to about unit variance.
INPUT_SCALE = 3.0
# The initial ionisation logit is minus this factor times the zero-mean Wiener map.
INITIAL_LOGIT_SCALE = 6.0
# A signal of more than about this multiple of the fiducial power, as in cold gas, is scaled down to it.
MAX_UNSCALED_POWER = 3.5
# Emission or absorption is mapped only if it has at least this probability.
MIN_SIGN_PROBABILITY = 0.02


class Convolution(nn.Module):
    """A 3 × 3 × 3 convolution without padding on the sky axes. The kernel is stored as a matrix, as Muon requires."""

    def __init__(self, width: int, scale: float) -> None:
        super().__init__()
        # The initial weights are concentrated on the central cell, which lowers the loss fastest.
        deviations = torch.full((27, 1), 0.1).index_fill(0, torch.tensor(13), 0.85) * scale / width**0.5
        self.kernel = nn.Parameter((torch.randn(width, 27, width) * deviations).flatten(1))

    def forward(self, cubes: Tensor) -> Tensor:
        return functional.conv3d(cubes, self.kernel.unflatten(1, (3, 3, 3, -1)).movedim(4, 1), padding=(0, 0, 1))


class ResidualBlock(nn.Module):
    """A residual block, modulated in each slice by its conditions and by the sky and volume means of its features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = Convolution(width, 1.4), Convolution(width, 0.5)
        self.summary, self.modulation = nn.Linear(width, CONTEXT_WIDTH), nn.Linear(CONTEXT_WIDTH, 2 * width)
        self.volume_summary = nn.Linear(width, CONTEXT_WIDTH, bias=False)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)

    def forward(self, cubes: Tensor, context: Tensor, sky_weights: Tensor) -> Tensor:
        """Apply the block to `cubes`, shape (batch, x, y, slice, feature), with `context` (batch, slice, feature).

        `sky_weights`, shape (batch, x, y), sum to 1.
        """
        activations = functional.silu(_normalise_features(cubes))
        means = torch.einsum("bxy,bxysf->bsf", sky_weights, activations)
        context = context + self.summary(means) + self.volume_summary(means.mean(1, keepdim=True))
        context = functional.silu(_normalise_features(context))
        scale, shift = self.modulation(context)[:, None, None].chunk(2, 4)
        inner = self.first(_pad_periodic(_pad_periodic(activations, 1), 2).movedim(4, 1)).movedim(1, 4)
        inner = functional.silu(torch.addcmul(shift, inner, 1 + scale))
        return cubes + self.second(inner.movedim(4, 1)).movedim(1, 4)


class RecoveryUNet(nn.Module):
    """Maps the signal for a given sign of the neutral gas's contrast.

    `classifier` gives the logit of absorption, and `calibrator` the coefficients of `calibrate_logits`.
    """

    def __init__(self, widths: Sequence[int] = WIDTHS, passes: int = PASS_COUNT) -> None:
        super().__init__()
        fine, middle, coarse = widths
        self.architecture = {"widths": list(widths), "passes": passes}
        self.conditions = nn.Sequential(
            nn.Linear(CONDITION_COUNT + 2, CONTEXT_WIDTH), nn.SiLU(), nn.Linear(CONTEXT_WIDTH, CONTEXT_WIDTH)
        )
        self.stages = nn.Parameter(torch.zeros(passes, CONTEXT_WIDTH))
        self.entries = nn.ModuleList(nn.Linear(8 * (len(NOISE_TO_SIGNAL_SCALES) + 3), fine) for _ in range(passes))
        self.exits = nn.ModuleList(nn.Linear(fine, 8 * 2) for _ in range(passes))
        self.down = nn.ModuleList([nn.Linear(8 * fine, middle), nn.Linear(8 * middle, coarse)])
        self.up = nn.ModuleList([nn.Linear(coarse, 8 * middle), nn.Linear(middle, 8 * fine)])
        self.blocks = nn.ModuleList(ResidualBlock(width) for width in (fine, middle, coarse, coarse, middle, fine))
        self.classifier, self.calibrator = FeatureNetwork(FEATURE_COUNT, 1), FeatureNetwork(MAP_FEATURE_COUNT, 2)
        # Small initial weights make the untrained network return approximately its initial estimate.
        for weight in (*self.exits.parameters(), *self.up.parameters()):
            weight.data /= 10

    def predict_posterior_mean(
        self, data: Tensor, response: Response, shape: tuple[int, int, int]
    ) -> tuple[Tensor, Tensor]:
        """Return the signal and the ionised probability for `data`, averaged over the sign."""
        absorption = float(self.classifier(measure_contrast_features(data, response, shape)).sigmoid())
        weights = {1: 1 - absorption, -1: absorption}
        weights = {sign: weight for sign, weight in weights.items() if weight >= MIN_SIGN_PROBABILITY}
        signal = probability = data.new_zeros(())
        for sign, weight in weights.items():
            prediction, logits, features = self.predict_with_features(data, response, shape, data.new_full((1,), sign))
            fraction, logits = weight / sum(weights.values()), calibrate_logits(logits, self.calibrator(features))
            signal, probability = signal + fraction * prediction, probability + fraction * logits.sigmoid()
        return signal, probability

    def predict_with_features(
        self, data: Tensor, response: Response, shape: Sequence[int], signs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the signal and the uncalibrated logits of the last pass, and the inputs of `calibrator`."""
        signal, logits = self(data, response, shape, signs)[-1]
        scaled_signal = signal / compute_scale(data, response)[0]
        return signal, logits, measure_map_features(scaled_signal, logits, signs, response.map_weight)

    def forward(
        self, data: Tensor, response: Response, shape: Sequence[int], signs: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        """Return the signal and the ionisation logits after each pass. `signs` are 1 for emission, or else −1."""
        scale, log_power = compute_scale(data, response)
        amplitude = scale * signs[:, None, None, None]
        response = response._replace(singular_values=response.singular_values * amplitude[..., 0])
        levels = torch.cat([(amplitude < 0).float(), log_power / 2], 1)[..., 0].expand(-1, -1, shape[2])
        context = self.conditions(torch.cat([response.conditions, levels], 1).mT)
        map_weight = response.map_weight
        sky_weights = map_weight[..., 0]
        signal, features, maps = response.apply_wiener_filter(data, shape), data.new_zeros(()), []
        logits, neutral_brightness = -INITIAL_LOGIT_SCALE * signal, (1 + signal) / 2
        for pass_embedding, input_layer, output_layer in zip(self.stages, self.entries, self.exits, strict=True):
            residual = data - response.apply_forward_model(signal)
            inputs = [signal, signal.abs() - 1 / (2 * INPUT_SCALE)]
            inputs += [2 * response.apply_wiener_filter(residual, shape, ratio) for ratio in NOISE_TO_SIGNAL_SCALES]
            inputs.append((1 - map_weight).expand_as(signal) / INPUT_SCALE)
            with torch.autocast(
                data.device.type, torch.bfloat16, enabled=self.training and has_fast_bfloat16(data.device)
            ):
                input_features = features / 2 + input_layer(_apply_space_to_depth(INPUT_SCALE * torch.stack(inputs, 4)))
                features = _normalise_features(self._apply_unet(input_features, context + pass_embedding, sky_weights))
                brightness_update, logit_update = _apply_depth_to_space(output_layer(features)).float().unbind(4)
            logits, neutral_brightness = (
                logits + INPUT_SCALE * logit_update,
                neutral_brightness + brightness_update / INPUT_SCALE,
            )
            # Signal = neutral probability × neutral brightness, so that each output's loss also trains the other.
            signal = response.subtract_sky_mean(torch.sigmoid(-logits) * neutral_brightness)
            maps.append((amplitude * signal, logits))
        return maps

    def _apply_unet(self, cubes: Tensor, context: Tensor, sky_weights: Tensor) -> Tensor:
        sky_weights = sky_weights / sky_weights.sum((1, 2), keepdim=True)
        fine_inputs, middle_inputs, coarse_inputs = (
            (
                context.unflatten(1, (-1, stride)).mean(2),
                sky_weights.unflatten(2, (-1, stride)).unflatten(1, (-1, stride)).sum((2, 4)),
            )
            for stride in (2, 4, 8)
        )
        fine = self.blocks[0](cubes, *fine_inputs)
        middle = self.blocks[1](self.down[0](_apply_space_to_depth(fine)), *middle_inputs)
        coarse = self.blocks[2](self.down[1](_apply_space_to_depth(middle)), *coarse_inputs)
        coarse = self.blocks[3](coarse, *coarse_inputs)
        middle = self.blocks[4](middle + _apply_depth_to_space(self.up[0](_normalise_features(coarse))), *middle_inputs)
        return self.blocks[5](fine + _apply_depth_to_space(self.up[1](_normalise_features(middle))), *fine_inputs)

    def list_hidden_matrices(self) -> list[str]:
        """Return the names of the weights that Muon updates."""
        return [
            name
            for name, _ in self.named_parameters()
            if name.endswith("kernel") or (name.startswith(("down", "up")) and name.endswith("weight"))
        ]

    def save(self, path: PathLike, attributes: dict[str, Any], *, overwrite: bool = False) -> None:
        weights = {name: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}
        stored = weights_to_dataset(weights, half_precision=True).assign_attrs(attributes | self.architecture)
        save_results(path, {"network": stored}, NETWORK_FORMAT, overwrite=overwrite)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        stored = load_results(path, NETWORK_FORMAT)["network"].to_dataset()
        with torch.random.fork_rng([]):
            network = cls(stored.attrs["widths"].tolist(), int(stored.attrs["passes"]))
        network.load_state_dict({name: torch.from_numpy(array) for name, array in weights_from_dataset(stored).items()})
        return network.eval().requires_grad_(False)


def compute_scale(data: Tensor, response: Response) -> tuple[Tensor, Tensor]:
    """Return the factor by which the signal in `data` is divided, and ln(its power over the fiducial power)."""
    power = response.estimate_relative_power(data)[:, None, None, None]
    return (1 + (power / MAX_UNSCALED_POWER) ** 4) ** (1 / 8), power.log()


@lru_cache(maxsize=2)
def load_pretrained_network(device: torch.device) -> RecoveryUNet:
    with use_device(device):
        return RecoveryUNet.load(PRETRAINED_PATH).to(device)


def _normalise_features(features: Tensor) -> Tensor:
    """Limit the RMS of `features` smoothly to 2, leaving small values unchanged. Training diverges without this."""
    norm = torch.linalg.vector_norm(features, dim=-1, keepdim=True)
    return features * torch.rsqrt(1 + norm.square() / (4 * features.shape[-1])).to(features.dtype)


def _pad_periodic(cubes: Tensor, axis: int) -> Tensor:
    """Pad `cubes` periodically with two cells at each end of the sky `axis`."""
    if cubes.shape[axis] == 1:
        return torch.cat([cubes] * 5, axis)
    return torch.cat([cubes.narrow(axis, -2, 2), cubes, cubes.narrow(axis, 0, 2)], axis)


def _apply_space_to_depth(cubes: Tensor) -> Tensor:
    """Merge each 2 × 2 × 2 block of `cubes` into one cell with eight times the features."""
    batch, nx, ny, slice_count, feature_count = cubes.shape
    blocks = cubes.reshape(batch, nx // 2, 2, ny // 2, 2, slice_count // 2, 2 * feature_count)
    return blocks.permute(0, 1, 3, 5, 2, 4, 6).flatten(4)


def _apply_depth_to_space(cubes: Tensor) -> Tensor:
    batch, nx, ny, slice_count, _ = cubes.shape
    blocks = cubes.reshape(batch, nx, ny, slice_count, 2, 2, -1).permute(0, 1, 4, 2, 5, 3, 6)
    return blocks.reshape(batch, 2 * nx, 2 * ny, 2 * slice_count, -1)
