"""Parse column descriptions in a table's comments, one per line."""

import re

_NUMBERED = re.compile(r"\s*(?:#+|%|//)\s*(?:col(?:umn)?\.?\s*)?\(?(\d{1,4})(?:\s*[:=)-]|\.?\s)\s*([^\W\d].*)", re.I)
_IN_UNIT = re.compile(r"(.+?),?\s+in\s+(?:units of\s+)?([^\[\]()]+?)\.?")
_ECSV_UNIT = re.compile(r"# - \{name: ([^,]+), unit: ([^,}]+)")


def parse_numbered_columns(lines: list[tuple[int, str]]) -> dict[int, str]:
    """Map line numbers to the headings in comments such as `# Column 2: SEFD in Jy`, if numbered from 0 or 1."""
    matches = {number: match for number, line in lines if (match := _NUMBERED.fullmatch(line.rstrip(",;\t ")))}
    column_numbers = [int(match[1]) for match in matches.values()]
    if column_numbers not in (list(range(len(matches))), list(range(1, len(matches) + 1))):
        return {}
    return {number: _format_heading(match[2]) for number, match in matches.items()}


def parse_ecsv_units(lines: list[tuple[int, str]]) -> dict[str, str]:
    """Map column names to the units in the comments of an astropy ECSV table."""
    return {match[1]: match[2] for _, line in lines if (match := _ECSV_UNIT.match(line))}


def _format_heading(description: str) -> str:
    match = _IN_UNIT.fullmatch(description)
    return f"{match[1]} [{match[2]}]" if match else description
