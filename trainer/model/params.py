"""The weights as training and checkpoints hold them: nested dicts, with layers of one kind stacked into one array."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from longstride.data.base.errors import InputError
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model import slots
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.flax_part import FlaxPart
from longstride.trainer.model.random import Key
from longstride.trainer.model.transfer import growth
from longstride.trainer.model.weight import Weight
from longstride.trainer.parallel.axes import AXES

Params = dict[str, Any]


def init_params(model: ModelConfig, key: Key) -> Params:
    def fill(model: ModelConfig, slot: slots.Slot, key: Key) -> dict[str, Array]:
        grown = growth(model)
        if isinstance(part := slot.part(model), FlaxPart):
            part = replace(part, model=model.model_copy(update={"init_std": model.init_std / math.sqrt(grown.width)}))
            values = part.initial_weights(key.fold(slot.seed))
            return {path: values[name] for name, path in slot.paths(model).items()}
        weights = ((path, replace(w, std=grown.std(w))) for path, w in slot.weights(model).items())
        return {path: _initial(w, key.fold(slot.seed).fold(number)) for number, (path, w) in enumerate(weights)}

    def new_layer(model: ModelConfig, key: Key) -> dict[str, Array]:
        return {path: array for slot in slots.layer_slots(model) for path, array in fill(model, slot, key).items()}

    is_word = jnp.arange(model.padded_vocab)[:, None] < model.vocab_size
    params = {path: array for slot in slots.outer_slots(model) for path, array in fill(model, slot, key).items()}
    for name, stack in slots.stacks(model).items():
        stacked = jax.vmap(partial(new_layer, stack.model))(key.fold(1).fold(jnp.array(stack.layers)))
        params |= {f"{name}/{path}": array for path, array in stacked.items()}
    for each in slots.mtp_slots(model):
        projection = replace(each.projection, std=growth(model).std(each.projection))
        params[each.projection_path] = _initial(projection, key.fold(each.final_norm.seed).fold(each.layer + 2**16))
    for seed, (name, table) in zip((0, 2), slots.tables(model).items(), strict=False):
        params[name] = jnp.where(is_word, _initial(table, key.fold(seed)), 0)
    return nest(params)


def param_specs(spec: ComputeSpec) -> Params:
    """Where each weight lies on the mesh. Refuses a mesh with an axis that one of the parts cannot take."""
    if problems := slots.axis_problems(spec.model, dict(zip(AXES, spec.sharding.sizes, strict=True)), training=False):
        raise InputError("\n".join(problems))
    return nest({path: spec.sharding.spec(tuple(axes)) for path, axes in slots.stored_axes(spec.model).items()})


def flatten(params: Params) -> dict[str, Any]:
    """One flat dict, with paths like `layers/mlp/up` as its keys."""
    return dict(traverse_util.flatten_dict(params, sep="/"))


def nest(by_path: Mapping[str, Any]) -> Params:
    return dict(traverse_util.unflatten_dict(dict(by_path), sep="/"))


def _initial(weight: Weight, key: Key) -> Array:
    if not weight.std:
        return jnp.full(weight.shape, weight.mean, jnp.float32)
    noise: Array = weight.std * key.normal(math.prod(weight.shape[:-1]), weight.shape[-1]).reshape(weight.shape)
    return noise + weight.mean if weight.mean else noise
