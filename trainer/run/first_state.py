"""The state that a run begins with: random, another model's weights, or a parent's whole state."""

from pathlib import Path

import jax
from jax.sharding import Mesh

from longstride.trainer.checkpoint.format.device_fingerprints import named_arrays
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.checkpoint.restore import check_layout, restore_tree
from longstride.trainer.config import Config
from longstride.trainer.config.optimizer import OPTIMIZERS
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.optimizer.choice import make_optimizer
from longstride.trainer.state import TrainState, abstract_state, init_state, state_shardings, without_frozen


def state_at_zero(
    config: Config, mesh: Mesh, weights: StoredStep | None, peers: Peers, scratch: Path | None
) -> TrainState:
    if weights is None:
        return init_state(config, mesh)
    wanted = {"params": abstract_state(config, mesh).params}
    check_layout(weights, named_arrays(wanted), complete="params/")
    state = init_state(config, mesh)._replace(params={}, optimizer={})  # These go first, to make room.
    params = restore_tree(weights, wanted, peers, scratch)["params"]
    return _with_new_optimizer(config, mesh, state._replace(params=params))


def check_state_fits(stored: StoredStep, target: TrainState, new_stage: bool) -> None:
    """A new stage may have another optimizer, or train other weights."""
    wanted, complete = (target._replace(optimizer={}), "params/") if new_stage else (target, "")
    check_layout(stored, named_arrays(wanted), complete)


def keeps_optimizer_state(parent: StoredStep, config: Config, target: TrainState) -> bool:
    """Only if the parent has all of it, with the same meaning. Muon's momentum is AdamW's first moment. Zeros beside
    the parent's count of updates would get no bias correction, so one missing array makes all of it begin again."""
    kinds = {parent.item("config")["optimizer"].get("kind", "adamw"), config.optimizer.kind}
    held = {name: (array.shape, array.dtype) for name, array in parent.arrays.items()}
    has_all = all(held.get(name) == (like.shape, like.dtype.name) for name, like in named_arrays(target).items())
    return has_all and (len(kinds) == 1 or kinds <= set(OPTIMIZERS.built_in))


def state_of_branch(parent: StoredStep, config: Config, mesh: Mesh, peers: Peers, scratch: Path | None) -> TrainState:
    target = abstract_state(config, mesh)
    if peers.from_leader("look at the parent's optimizer", lambda: keeps_optimizer_state(parent, config, target)):
        return restore_tree(parent, target, peers, scratch)
    return _with_new_optimizer(config, mesh, restore_tree(parent, target._replace(optimizer={}), peers, scratch))


def _with_new_optimizer(config: Config, mesh: Mesh, state: TrainState) -> TrainState:
    """It is made from the real weights, since some optimizers begin with a copy of them."""
    init = jax.jit(make_optimizer(config, mesh).init, out_shardings=state_shardings(config, mesh).optimizer)
    return state._replace(optimizer=init(without_frozen(config, state.params)))
