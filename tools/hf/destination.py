"""Checks the folder that `export` or `import` will write to."""

import os
import shutil
from pathlib import Path

from longstride.data.base.errors import InputError
from longstride.data.base.storage import nearest_existing
from longstride.data.base.units import format_bytes


def check_destination(out: Path, size: int) -> None:
    """Refuses a folder that is not empty, cannot be written or lacks the space, before any work is done."""
    try:
        nearest = nearest_existing(out)
        if not nearest.is_dir():
            raise InputError(f"{nearest} is a file. --out takes a new or empty folder.")
        if nearest == out and any(out.iterdir()):
            raise InputError(f"{out} is not empty, and nothing in it will be replaced. Name a new folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"{nearest} cannot be written.")
        if size > (free := shutil.disk_usage(nearest).free):
            raise InputError(f"The model takes {format_bytes(size)}, and {nearest} has {format_bytes(free)} free.")
    except OSError as error:
        raise InputError(f"{out} cannot be used: {error.strerror}.") from error
