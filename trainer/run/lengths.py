"""Turns lengths in tokens per parameter and in percent into the steps or tokens that a run records. Imports no JAX."""

from longstride.data.base.units import MILLIONTHS, Span, Unit
from longstride.data.config import SourceConfig
from longstride.data.sampling.identity import SourceIdentity
from longstride.data.sampling.recipe import recipe_from_stocks
from longstride.trainer.config import Config
from longstride.trainer.costs.size import parameter_count


def with_fixed_lengths(config: Config) -> Config:
    """Resolves the lengths. Call it once the vocabulary size is known, since the parameter count depends on that."""
    length, optimizer = config.train.length, config.optimizer
    if length.unit == "tokens per parameter":
        length = Span(-(-length.amount * parameter_count(config.model) // MILLIONTHS), "tokens")
    parts, whole = {"warmup": optimizer.warmup, "decay": optimizer.decay}, optimizer.horizon or length
    clock = next(span.unit for span in (*parts.values(), whole) if span and span.unit != "%")
    shares = {
        name: Span(-(-span.amount * _counted_in(clock, whole, config) // (100 * MILLIONTHS)), clock)
        for name, span in parts.items()
        if span and span.unit == "%"
    }
    train = config.train.model_copy(update={"length": length})
    return config.model_copy(update={"train": train, "optimizer": optimizer.model_copy(update=shares)})


def _counted_in(unit: Unit, span: Span, config: Config) -> int:
    """Converts a span to steps or tokens. Only the batches' shapes matter, so a made-up source serves."""
    if span.unit == unit:
        return span.amount
    phases = [phase.model_copy(update={"weights": {}}) for phase in config.data.phases]
    data = config.data.model_copy(update={"sources": {"any": SourceConfig(path="any")}, "phases": phases})
    recipe = recipe_from_stocks(data, {"any": SourceIdentity(2**62)}, seed=0, batch_size=config.train.batch_size)
    return recipe.steps_in(span) if unit == "steps" else recipe.tokens_after(span.amount)
