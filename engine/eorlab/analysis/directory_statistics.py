"""One labelled row of statistics per lightcone in a directory, at wavenumbers common to all their grids."""

from collections.abc import Generator, Iterator

import numpy as np
import torch
import xarray as xr

from eorlab.analysis.spectra import spherical_power
from eorlab.errors import EorlabError
from eorlab.io.load import list_lightcone_files, load
from eorlab.io.settings import LoadSettings
from eorlab.io.storage import PathLike
from eorlab.lightcone import Lightcone
from eorlab.provenance import build_provenance
from eorlab.runtime.memory import require_memory
from eorlab.runtime.steps import Progress
from eorlab.scattering.module import Scattering

SCALE_COUNT = 4
BYTES_PER_WAVELET_AND_CELL = 36


def measure_directory(
    directory: PathLike, load_settings: LoadSettings, bins: int, k_range: tuple[float, float] | None = None
) -> Generator[Progress, None, xr.Dataset]:
    """Measure ``value`` over (cone, label). `k_range`, in 1/Mpc, defaults to the range that every grid resolves."""
    files = list_lightcone_files(directory)

    def iter_lightcones() -> Iterator[Lightcone]:
        return (load(file, **load_settings.as_dict()).trimmed for file in files)

    if k_range is None:
        k_ranges = np.array(
            [
                (4 * np.pi / min(lightcone.sides_mpc), np.pi / max(lightcone.cell_sizes_mpc))
                for lightcone in iter_lightcones()
            ]
        )
        k_range = float(k_ranges[:, 0].max()), float(k_ranges[:, 1].min())
        if k_range[0] >= k_range[1]:
            raise EorlabError(f"The lightcones in {directory} have no scales in common. Measure them separately.")
    rows = []
    for lightcone in iter_lightcones():
        rows.append(_measure_row(lightcone, bins, k_range))
        yield Progress(len(rows), len(files))
    return xr.Dataset(
        {"value": (("cone", "label"), [list(row.values()) for row in rows])},
        {"cone": [file.name for file in files], "label": list(rows[0])},
        build_provenance(bins=bins, scales=SCALE_COUNT, k_range=k_range),
    )


def _measure_row(lightcone: Lightcone, bins: int, k_range: tuple[float, float]) -> dict[str, float]:
    cube = lightcone.usable_values("The scattering transform")
    require_memory(
        BYTES_PER_WAVELET_AND_CELL * SCALE_COUNT**2 * cube.size,
        f"The row of {lightcone.name}",
        "Crop or downsample it.",
    )
    scattering, edges = (
        Scattering(lightcone.shape, lightcone.cell_sizes_mpc, SCALE_COUNT, k_range),
        np.geomspace(*k_range, bins + 1),
    )
    row = {
        "redshift": lightcone.central_redshift,
        "mean [mK]": cube.mean(dtype=float),
        "deviation [mK]": cube.std(dtype=float),
    }
    for low, high, power in zip(edges, edges[1:], spherical_power(lightcone, edges).power.values, strict=False):
        row[f"power({low:.4g} to {high:.4g}) [mK^2 Mpc^3]"] = power
    with torch.no_grad():
        values = scattering(torch.tensor(cube[None]))[0].tolist()
    return row | {
        f"{label} [mK^2]" if label.startswith("c11") else label: value
        for label, value in zip(scattering.labels, values, strict=True)
    }
