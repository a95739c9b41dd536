"""Adapts the user's config for the checks, so that they touch nothing of the real run. Imports no JAX."""

from pathlib import Path

from longstride.data.base.storage import nearest_existing
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.config.log import REHEARSAL

_OVERRIDES = (
    "checkpoint.archive=null",
    "checkpoint.every=never",
    "checkpoint.keep_every=0",
    "checkpoint.local=null",
    "data.cache=null",
    *REHEARSAL,
    "run.time_limit=null",
    "xla.deterministic=true",  # The checks compare results bit for bit.
    "xla.trace_from=null",
)


def for_checking(config: Config) -> Config:
    return with_overrides(config, _OVERRIDES)


def in_folder(config: Config, run_dir: Path) -> Config:
    return config.model_copy(update={"run": config.run.model_copy(update={"dir": str(run_dir)})})


def beside_the_run(config: Config) -> Path:
    """A place for scratch files that all hosts see: the folder above the run's."""
    return nearest_existing(Path(config.run.dir).parent)
