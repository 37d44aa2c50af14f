"""Run loops over small matrices in Python threads, with BLAS limited to one thread.

NumPy and SciPy each bundle an OpenBLAS, whose idle threads busy-wait and compete with the other's for CPU cores.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  # threadpoolctl detects only libraries that are loaded
from threadpoolctl import ThreadpoolController

# Beyond this, the threads mostly wait for the interpreter lock.
MAX_THREADS = 4
_get_controller = cache(ThreadpoolController)
# The limit is process-wide, so it is reference-counted and lifted when the last context exits.
_lock, _limit_stack, _active_contexts = threading.Lock(), ExitStack(), list[None]()


@contextmanager
def use_single_blas_thread() -> Iterator[None]:
    with _lock:
        if not _active_contexts:
            _get_thread_count()  # cached before the limit hides it
            _limit_stack.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _active_contexts.append(None)
    try:
        yield
    finally:
        with _lock:
            _active_contexts.pop()
            if not _active_contexts:
                _limit_stack.close()


@use_single_blas_thread()
def map_in_threads[Result](function: Callable[..., Result], *iterables: Iterable[Any]) -> list[Result]:
    """Return `function` applied to `iterables`, in order, using as many threads as BLAS would."""
    with ThreadPoolExecutor(_get_thread_count()) as executor:
        return list(executor.map(function, *iterables))


@cache
def _get_thread_count() -> int:
    libraries = _get_controller().select(user_api="blas").info()
    return min([MAX_THREADS, *(library["num_threads"] for library in libraries)])
