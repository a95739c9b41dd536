"""Checks a run that begins at another run's checkpoint, by `--from` or `model.init_from`. Imports no JAX."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from longstride.data.base.errors import FaultError, InputError, LongstrideError
from longstride.data.base.schema import Section, resolve_location
from longstride.data.base.storage import Folder
from longstride.data.sampling.recipe import Recipe, continue_recipe
from longstride.data.sampling.repeats import read_again
from longstride.trainer.checkpoint.format.lineage import Lineage
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.checkpoint.tiers import archive_of, read_lineage
from longstride.trainer.config import Config
from longstride.trainer.config.changes import Change, changes, differences
from longstride.trainer.config.loader import validate
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.evaluation.sets import check_sets_held_out
from longstride.trainer.run.outcome import Start
from longstride.trainer.run.schedule import TrainingSchedule
from longstride.trainer.run.stage import check_stage

log = logging.getLogger(__name__)


def find_parent(config: Config, start: Start, check_fit: Callable[[StoredStep], None]) -> dict[str, Any]:
    """Returns the lineage's record of `--from`. A branch that has begun reuses it, so its parent may be gone."""
    try:
        given = resolve_location(start.branch_from or "")
    except ValueError as error:
        raise InputError(f"--from: {error}.") from None
    asked = {"given": given, "new_stage": start.new_stage}

    def recorded_in(lineage: Lineage | None) -> dict[str, Any] | None:
        return lineage.parent | asked if lineage and lineage.parent and lineage.parent["given"] == given else None

    if recorded := recorded_in(read_lineage(Folder(config.run.dir))):
        return recorded
    try:
        stored = locate(start.branch_from or "")
        check_fit(stored)
        check_branch(stored, config, start)
    except LongstrideError:
        if recorded := recorded_in(_archived_lineage(config)):
            return recorded
        raise
    return asked | {"location": stored.location, "options": dict(stored.folder.options)} | identity(stored)


def identity(stored: StoredStep) -> dict[str, Any]:
    run_id, name = stored.lineage.run_id, stored.lineage.generation_name(stored.generation)
    return {"run_id": run_id, "generation": stored.generation, "generation_name": name, "step": stored.step}


def check_has_state(stored: StoredStep) -> None:
    if "iterator" not in stored.item_hashes:
        raise InputError(f"{stored.location} holds no training state. To start from its weights: model.init_from")


def check_branch(stored: StoredStep, config: Config, start: Start) -> TrainingSchedule:
    """Refuses a branch that would train nothing or undo its parent's data phases. Returns the parent's schedule."""
    check_has_state(stored)
    saved = TrainingSchedule.of_checkpoint({name: stored.item(name) for name in ("config", "recipe")}, stored.location)
    problem = f"A branch from step {stored.step:,} would train nothing"
    if not start.new_stage and (last := saved.recipe.last_step(config.train.length)) <= stored.step:
        raise InputError(
            f"{problem}: with train.length of {config.train.length}, it ends at step {last:,}.\n"
            "Raise train.length, or add --new-stage to count it and the schedule from the branch."
        )
    if start.stop_at is not None and start.stop_at <= stored.step:
        raise InputError(f"{problem} with --stop-at {start.stop_at}. Step numbers go on from the parent's.")
    if start.new_stage and not start.accept_changes:
        check_stage(saved, config, stored.step)
    check_sets_held_out(config, saved.recipe.stocks_read(stored.step))
    return saved


def branch_schedule(
    saved: TrainingSchedule, wanted: TrainingSchedule, step: int, *, new_stage: bool, adds_tokens: bool = False
) -> tuple[TrainingSchedule, list[Change]]:
    """Returns the schedule of a branch after `step` steps of `saved`, and the differences between the two."""
    larger = next((s.tokenizer for s in wanted.recipe.stocks.values() if s.tokenizer and adds_tokens), None)
    recipe = continue_recipe(
        saved.recipe.with_tokenizer(larger), wanted.recipe, step, accept_changes=True, new_stage=new_stage
    )
    schedule, before, after = TrainingSchedule(wanted.config, recipe), saved.config, wanted.config
    found = [change for change in changes(before, after) if change.key != "run.dir"]
    if rate := schedule.rate_change(saved, step + 1):
        found.append(rate)
    warm_up_changed = after.optimizer.warmup != before.optimizer.warmup
    if warm_up_changed and not new_stage and recipe.last_step(after.optimizer.warmup) <= step:
        log.warning("optimizer.warmup is over by step %d. To warm up from there, branch with --new-stage.", step)
    _warn_of_repeats(schedule, step)
    return schedule, found


def _warn_of_repeats(schedule: TrainingSchedule, step: int) -> None:
    recipe, total = schedule.recipe, Counter[str]()
    for (_, last), again in zip(
        recipe.stretches(schedule.total_steps), read_again(recipe, schedule.total_steps), strict=True
    ):
        total.update(again if last > step else {})
    for name, share in (+total).items():
        log.warning(f"Source {name} gets a new order in mid-epoch: {100 * share:.3g}% of its text will be read twice.")


def warn_of_initial_weights(weights: StoredStep, schedule: TrainingSchedule) -> None:
    """Warns if the weights were trained with other model settings, or on data that this run will read again.

    Refuses a setting that differs only because the config leaves it unset, and a validation set that they trained on.
    """
    theirs = validate(ModelConfig, weights.item("config")["model"], weights.location)
    for change in differences(theirs.architecture(), schedule.config.model.architecture()):
        if not _is_stated(schedule.config.model, change.key):
            raise InputError(
                f"The initial weights were trained with model.{change.key}: {change.before}, and the config leaves it "
                f"at {change.after}. State it in the config: as theirs, or as {change.after} if that is meant."
            )
        log.warning("The initial weights were trained with another model.%s", change)
    if "recipe" not in weights.item_hashes:
        return
    past, coming = Recipe.from_json(weights.item("recipe")), schedule.recipe
    check_sets_held_out(schedule.config, past.stocks_read(weights.step))
    read = [(past.stocks[name], drawn.epochs) for name, drawn in past.drawn(weights.step).items() if drawn.tokens]
    for name, drawn in coming.drawn(schedule.total_steps).items():
        if drawn.tokens and (epochs := sum(e for stock, e in read if not stock.change_to(coming.stocks[name]))):
            log.warning(
                f"The initial weights have seen {epochs:.3g} epochs of source {name}, and this run will repeat that "
                "data: model.init_from reads from the start. To go on from a run's place, use --from CKPT --new-stage."
            )


def _is_stated(section: Any, key: str) -> bool:
    name, _, rest = key.partition(".")
    return not isinstance(section, Section) or (
        name in section.model_fields_set and (not rest or _is_stated(getattr(section, name), rest))
    )


def _archived_lineage(config: Config) -> Lineage | None:
    try:
        return archive.find_run(config.run.dir) if (archive := archive_of(config.checkpoint)) else None
    except LongstrideError:
        raise
    except Exception as error:  # Each store has its own exceptions.
        raise FaultError(f"--from cannot be used, and the archive cannot say if the run has begun: {error}") from error
