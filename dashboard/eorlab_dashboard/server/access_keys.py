"""The keys that open workspaces. They are derived from a secret that only the server's user account can read."""

import hashlib
import hmac
import json
import re
import secrets
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from eorlab.errors import EorlabError
from eorlab.io.storage import StoredFormat, write_atomically

OWNER_FORMAT = StoredFormat("workspace owner", 1)
OWNER_FILE = ".owner.json"
KEY_PATTERN = re.compile(r"[0-9a-f]{64}")
NAME_PATTERN = re.compile(r"[0-9a-f]{32}")
NAME_LENGTH = 32


def generate_key() -> str:
    return secrets.token_hex(32)


def hash_key(key: str) -> str:
    """Return the directory name for a client's random `key`. The key cannot be recovered from it."""
    return hashlib.sha256(key.encode()).hexdigest()[:NAME_LENGTH]


@dataclass(frozen=True)
class OwnerRecord:
    """The signing secret of a directory of workspaces, and the directory name of its owner's workspace."""

    secret: str = field(default_factory=generate_key, repr=False)
    workspace_name: str = field(default_factory=lambda: hash_key(generate_key()))

    @property
    def owner_key(self) -> str:
        """Independent of `workspace_name`, so that the private link stays valid if that changes."""
        return self._sign("owner")

    def sign_name(self, workspace_name: str) -> str:
        """Return a key for `workspace_name`, which is valid even if its client has lost the random key."""
        return workspace_name + self._sign(workspace_name)[:NAME_LENGTH]

    def verify_key(self, key: str) -> str | None:
        """Return the directory name that `key` opens, or None if `key` was not derived from this secret."""
        if not KEY_PATTERN.fullmatch(key):
            return None
        if hmac.compare_digest(key, self.owner_key):
            return self.workspace_name
        return key[:NAME_LENGTH] if hmac.compare_digest(key, self.sign_name(key[:NAME_LENGTH])) else None

    def save(self, root: Path, *, overwrite: bool = False) -> None:
        with write_atomically(root / OWNER_FILE, overwrite=overwrite) as partial_path:
            partial_path.touch(mode=0o600)
            partial_path.write_text(json.dumps(OWNER_FORMAT.get_format_attributes() | asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, root: Path) -> Self | None:
        """Read the record in `root`, or return None if there is none."""
        path = root / OWNER_FILE
        if not path.exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
            record = cls(stored["secret"], stored["workspace_name"])
            if not (KEY_PATTERN.fullmatch(record.secret) and NAME_PATTERN.fullmatch(record.workspace_name)):
                raise ValueError
        except ValueError, KeyError, TypeError:
            raise EorlabError(
                f"{path} is damaged. Delete it to get a new private link; "
                "`eorlab serve --list-workspaces` then prints a link to each stored workspace."
            ) from None
        OWNER_FORMAT.check(stored, path)
        return record

    def _sign(self, message: str) -> str:
        return hmac.new(self.secret.encode(), message.encode(), hashlib.sha256).hexdigest()
