"""Writes a corpus again without the text of some documents. Every other token keeps its place."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from longstride.data.base import durable
from longstride.data.base.errors import FaultError, InputError
from longstride.data.base.files import Files
from longstride.data.base.schema import is_url
from longstride.data.base.storage import Folder
from longstride.data.config import SourceConfig
from longstride.data.corpus.opening import open_source
from longstride.data.corpus.provenance import DROPPED_FOLDER, HIDDEN, PROVENANCE_SUFFIX, SPLITS, hidden_name, open_table
from longstride.data.corpus.source import Source
from longstride.data.corpus.spans import Spans, from_text, joined, to_text, without
from longstride.data.corpus.takedown import entries_in, find_documents, read_list
from longstride.data.corpus.tokenizer import TOKENIZER_FILE
from longstride.data.formats.listing import MANIFEST_FILE
from longstride.data.formats.registry import formats
from longstride.data.formats.shard import REDACTED_SUFFIX, Layout, Redaction, Shard, sample_hash, sample_spans, sidecar
from longstride.data.prepare.job import read_json
from longstride.data.prepare.report import report_text
from longstride.data.prepare.tables import Row, TableWriter, read_groups
from longstride.data.prepare.tally import LISTED
from longstride.data.sampling.identity import SourceIdentity

_CHUNK_TOKENS = 1 << 22


def redact(corpus: SourceConfig, documents: str, out: Path) -> dict[str, Any]:
    """`corpus.path` is a folder that `data prepare` wrote, or any source. `out` appears whole or not at all."""
    if is_url(corpus.path):
        raise InputError(f"{corpus.path} is not on a file system. Copy it to one, redact that, and upload the result.")
    splits = [path for split in SPLITS if (path := Path(corpus.path, split)).is_dir()]
    is_prepared = Path(corpus.path, "report.json").exists() and bool(splits)
    configs = [corpus.model_copy(update={"path": str(path)}) for path in splits] if is_prepared else [corpus]
    sources = [open_source(Path(config.path).name, config) for config in configs]
    root = Path(corpus.path if is_prepared else sources[0].root)
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise InputError(f"{out} is not empty. Give --out a new folder.")
    if out.resolve().is_relative_to(Path(corpus.path).resolve()):
        raise InputError(f"{out} lies within the corpus, and would be read as a part of it. Choose another --out.")
    found = find_documents(sources, entries := entries_in(read_list(documents), documents), documents)
    if len(found.unmatched) == len(entries):
        raise InputError(f"No entry of {documents} names a document of {corpus.path}, so nothing was written.")
    try:
        durable.make_folder(out.parent)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
            copy = _Copy(root, Path(scratch, "corpus"), found.hashes)
            for source, spans, config in zip(sources, found.spans, configs, strict=True):
                copy.add_source(source, spans, config)
            if is_prepared:
                copy.add_report()
            for folder, _, _ in os.walk(copy.out):
                durable.sync(Path(folder))
            durable.rename(copy.out, out)
    except OSError as error:
        raise FaultError(f"{out} cannot be written: {error}") from error
    return {
        "path": str(out),
        "documents": sum(map(len, found.spans)),
        "tokens": sum(int(np.diff(spans).sum()) for spans in found.spans),
        "shards": {how: copy.shards[how] for how in ("rewritten", "linked", "copied")},
        "unmatched": {"count": len(found.unmatched), "first": found.unmatched[:LISTED]},
    }


class _Copy:
    """The new corpus. It gets only files of known kinds, since any other file might hold the removed text."""

    def __init__(self, root: Path, out: Path, hashes: set[str]) -> None:
        self.root, self.out, self.shards, self._hashes = root, out, Counter[str](), hashes

    def add_source(self, source: Source, spans: Spans, config: SourceConfig) -> None:
        home, kind, rewritten = Path(source.root), formats()[source.format], {}
        for shard, first in zip(source.shards, source.starts, strict=False):
            earlier = from_text(shard.redaction.spans) if shard.redaction else joined([])
            if len(new := without(_within(spans, first, shard.tokens), earlier)):
                rewritten[home / shard.name] = self._blank(source, shard, joined([earlier, new]))
            self.shards["rewritten" if len(new) else self._link(home / shard.name)] += 1
            beside = [shard.name + REDACTED_SUFFIX, *(sidecar(shard.name, suffix) for suffix in kind.sidecars)]
            for name in (*beside, *([shard.mask.name] if shard.mask else ())):
                self._link(home / name)
            self._add_table(home / sidecar(shard.name, PROVENANCE_SUFFIX))
        taken = {home / shard.name for shard in source.shards}
        for folder in {path.parent for path in taken}:
            if (manifest := _json_or_none(folder / MANIFEST_FILE)) and manifest.get("format") == "longstride-corpus":
                records = (record for record in manifest["shards"] if folder / record["name"] in taken)
                shards = [r | {"sha256": rewritten.get(folder / r["name"], r["sha256"])} for r in records]
                durable.write_json(self._to(folder / MANIFEST_FILE), manifest | {"shards": shards})
            for name in (TOKENIZER_FILE, *kind.descriptions):
                self._link(folder / name)
        _check_same(source, config.model_copy(update={"path": str(self._to(Path(config.path)))}))

    def add_report(self) -> None:
        for path in (self.root / DROPPED_FOLDER).glob("*.parquet"):
            self._add_table(path)
        report = read_json(self.root / "report.json")
        report["samples"] = {outcome: list(map(self._hidden, rows)) for outcome, rows in report["samples"].items()}
        durable.write_json(self.out / "report.json", report)
        durable.write_bytes(self.out / "report.txt", report_text(report).encode())

    def _blank(self, source: Source, shard: Shard, spans: Spans) -> str:
        """Rewrites a shard with filler in the spans, and returns its SHA-256. Separators stay, so boundaries do too."""
        path, dtype, record = Path(source.location(shard)), np.dtype(source.dtype), source.tokenizer
        own = (source.bos_id, source.eos_id, getattr(source.separator, "id", None), getattr(record, "eos_id", None))
        kept = [each for each in own if each is not None]
        filler = np.array([each for each in range(2, 8) if each not in kept][:2], dtype)
        old_file, old_tokens, new_file, new_tokens = (hashlib.sha256() for _ in range(4))
        with path.open("rb") as old, self._to(path).open("wb") as new:

            def pass_on(before: bytes, after: bytes) -> None:
                old_file.update(before)
                new_file.update(after)
                new.write(after)

            pass_on(header := old.read(shard.offset), header)
            for first in range(0, shard.tokens, _CHUNK_TOKENS):
                content = old.read(min(_CHUNK_TOKENS, shard.tokens - first) * dtype.itemsize)
                ids = np.frombuffer(content, dtype).copy()
                for start, stop in _within(spans, first, len(ids)):
                    text = ids[start:stop]
                    np.copyto(text, np.resize(filler, len(text)), where=~np.isin(text, kept))
                old_tokens.update(content)
                new_tokens.update(ids.data)
                pass_on(content, ids.tobytes())
            pass_on(rest := old.read(), rest)
        durable.sync(self._to(path))
        before = shard.redaction
        if shard.sha256 not in (None, old_file.hexdigest()) or (before and before.checksum != old_tokens.hexdigest()):
            raise InputError(f"{path} does not match its checksum. Put an intact copy of it back first.")
        layout = Layout(source.dtype, shard.tokens, shard.offset)
        sample = sample_hash(sample_spans(Files().store(str(self._to(path).parent), {}), path.name, layout))
        now = {"spans": to_text(spans), "sample": sample, "checksum": new_tokens.hexdigest()}
        original = before or Redaction("", "", "", shard.sample, old_tokens.hexdigest(), old_file.hexdigest())
        durable.write_json(Path(f"{self._to(path)}{REDACTED_SUFFIX}"), asdict(original) | now)
        return new_file.hexdigest()

    def _add_table(self, path: Path) -> None:
        with open_table(Folder(str(path.parent)), path.name) as table:
            if table is None:
                return
            batches, schema = table.iter_batches(columns=["sha256"]), table.schema_arrow
            is_untouched = all(self._hashes.isdisjoint(batch[0].to_pylist()) for batch in batches)
        if is_untouched:
            self._link(path)
            return
        with TableWriter(self._to(path), schema) as writer:
            for group in read_groups(path):
                if not self._hashes.isdisjoint(group["sha256"].to_pylist()):
                    group = pa.Table.from_pylist(list(map(self._hidden, group.to_pylist())), schema)
                writer.add_table(group)

    def _hidden(self, row: Row) -> Row:
        """Hides a listed row's text, id, URL and `detail`. A URL may name a person, and `detail` may quote the text."""
        if row["sha256"] not in self._hashes:
            return row
        names = {key: row[key] for key in ("id", "url") if row.get(key)}
        names |= {key: hidden_name(name) for key, name in names.items() if not name.startswith(HIDDEN)}
        return row | names | dict.fromkeys(row.keys() & {"text", "detail"})

    def _link(self, path: Path) -> str:
        """Hard-links a file into the new corpus, or copies it where a link is not possible."""
        if not path.exists() or self._to(path).exists():
            return "not needed"
        try:
            os.link(path.resolve(), self._to(path))
            return "linked"
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EPERM, errno.EOPNOTSUPP):
                raise
        durable.sync(Path(shutil.copy2(path, self._to(path))))
        return "copied"

    def _to(self, path: Path) -> Path:
        target = self.out / path.relative_to(self.root)
        target.parent.mkdir(parents=True, exist_ok=True)
        return target


def _within(spans: Spans, first: int, count: int) -> Spans:
    """Clips the spans to `count` tokens from `first`, and makes them relative to `first`."""
    return np.clip(spans[(spans[:, 0] < first + count) & (spans[:, 1] > first)] - first, 0, count)


def _json_or_none(path: Path) -> dict[str, Any] | None:
    return values if path.exists() and isinstance(values := read_json(path), dict) else None


def _check_same(source: Source, config: SourceConfig) -> None:
    before, after = SourceIdentity.of(source), SourceIdentity.of(open_source(source.name, config))
    if before != after:
        change = before.change_to(after) or "its separators would be read in another way"
        raise InputError(f"A run would not take the redacted {source.root} for the same source: {change}.")
