"""The interface of a shard format: a sequence of tokens in a file, and optionally an index of its documents."""

import functools
import hashlib
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from longstride.data.base.errors import InputError
from longstride.data.base.files import ShardStore
from longstride.data.base.storage import Entry
from longstride.data.config import SourceConfig
from longstride.data.formats.columns import Columns

SAMPLE_TOKENS = 256
"""How many tokens are sampled at the start, the middle and the end of each shard."""
REDACTED_SUFFIX = ".redacted.json"


class Layout(NamedTuple):
    """What a format's own headers and side files say of one token file."""

    dtype: str
    tokens: int
    offset: int = 0
    """Bytes before the first token."""
    documents: int | None = None
    """The number of documents. Only a format with an `Index` gives it."""
    sequences: int | None = None
    tokenizer: str | None = None
    bos_id: int | None = None
    bare: bool = False
    """No header or index says that these are tokens, so their values are checked for plausibility."""


@dataclass(frozen=True)
class Candidate:
    """A file that a format is asked to recognize, with the listing of the files beside it."""

    store: ShardStore
    name: str
    entries: Mapping[str, Entry]
    config: SourceConfig

    @property
    def size(self) -> int:
        return self.entries[self.name].size

    @property
    def where(self) -> str:
        return self.store.location(self.name)

    @functools.cached_property
    def head(self) -> bytes:
        """The file's first 1,024 bytes, or all of a shorter file."""
        return bytes(self.store.read(self.name, 0, min(self.size, 1024)))

    def beside(self, suffix: str) -> str | None:
        """The file that has this suffix in place of the candidate's own, if it is there."""
        return name if (name := sidecar(self.name, suffix)) in self.entries else None


@dataclass(frozen=True)
class Mask:
    """A file with a 1 for each token of a shard that is scored as a label, and a 0 for each that is not."""

    name: str
    offset: int
    width: int
    sample: str
    """A hash of its first, middle and last entries."""


@dataclass(frozen=True)
class Redaction:
    """The record that `data redact` leaves beside a shard: the blanked spans, and checksums from before and after."""

    spans: str
    sample: str
    checksum: str
    """The SHA-256 of its tokens, without the file's header."""
    original_sample: str
    original_checksum: str
    original_sha256: str
    version: Literal[1] = 1


@dataclass(frozen=True)
class Shard:
    name: str
    """The token file, relative to its source's root."""
    size: int
    offset: int
    """Bytes before the first token."""
    tokens: int
    documents: int | None
    """The number of documents, or None without an index."""
    sequences: int | None
    """The number of Megatron sequences. A document may consist of several."""
    sample: str
    """A hash of the first, middle and last tokens."""
    sha256: str | None
    """The SHA-256 of the token file, if the manifest has it or the source is small."""
    stamp: str
    """Changes when the file or its index is written again."""
    mask: Mask | None = None
    redaction: Redaction | None = None

    @property
    def original(self) -> tuple[str, str | None]:
        """The shard's `sample` and `sha256` before any redaction, by which a run identifies it."""
        was = self.redaction
        return (was.original_sample, was.original_sha256) if was else (self.sample, self.sha256)


class Index(ABC):
    """The document boundaries of one shard, in tokens from its start."""

    def __init__(self, store: ShardStore, name: str, shard: Shard, dtype: str, columns: Columns) -> None:
        self.store, self.name, self.shard, self.columns = store, name, shard, columns
        self.width = np.dtype(dtype).itemsize

    @abstractmethod
    def starts_between(self, first: int, stop: int) -> list[int]:
        """Where documents start in [first, stop). The shard's own start may be left out."""

    @abstractmethod
    def ends(self) -> Iterator[NDArray[np.int64]]:
        """The end of every document, in chunks, checking the whole index."""


@dataclass(frozen=True)
class Format:
    name: str
    suffix: str
    """The suffix of the format's token files. A source's folder is searched for every registered suffix."""
    probe: Callable[[Candidate], Layout | None]
    """Describes a file, or returns None if it has another format. Raises InputError for a damaged one."""
    sidecars: tuple[str, ...] = ()
    """The suffixes of the files that go with a token file."""
    index: type[Index] | None = None
    """The class that reads document boundaries, from the first sidecar or else from the token file."""
    check: Callable[[Sequence[Candidate]], None] | None = None
    """An optional check of all of a source's files, which runs before any is probed."""
    descriptions: tuple[str, ...] = ()
    """The names of files that describe a whole folder."""

    def index_of(self, name: str) -> str:
        return sidecar(name, self.sidecars[0]) if self.sidecars else name


def sample_spans(store: ShardStore, name: str, layout: Layout) -> dict[int, NDArray[Any]]:
    """The first, middle and last values of a file, by their offsets."""
    count, width = min(SAMPLE_TOKENS, layout.tokens), np.dtype(layout.dtype).itemsize
    return {
        first: np.frombuffer(store.read(name, layout.offset + first * width, count * width), layout.dtype)
        for first in sorted({0, (layout.tokens - count) // 2, layout.tokens - count})
    }


def sample_hash(spans: Mapping[int, NDArray[Any]]) -> str:
    return hashlib.sha256(b"".join(span.tobytes() for span in spans.values())).hexdigest()[:16]


def sidecar(name: str, suffix: str) -> str:
    return posixpath.splitext(name)[0] + suffix


def damaged(store: ShardStore, name: str, problem: str) -> NoReturn:
    raise InputError(f"{store.location(name)} is damaged: {problem}.")


def check_size(store: ShardStore, name: str, actual: int, expected: int, authority: str) -> None:
    if actual != expected:
        raise InputError(
            f"{store.location(name)} has {actual:,} bytes, but {authority} says {expected:,}. "
            "Was the file cut short, is its width another, or do the two belong to different shards?"
        )
