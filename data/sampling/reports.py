"""The reports of `data plan` and `data show`. Both are computed from the recipe, without replaying any step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from longstride.data.corpus.catalog import Catalog
from longstride.data.corpus.tokenizer import Tokenizer
from longstride.data.packing import Windows
from longstride.data.sampling.exclusions import exclusion_report
from longstride.data.sampling.mixture import shares
from longstride.data.sampling.phase import Phase, Row
from longstride.data.sampling.recipe import Recipe
from longstride.data.sampling.repeats import read_again
from longstride.data.sampling.step_reader import StepReader


def plan_report(recipe: Recipe, last_step: int) -> dict[str, Any]:
    repeats = list(read_again(recipe, last_step))
    phases = [
        _phase_report(recipe, phase, last, again)
        for (phase, last), again in zip(recipe.stretches(last_step), repeats, strict=True)
    ]
    tokens = recipe.tokens_after(last_step)
    asked: Counter[str] = Counter()
    for phase in phases:
        asked.update({name: source["share_asked"] * phase["tokens"] for name, source in phase["sources"].items()})
    sources = {
        name: {
            "stock": recipe.stocks[name].tokens,
            "share_asked": asked[name] / tokens,
            "share": drawn.tokens / tokens,
            "tokens_drawn": drawn.tokens,
            "epochs": drawn.epochs,
            "read_again": sum(again.get(name, 0.0) for again in repeats),
            "max_epochs": recipe.schedule.max_epochs.get(name),
        }
        for name, drawn in recipe.drawn(last_step).items()
    }
    jumps = [jump for jump in sorted((*recipe.schedule.skips, *recipe.jumps)) if jump.after_step < last_step]
    skips = [{"first": jump.after_step + 1, "last": jump.after_step + jump.steps} for jump in jumps]
    excluded = {name: exclusion_report(stock.excluded) for name, stock in recipe.stocks.items() if stock.excluded}
    totals = {"steps": last_step, "tokens": tokens}
    return totals | {"sources": sources, "phases": phases, "skips": skips, "excluded": excluded}


def _phase_report(recipe: Recipe, phase: Phase, last_step: int, again: dict[str, float]) -> dict[str, Any]:
    tokens, drawn = phase.tokens_after(last_step) - phase.tokens_before, phase.tokens_drawn(last_step)
    return {
        "first_step": phase.first_step,
        "last_step": last_step,
        "batch_size": phase.settings.batch_size,
        "seq_len": phase.settings.seq_len,
        "tokens": tokens,
        "sources": {
            name: {
                "stock": recipe.stocks[name].tokens,
                "share_asked": float(share),
                "share": drawn[name] / tokens,
                "tokens_drawn": drawn[name],
                "epochs": drawn[name] / (phase.windows[name] * phase.settings.seq_len),
                "read_again": again[name],
            }
            for name, share in shares(phase.settings.weights).items()
        },
    }


def row_reports(steps: StepReader, step: int, tokenizer: Tokenizer | None) -> Iterator[dict[str, Any]]:
    """Reads and checks all rows at once, but yields their reports one by one, since a batch can be very large."""
    request = steps.request(step)
    windows = steps.fetch(request)
    numbers: Sequence[int] = steps.rows(steps.recipe.shape(step)[0])

    def report(place: int, row: Row) -> dict[str, Any]:
        one = (None if array is None else array[place : place + 1] for array in windows[1:])
        batch = steps.batch(
            request._replace(places=[request.places[place]]), Windows(windows.tokens[place : place + 1], *one)
        )
        arrays = {name: array[0].tolist() for name, array in batch._asdict().items()}
        text = tokenizer.decode(arrays["tokens"]) if tokenizer else None
        return {"row": numbers[place], **_origin(steps.catalog, row), "text": text, **arrays}

    return (report(place, row) for place, row in enumerate(steps.recipe.rows(step, numbers)))


def _origin(catalog: Catalog, row: Row) -> dict[str, Any]:
    source = catalog.sources[row.source]
    number, offset = source.locate(row.start)
    shard = source.location(source.shards[number])
    return {"source": row.source, "epoch": row.epoch, "window": row.window, "shard": shard, "offset": offset}
