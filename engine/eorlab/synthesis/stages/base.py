"""The interface of a synthesis stage, which advances the state one step at a time."""

from typing import Protocol

import numpy as np

from eorlab.synthesis.state import SynthesisState

# The only stage that does not depend on the seed.
FIT_STAGE = "learning"
# The state after a step, and the loss terms by name.
type StepResult = tuple[SynthesisState, dict[str, float]]


class Stage(Protocol):
    """Stores only data derived from the target and its statistics. All randomness comes from the `rng` argument."""

    def advance(self, state: SynthesisState, step: int, rng: np.random.Generator) -> StepResult:
        """Run step number `step`. `state` is not modified, so it remains valid if the step is interrupted."""

    def build_cube(self, state: SynthesisState) -> np.ndarray:
        """Return the cube of `state` in mK on (x, y, line of sight). After the last stage, this is the result."""
