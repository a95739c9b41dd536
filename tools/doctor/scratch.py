"""The doctor's scratch folders, `.doctor-ID`. Each has a new name, so removing it removes nothing else."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

from longstride.data.base.errors import FaultError

log = logging.getLogger(__name__)
PREFIX = ".doctor-"
_REMOVALS = 5
"""How often removal is tried. A loader that has just been closed may still add an entry to its cache."""


def scratch_path(parent: Path, doctor_id: str) -> Path:
    return parent / f"{PREFIX}{doctor_id}"


@contextlib.contextmanager
def scratch_folder(parent: Path, doctor_id: str) -> Iterator[Path]:
    """Make a scratch folder for the block. Afterwards remove it, and any empty parents that were made for it."""
    folder, made = scratch_path(parent, doctor_id), [above for above in (parent, *parent.parents) if not above.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FaultError(f"{parent} cannot be written: {error.strerror}.") from error
    try:
        yield folder
    finally:
        for _ in range(_REMOVALS):
            shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():
            log.warning("%s could not be removed. Nothing in it is needed.", folder)
        for above in made:
            with contextlib.suppress(OSError):
                above.rmdir()


def others_in(parent: Path, doctor_id: str) -> list[str]:
    """Warnings of scratch folders that are not ours. Another doctor may be at work in them, so they are left alone."""
    return [
        f"{other} is another doctor's. If none is running, remove it."
        for other in sorted(parent.glob(f"{PREFIX}*"))
        if other != scratch_path(parent, doctor_id)
    ]
