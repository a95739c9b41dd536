"""Reads and writes safetensors files a block of rows at a time.

The safetensors library only validates each file. It does not move the data, because it has no fp8 for NumPy, parses the
header again at each opening, and can write only tensors that are all in memory.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (It teaches NumPy the names of bfloat16 and fp8.)
import numpy as np

from longstride.data.base.errors import InputError, import_extra

DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
MAX_HEADER_BYTES = 32 << 20
"""The limit for the headers of all of a model's files together."""
MAX_TENSORS = 200_000
"""Each expert's matrices count, fused or not. Kimi K2 has 140,000, its scales included."""
_READABLE = DTYPES | {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu", "U8": "uint8"}


class Stored(NamedTuple):
    path: Path
    name: str
    dtype: str
    """As safetensors names it."""
    shape: tuple[int, ...]
    offset: int

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        values = np.empty((stop - start, *self.shape[1:]), _READABLE[self.dtype])
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * math.prod(self.shape[1:]) * values.itemsize)
                if file.readinto(values.ravel().view(np.uint8).data) != values.nbytes:
                    raise OSError("the file has become shorter")
        except OSError as error:
            raise InputError(f"{self.name} cannot be read from {self.path}: {error}") from error
        return values


def check_count(tensors: int, where: object) -> None:
    if tensors > MAX_TENSORS:
        raise InputError(f"{where} has more than the limit of {MAX_TENSORS:,} tensors.")


def read_headers(paths: Sequence[Path]) -> list[Stored]:
    """Lists the tensors in these files. The limits are checked before each header is parsed."""
    safetensors, found, total = import_extra("safetensors", "hf"), list[Stored](), 0
    for path in paths:
        try:
            with path.open("rb") as file:
                size = int.from_bytes(file.read(8), "little")
                if size < path.stat().st_size and (total := total + size) > MAX_HEADER_BYTES:
                    limit = f"{MAX_HEADER_BYTES >> 20} MiB"
                    raise InputError(f"{path}: the model's safetensors headers are larger than the limit of {limit}.")
                with safetensors.safe_open(path, framework="numpy") as checked:
                    check_count(len(found) + len(checked.keys()), path.parent)
                header = json.loads(file.read(size))
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} cannot be read as safetensors. Is the copy complete? {error}") from error
        header.pop("__metadata__", None)
        for name, entry in header.items():
            found.append(Stored(path, name, entry["dtype"], tuple(entry["shape"]), 8 + size + entry["data_offsets"][0]))
    return found


def write_file(path: Path, tensors: Mapping[str, tuple[str, tuple[int, ...]]], blocks: Iterable[np.ndarray]) -> None:
    """`tensors` has each one's dtype and shape, the widest dtype first. `blocks` are their values in that order."""
    header, end = dict[str, object](__metadata__={"format": "pt"}), 0
    codes = {dtype: code for code, dtype in DTYPES.items()}
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * np.dtype(dtype).itemsize
        header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(block.ravel().view(np.uint8).data for block in blocks)
