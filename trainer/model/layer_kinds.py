"""How layers differ from each other, and how a loop runs through a pattern of them. Imports no JAX."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

from longstride.trainer.config.model import ModelConfig
from longstride.trainer.config.parts import KindConfig


class LayerKind(NamedTuple):
    """What is chosen for each layer when the step is compiled."""

    window: int | None = None
    rope: Literal["global", "local"] | None = "global"
    stack: str = "layers"
    """The name under which its weights are stored, with those of the other layers that have the same parts."""


class Cycle(NamedTuple):
    """Runs of consecutive layers of one kind, repeated `repeats` times. The ranges are those of the first repeat."""

    runs: list[range]
    repeats: int

    @property
    def period(self) -> int:
        return sum(map(len, self.runs))


def layer_kinds(model: ModelConfig) -> list[LayerKind]:
    def kind(number: int) -> LayerKind:
        name = "dense" if number < model.leading_layers else model.pattern[number % len(model.pattern)]
        stack = "layers" if name == "default" else f"{name}_layers"
        window = model.window if model.window_pattern[number % len(model.window_pattern)] == "L" else None
        if model.rope_pattern[number % len(model.rope_pattern)] == "N":
            return LayerKind(window, None, stack)
        return LayerKind(window, "local" if window and model.local_rope_theta else "global", stack)

    return [kind(number) for number in range(model.layers)]


def stack_model(model: ModelConfig, stack: str) -> ModelConfig:
    """The config from which a stack's layers are built. A kind that names its own `mlp` or `layer` has no experts."""
    if stack == "layers":
        return model
    name = stack.removesuffix("_layers")
    kind = KindConfig(mlp=model.parts.mlp) if name == "dense" else model.kinds[name]
    own = {
        "parts": model.parts.model_copy(update=kind.parts),
        "experts": None if kind.mlp or kind.layer else model.experts,
        "norm_position": kind.norm_position or model.norm_position,
    }
    return model.model_copy(update=own)


def pipeline_block(model: ModelConfig) -> list[str]:
    """The stacks of the layers that a stage of a pipeline computes in one turn: one period of a hybrid's pattern."""
    stacks = [kind.stack for kind in layer_kinds(model)[model.leading_layers :]]
    return stacks[: shortest_period(stacks)]


def cycles(kinds: Sequence[LayerKind], layers: range) -> list[Cycle]:
    """Splits `layers` into a repeating pattern and a remainder. Each run is compiled once, however deep the model
    is."""

    def runs(layers: range) -> list[range]:
        alike = (list(run) for _, run in groupby(layers, kinds.__getitem__))
        return [range(run[0], run[-1] + 1) for run in alike]

    period = shortest_period(kinds[layers.start : layers.stop])
    repeats = len(layers) // period
    if 1 in (period, repeats):
        return [Cycle(runs(layers), 1)]
    rest = layers[repeats * period :]
    return [Cycle(runs(layers[:period]), repeats), *([Cycle(runs(rest), 1)] if rest else [])]


def shortest_period(items: Sequence[Any]) -> int:
    return next(n for n in range(1, len(items) + 1) if items[n:] == items[:-n])


def visible_scores(seq_len: int, window: int | None) -> int:
    """Twice the area of the scores that the causal mask and a window leave."""
    return seq_len**2 - max(0, seq_len - (window or seq_len)) ** 2
