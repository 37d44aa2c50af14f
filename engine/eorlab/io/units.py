"""Parse units with astropy, after normalising their common spellings."""

import re
import warnings
from functools import lru_cache
from typing import Any

# Lower-case spellings that astropy rejects or misparses. "MJY" is omitted because it may be mJy or MJy.
_SPELLINGS = {
    spelling: name
    for name, spellings in {
        "K": "k kelvin kelvins",
        "mK": "mk millik millikelvin",
        "uK": "uk µk μk microk microkelvin",
        "Jy": "jy jansky janskys",
        "uJy": "ujy µjy μjy microjy",
        "mJy": "millijy millijansky",
        "kJy": "kjy",
        "beam": "beam bm",
        "pix": "pix pixel px",
        "sr": "sr ster steradian",
        "Hz": "hz",
        "kHz": "khz",
        "MHz": "mhz",
        "GHz": "ghz",
        "deg": "deg degree degrees",
        "rad": "rad radian radians",
        "arcmin": "arcmin",
        "arcsec": "arcsec",
        "s": "s",
        "m": "m metre metres meter meters",
        "km": "km kilometres kilometers",
        "ft": "ft feet",
        "kpc": "kpc ckpc",
        "Mpc": "mpc cmpc",
        "Gpc": "gpc cgpc",
        "littleh": "h",
        "/": "per",
        "": "comoving",
    }.items()
    for spelling in spellings.split()
}
_ANNOTATION = re.compile(r"(?<=\w)\s+\([A-Za-z_ -]+\)$|(?<=K)_(RJ|b)$")


@lru_cache(maxsize=256)
def parse_unit(text: str) -> Any:
    """Parse `text` as an astropy unit, in any case. Return None if it is empty or invalid.

    Spellings common in radio astronomy and cosmology are accepted, such as ``JY/BEAM``, ``mJy beam-1``, ``m²/K`` and
    ``cMpc/h``. ``h`` is H0 / (100 km/s/Mpc), never an hour.

    Examples
    --------
    >>> from eorlab.io.units import parse_unit
    >>> parse_unit("JY/BEAM")
    Unit("Jy / beam")
    """
    from astropy import units

    text = _ANNOTATION.sub("", text.strip().strip("[]")).replace("°", "deg").replace("mjy", "mJy")
    text = re.sub(r"[A-Za-zµμ]+", lambda word: _SPELLINGS.get(word[0].lower(), word[0]), re.sub(r"[{}$]", "", text))
    extra_units = [units.imperial.ft]
    if "littleh" in text:
        from astropy.cosmology.units import littleh  # A top-level import would double the CLI's start-up time.

        extra_units.append(littleh)
    with warnings.catch_warnings(action="ignore"), units.add_enabled_units(extra_units):
        try:
            return units.Unit(text.strip()) if text.strip() else None
        except ValueError, TypeError, ArithmeticError:
            return None


def get_conversion_factor(text: str, target_unit: str) -> float | None:
    """Return the factor that converts the unit `text` to `target_unit`, or None if they are not equivalent.

    Examples
    --------
    >>> from eorlab.io.units import get_conversion_factor
    >>> get_conversion_factor("Kelvin", "mK"), get_conversion_factor("Jy", "mK")
    (1000.0, None)
    """
    unit, target = parse_unit(text), parse_unit(target_unit)
    return float(unit.to(target)) if unit is not None and target is not None and unit.is_equivalent(target) else None
