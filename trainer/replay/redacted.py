"""Finds the steps that cannot be replayed, because text that they read has since been redacted. Imports no JAX."""

from collections.abc import Iterable

from longstride.data.base.errors import InputError
from longstride.data.corpus.catalog import Catalog
from longstride.data.corpus.spans import SpanFinder
from longstride.data.sampling.exclusions import excluded_spans
from longstride.trainer.replay.recorded import Recorded

_MOST_NAMED = 12


def refuse_unprovable(recorded: Recorded, catalog: Catalog) -> None:
    """Refuses such steps, since a replay would differ from there on and look like a hardware fault."""
    recipe = recorded.recipe
    if not (redacted := SpanFinder({name: [(0, source.redacted)] for name, source in catalog.sources.items()})):
        return
    excluded, readers, lost, is_lost = excluded_spans(recipe.stocks), [], [], False
    for step in range(recorded.origin_step + 1, recorded.steps.stop):
        rows = [row[:2] for row in recipe.rows(step)], recipe.shape(step)[1] + 1, step
        blank = list(excluded.within(*rows))
        if not all(_is_among(blank, *span) for span in redacted.within(*rows)):
            readers.append(step)
            is_lost = True
        lost += [step] * (is_lost and step in recorded.steps)
        is_lost &= step not in recorded.checkpoints
    if readers:
        others = _stretches(sorted({*recorded.steps} - {*lost})) or "none of these"
        raise InputError(
            f"Steps {_stretches(lost)} can no longer be proven: they read documents that have since been redacted, or "
            "follow such a step with no checkpoint between.\n"
            f"The steps that read them: {_stretches(readers)}. The steps that can still be replayed: {others}."
        )


def _is_among(spans: list[tuple[int, int, int]], row: int, first: int, stop: int) -> bool:
    return any(other[0] == row and other[1] <= first and stop <= other[2] for other in spans)


def _stretches(steps: Iterable[int]) -> str:
    """Formats steps as `--steps` takes them, like `3, 7:9`."""
    found: list[list[int]] = []
    for step in steps:
        if found and found[-1][1] == step - 1:
            found[-1][1] = step
        else:
            found.append([step, step])
    named = (f"{first}:{last}" if first < last else str(first) for first, last in found[:_MOST_NAMED])
    return ", ".join(named) + " and others" * (len(found) > _MOST_NAMED)
