"""Empties the hosts' page caches, so that a timed read measures the store. The store's own cache may still answer."""

import os
from collections.abc import Iterable
from pathlib import Path


def forget(paths: Iterable[str | Path]) -> None:
    """Ask this host to drop its cached copies of these files. On macOS this does nothing."""
    if not hasattr(os, "posix_fadvise"):
        return
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
