"""Which part of which stored array each of transformers' tensors is."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from longstride.data.base.errors import InputError
from longstride.tools.hf.families import FAMILIES
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model.slots import FINAL_NORM, MLP_NORM, Slot, layer_slots, stacks

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
ZEROS = ""
"""In place of an array, for a tensor that transformers needs and Longstride's model does not have."""


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """As transformers has it: a layer's matrices are transposed, and the tables lack the rows that pad them."""
    array: str
    place: tuple[int, ...] = ()
    """In a stacked array: its layer, and its expert."""

    @property
    def piece(self) -> tuple[slice, ...]:
        """Its piece of the stored array. Together the tensors' pieces cover it."""
        return tuple(slice(index, index + 1) for index in self.place) or (slice(0, None),)

    def view(self, piece: np.ndarray) -> np.ndarray:
        """The tensor within its piece, to read or to write."""
        return piece[(0,) * len(self.place)].T if self.place else piece[: self.shape[0]]


def tensor_groups(model: ModelConfig, family: str) -> list[list[Tensor]]:
    """All of a model's tensors, in the order of the forward pass. Each layer is a group."""

    def tensors(model: ModelConfig, slot: Slot, theirs: str, ours: str, place: tuple[int, ...]) -> Iterator[Tensor]:
        renamed = slot is MLP_NORM and model.norm_position == "around"  # The usual name is the norm's before it.
        theirs = f"{theirs}.{'pre_feedforward_layernorm' if renamed else slot.hf_name}"
        for path, weight in slot.weights(model).items():
            if not weight.trained:
                continue
            if weight.hf_name is None:
                raise InputError(f"The weight {ours}/{path} has no name in transformers, so the model cannot go there.")
            name = FAMILIES[family].tensor_name(f"{theirs}.{weight.hf_name}")
            if "experts" not in weight.axes:
                yield Tensor(name, weight.shape[::-1], f"{ours}/{path}", place)
            for expert in range(weight.axes.get("experts", 0)):
                yield Tensor(name.format(expert), weight.shape[:0:-1], f"{ours}/{path}", (*place, expert))

    table = (model.vocab_size, model.dim)
    layers = [
        [
            tensor
            for slot in layer_slots(stack.model)
            for tensor in tensors(stack.model, slot, f"model.layers.{layer}", f"params/{name}", (index,))
        ]
        for name, stack in stacks(model).items()
        for index, layer in enumerate(stack.layers)
    ]
    if model.qkv_bias and FAMILIES[family].may_have_bias:
        for layer, group in enumerate(layers):
            group.append(Tensor(f"model.layers.{layer}.self_attn.o_proj.bias", (model.dim,), ZEROS))
    head = [] if model.tie_embeddings else [Tensor(HEAD, table, "params/head")]
    last = [*tensors(model, FINAL_NORM, "model", "params", ()), *head]
    return [[Tensor(EMBEDDING, table, "params/embedding")], *layers, last]
