"""Prevent two commands from writing to one directory concurrently."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from eorlab.errors import EorlabError

LOCK_FILE, LEASE_FILE = ".lock", ".lease"
# How NFS and Lustre reject flock. 524 is Linux's internal ENOTSUPP, which some of their clients return.
FLOCK_UNSUPPORTED_ERRNOS = frozenset({errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, 524})
# A lease expires if its holder does not renew it for this long.
LEASE_DURATION_S = 30.0


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, or raise `EorlabError` if another command holds its lock.

    The OS releases the lock when the process exits for any reason. Where flock is unsupported, the lock is a lease that
    a thread renews. The lease of a dead process on this host is taken over immediately, and one from another host after
    `LEASE_DURATION_S`.

    Examples
    --------
    >>> from eorlab.io.safety.locking import lock_directory
    >>> import tempfile
    >>> from pathlib import Path
    >>> with tempfile.TemporaryDirectory() as name, lock_directory(Path(name)):
    ...     pass
    """
    if directory.exists() and not directory.is_dir():
        raise EorlabError(f"{directory} is a file. Give the path of a directory.")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = _acquire_lock(directory)
    except Timeout:
        raise EorlabError(
            f"Another eorlab command is working in {directory}. Wait for it to finish, or choose another directory."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _acquire_lock(directory: Path) -> BaseFileLock:
    lock: BaseFileLock = FileLock(directory / LOCK_FILE, blocking=False, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in FLOCK_UNSUPPORTED_ERRNOS:
            raise
        return _acquire_lease(directory / LEASE_FILE)
    return lock


def _acquire_lease(path: Path) -> SoftFileLease:
    """Wait for an existing lease to expire. Raise `Timeout` as soon as its holder renews it."""
    interval_s, initial_time = LEASE_DURATION_S / 20, _get_renewal_time(path)
    lease = SoftFileLease(path, lease_duration=LEASE_DURATION_S, heartbeat_interval=interval_s, thread_local=False)
    lease.acquire(
        timeout=2 * LEASE_DURATION_S,
        poll_interval=interval_s / 4,
        cancel_check=lambda: _get_renewal_time(path) not in (initial_time, None),
    )
    return lease


def _get_renewal_time(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None
