"""Writes and reads the files that describe a run in its run folder, such as `config.yaml`. Imports no JAX."""

import logging
from pathlib import Path

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.data.base.storage import Folder
from longstride.trainer.checkpoint.format.lineage import LINEAGE_FILE
from longstride.trainer.checkpoint.locate import archive_named
from longstride.trainer.checkpoint.tiers import read_lineage
from longstride.trainer.config import Config
from longstride.trainer.config.foreign import Place, data_places, saved_config
from longstride.trainer.config.loader import save_config
from longstride.trainer.metrics.step_log import EVAL_FILE, METRICS_FILE
from longstride.trainer.run.recipe import RECIPE_FILE
from longstride.trainer.run.schedule import TrainingSchedule

log = logging.getLogger(__name__)
CONFIG_FILE = "config.yaml"
_HEADER = "# The resolved config of this run, written again at each start.\n"


def refuse_foreign(run_dir: Path) -> None:
    """Refuses a folder that is not a run but holds files that a run would overwrite."""
    config = run_dir / CONFIG_FILE
    try:
        if (run_dir / LINEAGE_FILE).exists() or (config.is_file() and config.read_bytes().startswith(_HEADER.encode())):
            return
        taken = [name for name in (CONFIG_FILE, METRICS_FILE, EVAL_FILE, RECIPE_FILE) if (run_dir / name).exists()]
    except OSError as error:
        raise InputError(f"run.dir: {run_dir} cannot be used: {error.strerror}.") from error
    if taken and read_lineage(Folder(str(run_dir))) is None:
        raise InputError(
            f"{run_dir} is not a Longstride run, and a run would overwrite its {' and '.join(taken)}. "
            "Choose another run.dir."
        )


def last_config(run_dir: Path) -> Config | None:
    """The model and data settings of the run's last job, or None if they cannot be read."""
    try:
        return saved_config(run_dir / CONFIG_FILE)
    except InputError:
        return None


def named_places(run_dir: Path) -> list[Place]:
    """The places outside the run folder that its lineage and its config name."""
    if (lineage := read_lineage(run := Folder(str(run_dir)))) is None:
        raise InputError(f"{run_dir} is not a run folder.")
    config, parent = last_config(run_dir), lineage.parent
    began = [Place(parent["location"], parent["options"])] if parent else []
    others = [place for place in [*began, *(data_places(config) if config else [])] if place.is_remote]
    return [*filter(None, [archive_named(run, lineage)]), *others]


def describe_run(schedule: TrainingSchedule, step: int) -> None:
    run_dir = Path(schedule.config.run.dir)
    try:
        save_config(schedule.config, run_dir / CONFIG_FILE, _HEADER)
        durable.write_json(run_dir / RECIPE_FILE, {"step": step, "recipe": schedule.recipe.to_json()})
    except OSError as error:  # Each checkpoint holds the config and the recipe too.
        log.warning("%s and %s cannot be written in %s: %s", CONFIG_FILE, RECIPE_FILE, run_dir, error)
