"""Fields that the tests of the synthesis components share."""

import torch
from hypothesis import strategies as st

from eorlab.synthesis.settings import SynthesisSettings

CPU, DEFAULT_SETTINGS = torch.device("cpu"), SynthesisSettings()


shapes = st.tuples(*[st.integers(16, 27)] * 3)
