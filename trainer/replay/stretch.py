"""`longstride replay`: runs a range of recorded steps again and compares the results. It writes nothing."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from longstride.data.corpus.catalog import Catalog, open_catalog
from longstride.data.pipeline import Loader, state_after
from longstride.trainer.checkpoint.format.device_fingerprints import (
    DeviceFingerprints,
    named_arrays,
    replica_fingerprints,
)
from longstride.trainer.checkpoint.format.fingerprint import to_hex
from longstride.trainer.checkpoint.format.stored import CODE_ITEM, StoredStep
from longstride.trainer.checkpoint.restore import restore_tree
from longstride.trainer.config import Config
from longstride.trainer.config.changes import code_changes
from longstride.trainer.distributed.compilation_cache import enable_compilation_cache
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.engine.training_spec import training_spec
from longstride.trainer.metrics.events import Record
from longstride.trainer.parallel.axes import layout
from longstride.trainer.parallel.mesh import build_mesh, check_fit
from longstride.trainer.parallel.prefetch import local_rows, to_devices
from longstride.trainer.parallel.setup import NOT_DETERMINISTIC
from longstride.trainer.replay.recorded import Recorded
from longstride.trainer.replay.redacted import refuse_unprovable
from longstride.trainer.run.first_state import check_state_fits, state_at_zero, state_of_branch
from longstride.trainer.run.larger_vocabulary import as_stored, new_rows
from longstride.trainer.run.setup import code_in_use
from longstride.trainer.state import TrainState, abstract_state
from longstride.trainer.step import StepMetrics, compile_step, has_crowded_rows, place_requests


def replay_stretch(recorded: Recorded, config: Config, peers: Peers) -> Record:
    """Call it on every rank. It stops at the first step that differs, since all later steps would differ too."""
    enable_compilation_cache(config, peers)
    mesh = build_mesh(config.mesh)
    check_fit(config, mesh, {recorded.recipe.shape(step) for step in recorded.records})
    first_difference, differences, fingerprinted = None, [], []
    for step, state, metrics in _run(recorded, config, mesh, peers):
        if step not in recorded.steps:
            continue
        differences = _other_metrics(recorded.records[step], jax.device_get(metrics))
        if stored := recorded.checkpoints.get(step):
            differences += _other_arrays(stored, state, peers)
            fingerprinted.append(step)
        if differences:
            first_difference = step
            break
    return {
        "identical": first_difference is None,
        "first_difference": first_difference,
        "differences": differences,
        "from_step": recorded.origin_step,
        "steps": [recorded.steps[0], recorded.steps[-1]],
        "checkpoints_compared": fingerprinted,
        "caveats": list(dict.fromkeys(_caveats(recorded, config, mesh, peers))),
    }


def _run(recorded: Recorded, config: Config, mesh: Mesh, peers: Peers) -> Iterator[tuple[int, TrainState, StepMetrics]]:
    vocab_size, requests = config.model.vocab_size, place_requests(mesh, 0)
    catalog = Catalog.from_json(
        peers.from_leader("open the corpus", lambda: open_catalog(config.data, vocab_size).to_json())
    )
    peers.from_leader("look for redacted text", lambda: refuse_unprovable(recorded, catalog))
    state = _first_state(recorded, config, mesh, catalog, peers)
    spec = training_spec(config, mesh)
    compiled = functools.cache(lambda shape, crowded: compile_step(config, mesh, shape, crowded=crowded)[0])
    loader = Loader(
        recorded.recipe,
        catalog,
        config.data,
        vocab_size=vocab_size,
        rows=functools.partial(local_rows, mesh),
        state=state_after(recorded.origin_step),
        last_step=recorded.steps[-1],
    )
    with contextlib.closing(loader):
        for loaded in loader:
            shape, lr = recorded.recipe.shape(loaded.step), np.float32(recorded.records[loaded.step]["lr"])
            batch = to_devices(loaded.batch, mesh, shape[0])
            state, metrics = compiled(shape, has_crowded_rows(spec, batch))(state, batch, lr, requests)
            yield loaded.step, state, metrics


def _first_state(recorded: Recorded, config: Config, mesh: Mesh, catalog: Catalog, peers: Peers) -> TrainState:
    origin, shared = recorded.origin, Path.cwd() if peers.size > 1 else None
    if origin is None:
        return state_at_zero(config, mesh, recorded.initial_weights(config), catalog, peers, shared)
    target = abstract_state(config, mesh)
    if origin.step in recorded.checkpoints:
        check_state_fits(origin, config, target, new_stage=False)
        return restore_tree(origin, target, peers, shared)
    held = as_stored(target, origin, config.model, new_rows(origin, config.model, catalog))
    check_state_fits(origin, config, held, new_stage=True)
    return state_of_branch(origin, config, mesh, catalog, peers, shared)


def _other_metrics(record: Record, metrics: StepMetrics) -> list[str]:
    found: dict[str, Any] = {"batch_hash": to_hex(metrics.batch_hash.tolist())}
    for name in ("loss", "grad_norm"):  # The log has null for what is not finite.
        found[name] = value if math.isfinite(value := float(getattr(metrics, name))) else None
    return [
        f"{name} was {record.get(name)}, and is now {now}" for name, now in found.items() if record.get(name) != now
    ]


def _other_arrays(stored: StoredStep, state: TrainState, peers: Peers) -> list[str]:
    def judge(ranks: list[Any]) -> list[str]:
        saved = {name: {record.fingerprint} for name, record in stored.arrays.items()}
        other = [name for name in ranks[0] if set(replica_fingerprints(ranks, name).values()) != saved.get(name)]
        return [f"{len(other)} arrays differ from the checkpoint's, such as {other[0]}"] if other else []

    return peers.decide("compare fingerprints", DeviceFingerprints(named_arrays(state)).findings, judge)


def _caveats(recorded: Recorded, config: Config, mesh: Mesh, peers: Peers) -> Iterator[str]:
    """Yields the reasons why a difference would not prove a fault, such as another mesh."""
    if jax.default_backend() != "cpu" and not config.xla.deterministic:
        yield NOT_DETERMINISTIC
    if missing := [flag for flag in recorded.xla_flags() if flag not in config.xla.flags]:
        yield f"The run had xla.flags {' '.join(missing)}. A replay takes those only from its own command line."
    for stored in (each for step, each in recorded.checkpoints.items() if step > recorded.origin_step):
        for change in code_changes(stored.optional_item(CODE_ITEM), code_in_use(config)):
            yield f"The replay differs from the run in {change.key}, so a difference proves nothing."
    here = {"processes": peers.size, "devices": mesh.size, "device_kind": mesh.devices.flat[0].device_kind}
    for start in recorded.starts():
        for name, now in (here | {"layout": layout(mesh.shape)}).items():
            if start.get(name, now) != now:
                yield f"The run had {name} {start[name]}, and the replay {now}, so a difference proves nothing."
