"""Data that ships with eorlab. `README.md` in this folder credits each file and says how to remake it."""

from pathlib import Path

ASSETS = Path(__file__).parent
DEMO_LIGHTCONE = ASSETS / "bubbles.npz"
