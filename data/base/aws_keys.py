"""Reloads AWS credentials when their files change. Temporary keys expire during a run; botocore reads them once."""

import contextlib
import os
import weakref
from pathlib import Path
from typing import Any

from longstride.data.base.redaction import remember

_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_seen: weakref.WeakKeyDictionary[Any, list[object]] = weakref.WeakKeyDictionary()


def renew_keys(filesystem: Any) -> None:
    """Makes an S3 file system, and its open files, use any keys that have been written since the last call."""
    if "s3" not in filesystem.protocol:
        return
    paths = [Path(os.path.expanduser(os.environ.get(name, default))) for name, default in _FILES.items()]
    state = [_version(path) for path in paths]
    if (before := _seen.get(filesystem)) == state:
        return
    for path in paths:
        with contextlib.suppress(OSError):
            for line in path.read_text(errors="replace").splitlines():
                name, _, value = line.partition("=")
                if name.strip().startswith("aws_"):
                    remember(name.strip(), value.strip())
    if before is not None:
        filesystem.session = None  # It holds the old keys.
        filesystem.connect(refresh=True)
    _seen[filesystem] = state


def _version(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
