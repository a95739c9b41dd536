"""Reads and writes a corpus's manifest.json, which is written last and records the tokenizer, sizes and checksums."""

import hashlib
import json
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import TypeAdapter, ValidationError

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.data.corpus.chat import Chat
from longstride.data.corpus.tokenizer import BYTES, TOKENIZER_FILE, Tokenizer, TokenizerRecord, load_tokenizer
from longstride.data.formats import masks
from longstride.data.formats.listing import MANIFEST_FILE, UNFINISHED_FILE
from longstride.data.formats.megatron import HEADER, TYPE_CODES, ShardWriter, dtype_for
from longstride.data.formats.shard import Redaction

_FORMAT, _VERSION = "longstride-corpus", 1
_CHUNK_TOKENS = 1 << 22


@dataclass(frozen=True)
class ShardRecord:
    name: str
    """The name of the `.bin` file, which lies beside the manifest."""
    dtype: str
    tokens: int
    documents: int
    sha256: str
    index_sha256: str
    eos_id: int | None
    """The id that ends every document and occurs nowhere else, if there is one. Readers then need no index."""
    mask_sha256: str | None = None
    """The SHA-256 of the loss mask. The manifest has this key only for a shard with a mask."""


@dataclass(frozen=True)
class Manifest:
    tokenizer: TokenizerRecord | None
    shards: tuple[ShardRecord, ...]
    details: dict[str, Any] = field(default_factory=dict)
    """How the corpus was made."""

    @property
    def row_length(self) -> int:
        """The row length of best-fit packing, or 0 if the corpus is not packed."""
        match self.details:
            case {"settings": {"shards": {"row_length": int(length)}}} if length > 0:
                return length
        return 0

    @property
    def chat(self) -> Chat | None:
        """The template that its conversations were written with."""
        match self.details:
            case {"chat": {"template": str(template), "tokens": dict(tokens), "end_of_turn": int() | None as end}}:
                return Chat(template, {str(role): str(token) for role, token in tokens.items()}, end)
        return None


_MANIFEST = TypeAdapter(Manifest)


def mark_unfinished(folder: Path) -> None:
    """Marks the folder so that nothing reads it as a corpus until its manifest is written."""
    folder.mkdir(parents=True, exist_ok=True)
    durable.write_bytes(folder / UNFINISHED_FILE, b"This corpus is still being written, or its writer was stopped.\n")


def describe_shard(prefix: str | Path, eos_id: int | None) -> ShardRecord:
    """Read back a shard that `ShardWriter` wrote."""
    tokens_file, index_file = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    with index_file.open("rb") as index:
        _, _, code, documents, _ = HEADER.unpack(index.read(HEADER.size))
        ends = np.cumsum(np.fromfile(index, "<i4", documents), dtype=np.int64)
        index.seek(0)
        index_sha256 = hashlib.file_digest(index, "sha256").hexdigest()
    dtype, digest, tokens = np.dtype(TYPE_CODES[code]), hashlib.sha256(), 0
    with tokens_file.open("rb") as file:
        while chunk := file.read(_CHUNK_TOKENS * dtype.itemsize):
            digest.update(chunk)
            ids = np.frombuffer(chunk, dtype)
            first, last = np.searchsorted(ends, [tokens, tokens + len(ids)], side="right")
            if eos_id is not None and not np.array_equal(np.flatnonzero(ids == eos_id) + tokens + 1, ends[first:last]):
                eos_id = None
            tokens += len(ids)
    checksums = digest.hexdigest(), index_sha256
    mask_sha256 = None
    if (mask_file := Path(f"{tokens_file}{masks.SUFFIX}")).exists():
        with mask_file.open("rb") as mask:
            mask_sha256 = hashlib.file_digest(mask, "sha256").hexdigest()
    return ShardRecord(tokens_file.name, dtype.name, tokens, documents, *checksums, eos_id, mask_sha256)


def write_manifest(
    folder: Path,
    tokenizer: Tokenizer | None,
    shards: Iterable[ShardRecord] | None = None,
    details: Mapping[str, Any] | None = None,
) -> Manifest:
    """Finish a corpus. Without `shards`, each one in the folder is read back here."""
    if shards is None:
        eos_id = tokenizer.eos_id if tokenizer else None
        shards = [describe_shard(index.with_suffix(""), eos_id) for index in folder.glob("*.idx")]
    record = tokenizer.record if tokenizer else None
    if tokenizer and tokenizer.file_content is not None:
        durable.write_bytes(folder / TOKENIZER_FILE, tokenizer.file_content)
        record = replace(tokenizer.record, location=TOKENIZER_FILE)
    manifest = Manifest(record, tuple(sorted(shards, key=lambda shard: shard.name)), dict(details or {}))
    content: dict[str, Any] = {"format": _FORMAT, "version": _VERSION, **_MANIFEST.dump_python(manifest, mode="json")}
    for shard in content["shards"]:
        if shard["mask_sha256"] is None:
            del shard["mask_sha256"]
    durable.write_json(folder / MANIFEST_FILE, content)
    (folder / UNFINISHED_FILE).unlink(missing_ok=True)
    durable.sync(folder)
    return manifest


def parse_manifest(content: bytes, folder: str) -> Manifest | None:
    """Parses a manifest.json. Returns None if it is another tool's file of the same name."""
    where = f"{folder}/{MANIFEST_FILE}"
    try:
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is damaged: {error}") from error
    if not isinstance(values, dict) or values.get("format") != _FORMAT:
        return None
    if values.get("version") != _VERSION:
        raise InputError(
            f"{where} has version {values.get('version')!r}, and this Longstride reads {_VERSION}. Upgrade."
        )
    try:
        manifest = _MANIFEST.validate_python(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{where} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from error
    if manifest.tokenizer and manifest.tokenizer.location != BYTES:
        return replace(manifest, tokenizer=replace(manifest.tokenizer, location=f"{folder}/{TOKENIZER_FILE}"))
    return manifest


def parse_redaction(content: bytes, where: str) -> Redaction:
    try:
        return TypeAdapter(Redaction).validate_json(content)
    except ValidationError as error:
        raise InputError(f"{where} is damaged, or from a later Longstride: {error.errors()[0]['msg']}") from error


def shard_records(manifests: dict[str, Manifest]) -> dict[str, ShardRecord]:
    """Returns the shard records of several folders' manifests, by relative path."""
    return {posixpath.join(folder, s.name): s for folder, manifest in manifests.items() for s in manifest.shards}


def write_corpus(
    folder: str | Path,
    documents: Iterable[ArrayLike],
    *,
    tokenizer: Tokenizer | str | None = None,
    dtype: str | None = None,
    shard_tokens: int = 2**30,
) -> Path:
    """Writes a finished corpus into a new folder. Each document is a text, or token ids with their separator."""
    folder = Path(folder)
    if any(folder.glob("*.bin")):
        raise InputError(f"{folder} already holds shards. Write a corpus into a folder of its own.")
    loaded = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
    dtype = dtype or (dtype_for(loaded.vocab_size) if loaded else "int32")
    mark_unfinished(folder)
    remaining = (_encoded(document, loaded) if isinstance(document, str) else document for document in documents)
    for number, first in enumerate(remaining):
        with ShardWriter(folder / f"{number:05d}", dtype) as writer:
            writer.add(first)
            while writer.tokens < shard_tokens and (document := next(remaining, None)) is not None:
                writer.add(document)
    write_manifest(folder, loaded)
    return folder


def _encoded(text: str, tokenizer: Tokenizer | None) -> ArrayLike:
    if tokenizer is None or tokenizer.eos_id is None:
        raise InputError("Writing texts needs a tokenizer that has an end-of-text token.")
    return np.concatenate([tokenizer.encode(text), [tokenizer.eos_id]])
