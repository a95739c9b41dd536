"""Builds the state that a run begins with: random weights, another model's weights, or a parent's whole state."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from longstride.data.base.errors import InputError
from longstride.data.corpus.catalog import Catalog
from longstride.trainer.checkpoint.format.device_fingerprints import named_arrays
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.checkpoint.restore import check_layout
from longstride.trainer.config import Config
from longstride.trainer.config.changes import Change
from longstride.trainer.config.optimizer import OPTIMIZERS
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.optimizer.choice import make_optimizer
from longstride.trainer.run.larger_vocabulary import as_stored, new_rows, restore_with_rows
from longstride.trainer.state import TrainState, abstract_state, init_state, state_shardings, without_frozen


def state_at_zero(
    config: Config, mesh: Mesh, weights: StoredStep | None, catalog: Catalog, peers: Peers, scratch: Path | None
) -> TrainState:
    if weights is None:
        return init_state(config, mesh)
    wanted = {"params": abstract_state(config, mesh).params}
    rows = peers.from_leader("look for new tokens", lambda: new_rows(weights, config.model, catalog))
    check_initial_weights(weights, as_stored(wanted, weights, config.model, rows), config)
    state = init_state(config, mesh)._replace(params={}, optimizer={})  # Freed first, to make room.
    params = restore_with_rows(weights, wanted, config.model, rows, peers, scratch)["params"]
    return _with_new_optimizer(config, mesh, state._replace(params=params))


def check_initial_weights(weights: StoredStep, wanted: Any, config: Config) -> None:
    """The model must take all of the weights, except that it may drop the multi-token prediction (MTP) modules."""
    if not config.model.mtp:
        weights = replace(weights, arrays={k: v for k, v in weights.arrays.items() if not k.startswith("params/mtp_")})
    check_layout(weights, named_arrays(wanted), complete="params/")


def check_state_fits(stored: StoredStep, config: Config, target: TrainState, new_stage: bool) -> None:
    """Raises unless the stored state fits. A new stage may have another optimizer, so its state is not checked."""
    check_layout(stored, named_arrays(target._replace(optimizer={})), complete="params/")
    if new_stage:
        return
    try:
        check_layout(stored, named_arrays(target), complete="")
    except InputError as error:
        before, after = map(_optimizer_layout_keys, (stored.item("config"), config.model_dump(mode="json")))
        if not (changed := [Change(key, before[key], after[key]) for key in after if before[key] != after[key]]):
            raise
        listed = "".join(f"\n  {change}" for change in changed)
        raise InputError(
            f"The optimizer's state in {stored.location} does not fit these changes:{listed}\n"
            "Undo them, or begin a stage in another run.dir, with --from CKPT --new-stage."
        ) from error


def _optimizer_layout_keys(config: dict[str, Any]) -> dict[str, Any]:
    """The keys that decide which arrays the optimizer has. An earlier release stored only some of them."""
    optimizer = config["optimizer"]
    return {
        "optimizer.kind": optimizer.get("kind", "adamw"),
        "optimizer.frozen": optimizer.get("frozen", []),
        "optimizer.muon.exclude": optimizer.get("muon", {}).get("exclude", []),
    }


def keeps_optimizer_state(parent: StoredStep, config: Config, target: TrainState) -> bool:
    """Whether a branch keeps its parent's optimizer state. The parent must have every array, since zeros beside its
    count of updates would get no bias correction. Muon's momentum and AdamW's first moment count as the same."""
    kinds = {parent.item("config")["optimizer"].get("kind", "adamw"), config.optimizer.kind}
    held = {name: (array.shape, array.dtype) for name, array in parent.arrays.items()}
    has_all = all(held.get(name) == (like.shape, like.dtype.name) for name, like in named_arrays(target).items())
    return has_all and (len(kinds) == 1 or kinds <= set(OPTIMIZERS.built_in))


def state_of_branch(
    parent: StoredStep, config: Config, mesh: Mesh, catalog: Catalog, peers: Peers, scratch: Path | None
) -> TrainState:
    target = abstract_state(config, mesh)
    rows = peers.from_leader("look for new tokens", lambda: new_rows(parent, config.model, catalog))
    held = as_stored(target, parent, config.model, rows)
    keeps = peers.from_leader("look at the parent's optimizer", lambda: keeps_optimizer_state(parent, config, held))
    wanted = target if keeps else target._replace(optimizer={})
    state = restore_with_rows(parent, wanted, config.model, rows, peers, scratch)
    return state if keeps else _with_new_optimizer(config, mesh, state)


def _with_new_optimizer(config: Config, mesh: Mesh, state: TrainState) -> TrainState:
    """Initializes the optimizer from the real weights, since some optimizers begin with a copy of them."""
    init = jax.jit(make_optimizer(config, mesh).init, out_shardings=state_shardings(config, mesh).optimizer)
    return state._replace(optimizer=init(without_frozen(config, state.params)))
