"""Keeps a saved config's secrets in the user's home folder, since a run folder may be shared."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.data.base.redaction import HIDDEN, without_credentials

VERSION = 1


def keep_secrets(path: Path, shared: Any, whole: Any) -> None:
    """If the home folder cannot be written, the secrets are not kept, and `require_secrets` later asks for them."""
    with contextlib.suppress(OSError):
        file = _private_file(path)
        if shared == whole:
            file.unlink(missing_ok=True)
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        file.parent.chmod(0o700)
        durable.write_json(file, {"version": VERSION, "config": whole})
        file.chmod(0o600)


def restore_secrets(path: Path, values: Any) -> Any:
    """Puts back what this user saved at this path. A copy of the file, or another user's, gets nothing."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        kept = json.loads(_private_file(path).read_bytes())
        if kept["version"] == VERSION:
            return _restored(values, kept["config"])
    return values


def require_secrets(key: str, value: object) -> None:
    if isinstance(value, str) and HIDDEN in value:
        raise InputError(
            f"{key} may hold a secret, so it was not saved with the run, and this user has no copy of it here.\n"
            f"Start from your own config file, or give it again: {key}=..."
        )


def _restored(values: Any, kept: Any) -> Any:
    if isinstance(values, dict) and isinstance(kept, dict):
        return {key: _restored(value, kept.get(key)) for key, value in values.items()}
    return kept if isinstance(kept, str) and values in (HIDDEN, without_credentials(kept)) else values


def _private_file(path: Path) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "longstride", "secrets", f"{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]}.json")
