"""Parse numbers in locale-dependent formats: 1.5, 1,5, 1 234,5, −1.5D+08."""

import re
from collections.abc import Iterable

_UNGROUPED = r"[+-]?(?:\d+(?:{mark}\d*)?|{mark}\d+)(?:e[+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:{group}\d{{3}})+(?:{mark}\d+)?"
_PATTERNS = {
    mark: re.compile(f"{_UNGROUPED}|{_GROUPED}".format(mark=re.escape(mark), group=f"[{group} '’]"), re.ASCII)
    for mark, group in ((".", ","), (",", "."))
}
_CHARACTER_MAP = str.maketrans(
    {"−": "-", "–": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "E": "e", "d": "e", "D": "e"}
)


def parse_number(text: str) -> dict[str, float]:
    """Return the value of `text` for each decimal mark under which it parses: none for a word, two for 1,234."""
    text = text.translate(_CHARACTER_MAP)
    return {
        mark: float(re.sub(f"[^-+e\\d{mark}]", "", text).replace(mark, "."))
        for mark, pattern in _PATTERNS.items()
        if pattern.fullmatch(text)
    }


def detect_decimal_mark(texts: Iterable[str]) -> str | None:
    """Return the decimal mark of the numbers in `texts`, or None if it is ambiguous."""
    parsed = [(text, marks) for text in texts if (marks := parse_number(text))]
    unambiguous = {next(iter(marks)) for _, marks in parsed if len(marks) == 1}
    if not any("," in text for text, _ in parsed):
        return "."
    return unambiguous.pop() if len(unambiguous) == 1 else None
