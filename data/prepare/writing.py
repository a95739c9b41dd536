"""The last stage: writes a part's shard for each split, with its provenance, and the list of dropped documents."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longstride.data.base import durable
from longstride.data.corpus.manifest import describe_shard
from longstride.data.corpus.provenance import DROPPED_FOLDER, PROVENANCE_SUFFIX, SPLITS
from longstride.data.formats import masks
from longstride.data.formats.megatron import ShardWriter, dtype_for
from longstride.data.prepare.best_fit import best_fit
from longstride.data.prepare.deciding import OUTCOMES, SCREENED_OUT, has_decisions
from longstride.data.prepare.encoding import encoder_of
from longstride.data.prepare.job import Job
from longstride.data.prepare.tables import DROPPED, PROVENANCE, TableWriter, read_groups
from longstride.data.prepare.tally import Tally

Bodies = list[NDArray[Any]]
_POOL_TOKENS = 1 << 24
"""Best-fit packing works on this many tokens at a time."""


def write_part(job: Job, part: int) -> None:
    decisions = np.load(job.decisions(part)) if has_decisions(job) else None
    tally, done = Tally(), 0
    with ExitStack() as files:
        outputs = _Outputs(job, f"{part:05d}", files, tally)
        for group in read_groups(job.screened_table(part)):
            decided = None if decisions is None else decisions[done : done + len(group)]
            outcomes, documents = _with_decisions(group, decided, job.processing_version)
            tokens = np.zeros(len(group), np.int64)
            for split in SPLITS:
                if (here := outcomes == split).any():
                    tokens[here] = outputs.keep(split, documents.filter(here))
            if (dropped := ~np.isin(outcomes, SPLITS)).any():
                outputs.drop(documents.filter(dropped))
            tally.add(documents, tokens)
            done += len(group)
        outputs.write_pool()
    shards = {
        split: asdict(describe_shard(shard.prefix, job.tokenizer.eos_id)) for split, shard in outputs.shards.items()
    }
    job.part_summary(part).parent.mkdir(exist_ok=True)
    durable.write_json(job.part_summary(part), {"shards": shards, "tally": tally.to_json()})


def _with_decisions(group: Any, decided: NDArray[Any] | None, version: str) -> tuple[NDArray[np.str_], Any]:
    """Each document's outcome, a split or a reason for dropping it, and the table with that as its `reason`."""
    outcomes = np.array([reason or "train" for reason in group["reason"].to_pylist()])
    clusters = pa.nulls(len(group), pa.string())
    if decided is not None:
        clusters = pa.array([f"{name:016x}" for name in decided["cluster"].tolist()], mask=outcomes != "train")
        outcomes = np.where(decided["outcome"] == SCREENED_OUT, outcomes, np.array(OUTCOMES)[decided["outcome"]])
    group = group.drop_columns("reason").append_column("reason", pa.array(outcomes.tolist()))
    return outcomes, group.append_column("cluster", clusters).append_column(
        "processing_version", pa.repeat(version, len(group))
    )


class _Outputs:
    """A part's files. Each is made when its first document comes, so none is empty."""

    def __init__(self, job: Job, name: str, files: ExitStack, tally: Tally) -> None:
        self._job, self._name, self._files, self._tally = job, name, files, tally
        self._masks: dict[str, IO[bytes]] = {}
        self._tables: dict[Path, TableWriter] = {}
        self._pool: list[tuple[Any, Bodies]] = []
        self._pooled = 0
        self.shards: dict[str, ShardWriter] = {}

    def keep(self, split: str, documents: Any) -> NDArray[np.int64]:
        """Tokenizes and writes documents, and returns their lengths in tokens."""
        given = documents["ids"].to_pylist() if "ids" in documents.column_names else [None] * len(documents)
        texts = [text for text, ids in zip(documents["text"].to_pylist(), given, strict=True) if not ids]
        encoded = iter(encoder_of(self._job.tokenizer).encode(texts, self._tally.tokenizer_loss))
        bodies = [np.frombuffer(ids, "<i4") if ids else next(encoded) for ids in given]
        lengths = np.array([len(body) for body in bodies], np.int64)
        if split == "train" and self._job.config.shards.row_length:
            self._pool.append((documents.drop_columns("text"), bodies))
            self._pooled += int(lengths.sum())
            if self._pooled >= _POOL_TOKENS:
                self.write_pool()
        else:
            self._write(split, documents, bodies, np.zeros_like(lengths))
        return lengths

    def write_pool(self) -> None:
        """Packs and writes the pooled documents. Padding is EOS, and the index counts it in the document before it."""
        if self._pool and (row_length := self._job.config.shards.row_length):
            documents = pa.concat_tables(table for table, _ in self._pool)
            bodies = [body for _, group in self._pool for body in group]
            order, padding = best_fit(np.array([len(body) for body in bodies], np.int64), row_length)
            self._write("train", documents.take(order), [bodies[number] for number in order], padding)
            self._tally.padding += int(padding.sum())
            self._pool, self._pooled = [], 0

    def _write(self, split: str, documents: Any, bodies: Bodies, padding: NDArray[np.int64]) -> None:
        prefix = self._job.out / split / self._name
        if split not in self.shards:
            dtype = dtype_for(self._job.tokenizer.vocab_size or 0)
            self.shards[split] = self._files.enter_context(ShardWriter(prefix, dtype))
        for number in np.flatnonzero(padding):
            bodies[number] = np.append(bodies[number], np.full(padding[number], self._job.tokenizer.eos_id))
        lengths = np.array([len(body) for body in bodies], np.int64)
        given = documents["mask"].to_pylist() if "mask" in documents.column_names else [None] * len(bodies)
        self._add_masks(split, given, lengths.tolist())
        offsets = self.shards[split].tokens + np.cumsum(lengths) - lengths
        self.shards[split].add_many(np.concatenate(bodies), lengths)
        documents = documents.append_column("offset", pa.array(offsets))
        documents = documents.append_column("tokens", pa.array(lengths - padding))
        self._table(prefix.with_suffix(PROVENANCE_SUFFIX), PROVENANCE).add_table(documents)

    def drop(self, documents: Any) -> None:
        self._table(self._job.out / DROPPED_FOLDER / f"{self._name}.parquet", DROPPED).add_table(documents)

    def _add_masks(self, split: str, given: list[bytes | None], lengths: list[int]) -> None:
        """Writes loss masks. The file begins at the first masked document, with ones for all tokens before it."""
        if split not in self._masks and any(given):
            shard = self.shards[split]
            self._files.callback(durable.sync, path := Path(f"{shard.prefix}.bin{masks.SUFFIX}"))
            self._masks[split] = self._files.enter_context(path.open("wb"))
            self._masks[split].writelines(
                b"\1" * min(shard.tokens - at, 1 << 20) for at in range(0, shard.tokens, 1 << 20)
            )
        if split in self._masks:
            self._masks[split].writelines(
                mask.ljust(length, b"\0") if mask else b"\1" * length
                for mask, length in zip(given, lengths, strict=True)
            )

    def _table(self, path: Path, schema: Any) -> TableWriter:
        if path not in self._tables:
            self._tables[path] = self._files.enter_context(TableWriter(path, schema))
        return self._tables[path]
