"""Check memory requirements before allocating, and convert allocation failures to `EorlabError`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from eorlab.errors import EorlabError
from eorlab.runtime.memory_limits import get_cgroup_available_bytes, get_rlimit_available_bytes

BUDGET_VARIABLE = "EORLAB_MEMORY_GB"
# PyTorch raises a plain RuntimeError when main memory runs out: from its allocator, from C++ or from MKL's FFT.
ALLOCATION_ERROR_PATTERNS = ("DefaultCPUAllocator", "std::bad_alloc", "Not enough memory to allocate")


def get_memory_budget(*, per_process: bool = True) -> float:
    """Return the allocatable bytes: EORLAB_MEMORY_GB if set, otherwise the minimum over host, cgroups and rlimits.

    If `per_process` is false, return the total for several processes, omitting the rlimits, which are per process.
    """
    budget = os.environ.get(BUDGET_VARIABLE)
    if not budget:
        rlimit_bytes = [get_rlimit_available_bytes()] if per_process else []
        return min(psutil.virtual_memory().available, get_cgroup_available_bytes(), *rlimit_bytes)
    try:
        return float(budget) * 1e9
    except ValueError:
        raise EorlabError(f"{BUDGET_VARIABLE} is {budget!r}. Set it to a number of gigabytes, such as 8.") from None


def require_memory(needed_bytes: float, description: str, hint: str, budget: float | None = None) -> None:
    """Raise `EorlabError`, with `description` and `hint`, if `needed_bytes` exceeds `budget` (default: host memory)."""
    budget = get_memory_budget() if budget is None else budget
    if needed_bytes > budget:
        raise EorlabError(
            f"{description} needs about {needed_bytes / 1e9:.3g} GB and {budget / 1e9:.3g} GB is available. {hint}"
        )


def is_allocation_error(error: BaseException) -> bool:
    """Return whether `error` is a failure of Python, NumPy or PyTorch to allocate main memory."""
    return isinstance(error, MemoryError) or any(pattern in str(error) for pattern in ALLOCATION_ERROR_PATTERNS)


@contextmanager
def convert_allocation_errors() -> Iterator[None]:
    """Raise `EorlabError` when Python, NumPy or PyTorch cannot allocate main memory. Also usable as a decorator."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_allocation_error(error):
            raise
        raise EorlabError(
            "The process ran out of memory. Crop or downsample the lightcone, or raise the memory limit of the job."
        ) from error
