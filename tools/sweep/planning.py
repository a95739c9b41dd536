"""Turns a grid into trials, checks them all before any starts, and finds the steps they can share. Imports no JAX."""

import itertools
import json
import logging
import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from longstride.data.base.errors import InputError
from longstride.data.base.redaction import redact_values
from longstride.data.base.units import Span
from longstride.data.corpus.catalog import Catalog, open_catalog
from longstride.data.sampling.recipe import build_recipe
from longstride.tools.sweep.grid import Choice
from longstride.tools.sweep.trials import Stock, Trial, decides_loss, is_within
from longstride.trainer.config import Config
from longstride.trainer.config.changes import differences
from longstride.trainer.config.loader import load_config
from longstride.trainer.costs.size import flops_per_token, parameter_count
from longstride.trainer.run.schedule import TrainingSchedule
from longstride.trainer.run.vocabulary import load_run_config

log = logging.getLogger(__name__)
_LENGTHS = ("train.length", "optimizer.decay", "optimizer.horizon")
_LONGEST_NAME = 100
"""In bytes."""


@dataclass
class Job:
    trial: Trial
    config: Config
    arguments: list[str]
    """The config and its overrides, for `train`."""
    parent: Trial | None = None
    """The trial from whose fork this one branches. It ends bit for bit as if it had trained from step 0."""

    @property
    def own_flops(self) -> float:
        return self.trial.flops * (1 - (self.parent.fork if self.parent else 0) / self.trial.steps)


@dataclass
class Planner:
    source: str
    overrides: Sequence[str]
    folder: Path
    _catalogs: dict[str, Catalog] = field(default_factory=dict)

    def plan(self, grid: Sequence[Choice], recorded: Sequence[Trial], done: Collection[str]) -> list[Job]:
        """Makes a job for each choice. A trial that the folder already has is known by its config and keeps its
        name."""
        swept = {key for choice in grid for key in choice.overrides}
        known, names = {_identity(t, swept): t for t in recorded}, {trial.name.lower(): trial for trial in recorded}
        jobs: dict[str, Job] = {}
        for choice in grid:
            try:
                job = self.job(choice)
            except InputError as error:
                raise InputError(f"Trial {choice.name}: {error}") from error
            if (identity := _identity(job.trial, swept)) in jobs:
                raise InputError(f"{jobs[identity].trial.name} and {choice.name} would be the same run.")
            job.trial.name = known[identity].name if identity in known else self._new_name(job.trial, names, swept)
            job.arguments.append(f"run.dir={self.folder / job.trial.name}")
            jobs[identity] = job
            names.setdefault(job.trial.name.lower(), job.trial)
        models = [job.config.model for job in jobs.values()]
        if len({model.head_dim for model in models if model.base and not model.base.head_dim}) > 1:
            log.warning(
                "The trials' heads differ in size. For model.base to allow for that, state model.base.head_dim."
            )
        finished = [trial for trial in recorded if trial.name in done]
        _share_trunks(list(jobs.values()), finished, swept)
        return list(jobs.values())

    def job(self, choice: Choice, check: bool = True) -> Job:
        overrides = [*self.overrides, *(f"{key}={value}" for key, value in choice.overrides.items())]
        name = re.sub(r"[^\w.+-]+|^\W", "_", choice.name).encode()[:_LONGEST_NAME].decode(errors="ignore") or "_"
        config = load_run_config(self.source, [*overrides, f"run.dir={self.folder / name}"])
        if not config.eval.sets:
            raise InputError("A sweep compares validation losses. Give eval.sets, like eval.sets.web.path=DIR.")
        typed = load_config(self.source, overrides).optimizer
        spans = {"optimizer.warmup": typed.warmup, "optimizer.decay": typed.decay}
        percentages = {key: str(span) for key, span in spans.items() if span and span.unit == "%"}
        asked = {"name": name, "overrides": redact_values(choice.overrides), "percentages": percentages}
        trial = self.describe(config, check).model_copy(update=asked)
        if trial.fork and not config.checkpoint.keep_every:
            overrides.append(f"checkpoint.keep_every={trial.fork}")
        return Job(trial, config, [self.source, *overrides])

    def describe(self, config: Config, check: bool = True) -> Trial:
        """Works out a config's size and cost. Without `check`, it may exceed a source's max_epochs."""
        recipe = build_recipe(config.data, self._open(config), seed=config.run.seed, batch_size=config.train.batch_size)
        schedule = TrainingSchedule(config, recipe)
        if check:
            schedule.check()
        steps, tokens, limits = schedule.total_steps, schedule.total_tokens, recipe.schedule.max_epochs
        return Trial(
            parameters=parameter_count(config.model),
            steps=steps,
            tokens=tokens,
            flops=sum(
                (phase.tokens_after(last) - phase.tokens_before) * flops_per_token(config.model, phase.settings.seq_len)
                for phase, last in recipe.stretches(steps)
            ),
            sources={
                name: Stock(share=each.tokens / tokens, tokens=recipe.stocks[name].tokens, max_epochs=limits.get(name))
                for name, each in recipe.drawn(steps).items()
            },
            fork=_fork(schedule),
            config=config.model_dump(mode="json"),
        )

    def _open(self, config: Config) -> Catalog:
        data = config.data.model_dump_json(exclude={"sources": {"__all__": {"weight"}}})
        if (key := f"{config.model.vocab_size} {data}") not in self._catalogs:
            self._catalogs[key] = open_catalog(config.data, config.model.vocab_size)
        return self._catalogs[key]

    def _new_name(self, trial: Trial, taken: dict[str, Trial], swept: Collection[str]) -> str:
        if twin := next((other for other in taken.values() if other.overrides == trial.overrides), None):
            changed = "".join(f"\n  {each}" for each in differences(_decisive(twin, swept), _decisive(trial, swept)))
            raise InputError(
                f"The config has changed since {self.folder / twin.name} was begun:{changed}\n"
                "Undo that, sweep over these keys too, or choose another --out."
            )
        names = (trial.name if number == 1 else f"{trial.name}_{number}" for number in itertools.count(1))
        return next(name for name in names if name.lower() not in taken and not (self.folder / name).exists())


def _fork(schedule: TrainingSchedule) -> int:
    """The last step that a longer run would share. If the user keeps milestones, it is the last one by then."""
    config, optimizer, last = schedule.config, schedule.config.optimizer, schedule.total_steps
    if optimizer.schedule not in ("wsd", "constant") or config.divergence.rewind:  # A rewind depends on past saves.
        return 0
    never = optimizer.model_copy(update={"horizon": Span(2**62, optimizer.warmup.unit)})
    endless = replace(schedule, config=config.model_copy(update={"optimizer": never}))
    level = bisect_left(range(1, last + 1), True, key=lambda step: schedule.lr(step) != endless.lr(step))
    worthwhile = range(level, last // 4, -1)
    return next((step for step in worthwhile if not config.checkpoint.keep_every or schedule.is_milestone(step)), 0)


def _share_trunks(jobs: Sequence[Job], finished: Sequence[Trial], swept: Collection[str]) -> None:
    """Among trials that differ only in length, makes each branch from the latest fork before its own."""
    families: dict[str, list[Trial]] = {}
    for trial in (*finished, *(job.trial for job in jobs)):
        families.setdefault(_identity(trial, swept, _LENGTHS), []).append(trial)
    for job in jobs:
        earlier = (each for each in families[_identity(job.trial, swept, _LENGTHS)] if 0 < each.fork < job.trial.fork)
        job.parent = max(earlier, key=lambda trial: trial.fork, default=None)


def _identity(trial: Trial, swept: Collection[str], but_for: Collection[str] = ()) -> str:
    return json.dumps({key: v for key, v in _decisive(trial, swept).items() if key not in but_for}, sort_keys=True)


def _decisive(trial: Trial, swept: Collection[str]) -> dict[str, Any]:
    """Returns the settings that affect the trial's loss, and any others that are swept, such as the mesh."""
    return {key: value for key, value in trial.settings.items() if decides_loss(key) or is_within(key, swept)}
