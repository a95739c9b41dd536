"""Loads a run's data recipe with its history: accepted changes, and data skipped after a divergence."""

import contextlib
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from longstride.data.base.errors import InputError
from longstride.data.corpus.catalog import Catalog, open_catalog
from longstride.data.sampling.checksums import with_files
from longstride.data.sampling.exclusions import find_exclusions
from longstride.data.sampling.identity import Exclusions
from longstride.data.sampling.recipe import Recipe, build_recipe, continue_recipe
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.config import Config
from longstride.trainer.evaluation.sets import check_sets_held_out
from longstride.trainer.evaluation.stored_tokenizer import has_more_tokens
from longstride.trainer.run.branch import branch_schedule, check_branch
from longstride.trainer.run.outcome import Start
from longstride.trainer.run.schedule import TrainingSchedule

log = logging.getLogger(__name__)
RECIPE_FILE = "recipe.json"


class RunData(NamedTuple):
    catalog: Catalog
    recipe: Recipe
    last_step: int


def open_run_data(config: Config, start: Start | None = None) -> RunData:
    """Finds the data that `train` has read and would read with this config. It writes nothing, and needs no device."""
    catalog = open_catalog(config.data, config.model.vocab_size)
    recipe = new_recipe(config, catalog, exclusions_of_run(config, catalog))
    if saved := read_recipe(Path(config.run.dir)):
        step, history = saved
        try:
            recipe = continue_recipe(history, recipe, step, accept_changes=bool(start and start.accept_changes))
        except InputError as error:
            reason = str(error).rpartition("\n")[0] or error
            log.warning("This is for a new run, since the one in %s differs. %s", config.run.dir, reason)
        else:
            return RunData(catalog, recipe, recipe.last_step(config.train.length))
    if start and start.branch_from:
        stored = locate(start.branch_from)
        parent, wanted = check_branch(stored, config, start), TrainingSchedule(config, recipe)
        adds = start.new_stage and has_more_tokens(stored, catalog)
        recipe = branch_schedule(parent, wanted, stored.step, new_stage=start.new_stage, adds_tokens=adds)[0].recipe
    return RunData(catalog, recipe, recipe.last_step(config.train.length))


def new_recipe(config: Config, catalog: Catalog, excluded: dict[str, Exclusions]) -> Recipe:
    return build_recipe(
        config.data, catalog, seed=config.run.seed, batch_size=config.train.batch_size, excluded=excluded
    )


def exclusions_of_run(config: Config, catalog: Catalog) -> dict[str, Exclusions]:
    """The config's excluded documents, and those of the run's last job, which an older checkpoint does not list."""
    recorded = None
    with contextlib.suppress(InputError):  # Training writes the file again, from a checkpoint and the config's lists.
        recorded = read_recipe(Path(config.run.dir))
    return find_exclusions(config.data, catalog, recorded[1].stocks if recorded else {})


def with_corpus_checked(
    schedule: TrainingSchedule, catalog: Catalog, saved: Recipe | None, step: int, *, accept_changes: bool
) -> TrainingSchedule:
    """Checks the corpus against what `saved` read in `step` steps, and records its files. Runs on rank 0."""
    recipe, read = schedule.recipe, saved.stocks_read(step) if saved else {}
    retired = {name: stock for name, stock in read.items() if name not in catalog.sources}
    check_sets_held_out(schedule.config, retired)  # The evaluator checks against the config's own sources.
    old_names = {stock.shards: name for name, stock in retired.items()}
    added = recipe.stocks_read(schedule.total_steps).keys() - (saved.stocks if saved else ())
    for name in () if accept_changes else sorted(added):
        if doubts := catalog.sources[name].doubts:
            raise InputError(f"{doubts[0]}\nTo train on source {name} as it is, pass --accept-changes.")
        if old := old_names.get(recipe.stocks[name].shards):
            raise InputError(
                f"Source {name} holds the tokens that this run has read as {old}. Under a new name they would be read "
                f"again from the start, with their epochs counted from 0.\nCall it {old}, or pass --accept-changes."
            )
    stocks = with_files(recipe.stocks, catalog.sources, read, accept_changes=accept_changes)
    return replace(schedule, recipe=replace(recipe, stocks=stocks))


def read_recipe(run_dir: Path) -> tuple[int, Recipe] | None:
    """The step that a run's recipe was recorded at, and the recipe."""
    path = run_dir / RECIPE_FILE
    try:
        record = json.loads(path.read_bytes())
        return int(record["step"]), Recipe.from_json(dict(record["recipe"]))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError, InputError) as error:
        raise InputError(f"{path} cannot be read: {type(error).__name__}: {error}") from error
