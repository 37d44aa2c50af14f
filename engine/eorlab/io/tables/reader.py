"""Read user-supplied tables: station layouts, sensitivity curves, redshift lists and parameter tables.

The separator may be a tab, semicolon, bar, comma or space. Titles, comments, blank rows and empty columns are skipped.
Ambiguous content raises an error with its line number.
"""

import re
from pathlib import Path

from eorlab.errors import EorlabError
from eorlab.io.storage import PathLike, validate_input_file
from eorlab.io.tables.column_comments import parse_ecsv_units, parse_numbered_columns
from eorlab.io.tables.rows import count_columns, score_separator, split_header_and_body, split_rows
from eorlab.io.tables.table import NAME_AND_UNIT, Table

MAX_TABLE_BYTES = 10_000_000
# The number of leading lines used to detect the separator.
SAMPLE_LINES = 200
_SEPARATORS = ("\t", ";", "|", ",", " ")
_RECORD = re.compile(r'(?:(?<![^,;\t\n])"[^"]{0,500}"(?![^,;\t\n"])|[^\n])*+\n?')


def read_table(path: PathLike) -> Table:
    path = validate_input_file(path)
    lines = _read_lines(path)
    comment_headings, units = parse_numbered_columns(lines), parse_ecsv_units(lines)
    lines = [(number, line) for number, line in lines if number not in comment_headings]
    separator = max(
        _SEPARATORS, key=lambda candidate: score_separator(split_rows(lines[:SAMPLE_LINES], candidate), candidate)
    )
    rows = split_rows(lines, separator)
    header, body = split_header_and_body(rows, separator)
    if not body:
        raise EorlabError(f"{path.name} has no row with a number in it. Give a table with one entry on each line.")
    width = count_columns(header, body)
    if len(comment_headings) == width and (
        not header or all(row.is_comment for row in rows if row.line < body[0].line)
    ):
        header = list(comment_headings.values())
    for row in body:
        # With a space separator, the missing column of a short row cannot be identified.
        if len(row.cells) > width or (len(row.cells) < width and separator == " "):
            raise EorlabError(
                f"Line {row.line} of {path.name} has {len(row.cells)} values, and the table has {width} columns. "
                "Give every line one value for each column."
            )
    labels = [NAME_AND_UNIT.fullmatch(cell) or (None, cell, "") for cell in header or [""] * width]
    return Table(
        path.name,
        tuple(label[1] or f"column {column}" for column, label in enumerate(labels, 1)),
        tuple((label[2] or units.get(label[1], "")).strip() for label in labels),
        bool(header),
        tuple((*row.cells, *[""] * (width - len(row.cells))) for row in body),
        tuple(row.line for row in body),
        tuple(line for number, line in lines if number < body[0].line),
    )


def _read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the non-blank lines of `path`, each with its 1-based line number."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise EorlabError(f"{path.name} is over {MAX_TABLE_BYTES // 10**6} MB, too large for a table. Check the path.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise EorlabError(f"{path.name} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    # A quoted cell may span lines. Its line breaks become spaces, and the original line numbers are preserved.
    lines, number = [], 1
    for record in _RECORD.findall(text.replace("\xa0", " ")):
        if re.search(r"\w", record):
            lines.append((number, record.replace("\n", " ").rstrip(" ")))
        number += record.count("\n")
    return lines
