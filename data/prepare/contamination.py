"""Decontamination: finds documents that share an n-gram with a benchmark.

datatrove's indexer takes its items from lighteval rather than from files, and loses those shorter than n words.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.data.prepare.config import ContaminationConfig, InputConfig
from longstride.data.prepare.fields import lookup
from longstride.data.prepare.inputs import InputFile, format_of, list_inputs
from longstride.data.prepare.readers import read_records
from longstride.data.prepare.records import Bad
from longstride.data.prepare.words import Hashes, hash_ngrams, hash_words, lengthen, split_words, unspaced_share

log = logging.getLogger(__name__)

SHORTEST_ITEM = 8
"""Fewer words than this turn up in other texts by chance. In Chinese that is twice as many characters."""


@dataclass(frozen=True)
class BenchmarkIndex:
    names: NDArray[np.str_]
    lengths: NDArray[np.int64]
    """The lengths, in words, of the n-grams in the index."""
    hashes: Hashes
    owners: NDArray[np.int32]
    """For each of the sorted hashes, the place in `names` of its benchmark."""
    content: NDArray[np.str_]
    """A SHA-256 of what the benchmarks hold."""

    def find(self, text: str) -> tuple[str, str] | None:
        """The name of a benchmark with which the text shares words, and those words."""
        words = split_words(text)
        ngrams = singles = hash_words(words)
        for length in range(2, min(self.lengths[-1], len(words)) + 1):
            ngrams = lengthen(ngrams, singles)
            if length in self.lengths:
                places = np.searchsorted(self.hashes, ngrams) % len(self.hashes)
                for start in np.flatnonzero(self.hashes[places] == ngrams)[:1]:
                    return str(self.names[self.owners[places[start]]]), " ".join(words[start : start + length])
        return None

    def save(self, path: Path) -> None:
        np.savez(path, **vars(self))
        durable.sync(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            return cls(**arrays)


def index_benchmarks(config: ContaminationConfig, reading: InputConfig) -> BenchmarkIndex:
    reading = InputConfig(storage_options=reading.storage_options, separator=None)
    # Listed as text so that a file of any name is taken: the lines of a CSV file are items too.
    files = list_inputs(config.benchmarks, reading.model_copy(update={"format": "text"})).files
    lengths: set[int] = set()
    found, plain = [], []
    for file in files:
        kind = format_of(file.name)
        ngrams, every = _benchmark_ngrams(
            file._replace(format="text" if kind in (None, "csv", "tsv") else kind), config, reading
        )
        lengths.update(ngrams)
        found.append(np.concatenate([hashes for group in ngrams.values() for hashes in group]))
        plain += every
    hashes, first = np.unique(np.concatenate(found), return_index=True)
    owners = np.repeat(np.arange(len(files), dtype=np.int32), [len(part) for part in found])[first]
    content = np.array(hashlib.sha256(np.unique(np.concatenate(plain)).tobytes()).hexdigest())
    return BenchmarkIndex(np.array([file.name for file in files]), np.array(sorted(lengths)), hashes, owners, content)


def _benchmark_ngrams(
    file: InputFile, config: ContaminationConfig, reading: InputConfig
) -> tuple[dict[int, list[Hashes]], list[Hashes]]:
    """Returns the n-grams to search for, by length, and all those of `config.ngram` words, which identify the file."""
    shortest = min(SHORTEST_ITEM, config.ngram)
    ngrams, plain = defaultdict(list), []
    too_short = 0
    for strings in _items(file, config, reading):
        is_used = False
        # Each field alone and all of them in a row, as a page that quotes question and answer has them.
        for words in map(split_words, dict.fromkeys([*strings, " ".join(strings)])):
            if len(words) < shortest:
                continue
            hashes, unspaced = hash_words(words), unspaced_share(words)
            plain.append(hash_ngrams(hashes, config.ngram))
            length = round(config.ngram * (1 + unspaced / 2))
            if len(words) >= min(SHORTEST_ITEM * (1 + unspaced), length):
                is_used = True
                ngrams[min(len(words), length)].append(hash_ngrams(hashes, length))
        too_short += not is_used
    if not ngrams:
        where = f" in the fields {config.fields}" if config.fields else ""
        raise InputError(f"{file.name}: this benchmark has no item of {shortest} words or more{where}.")
    if too_short:
        log.warning("%s: %d items have fewer than %d words, and are not looked for.", file.name, too_short, shortest)
    return ngrams, plain


def _items(file: InputFile, config: ContaminationConfig, reading: InputConfig) -> Iterator[list[str]]:
    for line, record in read_records(file, reading):
        if isinstance(record, Bad):
            raise InputError(f"benchmark {file.name}, line {line}: {record.detail}.")
        if file.format in ("text", "html"):
            yield from ([text] for text in record["text"].split("\n") if text.strip())
        else:
            yield _strings([lookup(record, name) for name in config.fields] or record)


def _strings(record: Any) -> list[str]:
    strings, pending = [], [record]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            strings.append(value)
        elif isinstance(value, dict | list):
            pending += reversed(value.values() if isinstance(value, dict) else value)
    return strings
