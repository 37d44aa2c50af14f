"""The synthesis API: a step generator for one realisation that can be stopped, checkpointed and resumed."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace
from itertools import takewhile
from typing import Any, Self

import numpy as np
import torch

from eorlab.errors import EorlabError
from eorlab.io.storage import PathLike
from eorlab.lightcone import Lightcone
from eorlab.ml.lbfgs import LBFGSState
from eorlab.runtime.allocator import release_memory
from eorlab.runtime.devices import check_gpu_memory, choose_device, use_device, use_torch_threads
from eorlab.runtime.memory import convert_allocation_errors, require_memory
from eorlab.runtime.steps import Progress
from eorlab.scattering.bank import build_wavelet_bank
from eorlab.synthesis.checkpoint import read_record, read_state, write_checkpoint
from eorlab.synthesis.observation_metadata import get_inherited_metadata
from eorlab.synthesis.presets import PRESETS, Stages, allocate_steps
from eorlab.synthesis.record import build_record, check_same_run
from eorlab.synthesis.settings import SynthesisSettings
from eorlab.synthesis.stages.base import FIT_STAGE
from eorlab.synthesis.state import SynthesisState

HOST_BYTES_PER_CELL = 100
SPECTRA_BYTES_PER_CELL = 400


def synthesise(cone: Lightcone, seed: int = 0, **settings: Any) -> Lightcone:
    """Synthesise a new lightcone with the statistics of a target.

    Parameters
    ----------
    cone
        The target: at least 16 cells along every axis, with no NaN and no flagged channel inside the band.
    seed
        The same seed and settings give the same lightcone.
    **settings
        The other fields of `SynthesisSettings`, such as ``preset`` and ``device``.

    Returns
    -------
    Lightcone
        In mK on the target's grid. ``metadata["synthesis"]`` records its provenance.

    Examples
    --------
    Five steps only demonstrate the call. Omit ``iterations`` for a good realisation, which takes longer.

    >>> target = eorlab.simulate(cells=16)
    >>> new = eorlab.synthesise(target, seed=1, preset="preview", iterations=5, threads=1)
    >>> new.shape == target.shape, list(new.metadata["synthesis"]["traits"])
    (True, ['walls', 'flats', 'periodic'])
    """
    run = Synthesis(cone, SynthesisSettings(seed=seed, **settings))
    for _ in run.steps():
        pass
    return run.result()


class Synthesis:
    """A synthesis that can be monitored, stopped, checkpointed and resumed. `synthesise` runs one to completion.

    Parameters
    ----------
    cone
        The target: at least 16 cells along every axis, with no NaN and no flagged channel inside the band.
    settings
        The preset, the seed and the device. By default, those of ``SynthesisSettings()``.

    Examples
    --------
    >>> target = eorlab.simulate(cells=16)
    >>> run = eorlab.Synthesis(target, eorlab.SynthesisSettings(preset="paper", iterations=5, threads=1))
    >>> next(run.steps()).done
    1
    >>> run.save_checkpoint("run.npz")
    >>> later = eorlab.Synthesis.resume(target, "run.npz")
    >>> [step.done for step in later.steps()]
    [2, 3, 4, 5]
    >>> later.result().name
    'realisation, seed 0'
    """

    def __init__(self, cone: Lightcone, settings: SynthesisSettings | None = None) -> None:
        self.target, self.settings = cone, (settings or SynthesisSettings()).replace()
        self.state = SynthesisState()
        self._cached_stages: Stages | None = None
        check_resources(self)
        check_inputs(cone, self.settings)

    @property
    def device(self) -> torch.device:
        """The PyTorch device of the run."""
        return choose_device(self.settings.device)

    @property
    def done(self) -> int:
        """The number of completed steps."""
        return sum(self.state.taken.values())

    @property
    def total(self) -> int:
        """The number of steps in all stages."""
        return sum(self._step_counts.values())

    @property
    def fit_steps(self) -> int:
        """The number of steps in the network fit, which is independent of the seed."""
        return self._step_counts.get(FIT_STAGE, 0)

    @property
    def bytes_needed(self) -> int:
        """The estimated memory requirement on the run's device, in bytes."""
        extra_bytes = SPECTRA_BYTES_PER_CELL * self.settings.scattering_spectra
        return (PRESETS[self.settings.preset].bytes_per_cell + extra_bytes) * self.target.brightness_temp.size

    @property
    def host_bytes_needed(self) -> int:
        """The estimated host memory requirement in bytes, which is smaller if the device is a GPU."""
        return (
            self.bytes_needed if self.device.type == "cpu" else HOST_BYTES_PER_CELL * self.target.brightness_temp.size
        )

    @property
    def finished(self) -> bool:
        """Whether every step is complete."""
        return self.done == self.total

    @property
    def record(self) -> dict[str, Any]:
        """The provenance stored in checkpoints and results: target, cosmology, settings and version."""
        return build_record(self.target, self.settings.replace(device=str(self.device)))

    def steps(self) -> Iterator[Progress]:
        """Run the remaining steps. Break out of the loop to stop, and call this again to resume.

        Yields
        ------
        Progress
            Its ``stage``, the steps ``done`` of the ``total``, and the stage's ``loss`` with its named ``terms``. A
            step that only samples has no terms, and a loss of 0.
        """
        return self._iter_stage_steps(self._step_counts)

    def fit(self) -> Iterator[Progress]:
        """Run only the seed-independent network fit, before the other stages. `with_seed` then shares it."""
        return self._iter_stage_steps([FIT_STAGE])

    def with_seed(self, seed: int) -> Self:
        """Create a new run that shares only this run's network fit.

        Parameters
        ----------
        seed
            The new run's seed. It gives the same cube as a run with an independent fit.
        """
        run = copy(self)  # skips the memory check, which could fail while this run holds its memory
        run.settings = self.settings.replace(seed=seed)
        run.state = SynthesisState({FIT_STAGE: self.state.taken.get(FIT_STAGE, 0)}, self.state.fit)
        return run

    def snapshot(self) -> np.ndarray:
        """Return the current cube, in mK on (x, y, line of sight). Before the first step it is uniform."""
        started_stages = list(takewhile(self.state.taken.get, self._step_counts))
        if not started_stages:
            return np.full(self.target.shape, np.nanmean(self.target.brightness_temp), np.float32)
        with use_torch_threads(self.settings.threads, self.device):
            return self.target.untrimmed(self._stages[started_stages[-1]].build_cube(self.state.to_device(self.device)))

    def result(self) -> Lightcone:
        """Return the realisation of a finished run. ``metadata["synthesis"]`` records its provenance."""
        if not self.finished:
            raise EorlabError(f"The synthesis is at step {self.done} of {self.total}. Run the remaining steps first.")
        cube = self.snapshot()
        release_memory()
        record = self.record | {"traits": self._stages.target_properties}
        if isinstance(self.state.draft, LBFGSState):
            record["loss"] = sum(self.state.draft.terms.values())
        return self.target.replace(
            brightness_temp=cube,
            name=f"realisation, seed {self.settings.seed}",
            metadata=get_inherited_metadata(self.target) | {"synthesis": record},
            notes=(),
        )

    def save_checkpoint(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Save the current state, for `resume` or `restore`.

        Parameters
        ----------
        path
            The file to write, in NumPy's .npz format. It does not hold the target.
        overwrite
            Replace the file if it exists.
        """
        with convert_allocation_errors():
            write_checkpoint(path, self.record, self.state, overwrite=overwrite)

    def restore(self, path: PathLike) -> None:
        """Load the state and settings of a checkpoint, retaining this run's device and thread count.

        Parameters
        ----------
        path
            A file from `save_checkpoint`, made from this run's target.
        """
        stored = read_record(path)
        check_same_run(path, stored, self.record | {"settings": stored["settings"]}, "start a new run")
        with convert_allocation_errors():
            self.state, self._cached_stages = read_state(path), None
        self.settings = self.settings.replace(**SynthesisSettings(**stored["settings"]).defining())

    @classmethod
    def resume(cls, cone: Lightcone, path: PathLike, device: str = "auto") -> Self:
        """Create a run from a checkpoint, in any process and on any device.

        Parameters
        ----------
        cone
            The target of the saved run.
        path
            A file from `save_checkpoint`.
        device
            The device for the remaining steps: "auto", "cpu", "cuda" or "cuda:N".
        """
        run = cls(cone, SynthesisSettings(**read_record(path)["settings"] | {"device": device}))
        run.restore(path)
        return run

    def __getstate__(self) -> dict[str, Any]:
        """Return the state on the CPU, without the stages, which a copy rebuilds for its seed and device."""
        return vars(self) | {"_cached_stages": None, "state": self.state.to_device(torch.device("cpu"))}

    @property
    def _step_counts(self) -> dict[str, int]:
        return allocate_steps(self.settings.preset, self.settings.iterations)

    @property
    def _stages(self) -> Stages:
        self._cached_stages = self._cached_stages or Stages(self.target.trimmed, self.settings, self.device)
        return self._cached_stages

    def _iter_stage_steps(self, stage_names: Iterable[str]) -> Iterator[Progress]:
        with use_device(self.device):
            self.state = self.state.to_device(self.device)
        try:
            for name in stage_names:
                while (step := self.state.taken.get(name, 0)) < self._step_counts.get(name, 0):
                    rng = np.random.default_rng([self.settings.seed, list(self._step_counts).index(name), step])
                    with use_torch_threads(self.settings.threads, self.device):
                        state, terms = self._stages[name].advance(self.state, step, rng)
                    self.state = replace(state, taken=state.taken | {name: step + 1})
                    yield Progress(self.done, self.total, name, {"terms": terms, "loss": sum(terms.values(), 0.0)})
        finally:
            release_memory()


def check_inputs(lightcone: Lightcone, settings: SynthesisSettings) -> None:
    """Raise `EorlabError` if no machine could synthesise `lightcone` with `settings`."""
    if settings.cosmic_variance and settings.preset == "paper":
        raise EorlabError("The preset 'paper' does not support cosmic variance. Use the default preset.")
    if settings.preset != "paper" and (settings.scattering_spectra or settings.match_brightness != "auto"):
        raise EorlabError(
            f"`match_brightness` and `scattering_spectra` apply only to the preset 'paper'; got {settings.preset!r}. "
            "Add `preset='paper'`, or omit them."
        )
    build_wavelet_bank(trimmed := lightcone.trimmed)
    if not np.ptp(trimmed.usable_values("Synthesis"), axis=(0, 1)).any():
        raise EorlabError(
            f"{lightcone.name} is constant across the sky, so it has no structure to synthesise. "
            "Use a lightcone with fluctuations."
        )


def check_resources(run: Synthesis) -> None:
    """Raise `EorlabError` if this machine lacks the device or the memory for `run`."""
    description = f"A synthesis of {' × '.join(map(str, run.target.shape))} cells"
    hint = "Crop the sky, take a redshift range or downsample the lightcone"
    check_gpu_memory(run.bytes_needed, description, hint, run.device)
    require_memory(run.host_bytes_needed, description, f"{hint}.")
