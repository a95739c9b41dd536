"""Reads a whole stored step and says what is damaged. It writes nothing."""

from collections.abc import Callable
from functools import partial

from longstride.trainer.checkpoint.format.files import find_damage
from longstride.trainer.checkpoint.format.pieces import PieceReader
from longstride.trainer.checkpoint.format.records import DamageError
from longstride.trainer.checkpoint.format.stored import StoredStep


def verify(stored: StoredStep) -> list[str]:
    """Checks every file against its checksum. On a file system it also checks each array, to name the damaged one.

    Behind a URL the checksums are enough, since they were taken from the bytes whose fingerprints matched at the save.
    """
    problems = list(find_damage(stored).values())
    checks: list[Callable[[], object]] = [partial(stored.item, name) for name in stored.item_hashes]
    if stored.folder.is_local:
        reader = PieceReader(stored)
        checks += [partial(reader.verify, name) for name in stored.arrays]
    for check in checks:
        try:
            check()
        except DamageError as error:
            problems.append(str(error))
    return list(dict.fromkeys(problems))
