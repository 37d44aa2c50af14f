"""Read each channel's redshift from a user-supplied list of redshifts or frequencies."""

import os
import re
from typing import Any

import numpy as np

from eorlab.cosmology import MAX_REDSHIFT, REST_FREQUENCY_MHZ, compute_redshift
from eorlab.errors import EorlabError
from eorlab.io.npy_header import read_small_npy
from eorlab.io.storage import PathLike, validate_input_file
from eorlab.io.tables.reader import read_table
from eorlab.io.tables.table import Table, split_words

FREQUENCY_NAMES = ("frequency", "frequencies", "freq", "freqs", "nu", "ν", "f")
_REDSHIFT_WORD = re.compile(r"redshifts?|zs?", re.IGNORECASE)
_FREQUENCY_WORD = re.compile(r"freq(s|uency|uencies)?|nu|ν|[kmgt]?hz", re.IGNORECASE)
# A heading with one of these words describes another quantity, even if it mentions redshift or frequency.
_OTHER_QUANTITY_WORD = re.compile(r"distances?|wavelengths?|velocit(y|ies)|factors?|widths?|edges?", re.IGNORECASE)
# An unlabelled list within the band of low-frequency arrays may be either frequencies or redshifts.
MIN_BAND_MHZ = 30.0
MAX_BAND_GHZ = 0.5


def read_redshift_list(value: Any, rest_frequency_mhz: float = REST_FREQUENCY_MHZ) -> tuple[Any, list[str]]:
    """Return the redshifts that `value` (a path, array or quantity) specifies, and notes on how they were read."""
    if isinstance(value, str | os.PathLike):
        return _from_file(value, rest_frequency_mhz)
    if hasattr(value, "unit") and value.unit.is_equivalent("MHz"):
        return compute_redshift(value.to_value("MHz"), rest_frequency_mhz), []
    return _from_unlabelled_list(value, "the list given for `redshifts`", rest_frequency_mhz)


def read_frequency_column(table: Table, rest_frequency_mhz: float = REST_FREQUENCY_MHZ) -> np.ndarray | None:
    """Return the frequency column of `table` in MHz, or None if it has none."""
    values = table.read_quantity(FREQUENCY_NAMES, "MHz")
    return values / 1e6 if values is not None and _is_in_hertz(values, rest_frequency_mhz) else values


def _is_in_hertz(values: np.ndarray, rest_frequency_mhz: float) -> bool:
    """Return whether `values` are so large that only Hz puts them below `rest_frequency_mhz`."""
    return bool(values.min() > 1e3 * rest_frequency_mhz)


def _from_file(path: PathLike, rest_frequency_mhz: float) -> tuple[Any, list[str]]:
    if re.fullmatch(r"[\d.]+[,:\s-][\d.,:\s-]+", str(path)):
        raise EorlabError("`redshifts` takes a file of all channels. For a range, give `z_first` and `z_last`.")
    path = validate_input_file(path)
    if path.suffix == ".npy":
        return _from_unlabelled_list(read_small_npy(path), path.name, rest_frequency_mhz)
    table = read_table(path)
    if name := table.find("redshift", "redshifts", "z", "zs"):
        return table.parse_column(name), []
    if (frequencies := read_frequency_column(table, rest_frequency_mhz)) is not None:
        return compute_redshift(frequencies, rest_frequency_mhz), []
    if len(table.numeric_names) == 1 and len(table.rows) > 1 and (len(table.names) == 1 or not table.has_header):
        return _from_described_column(table, rest_frequency_mhz)
    if not table.has_header and len(table.rows) == 1:
        values = np.concatenate([table.parse_column(name) for name in table.names])
        return _from_unlabelled_list(values, path.name, rest_frequency_mhz)
    if (name := table.find_by_word(_REDSHIFT_WORD)) and _detect_quantity(name) == "redshift":
        return table.parse_column(name), []
    if (name := table.find_by_word(_FREQUENCY_WORD)) and _detect_quantity(name) == "frequency":
        return _convert_frequencies(table.convert_column(name, "MHz"), rest_frequency_mhz), []
    raise _create_ambiguous_column_error(table)


def _from_described_column(table: Table, rest_frequency_mhz: float) -> tuple[Any, list[str]]:
    """Read a table's only numeric column, which any line above it may describe. The nearest line decides."""
    (name,), preamble = table.numeric_names, " ".join(table.preamble)
    quantity = next(filter(None, map(_detect_quantity, reversed(table.preamble))), None)
    if quantity == "other":
        raise _create_ambiguous_column_error(table)
    last_line = table.preamble[-1].strip() if table.preamble else "#"
    if not last_line.startswith(("#", "%", "//")) and _detect_quantity(last_line) is None:
        raise EorlabError(
            f"{table.source} has {last_line[:40]!r} above line {table.lines[0]}. If that is a value, put a number "
            "there; if it is a heading, make it 'redshift' or 'frequency [MHz]'."
        )
    if quantity == "frequency":
        # The nearest line that names a unit gives it.
        lines = (line for line in reversed(table.preamble) if re.search(r"hz\b", line, re.IGNORECASE))
        return _convert_frequencies(table.convert_column(name, "MHz", next(lines, "")), rest_frequency_mhz), []
    if quantity == "redshift" and not any(map(_FREQUENCY_WORD.fullmatch, split_words(preamble))):
        return table.parse_column(name), []
    return _from_unlabelled_list(table.parse_column(name), table.source, rest_frequency_mhz)


def _detect_quantity(text: str) -> str | None:
    """Return "redshift", "frequency" or "other" by the first word of `text` that names a quantity, or None."""
    patterns = {"redshift": _REDSHIFT_WORD, "frequency": _FREQUENCY_WORD, "other": _OTHER_QUANTITY_WORD}
    matches = [name for word in split_words(text) for name, pattern in patterns.items() if pattern.fullmatch(word)]
    return next(iter(matches), None)


def _convert_frequencies(values: np.ndarray, rest_frequency_mhz: float) -> np.ndarray:
    """Convert `values` to redshifts. They are frequencies in MHz, or in Hz if their magnitude requires it."""
    frequencies_mhz = values / 1e6 if _is_in_hertz(values, rest_frequency_mhz) else values
    return np.asarray(compute_redshift(frequencies_mhz, rest_frequency_mhz))


def _create_ambiguous_column_error(table: Table) -> EorlabError:
    return EorlabError(
        f"It is not clear which column of {table.source} to use. Head it 'redshift' or 'frequency [MHz]'."
    )


def _from_unlabelled_list(numbers: Any, source: str, rest_frequency_mhz: float) -> tuple[Any, list[str]]:
    values = np.asarray(numbers)
    if values.dtype.kind not in "fiu" or not values.size:
        return numbers, []
    if _is_in_hertz(values, rest_frequency_mhz):
        redshifts = compute_redshift(values / 1e6, rest_frequency_mhz)
        return redshifts, [f"The numbers in {source} are taken as frequencies in Hz."]
    low, high = values.min(), values.max()
    if low >= MIN_BAND_MHZ or MIN_BAND_MHZ / 1e3 <= low <= high <= MAX_BAND_GHZ:
        unit = "GHz" if high <= MAX_BAND_GHZ else "kHz" if low > MAX_REDSHIFT else "MHz"
        raise EorlabError(
            f"The numbers in {source} run from {low:g} to {high:g}, so they may be frequencies and not redshifts. "
            f"Give them in a table headed 'frequency [{unit}]' or 'redshift'."
        )
    return values, []
