"""Reads windows of tokens, with their document boundaries, from sources that are already open."""

import contextlib
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstride.data.base.errors import FaultError, InputError
from longstride.data.base.files import Files
from longstride.data.base.schema import is_url
from longstride.data.config import DataConfig
from longstride.data.corpus import sample
from longstride.data.corpus.changes import ChangeDetector
from longstride.data.corpus.ids import check_ids, in_vocabulary
from longstride.data.corpus.source import Source
from longstride.data.formats.columns import Columns
from longstride.data.formats.registry import formats
from longstride.data.formats.shard import Index
from longstride.data.packing import Windows

Place = tuple[str, int]
"""A source's name, and a token's number in that source."""
_CHUNK_TOKENS = 2**22


class SourceReader:
    """Opens a shard only when it is read. Safe to use from several threads."""

    def __init__(self, source: Source, files: Files, columns: Columns | None = None) -> None:
        self.source = source
        root = str(sample.corpus_folder(source.builtin)) if source.builtin else source.root
        self.store = files.store(root, source.storage_options)
        self.dtype = np.dtype(source.dtype)
        self._columns = columns or Columns()
        self._indexes: dict[int, Index] = {}
        self._scans = source.boundaries == "separator" or source.indexed_by_separator
        self.changes = ChangeDetector(source, self.store)

    def pieces(self, start: int, count: int) -> list[tuple[int, int, int]]:
        """Splits a range of tokens at the ends of shards. Returns each piece's shard number, offset and length."""
        starts, stop, pieces = self.source.starts, start + count, []
        if start < 0 or stop > starts[-1]:
            raise IndexError(f"source {self.source.name} has no tokens {start:,} to {stop:,}")
        number = bisect_right(starts, start) - 1
        while start < stop:
            end = min(stop, starts[number + 1])
            pieces.append((number, start - starts[number], end - start))
            number, start = number + 1, end
        return pieces

    def read_shard(self, number: int, offset: int, count: int) -> NDArray[Any]:
        shard, width = self.source.shards[number], self.dtype.itemsize
        return np.frombuffer(self.store.read(shard.name, shard.offset + offset * width, count * width), self.dtype)

    def read_mask(self, number: int, offset: int, count: int) -> NDArray[np.bool_]:
        if (mask := self.source.shards[number].mask) is None:
            return np.ones(count, np.bool_)
        content = self.store.read(mask.name, mask.offset + offset * mask.width, count * mask.width)
        if (values := np.frombuffer(content, f"u{mask.width}")).max() > 1:
            place = offset + int(np.argmax(values > 1))
            raise InputError(f"{self.store.location(mask.name)} is damaged: entry {place:,} is neither 0 nor 1.")
        return values.astype(np.bool_)

    def read(self, start: int, count: int) -> NDArray[Any]:
        tokens = np.empty(count, self.dtype)
        self.fill(start, tokens, None)
        return tokens

    def index(self, number: int) -> Index:
        if number not in self._indexes:
            shard, kind = self.source.shards[number], formats()[self.source.format]
            assert kind.index, f"the {kind.name} format counts documents, so it needs an Index"
            name = kind.index_of(shard.name)
            self._indexes[number] = kind.index(self.store, name, shard, self.source.dtype, self._columns)
        return self._indexes[number]

    def fill(self, start: int, tokens: NDArray[Any], starts: NDArray[np.bool_] | None) -> None:
        """Read a window into `tokens`, and mark in `starts`, which is all False, where documents start inside it."""
        done = 0
        for number, offset, length in self.pieces(start, len(tokens)):
            tokens[done : done + length] = self.read_shard(number, offset, length)
            if starts is not None and self.source.boundaries and not self._scans:
                starts[done] = offset == 0
                for opening in self.index(number).starts_between(offset + 1, offset + length):
                    starts[done + opening - offset] = True
            done += length
        if starts is not None and self._scans and (separator := self.source.separator):
            np.equal(tokens[:-1] if separator.kind == "eos" else tokens[1:], separator.id, out=starts[1:])

    def document_ends(self) -> Iterator[tuple[int, NDArray[np.int64]]]:
        """Yields the end of every document, in chunks. Each chunk comes with the number of tokens scanned so far."""
        source, separator = self.source, self.source.separator
        if source.boundaries == "index":
            for number, first in enumerate(source.starts[:-1]):
                yield from ((first + int(ends[-1]), first + ends) for ends in self.index(number).ends())
        elif separator:
            for first in range(0, source.tokens, _CHUNK_TOKENS):
                ids = self.read(first, min(_CHUNK_TOKENS, source.tokens - first))
                ends = first + np.flatnonzero(ids == separator.id) + (separator.kind == "eos")
                yield first + len(ids), ends[(ends > 0) & (ends < source.tokens)]
            yield source.tokens, np.array([source.tokens])

    def files_of(self, number: int, boundaries: bool) -> list[str]:
        """The names of the files that `fill` reads for a shard."""
        name, indexed = self.source.shards[number].name, boundaries and self.source.boundaries and not self._scans
        return [name, formats()[self.source.format].index_of(name)] if indexed else [name]

    def check(self, start: int, count: int, vocab_size: int) -> None:
        for number, offset, length in self.pieces(start, count):
            location = self.source.location(self.source.shards[number])
            check_ids(self.read_shard(number, offset, length), vocab_size, location, offset)


class RowReader:
    """Reads a batch of windows from several sources, and checks every id."""

    def __init__(self, sources: Mapping[str, Source], config: DataConfig, vocab_size: int | None) -> None:
        mapped = config.read == "mmap" and config.cache.dir is None
        self.files = Files(mapped=mapped, max_open=config.max_open_files, patience=config.patience, known_readable=True)
        columns = Columns()
        self._readers = {name: SourceReader(source, self.files, columns) for name, source in sources.items()}
        self._vocab_size = vocab_size or 2**31
        self.dtype = _common_type([reader.dtype for reader in self._readers.values()])
        remote = any(is_url(source.root) for source in sources.values())
        self._mapped = mapped
        self._pool = ThreadPoolExecutor(config.connections, "longstride-read") if remote else None

    def read(self, places: Sequence[Place], length: int, *, boundaries: bool) -> Windows:
        tokens = np.empty((len(places), length), self.dtype)
        starts = np.zeros(tokens.shape, np.bool_) if boundaries else None

        def fill(row: int) -> None:
            name, start = places[row]
            self._readers[name].fill(start, tokens[row], None if starts is None else starts[row])

        with self._unchanged(places, length, lambda reader, number: reader.files_of(number, boundaries)):
            self._each(fill, range(len(places)))
        if not in_vocabulary(tokens, self._vocab_size):
            for name, start in places:
                self._readers[name].check(start, length, self._vocab_size)
            raise FaultError("A token outside the vocabulary was read, and was gone on reading again. Check the store.")
        if starts is not None:
            starts[:, 0] = False
        return Windows(tokens, starts)

    def with_scoring(
        self, windows: Windows, places: Sequence[Place], ruled: Collection[str], mask_loss: bool
    ) -> Windows:
        """Adds the loss mask to the windows, applying the loss rules of the sources named in `ruled`."""
        if not ruled:
            return windows
        scored = ~windows.starts if mask_loss and windows.starts is not None else np.ones(windows.tokens.shape, bool)

        def score(row: int) -> None:
            (name, start), tokens = places[row], windows.tokens[row]
            reader, eos = self._readers[name], self._readers[name].source.eos_id
            if name in ruled and (rule := reader.source.loss_rule):
                if rule.stop_id is not None:
                    scored[row, 1:] |= (tokens[1:] == rule.stop_id) & (tokens[:-1] != (-1 if eos is None else eos))
                if rule.masks:
                    scored[row] &= np.concatenate([reader.read_mask(*at) for at in reader.pieces(start, len(tokens))])

        def masks(reader: SourceReader, number: int) -> list[str]:
            return [mask.name] if (mask := reader.source.shards[number].mask) else []

        with self._unchanged(places, windows.tokens.shape[1], masks):
            self._each(score, range(len(places)))
        return windows._replace(scored=scored)

    def close(self) -> None:
        self.files.close()
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)

    @contextlib.contextmanager
    def _unchanged(
        self, places: Sequence[Place], length: int, names: Callable[[SourceReader, int], list[str]]
    ) -> Iterator[None]:
        """After the block, raises if any file that it read no longer matches the catalog."""
        shards = {
            (self._readers[name], at[0]) for name, start in places for at in self._readers[name].pieces(start, length)
        }
        files = [(r.changes, r.source.shards[number], name) for r, number in shards for name in names(r, number)]
        for detector, shard, name in files if self._mapped else ():
            if detector.has_seen_on_disk(name):  # Reading a mapped file past its new end would kill the process.
                detector.check(shard, name)
        try:
            yield
        except InputError:  # A file that seems damaged may have been changed, which is the better message.
            self._each(lambda file: ChangeDetector.check(*file), files)
            raise
        self._each(lambda file: ChangeDetector.check(*file), files)

    def _each(self, action: Callable[[Any], object], items: Iterable[Any]) -> None:
        list((self._pool.map if self._pool else map)(action, items))


def _common_type(dtypes: Sequence[np.dtype[Any]]) -> np.dtype[Any]:
    """The narrowest integer type that holds every valid id, and does not wrap an invalid id into a valid one."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    return np.dtype(np.int64 if any(dtype.itemsize == 8 for dtype in dtypes) else np.int32)
