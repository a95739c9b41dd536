"""Maps each tensor of a transformers model to the parts of the checkpoint's arrays that it holds."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from longstride.data.base.errors import InputError
from longstride.tools.hf.families import FAMILIES
from longstride.tools.hf.family import Family, Joined, MtpNames, Zeros
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model.slots import FINAL_NORM, MLP_NORM, Slot, layer_slots, mtp_slots, stacks
from longstride.trainer.model.weight import Weight

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
BLOCK_VALUES = 4 << 20
"""The embedding, the output layer and fused experts are copied in blocks of about this many values."""


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """The shape in transformers, where the embedding and the output layer have no padding rows."""
    arrays: dict[str, tuple[int, ...]]
    """The stored arrays that it joins, and their shapes at `place`. With none, it is all zeros."""
    place: tuple[int, ...] = ()
    """The tensor's index in a stacked array: its layer, and its expert if it has one."""
    is_transposed: bool = True
    joined: Joined = Joined(())
    is_state: bool = False
    """Whether it is a router's balancing bias. That stays in float32, as rounding would change the routing."""

    def blocks(self) -> list[slice]:
        """Cuts the tensor's first axis into blocks. The blocks of all tensors together cover the stored arrays."""
        if self.is_transposed:
            return [slice(0, self.shape[0])]
        rows = next(iter(self.arrays.values()))[0]
        step = math.ceil(rows / math.ceil(rows * math.prod(self.shape[1:]) / BLOCK_VALUES))
        return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]

    def region(self, array: str, rows: slice) -> tuple[slice, ...]:
        """Where a block lies in one of its arrays."""
        own = [slice(0, size) for size in self.arrays[array]]
        return *(slice(at, at + 1) for at in self.place), own[0] if self.is_transposed else rows, *own[1:]

    def split(self, values: np.ndarray, rows: slice) -> Iterator[tuple[str, tuple[slice, ...], np.ndarray]]:
        """Splits a block of transformers' tensor into a piece of each stored array. An import has no `factor`."""
        if padding := rows.stop - rows.start - len(values):
            values = np.concatenate([values, np.zeros((padding, *self.shape[1:]), values.dtype)])
        ours, groups = values.T if self.is_transposed else values, self.joined.groups
        cuts = np.cumsum([shape[-1] // groups for shape in self.arrays.values()])
        parts = np.split(ours.reshape(*ours.shape[:-1], groups, -1), cuts[:-1], axis=-1)
        for array, part in zip(self.arrays, parts, strict=True):
            index = self.region(array, rows)
            yield array, index, part.reshape([each.stop - each.start for each in index])

    def join(self, pieces: Sequence[np.ndarray], rows: slice) -> np.ndarray:
        """Joins pieces of the stored arrays into a block of transformers' tensor. It is the inverse of `split`."""
        if not pieces:
            return np.zeros(self.shape, np.float32)
        parts = [piece.reshape(*piece.shape[len(self.place) : -1], self.joined.groups, -1) for piece in pieces]
        ours = np.concatenate(parts, axis=-1) if parts[1:] else parts[0]
        ours = ours.reshape(*ours.shape[:-2], -1)
        values = ours.T.reshape(self.shape) if self.is_transposed else ours[: max(0, self.shape[0] - rows.start)]
        return values if self.joined.factor == 1 else values * self.joined.factor


def tensor_groups(model: ModelConfig, model_type: str, at_hand: Container[str] = ()) -> list[list[Tensor]]:
    """Lists a model's tensors in the order of the forward pass, with a group for each layer. Where a family can store a
    weight in several ways, the one whose name is in `at_hand` is used."""
    family = FAMILIES[model_type]

    def table(name: str, array: str) -> Tensor:
        return Tensor(name, (model.vocab_size, model.dim), {array: (model.padded_vocab, model.dim)}, (), False)

    layers = {
        layer: _layer(stack.model, family, f"model.layers.{layer}", f"params/{name}", (index,), at_hand)
        for name, stack in stacks(model).items()
        for index, layer in enumerate(stack.layers)
        if layer < model.layers
    }
    last = [*_named(_weights(model, [FINAL_NORM]), family, "model", "params", ())]
    head = [] if model.tie_embeddings else [table(HEAD, "params/head")]
    first = table(EMBEDDING, "params/embedding")
    return [[first], *(layers[number] for number in sorted(layers)), last + head, *mtp_groups(model, family)]


def mtp_groups(model: ModelConfig, family: Family) -> Iterator[list[Tensor]]:
    for each in mtp_slots(model):
        assert family.mtp
        names = MtpNames(*(name.format(each.layer) for name in family.mtp))
        weights = {each.projection_path: (names.projection, replace(each.projection, hf_name="weight"))}
        for norm in ("embedding_norm", "hidden_norm", "final_norm"):
            weights |= {path: (getattr(names, norm), w) for path, w in getattr(each, norm).weights(model).items()}
        layer = _layer(stacks(model)[each.stack].model, family, names.layer, f"params/{each.stack}", (0,), ())
        yield [*_named(weights, family, "", "params", ()), *layer]


def _layer(
    model: ModelConfig, family: Family, theirs: str, ours: str, place: tuple[int, ...], at_hand: Container[str]
) -> list[Tensor]:
    weights, special = _weights(model, layer_slots(model)), []
    for name, how in sorted(family.layout(model).items(), key=lambda item: f"{theirs}.{item[0]}" not in at_hand):
        if isinstance(how, Zeros):
            special.append(Tensor(f"{theirs}.{name}", how.shape, {}))
        if isinstance(how, Zeros) or not weights.keys() >= set(how.paths):
            continue
        parts = [weights.pop(path)[1] for path in how.paths]
        arrays = {f"{ours}/{path}": part.shape for path, part in zip(how.paths, parts, strict=True)}
        shape = (*parts[0].shape[:-1], *[1] * how.is_convolution, sum(part.shape[-1] for part in parts))
        turned = "experts" not in parts[0].axes  # gpt-oss keeps its experts stacked, and [in, out] as we do.
        special.append(Tensor(f"{theirs}.{name}", shape[::-1] if turned else shape, arrays, place, turned, how))
    return [*_named(weights, family, theirs, ours, place), *special]


def _weights(model: ModelConfig, slots: Sequence[Slot]) -> dict[str, tuple[str, Weight]]:
    """Returns the slots' weights by path, each with transformers' name for the module that holds it."""
    renamed = {MLP_NORM: "pre_feedforward_layernorm"} if model.norm_position == "around" else {}
    return {
        path: (renamed.get(slot, slot.hf_name), weight)
        for slot in slots
        for path, weight in slot.weights(model).items()
    }


def _named(
    weights: dict[str, tuple[str, Weight]], family: Family, theirs: str, ours: str, place: tuple[int, ...]
) -> Iterator[Tensor]:
    for path, (part, weight) in weights.items():
        if not weight.trained and not (weight.hf_name and family.has_balancing_bias):
            continue
        if weight.hf_name is None:
            raise InputError(f"The weight {ours}/{path} has no name in transformers, so the model cannot go there.")
        name, array = family.tensor_name(f"{theirs}.{part}.{weight.hf_name}".lstrip(".")), f"{ours}/{path}"
        if "experts" not in weight.axes:
            yield Tensor(name, weight.shape[::-1], {array: weight.shape}, place, is_state=not weight.trained)
        for expert in range(weight.axes.get("experts", 0)):
            yield Tensor(name.format(expert), weight.shape[:0:-1], {array: weight.shape[1:]}, (*place, expert))
