"""Write CSV that is safe from formula injection in spreadsheets."""

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
SIGNED_NUMBER = re.compile(r"[+-](\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


def format_csv(table: pd.DataFrame) -> str:
    """Format `table` as CSV, without its index. All of eorlab's CSV output uses this function.

    A spreadsheet evaluates a cell that starts with =, +, - or @. Such strings, which may be user-supplied file names,
    are escaped with an apostrophe. Numbers are unchanged.

    Examples
    --------
    >>> from eorlab.io.tables.spreadsheet import format_csv
    >>> import pandas as pd
    >>> format_csv(pd.DataFrame({"name": ["=2+2.h5"], "mean": [-1.5]})).split()
    ['name,mean', "'=2+2.h5,-1.5"]
    """
    escaped = table.apply(lambda column: column.map(_escape_formula) if column.dtype.kind in "OU" else column)
    # With this line terminator, a carriage return inside a cell is also quoted, so it cannot start a row.
    return escaped.rename(columns=_escape_formula).to_csv(index=False, lineterminator="\r\n")


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) and not SIGNED_NUMBER.fullmatch(cell) else cell
