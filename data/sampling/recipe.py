"""The recipe: everything that decides the batches, with its history. A batch depends only on the recipe and the
step."""

import functools
import logging
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from longstride.data.base.errors import InputError
from longstride.data.base.units import Span
from longstride.data.config import DataConfig
from longstride.data.corpus.catalog import Catalog
from longstride.data.sampling.exclusions import continued, find_exclusions
from longstride.data.sampling.identity import Exclusions, SourceIdentity, check_tokenizer_kept, check_unchanged
from longstride.data.sampling.permutation import ORDER_VERSION
from longstride.data.sampling.phase import LARGEST, Phase, Row
from longstride.data.sampling.phase_builder import lay_out, phase_at, steps_in
from longstride.data.sampling.schedule import (
    Jump,
    Schedule,
    Settings,
    declared_schedule,
    settings_differences,
    timeline,
)

log = logging.getLogger(__name__)
_VERSIONS = {"version": (1, 2, 3), "order_version": (ORDER_VERSION,)}
"""A recipe is written as version 3 if it has exclusions, as 2 if it has a stage, and otherwise as 1."""


class Drawn(NamedTuple):
    tokens: int
    """The tokens that were trained on."""
    epochs: float
    """The windows read or skipped, divided by the windows in the source."""


@dataclass(frozen=True)
class Recipe:
    """The sources (`stocks`), the declared schedule and the phases. It is equal for a corpus that has only moved."""

    stocks: dict[str, SourceIdentity]
    schedule: Schedule
    """What the config declared at the latest start."""
    jumps: tuple[Jump, ...]
    """The skips that the run made itself with `skipping`, and that no config declares."""
    phases: tuple[Phase, ...]
    """What the run has read and will read. The last goes on for ever."""

    @property
    def stage_start(self) -> int:
        """The step after which the present stage began. A run's length and schedule count from there."""
        return self.schedule.start

    def last_step(self, length: Span) -> int:
        """Where a stage of this length ends."""
        if length.unit == "steps":
            return self.stage_start + length.amount
        return self.steps_for(self.tokens_after(self.stage_start) + length.amount)

    def phase_at(self, step: int) -> Phase:
        return phase_at(self.phases, step)

    def stretches(self, last_step: int) -> Iterator[tuple[Phase, int]]:
        """The phases up to a step, each with its own last step."""
        begun = [phase for phase in self.phases if phase.first_step <= last_step]
        return zip(begun, [*(phase.first_step - 1 for phase in begun[1:]), last_step], strict=False)

    def shape(self, step: int) -> tuple[int, int]:
        """The global batch size and the sequence length."""
        settings = self.phase_at(step).settings
        return settings.batch_size, settings.seq_len

    def shapes(self) -> set[tuple[int, int]]:
        return {self.shape(phase.first_step) for phase in self.phases}

    def rows(self, step: int, numbers: Iterable[int] | None = None) -> list[Row]:
        """What the rows of a step read: all of them, or those with these numbers."""
        phase = self.phase_at(step)
        return phase.rows(step, range(phase.settings.batch_size) if numbers is None else map(int, numbers))

    def readers(self, source: str, first: int, stop: int, last_step: int) -> list[tuple[int, int]]:
        """Each (step, row) up to `last_step` that reads any of a source's tokens in [first, stop)."""
        stretches = self.stretches(last_step) if first < stop else ()
        return sorted(found for phase, last in stretches for found in phase.readers(source, first, stop, last))

    def tokens_after(self, step: int) -> int:
        """The number of tokens in steps 1 to `step`."""
        return self.phase_at(step).tokens_after(step)

    def steps_for(self, tokens: int) -> int:
        """The first step that reaches this many tokens."""
        return self.steps_in(Span(tokens, "tokens"))

    def steps_in(self, length: Span) -> int:
        return steps_in(self.phases, length)

    def drawn(self, step: int) -> dict[str, Drawn]:
        tokens: Counter[str] = Counter()
        for phase, last in self.stretches(step):
            tokens.update(phase.tokens_drawn(last))
        epochs = self.phase_at(step).epochs_after(step)
        return {name: Drawn(tokens[name], float(epochs.get(name, 0))) for name in self.stocks}

    def stocks_read(self, step: int) -> dict[str, SourceIdentity]:
        """The sources that have had a weight in any of the first `step` steps."""
        return {name: self.stocks[name] for phase, _ in self.stretches(step) for name in phase.settings.weights}

    def check_epochs(self, last_step: int) -> None:
        for name, drawn in self.drawn(last_step).items():
            if drawn.epochs > (limit := self.schedule.max_epochs.get(name, drawn.epochs)):
                within = self._last_within(name, limit, last_step)
                raise InputError(
                    f"By step {last_step:,} source {name} would be read for {drawn.epochs:.6g} epochs, and its "
                    f"max_epochs is {limit:g}; the run could go up to step {within:,}."
                    "\nLower its weight, shorten the run or state a higher limit. See: longstride data plan"
                )

    def skipping(self, after_step: int, steps: int) -> "Recipe":
        """From after_step + 1 on, the data jumps over what the next `steps` steps would have read."""
        return replace(self, jumps=(*self.jumps, Jump(after_step, steps)))._laid_out_after(after_step)

    def with_tokenizer(self, identity: str | None) -> "Recipe":
        """Records the run's tokenizer in each source. The caller has checked that it extends each source's own."""
        known = {name: replace(s, tokenizer=identity) for name, s in self.stocks.items() if s.tokenizer and identity}
        return replace(self, stocks=self.stocks | known)

    def to_json(self) -> dict[str, Any]:
        """A source's optional fields are written only where it has them, and `start` only for a stage."""
        optional = ("bos_id", "loss", "in_text", "files", "excluded")
        absent = {name: {key for key in optional if getattr(s, key) is None} for name, s in self.stocks.items()}
        left_out: Any = {"stocks": absent, "schedule": set() if self.stage_start else {"start"}}
        excludes = any(stock.excluded for stock in self.stocks.values())
        versions = {"version": 3 if excludes else 2 if self.stage_start else 1, "order_version": ORDER_VERSION}
        return versions | dict(_adapter().dump_python(self, mode="json", exclude=left_out))

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Recipe":
        for key, known in _VERSIONS.items():
            if values.get(key) not in known:
                raise InputError(f"The data recipe has {key} {values.get(key)}, and this Longstride knows {known[-1]}.")
        try:
            recipe = _adapter().validate_python(values)
        except ValidationError as error:
            raise InputError(
                f"The data recipe is damaged at {'.'.join(map(str, error.errors()[0]['loc']))}."
            ) from error
        starts = [phase.first_step for phase in recipe.phases]
        if starts[:1] != [1] or starts != sorted(starts) or not all(p.is_valid(recipe.stocks) for p in recipe.phases):
            raise InputError("The data recipe is damaged at phases.")
        if not all(0 <= stock.tokens < LARGEST and stock.files_fit() for stock in recipe.stocks.values()):
            raise InputError("The data recipe is damaged at stocks.")
        return recipe

    def _last_within(self, source: str, limit: float, last_step: int) -> int:
        return bisect_right(range(last_step), limit, key=lambda step: self.drawn(step)[source].epochs) - 1

    def _laid_out_after(self, step: int) -> "Recipe":
        return replace(self, phases=lay_out(self.phases, step, self.schedule, self.jumps, self.stocks))


def build_recipe(
    config: DataConfig,
    catalog: Catalog,
    *,
    seed: int,
    batch_size: int,
    excluded: Mapping[str, Exclusions] | None = None,
) -> Recipe:
    """Builds the recipe, which decides what every step reads. `batch_size` is the global one, in rows.

    Each source's `exclude` list is looked up here, unless the result is passed as `excluded`.
    """
    excluded = find_exclusions(config, catalog, {}) if excluded is None else excluded
    stocks = {name: replace(SourceIdentity.of(s), excluded=excluded.get(name)) for name, s in catalog.sources.items()}
    recipe = recipe_from_stocks(config, stocks, seed=seed, batch_size=batch_size)
    return recipe.with_tokenizer(catalog.tokenizer.identity) if catalog.tokenizer else recipe


def recipe_from_stocks(config: DataConfig, stocks: dict[str, SourceIdentity], *, seed: int, batch_size: int) -> Recipe:
    """Builds a recipe without opening a corpus. `SourceIdentity(tokens)` is enough for each source."""
    return Recipe(stocks, declared_schedule(config, seed=seed, batch_size=batch_size), (), ())._laid_out_after(0)


def continue_recipe(
    saved: Recipe, wanted: Recipe, step: int, *, accept_changes: bool, new_stage: bool = False
) -> Recipe:
    """The recipe of a run that resumes after `step`. The config is free to change only what comes later.

    A stage's config says nothing of the steps before the stage. `new_stage` begins one here.
    A source's limit on epochs holds until the config states another.
    """
    start = step if new_stage else saved.stage_start
    limits = {name: limit for name, limit in saved.schedule.max_epochs.items() if name in wanted.stocks}
    schedule = replace(wanted.schedule, max_epochs=limits | wanted.schedule.max_epochs)
    wanted = replace(wanted, schedule=schedule.begun_after(start, saved.tokens_after(start)))
    saved = replace(saved, schedule=wanted.schedule) if new_stage else saved
    read = saved.stocks_read(step)
    check_unchanged(read, wanted.stocks)
    check_tokenizer_kept(read, wanted.stocks)
    if differences := _differences(saved, wanted, step, read):
        listed = "".join(f"\n  {difference}" for difference in differences)
        if not accept_changes:
            raise InputError(
                f"The config changes the data of the {step:,} steps that have been trained:{listed}\n"
                f"Undo that, or declare it under data.phases with `after: {step - start} steps` or later, "
                f"or pass --accept-changes to apply it from step {step + 1} on."
            )
        log.warning("The data changes from step %d on; earlier steps stay as they were:%s", step + 1, listed)
    stocks = {name: _with_loss_rule(name, stock, read.get(name), step) for name, stock in wanted.stocks.items()}
    stocks = {name: continued(name, stock, saved.stocks, step) for name, stock in stocks.items()}
    return replace(saved, stocks=read | stocks, schedule=wanted.schedule)._laid_out_after(step)


def _with_loss_rule(name: str, stock: SourceIdentity, before: SourceIdentity | None, step: int) -> SourceIdentity:
    """If a source has gained a loss rule, apply it from the next step on, so that earlier steps replay unchanged."""
    if before is None:
        return stock
    if stock == before:
        stock = replace(stock, bos_id=before.bos_id)
    if stock.loss is None:
        return stock
    if before.loss is None:
        log.warning("From step %d on, source %s is trained on with %s.", step + 1, name, stock.loss)
    return replace(stock, loss=replace(stock.loss, first_step=before.loss.first_step if before.loss else step + 1))


def _differences(saved: Recipe, wanted: Recipe, step: int, read: dict[str, SourceIdentity]) -> list[str]:
    """Lists how the config differs on past steps. It may match the previous config, or what was really trained."""
    declared, asked = (_past(timeline(recipe.schedule, saved.steps_in), step) for recipe in (saved, wanted))
    start = saved.stage_start
    trained = {
        max(phase.first_step, start + 1): phase.settings for phase, last in saved.stretches(step) if last > start
    }
    differences = settings_differences(declared, asked) if settings_differences(trained, asked) else []
    old, new = ([skip for skip in recipe.schedule.skips if skip.after_step < step] for recipe in (saved, wanted))
    differences += [f"data.skip: {skip} are no longer listed" for skip in Counter(old) - Counter(new)]
    differences += [f"data.skip: {skip} are new, which needs --rewind" for skip in Counter(new) - Counter(old)]
    if any(settings.packing.needs_boundaries for settings in trained.values()):
        differences += [
            f"boundaries of {name}: {stock.boundaries} -> {wanted.stocks[name].boundaries}"
            for name, stock in read.items()
            if stock.boundaries != wanted.stocks.get(name, stock).boundaries
        ]
    for name, stock in read.items():
        # A recipe that records neither a rule nor files may be from before there were loss rules.
        if (stock.loss or stock.files) and stock.loss != (now := wanted.stocks.get(name, stock).loss):
            plain = "by boundaries alone"
            differences.append(f"loss mask of {name}: {stock.loss or plain} -> {now or plain}")
    return differences


def _past(events: Iterable[tuple[int, Settings]], step: int) -> dict[int, Settings]:
    return {after + 1: settings for after, settings in events if after < step}


@functools.cache
def _adapter() -> TypeAdapter[Recipe]:
    return TypeAdapter(Recipe)
