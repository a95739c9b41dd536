"""Opens an input file, whatever its compression, as bytes or as text."""

import codecs
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import xopen
from w3lib.encoding import resolve_encoding

from longstride.data.base.errors import InputError
from longstride.data.base.paths import split_location
from longstride.data.base.storage import Folder
from longstride.data.prepare.config import InputConfig

_LIBRARIES: Any = vars(xopen)  # Which ones it uses depends on the platform.
_GZIP_ERRORS = [library.error for library in (zlib, _LIBRARIES["isal_zlib"], _LIBRARIES["zlib_ng"]) if library]
DAMAGE = (EOFError, OSError, *_GZIP_ERRORS, _LIBRARIES["zstd"].ZstdError, lzma.LZMAError, pa.ArrowException)
"""What the decompressors and the Parquet reader raise on a damaged file."""

_UNDECODABLE = re.compile("[\ud800-\udfff]")

# Bytes that do not decode become a lone surrogate, which no valid text holds. So a reader can tell on which line they
# are, and go on with the next.
codecs.register_error("longstride-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def find_undecodable(text: str) -> int | None:
    found = None if text.isascii() else _UNDECODABLE.search(text)
    return found.start() if found else None


@contextmanager
def open_bytes(location: str, config: InputConfig) -> Iterator[IO[bytes]]:
    parent, name = split_location(location)
    try:
        file = Folder(parent, config.storage_options).open(name)
    except OSError as error:
        raise InputError(f"{location}: cannot be read: {error.strerror or error}.") from error
    with file:
        yield file


@contextmanager
def open_decompressed(location: str, config: InputConfig) -> Iterator[io.BufferedReader]:
    with open_bytes(location, config) as file:
        nameless = io.BufferedReader(pa.PythonFile(file, "r"))  # Endings can be wrong, so xopen gets no name.
        from_pzstd = nameless.peek(4)[1:4] == b"*M\x18"  # It starts with a skippable frame, which xopen does not know.
        stream: Any = xopen.xopen(nameless, "rb", threads=0, format="zst" if from_pzstd else None)
        yield io.BufferedReader(stream, 1 << 16)


@contextmanager
def open_text(location: str, config: InputConfig) -> Iterator[IO[str]]:
    """Opens a file as text in `input.encoding`, unless it has a byte-order mark or starts like UTF-16 or UTF-32."""
    with open_decompressed(location, config) as stream:
        marked = json.detect_encoding(stream.peek(4))
        with io.TextIOWrapper(stream, codec_of(config) if marked == "utf-8" else marked, "longstride-mark") as text:
            yield text


def codec_of(config: InputConfig) -> str:
    """Resolves an encoding's name as the web does, where gb2312 means GBK and latin-1 means cp1252."""
    codec = resolve_encoding(config.encoding)
    return config.encoding if codec in (None, "replacement") else str(codec)


def is_also_utf8(content: bytes, codec: str) -> bool:
    """Whether non-ASCII bytes that are declared as another encoding are valid UTF-8, which suggests a wrong label."""
    if codec.startswith("utf") or content.isascii():
        return False
    return find_undecodable(content.decode(errors="surrogateescape")) is None
