"""The record that identifies a run in its checkpoints and realisations."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from eorlab.errors import EorlabError
from eorlab.io.checkpoint import check_same_settings
from eorlab.io.storage import PathLike
from eorlab.lightcone import Lightcone
from eorlab.provenance import build_provenance
from eorlab.synthesis.presets import allocate_steps
from eorlab.synthesis.settings import SynthesisSettings
from eorlab.version import __version__

type Record = Mapping[str, Any]

# The cosmological parameters that set the depth of the cells.
BACKGROUND_PARAMETERS = ("h", "omega_m", "omega_b")


def build_record(lightcone: Lightcone, settings: SynthesisSettings) -> dict[str, Any]:
    """Build the machine-independent record of a run with `settings` on the target `lightcone`."""
    return {
        "target": lightcone.fingerprint,
        "cosmology": asdict(lightcone.cosmology),
        "settings": settings.as_dict()
        | {"iterations": sum(allocate_steps(settings.preset, settings.iterations).values())},
        "eorlab_version": __version__,
    }


def get_realisation_record(realisation: Lightcone) -> Record | None:
    """Return the record of `realisation`, or None if it has none. The cosmology defaults to the lightcone's."""
    record = realisation.metadata.get("synthesis")
    background = {name: getattr(realisation.cosmology, name) for name in BACKGROUND_PARAMETERS}
    return {"cosmology": background} | record if record else None


def check_same_run(path: PathLike, stored: Record | None, expected: Record, hint: str) -> None:
    """Raise `EorlabError` if the record `stored` in `path` has another target, cosmology, seed or settings.

    A parameter of the target that `stored` omits is not compared: the version that wrote it did not have it.
    """
    if not stored or stored["target"] != expected["target"]:
        raise EorlabError(f"{path} was made from another target. Use its original target, or {hint}.")
    defaults = _get_target_parameters(expected)
    stored_identity, expected_identity = (
        build_provenance(
            **defaults | _get_target_parameters(record), **SynthesisSettings(**record["settings"]).defining()
        )
        for record in (stored, expected)
    )
    check_same_settings(path, stored_identity, expected_identity, hint)


def _get_target_parameters(record: Record) -> dict[str, float]:
    return {name: value for name, value in record.get("cosmology", {}).items() if name != "assumed"}
