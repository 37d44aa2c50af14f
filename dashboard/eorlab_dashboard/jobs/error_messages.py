"""Conversion of exceptions to user-facing messages."""

import logging

from eorlab.errors import EorlabError
from eorlab.runtime.memory import is_allocation_error


def format_error(error: BaseException) -> str:
    """Return a short message for `error`. Unexpected exceptions are also logged."""
    if isinstance(error, EorlabError):
        return str(error)
    if is_allocation_error(error):
        return "The machine ran out of memory. Crop or downsample the lightcone."
    if isinstance(error, OSError):
        return f"A file could not be used: {error.strerror or error}."
    logging.getLogger("eorlab").error("Unexpected error", exc_info=error)
    return f"eorlab failed unexpectedly ({type(error).__name__}: {error}). The server's log has the details."
