"""Writes and reads the JSON files that describe checkpoints. Each has the format's version and its own checksum."""

import hashlib
import json
from typing import Any

from longstride.data.base.durable import json_bytes
from longstride.data.base.errors import CheckFailedError, InputError
from longstride.data.base.storage import Folder

FORMAT = 2


class DamageError(CheckFailedError):
    """What storage holds is not what was saved."""


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def encode(fields: dict[str, Any]) -> bytes:
    versioned = {"format": FORMAT} | fields
    return json_bytes(versioned | {"checksum": sha256(json_bytes(versioned))})


def read(folder: Folder, name: str) -> dict[str, Any]:
    content = read_file(folder, name)
    try:
        fields = dict(json.loads(content))
        checksum = fields.pop("checksum")
        intact = sha256(content.replace(f' "checksum": "{checksum}",\n'.encode(), b"", 1)) == checksum
    except (ValueError, TypeError, KeyError, RecursionError):
        intact = False
    if not intact:
        raise DamageError(f"{folder / name} does not match its own checksum.")
    if (version := fields.pop("format")) > FORMAT:
        raise InputError(f"{folder / name} has format {version}, and this Longstride reads up to {FORMAT}. Upgrade it.")
    return fields


def read_hashed(folder: Folder, name: str, expected: str) -> Any:
    content = read_file(folder, name)
    if sha256(content) != expected:
        raise DamageError(f"{folder / name} does not match the hash that was saved for it.")
    return json.loads(content)


def read_file(folder: Folder, name: str) -> bytes:
    try:
        return folder.read(name)
    except FileNotFoundError:
        raise DamageError(f"{folder / name} is missing.") from None
