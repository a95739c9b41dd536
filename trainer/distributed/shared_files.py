"""Files through which rank 0 hands the other ranks what is too large for the coordination service.

A file has one or more compressed parts, after a table of their offsets, so a rank reads only its own part.
"""

import contextlib
import hashlib
import itertools
import os
import struct
import time
import uuid
import zlib
from collections.abc import Sequence
from pathlib import Path

from longstride.data.base import durable
from longstride.data.base.errors import FaultError
from longstride.data.base.lock import machine_name

PREFIX = ".longstride-message-"
_APPEAR_SECONDS = 15.0


def write_parts(folder: Path, parts: Sequence[bytes]) -> str:
    """Write a file and return its name. The name has a random tail, since NFS remembers that a name was removed."""
    packed = [zlib.compress(part, 1) for part in parts]
    offsets = itertools.accumulate(map(len, packed), initial=8 * (len(parts) + 1))
    content = b"".join([struct.pack(f"<{len(parts) + 1}Q", *offsets), *packed])
    name = f"{PREFIX}{hashlib.sha256(content).hexdigest()[:12]}-{uuid.uuid4().hex[:4]}"
    durable.write_bytes(folder / name, content)
    return name


def read_part(path: Path, number: int) -> bytes:
    """Read one part of a file. zlib's checksum detects any damage."""
    await_file(path)
    with path.open("rb", buffering=0) as file:
        start, stop = struct.unpack("<2Q", os.pread(file.fileno(), 16, 8 * number))
        return zlib.decompress(os.pread(file.fileno(), stop - start, start))


def await_file(path: Path) -> None:
    deadline = time.monotonic() + _APPEAR_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise FaultError(
                f"{path.parent} on {machine_name()} is not the folder that rank 0 sees. "
                "It must be on storage that all hosts share. Is a mount missing?"
            )
        time.sleep(0.2)
        with contextlib.suppress(OSError):
            os.listdir(path.parent)  # Makes NFS forget that the name was absent.
