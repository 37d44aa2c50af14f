"""Print to streams whose encoding lacks Greek letters and mathematical symbols, such as cp1252 and ASCII."""

import codecs
import io
import sys
import unicodedata

ERROR_HANDLER = "eorlab_transliterate"
# Characters that have no usable compatibility decomposition.
ASCII_SPELLINGS = {
    "×": "x", "·": "*", "±": "+/-", "−": "-", "–": "-", "—": "-", "≤": "<=", "≥": ">=", "≠": "!=", "≈": "~",
    "∥": "_par", "⊥": "_perp", "☉": "_sun", "√": "sqrt", "∞": "inf", "°": " deg", "′": "'", "″": '"', "’": "'",
    "“": '"', "”": '"', "⟨": "<", "⟩": ">", "‖": "||", "→": "->", "⁄": "/", "λ": "lambda", "Λ": "Lambda",
}  # fmt: skip
SUPERSCRIPTS = frozenset("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻")


def configure_output_streams() -> None:
    """Make stdout and stderr spell in ASCII any character that their encoding lacks. The encoding is unchanged."""
    codecs.register_error(ERROR_HANDLER, _handle_encoding_error)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=ERROR_HANDLER)


def _handle_encoding_error(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    text, index = error.object, error.start
    starts_exponent = text[index] in SUPERSCRIPTS and text[index - 1 : index] not in SUPERSCRIPTS
    return "^" * starts_exponent + _to_ascii(text[index]), index + 1


def _to_ascii(character: str) -> str:
    if character in ASCII_SPELLINGS:
        return ASCII_SPELLINGS[character]
    if unicodedata.combining(character):
        return ""
    if (decomposed := unicodedata.normalize("NFKD", character)) != character:
        return "".join(map(_to_ascii, decomposed))
    match unicodedata.name(character, "").split():
        case ["GREEK", "SMALL", "LETTER", name]:
            return name.lower()
        case ["GREEK", "CAPITAL", "LETTER", name]:
            return name.capitalize()
    return character.encode("ascii", "backslashreplace").decode("ascii")
