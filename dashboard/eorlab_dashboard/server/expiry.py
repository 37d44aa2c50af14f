"""Expiry of workspaces under --keep-days. Neither renewal nor deletion needs free disk space."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from eorlab.errors import EorlabError
from eorlab_dashboard.workspace.results import LIGHTCONE
from eorlab_dashboard.workspace.store import ArtifactStore
from eorlab_dashboard.workspace.workspace import (
    ACCESS_FILE,
    SECONDS_PER_DAY,
    Workspace,
    read_access_record,
    write_access_record,
)


def renew_deadline(workspace: Workspace) -> None:
    """Record an access to `workspace`. If the disk is full, store the deadline as the access file's mtime."""
    directory, now = workspace.store.directory, time.time()
    workspace.record_access()
    if workspace.expires:
        deadline = now + workspace.limits.keep_days * SECONDS_PER_DAY
        if (read_access_record(directory).get("until") or deadline) < deadline:
            with suppress(OSError):
                os.utime(directory / ACCESS_FILE, (deadline, deadline))


def delete_if_expired(directory: Path, keep_days: float) -> None:
    """Delete the artifacts in `directory` if its deadline has passed, and store a notice for the next access.

    A deadline exists only if the last access was through a server with --keep-days. A larger `keep_days` extends it.
    """
    record = read_access_record(directory)
    if not record.get("until"):
        return
    days = max(record["days"], keep_days)
    deadline = max(record["until"], (directory / ACCESS_FILE).stat().st_mtime)
    if deadline + (days - record["days"]) * SECONDS_PER_DAY > time.time():
        return
    store = ArtifactStore(directory, 0)
    titles = ", ".join(artifact.title for artifact in store.list_artifacts(LIGHTCONE))
    for artifact in store.list_artifacts():
        shutil.rmtree(store.get_path(artifact), ignore_errors=True)
    # Written last, into the space that the deletion has freed.
    notice = f"Your work on {titles} was deleted, since you had not opened it for {days:g} days." if titles else None
    with suppress(EorlabError):
        write_access_record(directory, removed=notice)
