"""A model's parameters, FLOPs and activations, from its config alone. Imports no JAX."""

import math
from dataclasses import replace

from longstride.trainer.config.model import ModelConfig
from longstride.trainer.kernels.kept import FP8_INPUTS
from longstride.trainer.model.part import Part
from longstride.trainer.model.slots import (
    ATTENTION,
    LAYER,
    MLP,
    MLP_POST_NORM,
    MLP_RESULT,
    OUTPUT,
    RESIDUAL,
    Slot,
    layer_slots,
    mtp_slots,
    mtp_stacks,
    outer_slots,
    stacks,
    stored_weights,
    tables,
)
from longstride.trainer.model.weight import Activation


def parameter_count(model: ModelConfig) -> int:
    """The trained parameters, without the rows that pad the vocabulary."""
    padding = len(tables(model)) * (model.padded_vocab - model.vocab_size) * model.dim
    return sum(math.prod(weight.shape) for weight in stored_weights(model).values() if weight.trained) - padding


def active_parameter_count(model: ModelConfig) -> int:
    """The parameters without those of the experts that a token does not go through."""
    return parameter_count(model) - sum(count * part.idle_weights() for count, part in _parts(model))


def flops_per_token(model: ModelConfig, seq_len: int) -> int:
    """The FLOPs that count in MFU: the matmuls of both passes, without masked attention scores."""
    head = OUTPUT.part(model).flops(seq_len) if OUTPUT in outer_slots(model) else 2 * model.vocab_size * model.dim
    of_mtp = sum(head + each.projection.flops for each in mtp_slots(model))
    return 3 * (sum(count * part.flops(seq_len) for count, part in _parts(model)) + head + of_mtp)


def main_kinds(model: ModelConfig) -> list[tuple[float, ModelConfig]]:
    """For each kind of layer after any leading dense ones: its share of those layers, and its config."""
    main = [stack for name, stack in stacks(model).items() if name not in ("dense_layers", *mtp_stacks(model))]
    return [(len(stack.layers) / (model.layers - model.leading_layers), stack.model) for stack in main]


def _parts(model: ModelConfig) -> list[tuple[int, Part]]:
    """The layers' parts, and how many there are of each."""
    found = stacks(model).values()
    return [(len(stack.layers), slot.part(stack.model)) for stack in found for slot in layer_slots(stack.model)]


def layer_activations(model: ModelConfig, seq_len: int) -> dict[str, Activation]:
    """All that a layer can keep besides its input. In a hybrid model, each is the mean over the layers."""
    mean: dict[str, Activation] = {}
    for share, kind in main_kinds(model):
        for name, each in activations_of_kind(kind, seq_len).items():
            so_far = mean.get(name, Activation(0, 0))
            width, flops = so_far.width + math.ceil(share * each.width), so_far.flops + round(share * each.flops)
            mean[name] = replace(each, width=width, flops=flops)
    return mean


def activations_of_kind(model: ModelConfig, seq_len: int) -> dict[str, Activation]:
    """What one kind of layer can keep. A sublayer's last matmul is recomputed only if a norm follows it."""

    def last_product(slot: Slot) -> int:
        part = slot.part(model)
        return max(0, part.flops(seq_len) - sum(each.flops for each in part.activations(seq_len).values()))

    slots = layer_slots(model)
    named = {name: each for slot in slots for name, each in slot.part(model).activations(seq_len).items()}
    if MLP_POST_NORM in slots:
        named[MLP_RESULT] = Activation(model.dim, last_product(MLP))
    # Matmuls of a part with the same input axis are taken to share one fp8 input. Widths count 16-bit numbers.
    inputs = {(s, *next(iter(w.axes.items()))) for s in slots for w in s.weights(model).values() if w.takes_fp8}
    if model.fp8 and inputs:
        named[FP8_INPUTS] = Activation(sum(width for _, _, width in inputs) // 2, 0, "none")
    return named if LAYER in slots else {RESIDUAL: Activation(model.dim, last_product(ATTENTION), "attention")} | named
