"""Convert the maps in a result of `recover` to lightcones, with the grid and sky coordinates of its input."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from eorlab.cosmology import ASSUMED_COSMOLOGY, Cosmology
from eorlab.errors import EorlabError
from eorlab.lightcone.core import Lightcone

if TYPE_CHECKING:
    import xarray as xr

# The metadata key that names the map that a lightcone holds.
MAP_KEY = "recovered_map"
SIGNAL, IONISED_PROBABILITY = "signal", "ionised_probability"
# The metadata that describe an image's sky, and so also apply to its maps.
SKY_KEYS = ("sky", "pixel_rad")


def build_grid_attributes(lightcone: Lightcone) -> dict[str, str]:
    """Return the attribute of a result that records the cosmology and the sky coordinates of `lightcone`."""
    metadata = {key: lightcone.metadata[key] for key in SKY_KEYS if key in lightcone.metadata}
    return {"grid": json.dumps({"cosmology": asdict(lightcone.cosmology), "metadata": metadata})}


def map_to_lightcone(result: xr.Dataset, name: str = SIGNAL) -> Lightcone:
    """Return the map `name` of `result`. A probability is dimensionless, although a lightcone is labelled in mK."""
    if name not in result:
        raise EorlabError(f"This result has no {name} map. Pass a result of recover, made without `spectra_only`.")
    grid = json.loads(result.attrs.get("grid", "{}"))
    return Lightcone(
        result[name].values,
        2 * float(result.x[0]),
        result.channel_redshift.values,
        cosmology=Cosmology(**grid["cosmology"]) if grid else ASSUMED_COSMOLOGY,
        name=f"{name} of {result.attrs.get('source', 'a recovery')}",
        metadata=grid.get("metadata", {}) | {MAP_KEY: name},
    )
