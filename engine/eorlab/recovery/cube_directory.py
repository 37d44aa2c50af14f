"""The directory of separated cubes that `recover --count` writes. It holds the cubes of one run only."""

import hashlib
import json
import re
from collections.abc import Generator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from eorlab.errors import EorlabError
from eorlab.io.beam_record import BEAM_KEY
from eorlab.io.load import load
from eorlab.io.native import save
from eorlab.io.safety.locking import lock_directory
from eorlab.lightcone import Lightcone
from eorlab.lightcone.observation_record import RECORD_KEY
from eorlab.provenance import to_json
from eorlab.recovery.api import RecoveryResult
from eorlab.recovery.settings import RecoverySettings
from eorlab.runtime.steps import Progress
from eorlab.version import __version__

CUBE_NAME = re.compile(r"realisation-(\d+)\.h5")


def compute_run_id(
    lightcone: Lightcone, settings: RecoverySettings, ancillary_cubes: Mapping[str, Lightcone | float]
) -> str:
    """Hash every input that determines a recovery. File names and the device are excluded."""
    identity = {
        "cubes": {
            name: getattr(cube, "fingerprint", cube) for name, cube in {"data": lightcone, **ancillary_cubes}.items()
        },
        "cosmology": asdict(lightcone.cosmology),
        "observation": [lightcone.metadata.get(key) for key in (RECORD_KEY, BEAM_KEY)],
        "settings": settings.replace(device="auto"),
        "version": __version__,
    }
    return hashlib.sha256(json.dumps(json.loads(to_json(identity)), sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class CubeDirectory:
    """Cube i, for i below `count`, is separated from the recovery `run_id` with the seed `first_seed + i`."""

    path: Path
    run_id: str
    first_seed: int
    count: int
    overwrite: bool

    def get_cube_path(self, index: int) -> Path:
        return self.path / f"realisation-{index:03d}.h5"

    def find_stale_cubes(self) -> list[Path]:
        """Return the paths of separated cubes from other runs, and of corrupt files at this run's paths.

        Raises `EorlabError` if there are any and `overwrite` is false, or if a lightcone from another source is named
        like a cube, since `validate` would pool it with them.
        """
        stale_paths = []
        for path in sorted(self.path.glob("realisation-*.h5")):
            if not (match := CUBE_NAME.fullmatch(path.name)):
                continue
            index = int(match[1])
            try:
                record = load(path).metadata.get("separation")
            except EorlabError:
                if index < self.count and path == self.get_cube_path(index):
                    stale_paths.append(path)
                continue
            if record is None:
                raise EorlabError(
                    f"{path} is not a separated cube, and would be validated with them. "
                    "Move it, or choose another directory (`cubes`)."
                )
            if (record.get("run_id"), record.get("seed")) != (self.run_id, self.first_seed + index):
                stale_paths.append(path)
        if stale_paths and not self.overwrite:
            raise EorlabError(
                f"{stale_paths[0]} is damaged, or is from a run with another observation, seed, settings or eorlab "
                "version. Choose another directory (`cubes`), or replace that run's cubes (`overwrite`)."
            )
        return stale_paths

    def iter_write_cubes(self, recovered: RecoveryResult) -> Generator[Progress, None, int]:
        """Delete the stale cubes, write the missing ones, and return how many were written."""
        from eorlab.recovery.constrained import sample_constrained_realisation  # loads torch

        with lock_directory(self.path):
            for path in self.find_stale_cubes():
                path.unlink()
            missing_indices = [index for index in range(self.count) if not self.get_cube_path(index).exists()]
            yield Progress(0, len(missing_indices))
            for completed, index in enumerate(missing_indices, 1):
                cube = sample_constrained_realisation(recovered, self.first_seed + index)
                record = cube.metadata["separation"] | {"run_id": self.run_id}
                save(cube.replace(metadata={"separation": record}), self.get_cube_path(index))
                yield Progress(completed, len(missing_indices))
        return len(missing_indices)
