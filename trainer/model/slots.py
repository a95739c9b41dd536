"""The places in a model that parts fill, and where their weights are stored. Imports no JAX."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model.layer_kinds import layer_kinds, stack_model
from longstride.trainer.model.part import Part
from longstride.trainer.model.parts import find_part
from longstride.trainer.model.weight import Weight
from longstride.trainer.parallel.axes import Sizes

RESIDUAL = "residual"
"""The name under which a layer keeps the sum after its attention, or the attention's result if a norm follows it."""
MLP_RESULT = "mlp_result"
"""The name under which a layer keeps the input of a norm that follows its MLP."""


class Stack(NamedTuple):
    """The layers that are made of the same parts. Each of their weights is stored as one array."""

    model: ModelConfig
    """The config with these layers' parts and experts."""
    layers: tuple[int, ...]


class Slot(NamedTuple):
    """A place in the model that a part fills."""

    name: str
    kind: str
    hf_name: str
    seed: int

    def part(self, model: ModelConfig) -> Part:
        return find_part(model, self.kind)

    def paths(self, model: ModelConfig) -> dict[str, str]:
        """Where each of the part's weights is stored. A part's only weight is stored under the slot's own name."""
        names = self.part(model).weights()
        return {name: f"{self.name}/{name}" if len(names) > 1 else self.name for name in names}

    def weights(self, model: ModelConfig) -> dict[str, Weight]:
        """The part's weights, by stored path. A norm's weights never decay."""
        declared = self.part(model).weights().values()
        weights = (replace(weight, decays=False) if self.kind == "norm" else weight for weight in declared)
        return dict(zip(self.paths(model).values(), weights, strict=True))

    def mixes_tokens(self, model: ModelConfig) -> bool:
        said = self.part(model).mixes_tokens
        return self.kind in ("attention", "layer") if said is None else said

    def splits_along_tensor(self, model: ModelConfig) -> bool:
        """Whether the devices along `tensor` split the part's weights. Otherwise they split its tokens."""
        return self.kind != "norm" and any(each.splits_along_tensor for each in self.part(model).weights().values())


ATTENTION_NORM = Slot("attention_norm", "norm", "input_layernorm", 2)
ATTENTION = Slot("attention", "attention", "self_attn", 0)
MLP_NORM = Slot("mlp_norm", "norm", "post_attention_layernorm", 3)
MLP = Slot("mlp", "mlp", "mlp", 1)
ATTENTION_POST_NORM = Slot("attention_post_norm", "norm", "post_attention_layernorm", 4)
MLP_POST_NORM = Slot("mlp_post_norm", "norm", "post_feedforward_layernorm", 5)
LAYER = Slot("layer", "layer", "", 6)
FINAL_NORM = Slot("final_norm", "norm", "norm", 3)
OUTPUT = Slot("output", "head", "", 7)


class MtpSlots(NamedTuple):
    """Where a module of multi-token prediction has its weights."""

    stack: str
    layer: int
    """The number of the module's layer. These numbers follow those of the model's own layers."""
    embedding_norm: Slot
    hidden_norm: Slot
    final_norm: Slot
    projection_path: str
    projection: Weight


def mtp_slots(model: ModelConfig) -> list[MtpSlots]:
    def module(number: int) -> MtpSlots:
        name, projection = f"mtp_{number + 1}", Weight({"dim": 2 * model.dim, "joined": model.dim}, std=model.init_std)
        norms = {"join/embedding_norm": "enorm", "join/hidden_norm": "hnorm", "final_norm": "shared_head.norm"}
        first, second, last = (
            Slot(f"{name}_{ours}", "norm", theirs, 8 + 3 * number + n) for n, (ours, theirs) in enumerate(norms.items())
        )
        return MtpSlots(name, model.layers + number, first, second, last, f"{name}_join/projection", projection)

    return [*map(module, range(model.mtp_depth))]


def mtp_stacks(model: ModelConfig) -> list[str]:
    return [each.stack for each in mtp_slots(model)]


def stacks(model: ModelConfig) -> dict[str, Stack]:
    """The stacks by their name under `params`, in the order of their first layers. Those of MTP come last."""
    names = [kind.stack for kind in layer_kinds(model)]
    return {
        name: Stack(stack_model(model, name), tuple(number for number, each in enumerate(names) if each == name))
        for name in dict.fromkeys(names)
    } | {each.stack: Stack(stack_model(model, names[-1]), (each.layer,)) for each in mtp_slots(model)}


def layer_slots(model: ModelConfig) -> tuple[Slot, ...]:
    """A layer's slots, in the order of the forward pass."""
    if model.parts.layer != "sublayers":
        return (LAYER,)
    return {
        "before": (ATTENTION_NORM, ATTENTION, MLP_NORM, MLP),
        "after": (ATTENTION, ATTENTION_POST_NORM, MLP, MLP_POST_NORM),
        "around": (ATTENTION_NORM, ATTENTION, ATTENTION_POST_NORM, MLP_NORM, MLP, MLP_POST_NORM),
    }[model.norm_position]


def outer_slots(model: ModelConfig) -> tuple[Slot, ...]:
    """The slots after the last layer."""
    of_mtp = (slot for each in mtp_slots(model) for slot in (each.embedding_norm, each.hidden_norm, each.final_norm))
    return (FINAL_NORM, *(() if model.parts.head == "linear" else (OUTPUT,)), *of_mtp)


def all_slots(model: ModelConfig) -> Iterator[tuple[ModelConfig, Slot]]:
    """Every slot, with the config from which its part is built."""
    yield from ((stack.model, slot) for stack in stacks(model).values() for slot in layer_slots(stack.model))
    yield from ((model, slot) for slot in outer_slots(model))


def layer_weights(model: ModelConfig) -> dict[str, Weight]:
    return {path: weight for slot in layer_slots(model) for path, weight in slot.weights(model).items()}


def tables(model: ModelConfig) -> dict[str, Weight]:
    table = Weight({"vocab": model.padded_vocab, "dim": model.dim}, std=model.init_std, takes_muon=False)
    return dict.fromkeys(["embedding"] if model.tie_embeddings else ["embedding", "head"], table)


def output_table(model: ModelConfig) -> str:
    """The stored name of the output layer's matrix."""
    return "embedding" if model.tie_embeddings else "head"


def stored_weights(model: ModelConfig) -> dict[str, Weight]:
    """Every weight, by its path under `params`. The layers' weights are stacked."""
    stacked = {
        f"{name}/{path}": replace(weight, axes={"layers": len(stack.layers)} | weight.axes)
        for name, stack in stacks(model).items()
        for path, weight in layer_weights(stack.model).items()
    }
    outer = {path: weight for slot in outer_slots(model) for path, weight in slot.weights(model).items()}
    return stacked | tables(model) | outer | {each.projection_path: each.projection for each in mtp_slots(model)}


def stored_axes(model: ModelConfig) -> dict[str, dict[str, int]]:
    return {path: weight.axes for path, weight in stored_weights(model).items()}


def stored_shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Every weight's shape in a checkpoint. Matrices are [in, out], but `embedding` and `head` are [vocabulary,
    dim]."""
    return {f"params/{path}": tuple(axes.values()) for path, axes in sorted(stored_axes(model).items())}


def unusable_axes(model: ModelConfig, training: bool = True) -> dict[str, str]:
    """The mesh axes along which this model cannot be split, and why."""
    reasons = {}
    for each, slot in all_slots(model):
        name = f"The {slot.kind} {getattr(each.parts, slot.kind)}"
        if slot is OUTPUT:
            reasons["tensor"] = f"{name} needs the whole vocabulary"
        elif (slot in (ATTENTION, LAYER) or slot.mixes_tokens(each)) and not slot.splits_along_tensor(each):
            reasons["tensor"] = f"{name} mixes tokens, and has no weight with an axis `heads` or `mlp` to split"
    if training and model.loss != "cross_entropy":
        reasons["tensor"] = f"The loss {model.loss} needs the whole vocabulary"
    return reasons


def axis_problems(model: ModelConfig, sizes: Sizes, training: bool = True) -> list[str]:
    return [
        f"{reason}. So the model cannot take mesh.{axis}={sizes[axis]}: use mesh.fsdp or mesh.context."
        for axis, reason in unusable_axes(model, training).items()
        if sizes[axis] > 1
    ]
