"""A result cache shared by all sessions, so that identical requests from a class are computed once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from eorlab.lightcone import Lightcone
from eorlab.provenance import to_json
from eorlab.settings import Settings

MAX_ENTRIES = 500


class Cache:
    """A thread-safe LRU cache of up to `capacity_bytes`. Concurrent callers with one key wait for the first."""

    def __init__(self, capacity_bytes: float) -> None:
        self._capacity = capacity_bytes
        self._entries: OrderedDict[Hashable, tuple[Any, dict[int, int]]] = OrderedDict()
        self._key_locks: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get_cached(self, key: Hashable) -> Any:
        """Return the cached result for `key`, or None."""
        return self._entries.get(key, (None,))[0]

    def get_or_compute(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        with self._lock:
            key_lock = self._key_locks.setdefault(key, threading.Lock())
        with key_lock:
            with self._lock:
                if key in self._entries:
                    self._entries.move_to_end(key)
                    return self._entries[key][0]
            result = compute()
            with self._lock:
                self._entries[key] = result, _collect_sizes(result, {})
                while len(self._entries) > MAX_ENTRIES or self._count_bytes() > self._capacity:
                    self._entries.popitem(last=False)
            return result

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self.get_or_compute(
            make_cache_key((function, arguments, options)), lambda: function(*arguments, **options)
        )

    def contains_call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> bool:
        """Return whether the result of `function(*arguments, **options)` is cached."""
        return make_cache_key((function, arguments, options)) in self

    def _count_bytes(self) -> int:
        """Return the total size, counting an array that several results share once."""
        return sum(
            {object_id: size for _, sizes in self._entries.values() for object_id, size in sizes.items()}.values()
        )


class _IdentityKey:
    """A key that compares by identity. It keeps a reference to `value`, so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and other.value is self.value


def make_cache_key(value: Any) -> Any:
    """Return a hashable key that is equal for equal values. A `Path` is keyed by its name, size and mtime."""
    if isinstance(value, Path):
        return value, *((value.stat().st_size, value.stat().st_mtime_ns) if value.exists() else ())
    if isinstance(value, Lightcone):
        return value.fingerprint, value.cosmology, value.name, to_json(dict(value.metadata))
    if isinstance(value, Settings):
        return type(value), make_cache_key(value.as_dict())
    if isinstance(value, Mapping) and not hasattr(value, "nbytes"):
        return tuple((name, make_cache_key(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(make_cache_key, value))
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, value.tobytes()
    try:
        hash(value)
    except TypeError:
        return _IdentityKey(value)
    return value


def _collect_sizes(value: Any, sizes: dict[int, int]) -> dict[int, int]:
    """Add the byte size of each array reachable from `value` to `sizes`, by object id, and return `sizes`."""
    if id(value) in sizes or callable(value):
        return sizes
    sizes[id(value)] = int(getattr(value, "nbytes", 0))
    if not sizes[id(value)] and not isinstance(value, Settings):
        children = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        for child in list(children.values() if isinstance(children, dict) else children):
            _collect_sizes(child, sizes)
    return sizes


RESULT_CACHE = Cache(500e6)
