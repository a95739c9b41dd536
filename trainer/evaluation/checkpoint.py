"""Evaluates a stored checkpoint on whatever devices are available."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from jax.sharding import Mesh

from longstride.data.base.errors import InputError
from longstride.data.sampling.recipe import Recipe
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.checkpoint.restore import restore_tree
from longstride.trainer.config import Config, TrainConfig
from longstride.trainer.config.loader import Overrides
from longstride.trainer.distributed.compilation_cache import enable_compilation_cache
from longstride.trainer.distributed.join import joined
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.evaluation.evaluator import Evaluator
from longstride.trainer.evaluation.paired import paired_differences
from longstride.trainer.evaluation.request import evaluation_config, paired_config
from longstride.trainer.evaluation.sets import TrainedOn
from longstride.trainer.evaluation.stored_tokenizer import prompting_tokenizer, stored_record
from longstride.trainer.metrics.events import Record
from longstride.trainer.model.params import Params
from longstride.trainer.parallel.axes import batch_parts
from longstride.trainer.parallel.mesh import build_mesh, check_fit
from longstride.trainer.parallel.setup import skip_cuda_without_a_driver
from longstride.trainer.state import abstract_state

_TOKENS_A_DEVICE = 4096


def evaluate(
    checkpoint: str | Path,
    overrides: Overrides = (),
    *,
    sets: Mapping[str, str | Path] | None = None,
    tasks: Mapping[str, str | Path] | None = None,
    peers: Peers | None = None,
) -> Record:
    """Does what `longstride eval` does, in this process, and returns a dict like a line of eval.jsonl. `sets` and
    `tasks` map names to paths, and replace the run's own."""
    skip_cuda_without_a_driver()
    stored = locate(checkpoint)
    named_sets, named_tasks = ([f"{name}={path}" for name, path in (each or {}).items()] for each in (sets, tasks))
    config = evaluation_config(stored, named_sets, overrides, named_tasks)
    with contextlib.nullcontext(peers) if peers else joined(config) as job:
        return evaluate_checkpoint(stored, config, job)


def evaluate_checkpoint(stored: StoredStep, config: Config, peers: Peers, other: StoredStep | None = None) -> Record:
    """Call it on every rank, with a config from `evaluation_config`. The training corpus is not needed.

    If `other` is given, it is evaluated on the same text, and the result has the paired difference.
    """
    evaluator, params = _open(stored, config, peers)
    tokens = stored.item("progress")["tokens"] if "recipe" in stored.item_hashes else 0
    record = evaluator.measure(params, stored.step, tokens) | {"checkpoint": stored.location}
    if other is None or not config.eval.sets:
        return record
    ours = evaluator.by_document(params)
    del params  # The devices may have no room for two models.
    try:
        if (known := stored_record(stored)) and (theirs := stored_record(other)) and not known.matches(theirs):
            raise InputError(f"The tokenizers are {known.name} and {theirs.name}, so no token has a counterpart.")
        evaluator, params = _open(other, paired_config(other, config), peers)
    except InputError as error:
        return record | {"not_paired": str(error)}
    return record | {"paired": paired_differences(ours, evaluator.by_document(params)) | {"against": other.location}}


def _open(stored: StoredStep, config: Config, peers: Peers) -> tuple[Evaluator, Params]:
    mesh = open_mesh(stored, config, peers)
    rows = max(_TOKENS_A_DEVICE // (config.eval.seq_len or config.data.seq_len), 1) * batch_parts(mesh.shape)
    config = config.model_copy(update={"train": TrainConfig(batch_size=rows)})
    stocks = Recipe.from_json(stored.item("recipe")).stocks if "recipe" in stored.item_hashes else {}
    evaluator = Evaluator(
        config, mesh, peers, TrainedOn(stocks, stored_record(stored), lambda: prompting_tokenizer(stored))
    )
    return evaluator, restore_weights(stored, config, mesh, peers)


def open_mesh(stored: StoredStep, config: Config, peers: Peers) -> Mesh:
    if peers.from_leader("agree on the checkpoint", lambda: stored.location) != stored.location:
        raise InputError("The run saved a new step while the ranks were starting. Name one step, as RUN@STEP.")
    enable_compilation_cache(config, peers)
    mesh = build_mesh(config.mesh)
    check_fit(config, mesh, ())
    return mesh


def restore_weights(stored: StoredStep, config: Config, mesh: Mesh, peers: Peers) -> Params:
    shared = Path.cwd() if peers.size > 1 else None  # A checkpoint at a URL is copied here to be read.
    return restore_tree(stored, {"params": abstract_state(config, mesh).params}, peers, shared)["params"]
