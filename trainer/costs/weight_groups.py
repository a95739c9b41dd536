"""What the optimizer does with each weight, and what that costs. Imports JAX only for a registered optimizer."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from longstride.data.base.errors import InputError
from longstride.trainer.config import Config
from longstride.trainer.config.optimizer import OPTIMIZERS
from longstride.trainer.model.slots import stored_weights
from longstride.trainer.model.transfer import STACKING_AXES, growth
from longstride.trainer.model.weight import Weight


class Trained(NamedTuple):
    """How the optimizer treats a weight that is not frozen."""

    axes: dict[str, int]
    lr_multiplier: float
    decay: float
    by_muon: bool
    eps: float


def trained_weights(config: Config) -> dict[str, Trained]:
    """Each weight that is not frozen, by its path under `params`."""
    settings, grown = config.optimizer, growth(config.model)
    stored = {path: weight for path, weight in stored_weights(config.model).items() if weight.trained}
    frozen, excluded = _matching(stored, settings.frozen), _matching(stored, settings.muon.exclude)
    rates, decays = _multipliers(stored, settings.lr_multipliers), _multipliers(stored, settings.decay_multipliers)
    if frozen == set(stored):
        raise InputError("optimizer.frozen leaves no weight to train.")

    def describe(path: str, weight: Weight) -> Trained:
        axes = weight.axes
        decays_at_all = weight.decays and len(axes.keys() - STACKING_AXES) > 1
        is_hidden = decays_at_all and weight.takes_muon and STACKING_AXES.isdisjoint(list(axes)[-2:])
        by_muon = settings.kind == "muon" and is_hidden and path not in excluded
        slowdown, decay = grown.slowdown(weight, by_muon), settings.weight_decay * decays[path] * decays_at_all
        return Trained(axes, rates[path] / slowdown, decay * slowdown, by_muon, settings.eps * grown.gradient(weight))

    return {path: describe(path, weight) for path, weight in stored.items() if path not in frozen}


def muon_groups(weights: Mapping[str, Trained]) -> list[dict[str, dict[str, int]]]:
    """The axes of Muon's weights by path, in groups that are orthogonalized together: those whose matrices have the
    same two axes, in either order, and are stacked along the same ones."""
    groups: dict[Any, dict[str, dict[str, int]]] = defaultdict(dict)
    for path, weight in weights.items():
        if weight.by_muon:
            groups[tuple(weight.axes)[:-2], frozenset(list(weight.axes.items())[-2:])][path] = weight.axes
    return list(groups.values())


def muon_flops(config: Config, devices: int) -> int:
    """Muon's FLOPs on one device in a step. A device takes whole matrices, so more devices than matrices do not
    help."""
    total = 0
    for group in muon_groups(trained_weights(config)):
        shapes = [tuple(axes.values()) for axes in group.values()]
        count, (short, long) = sum(math.prod(shape[:-2]) for shape in shapes), sorted(shapes[0][-2:])
        total += math.ceil(count / devices) * (4 * short**2 * long + 2 * short**3)
    return total * config.optimizer.muon.steps


def optimizer_bytes(config: Config) -> int:
    """The size of the optimizer's whole state. For a registered optimizer it is found by `jax.eval_shape`."""
    weights = trained_weights(config)
    if config.optimizer.kind in OPTIMIZERS.built_in:
        first = 4 if config.optimizer.first_moment_dtype == "float32" else 2
        return sum(math.prod(each.axes.values()) * (first + 4 * (not each.by_muon)) for each in weights.values())
    import jax
    from flax import traverse_util

    shapes = {path: jax.ShapeDtypeStruct(tuple(each.axes.values()), "float32") for path, each in weights.items()}
    state = jax.eval_shape(registered_optimizer(config)(0.0).init, traverse_util.unflatten_dict(shapes, sep="/"))
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(state))


def registered_optimizer(config: Config) -> Any:
    """A function from the learning rate to an Optax optimizer."""
    settings = config.optimizer
    return OPTIMIZERS.find(settings.kind, settings.options, "optimizer.kind")


def _multipliers(paths: Iterable[str], by_pattern: Mapping[str, float]) -> dict[str, float]:
    matches = [(_matching(paths, [pattern]), factor) for pattern, factor in sorted(by_pattern.items())]
    return {path: math.prod(factor for found, factor in matches if path in found) for path in paths}


def _matching(paths: Iterable[str], patterns: Iterable[str]) -> set[str]:
    matches: set[str] = set()
    for pattern in patterns:
        if not (found := {path for path in paths if fnmatchcase(path, pattern)}):
            raise InputError(f"optimizer: {pattern[:80]!r} matches no weight. They are: {', '.join(sorted(paths))}.")
        matches |= found
    return matches
