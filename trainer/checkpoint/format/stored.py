"""Describes one checkpoint's folder: its manifest, its items and its seal. Imports no JAX."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from longstride.data.base.errors import InputError
from longstride.data.base.storage import Folder
from longstride.trainer.checkpoint.format import records
from longstride.trainer.checkpoint.format.lineage import Lineage

MANIFEST_FILE = "longstride.json"
SEAL_FILE = "seal.json"
FILES_FILE = "files.json"
PIN_FILE = "pinned"
MILESTONE_ITEM = "milestone"
"""Marks a milestone in tokens, which the step's number does not show."""
CODE_ITEM = "code"
"""A hash of the code behind each registered name that the run uses."""
BEGINNING_ITEM, SAFEGUARDS_ITEM = "beginning", "safeguards"
ARRAYS_FOLDER = "arrays"
ITEMS_FOLDER = "items"
DAMAGED_SEAL_FILE = "damaged-seal.json"
OUR_ENTRIES = (SEAL_FILE, DAMAGED_SEAL_FILE, ARRAYS_FOLDER, ITEMS_FOLDER, FILES_FILE, PIN_FILE, MANIFEST_FILE)

FileTable = dict[str, tuple[int, str]]
"""The size and checksum of each file, by its path within the step's folder."""


@dataclass(frozen=True)
class ArrayRecord:
    shape: tuple[int, ...]
    dtype: str
    fingerprint: str

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Seal:
    sealed_at: float
    bytes: int
    files_hash: str


@dataclass(frozen=True)
class StoredStep:
    """A checkpoint, as `locate` returns it."""

    folder: Folder
    step: int
    lineage: Lineage
    arrays: dict[str, ArrayRecord]
    item_hashes: dict[str, str]
    for_archive: bool = False
    seal: Seal | None = None
    milestone: bool | None = None
    """None if an earlier release saved the step, and did not record this."""

    @property
    def location(self) -> str:
        return self.folder.location

    @property
    def generation(self) -> int:
        return self.lineage.generation

    def item(self, name: str) -> Any:
        """Reads the JSON item with this name, and checks it against its hash."""
        if name not in self.item_hashes:
            held = ", ".join(self.item_hashes) or "none"
            raise InputError(f"{self.location} has no {name} item (it has: {held}). Does it hold only weights?")
        return records.read_hashed(self.folder, item_file(name), self.item_hashes[name])

    def optional_item(self, name: str) -> Any:
        """Like `item`, but returns an empty dict if the step has no such item."""
        return self.item(name) if name in self.item_hashes else {}

    def files(self) -> FileTable:
        assert self.seal is not None
        table = records.read_hashed(self.folder, FILES_FILE, self.seal.files_hash)
        _check_names(self.folder, table)
        return {name: (size, checksum) for name, (size, checksum) in table.items()}

    def write_manifest(self, items: Mapping[str, bytes]) -> None:
        """The items are written first, so a folder that has a manifest has them too."""
        for name, content in items.items():
            self.folder.write(item_file(name), content)
        self.folder.write(MANIFEST_FILE, records.encode(self.to_json()))

    def to_json(self) -> dict[str, Any]:
        """The content of the manifest, or with `seal` set that of the seal. A seal can thus be read by itself."""
        return {
            "step": self.step,
            "run_id": self.lineage.run_id,
            "generation": self.generation,
            "lineage": self.lineage.to_json(),
            "arrays": {name: asdict(record) for name, record in self.arrays.items()},
            "items": self.item_hashes,
            "for_archive": self.for_archive,
            "milestone": self.milestone,
            "seal": None if self.seal is None else asdict(self.seal),
        }

    @classmethod
    def from_json(cls, folder: Folder, fields: dict[str, Any]) -> "StoredStep":
        arrays = {name: ArrayRecord(**a | {"shape": tuple(a["shape"])}) for name, a in fields["arrays"].items()}
        seal = fields["seal"] and Seal(**fields["seal"])
        lineage = Lineage.from_json(fields["lineage"])
        _check_names(folder, fields["items"])
        items, for_archive = fields["items"], fields["for_archive"]
        return cls(folder, fields["step"], lineage, arrays, items, for_archive, seal, fields.get("milestone"))


def _check_names(folder: Folder, names: Iterable[str]) -> None:
    """Refuses a stored file name that would lead out of the step's folder."""
    if bad := next((name for name in names if name.startswith("/") or ".." in name.split("/")), None):
        raise records.DamageError(f"{folder} names {bad[:200]!r}, which is outside it.")


def item_file(name: str) -> str:
    return f"{ITEMS_FOLDER}/{name}.json"


def read_step(folder: Folder) -> StoredStep:
    """Read the seal, or the manifest of a step that has no seal."""
    name = SEAL_FILE if folder.has(SEAL_FILE) else MANIFEST_FILE
    fields = records.read(folder, name)
    if "arrays" not in fields or (name == SEAL_FILE) != (fields["seal"] is not None):
        raise records.DamageError(f"{folder / name} holds another file's content.")
    return StoredStep.from_json(folder, fields)


def is_step(folder: Folder) -> bool:
    """Whether Longstride wrote this folder. Any other folder is never moved or deleted."""
    if folder.has(MANIFEST_FILE):
        return True
    try:
        read_step(folder)
    except records.DamageError:
        return False
    return True


def stored_name(array: str) -> str:
    """An array's key in Orbax's store, where a slash would start a folder."""
    return array.replace("%", "%25").replace(".", "%2E").replace("/", ".")
