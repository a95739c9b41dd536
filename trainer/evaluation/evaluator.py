"""Measures validation losses and task scores. It reads only the weights, so it cannot change a run's results."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longstride.data.base.errors import InputError
from longstride.data.batch import Batch
from longstride.data.corpus.catalog import Catalog
from longstride.data.corpus.reader import RowReader
from longstride.data.packing import Packing
from longstride.trainer.config import Config
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.distributed.kept_catalog import kept_catalog
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.engine.forward import token_losses
from longstride.trainer.evaluation.paired import Documents
from longstride.trainer.evaluation.results import Totals, build_record, differences, read_results, summary
from longstride.trainer.evaluation.sets import TrainedOn, byte_lengths, open_sets
from longstride.trainer.evaluation.split import Split
from longstride.trainer.evaluation.tasks import TEXTS_A_ROW, Example, as_batch, pack_texts, read_task, scores
from longstride.trainer.kernels.cross_entropy import losses_and_misses
from longstride.trainer.metrics.events import Record, or_else
from longstride.trainer.metrics.step_log import EVAL_FILE
from longstride.trainer.model.params import Params
from longstride.trainer.parallel.axes import batch_parts
from longstride.trainer.parallel.prefetch import local_rows, to_devices

log = logging.getLogger(__name__)

RowTotals = tuple[jax.Array, jax.Array, jax.Array]


class Evaluator:
    """Every rank makes an evaluator, and calls it at the same points. It writes no files."""

    def __init__(self, config: Config, mesh: Mesh, peers: Peers, catalog: Catalog | TrainedOn) -> None:
        self._config, self._mesh, self._peers = config, mesh, peers
        trained_on = TrainedOn.of(catalog) if isinstance(catalog, Catalog) else catalog
        sets = Catalog.from_json(
            peers.from_leader(
                "open validation sets", lambda: kept_catalog("validation", lambda: open_sets(config, trained_on))
            )
        )
        lengths = peers.from_leader("load the tokenizer", lambda: byte_lengths(sets, trained_on))
        tokenizer = sets.tokenizer or trained_on.tokenizer
        self._tokenizer = tokenizer and (tokenizer.identity or tokenizer.name)
        self._knows_bytes = lengths is not None
        self._byte_lengths = np.zeros(config.model.vocab_size, np.int32)
        self._byte_lengths[: len(lengths or ())] = (lengths or [])[: config.model.vocab_size]

        seq_len, packing = config.eval.seq_len or config.data.seq_len, Packing.of(config.data)
        self._sources = sets.sources
        self._splits = {name: Split(s, seq_len, packing, config.eval.max_tokens) for name, s in sets.sources.items()}
        self._batch_size = _batch_size(config, mesh)
        everywhere = NamedSharding(mesh, PartitionSpec())
        self._row_totals = jax.jit(partial(_row_totals, config.model, mesh), out_shardings=everywhere)
        self._text_totals = jax.jit(partial(_text_totals, config.model, mesh), out_shardings=everywhere)
        tasks = peers.from_leader("read the tasks", lambda: _read_tasks(config, sets, trained_on, seq_len))
        self._tasks = {name: [Example(*example) for example in examples] for name, examples in tasks.items()}
        self._seq_len = seq_len

    def run(self, params: Params, step: int, tokens: int) -> Record:
        """Evaluates during training, logs the result, and warns if it is not comparable with the previous one."""
        record = self.measure(params, step, tokens)

        def compare() -> list[str]:
            earlier = or_else(lambda: read_results(Path(self._config.run.dir) / EVAL_FILE), list[Record]())
            reasons = differences(earlier[-1], record) if earlier else []
            log.info(f"step {step:,}: validation {summary(record)}")
            for reason in reasons:
                log.warning(f"Not comparable with the run's earlier results: {reason}.")
            return reasons

        return record | {"not_comparable": self._peers.from_leader("compare evaluations", compare)}

    def measure(self, params: Params, step: int, tokens: int) -> Record:
        started = time.monotonic()
        with contextlib.closing(RowReader(self._sources, self._config.data, self._config.model.vocab_size)) as reader:
            totals = {name: self._add_up(params, split, reader) for name, split in self._splits.items()}
        conditions = {
            name: {"tokenizer": self._tokenizer, **split.conditions()} for name, split in self._splits.items()
        }
        tasks = (
            {"tasks": {name: self._score(params, task) for name, task in self._tasks.items()}} if self._tasks else {}
        )
        return build_record(step, tokens, totals, conditions) | tasks | {"seconds": time.monotonic() - started}

    def by_document(self, params: Params) -> dict[str, Documents]:
        everywhere, found = NamedSharding(self._mesh, PartitionSpec()), {}
        losses = jax.jit(partial(_scored_losses, self._config.model, self._mesh), out_shardings=everywhere)
        with contextlib.closing(RowReader(self._sources, self._config.data, self._config.model.vocab_size)) as reader:
            for name, split in self._splits.items():
                batches = self._by_batch(split.rows, partial(split.read, reader), partial(losses, params))
                numbers = split.documents(reader).ravel()
                tokens = (np.concatenate(part)[: split.rows].ravel() for part in zip(*batches, strict=True))
                found[name] = Documents(*(np.bincount(numbers, values) for values in tokens))
        return found

    def _add_up(self, params: Params, split: Split, reader: RowReader) -> Totals:
        """Devices sum only within a row and the host adds the rows exactly, so the batch size does not matter."""
        found = self._by_batch(
            split.rows, partial(split.read, reader), lambda batch: self._row_totals(params, batch, self._byte_lengths)
        )
        nats, targets, sizes = (np.concatenate(part).tolist() for part in zip(*found, strict=True))
        return Totals(math.fsum(nats), sum(targets), sum(sizes) if self._knows_bytes else None)

    def _score(self, params: Params, examples: list[Example]) -> Record:
        rows = pack_texts(examples, self._seq_len)

        def read(wanted: list[int]) -> Batch:
            return as_batch([rows[row] if row < len(rows) else [] for row in wanted], self._seq_len)

        found = np.concatenate(self._by_batch(len(rows), read, partial(self._text_totals, params)))
        return scores(examples, np.concatenate([found[row, : len(texts)] for row, texts in enumerate(rows)]))

    def _by_batch(self, rows: int, read: Callable[[list[int]], Batch], compute: Callable[[Batch], Any]) -> list[Any]:
        own_rows, done, running = local_rows(self._mesh, self._batch_size), [], None
        for first in range(0, rows, self._batch_size):
            batch = read([first + row for row in own_rows])  # The devices are still busy with the previous batch.
            if running is not None:
                done.append(jax.device_get(running))
            running = compute(to_devices(batch, self._mesh, self._batch_size))
        return [*done, jax.device_get(running)]


def _read_tasks(config: Config, sets: Catalog, trained_on: TrainedOn, seq_len: int) -> dict[str, list[Example]]:
    if not config.eval.tasks:
        return {}
    if (tokenizer := trained_on.load_tokenizer() or sets.load_tokenizer()) is None:
        raise InputError("eval.tasks needs the model's tokenizer. Name it as the `tokenizer` of a source or a set.")
    tasks = {name: read_task(task, tokenizer, seq_len) for name, task in config.eval.tasks.items()}
    for name, examples in tasks.items():
        if (highest := max(max(ids) for example in examples for ids, _ in example.texts)) >= config.model.vocab_size:
            raise InputError(f"Task {name} has token {highest:,}, which is outside model.vocab_size.")
    return tasks


def _text_totals(model: ModelConfig, mesh: Mesh, params: Params, batch: Batch) -> jax.Array:
    """Returns [rows, TEXTS_A_ROW, 2]: each text's loss in nats, and how many of its targets greedy decoding misses."""
    scored = batch.loss_mask[..., None] & (batch.segment_ids[..., None] == jnp.arange(1, TEXTS_A_ROW + 1))
    by_token = token_losses(model, mesh, params, batch, losses_and_misses)
    return jnp.where(scored[..., None], by_token[:, :, None], 0).sum(axis=1)


def _scored_losses(model: ModelConfig, mesh: Mesh, params: Params, batch: Batch) -> tuple[jax.Array, Any]:
    return jnp.where(batch.loss_mask, token_losses(model, mesh, params, batch), 0), batch.loss_mask


def _row_totals(model: ModelConfig, mesh: Mesh, params: Params, batch: Batch, byte_lengths: jax.Array) -> RowTotals:
    scored = (token_losses(model, mesh, params, batch), 1, byte_lengths[batch.labels])
    nats, targets, sizes = (jnp.where(batch.loss_mask, values, 0).sum(axis=1) for values in scored)
    return nats, targets, sizes


def _batch_size(config: Config, mesh: Mesh) -> int:
    parts = batch_parts(mesh.shape)
    if (wanted := config.eval.batch_size) is None:
        return -(-config.train.batch_size // config.train.microbatches // parts) * parts
    if wanted % parts:
        raise InputError(f"eval.batch_size ({wanted:,}) is not a multiple of the {parts:,} parts that the mesh needs.")
    return wanted
