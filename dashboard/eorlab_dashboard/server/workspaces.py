"""The mapping of browsers to workspaces. Each browser stores its workspace key in a cookie."""

import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

import platformdirs

from eorlab_dashboard.server.access_keys import KEY_PATTERN, NAME_PATTERN, OwnerRecord, generate_key, hash_key
from eorlab_dashboard.server.expiry import delete_if_expired, renew_deadline
from eorlab_dashboard.workspace.settings import RetentionSettings
from eorlab_dashboard.workspace.store import RECORD_FILE
from eorlab_dashboard.workspace.workspace import Workspace

COOKIE = "eorlab_workspace"
# The maximum cookie lifetime that browsers allow. Every page load renews it.
COOKIE_MAX_AGE_S = 400 * 86_400
EXPIRY_CHECK_INTERVAL_S = 3600


def format_cookie(key: str) -> str:
    return f"{COOKIE}={key}; max-age={COOKIE_MAX_AGE_S}; path=/; samesite=lax"


class WorkspaceRegistry:
    """One workspace per browser under `root`, which defaults to the user's data directory.

    `is_shared` marks a multi-user server, on which `limits.keep_days` does not apply to the owner.
    """

    def __init__(
        self, root: Path | None = None, limits: RetentionSettings | None = None, *, is_shared: bool = False
    ) -> None:
        self.root = root or platformdirs.user_data_path("eorlab") / "workspaces"
        self._limits, self._is_shared = limits or RetentionSettings(), is_shared
        # Pages and running jobs keep a workspace in memory.
        self._open: WeakValueDictionary[Path, Workspace] = WeakValueDictionary()
        self._single_use_keys: set[str] = set()
        self._next_expiry_check = 0.0
        self._lock = threading.Lock()

    def get_or_create_workspace(self, cookies: Mapping[str, str]) -> tuple[Workspace, str]:
        """Return the workspace for a browser's `cookies`, and the cookie to set."""
        key = cookies[COOKIE] if KEY_PATTERN.fullmatch(cookies.get(COOKIE, "")) else generate_key()
        directory = self.root / self._resolve_key(key)
        with self._lock:
            workspace = self._open.get(directory)
            if workspace is None:
                workspace = Workspace(directory, self._limits, expires=self._can_expire(directory))
                self._open[directory] = workspace
            self._delete_expired()
        renew_deadline(workspace)
        return workspace, format_cookie(key)

    def load_or_create_owner(self) -> OwnerRecord:
        """Load or create the owner record. A new one on a single-user server adopts a sole stored workspace."""
        if owner := OwnerRecord.load(self.root):
            return owner
        with self._lock:
            self._delete_expired()  # a full disk may then have space for the record
        owner, stored_names = OwnerRecord(), self.list_stored_names()
        if len(stored_names) == 1 and not self._is_shared:
            owner = replace(owner, workspace_name=stored_names[0])
        owner.save(self.root)
        return owner

    def list_stored_names(self) -> list[str]:
        """Return the directory names of the workspaces that contain any artifact."""
        names = sorted(directory.name for directory in self.root.glob("*/"))
        return [name for name in names if NAME_PATTERN.fullmatch(name) and self._has_artifacts(name)]

    def create_single_use_key(self) -> str:
        """Create a key for the owner's workspace that may appear on a command line, which other users can read."""
        self._single_use_keys.add(key := generate_key())
        return key

    def exchange_link_key(self, key: str, cookies: Mapping[str, str]) -> str | None:
        """Return the cookie for a browser that opens the private link with `key`, or None if `key` is invalid.

        If the owner's workspace is empty and the browser's is not, the browser's becomes the owner's.
        """
        owner = OwnerRecord.load(self.root)
        if owner and key in self._single_use_keys:
            self._single_use_keys.remove(key)
            key = owner.owner_key
        if owner is None or owner.verify_key(key) is None:
            return None
        previous_key = cookies.get(COOKIE, "")
        # Only a random key is hashed to a stored name. A signed key may be for another client's workspace.
        if key == owner.owner_key and KEY_PATTERN.fullmatch(previous_key):
            previous_name = hash_key(previous_key)
            if self._has_artifacts(previous_name) and not self._has_artifacts(owner.workspace_name):
                replace(owner, workspace_name=previous_name).save(self.root, overwrite=True)
        return format_cookie(key)

    def _resolve_key(self, key: str) -> str:
        owner = OwnerRecord.load(self.root)
        return (owner and owner.verify_key(key)) or hash_key(key)

    def _has_artifacts(self, name: str) -> bool:
        return any((self.root / name).glob(f"[!.]*/{RECORD_FILE}"))

    def _can_expire(self, directory: Path) -> bool:
        if self._limits.keep_days is None:
            return False
        owner = OwnerRecord.load(self.root)
        return not (self._is_shared and owner and owner.workspace_name == directory.name)

    def _delete_expired(self) -> None:
        if self._limits.keep_days is None or time.time() < self._next_expiry_check:
            return
        self._next_expiry_check = time.time() + EXPIRY_CHECK_INTERVAL_S
        for directory in self.root.glob("*/"):
            if workspace := self._open.get(directory):
                renew_deadline(workspace)
            elif self._can_expire(directory):
                delete_if_expired(directory, self._limits.keep_days)
