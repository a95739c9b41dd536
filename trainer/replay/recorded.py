"""Reads what a run recorded about a range of steps, and finds where a replay of them starts. Imports no JAX."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longstride.data.base.errors import InputError, MissingPathError
from longstride.data.base.storage import Folder
from longstride.data.sampling.recipe import Recipe
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.checkpoint.locate import list_checkpoints
from longstride.trainer.checkpoint.tiers import read_lineage
from longstride.trainer.config import Config
from longstride.trainer.config.foreign import Place, as_recorded, stored_config
from longstride.trainer.config.yaml_text import read_yaml
from longstride.trainer.metrics.events import Record, read_events, read_records
from longstride.trainer.metrics.fields import is_sound_step
from longstride.trainer.metrics.step_log import METRICS_FILE
from longstride.trainer.run.beginning import Beginning, locate_parent
from longstride.trainer.run.folder import CONFIG_FILE
from longstride.trainer.run.recipe import RECIPE_FILE, read_recipe


@dataclass(frozen=True)
class Recorded:
    run_dir: Path
    steps: range
    """The steps that are compared. The replay begins earlier, at `origin`."""
    origin: StoredStep | None
    """The checkpoint that the replay starts from, or None for step 0."""
    recipe: Recipe
    records: dict[int, Record]
    checkpoints: dict[int, StoredStep]
    events: list[Record]
    beginning: Beginning | None

    @classmethod
    def read(cls, run_dir: Path, steps: range) -> "Recorded":
        if (lineage := read_lineage(Folder(str(run_dir)))) is None:
            raise MissingPathError(f"{run_dir} is not a run folder.")
        if (recipe := read_recipe(run_dir)) is None:
            raise InputError(f"{run_dir} has no {RECIPE_FILE}. The run's next start writes it again.")
        listed = reversed(list_checkpoints(run_dir, among=range(steps.stop)))  # So that the run folder's copies win.
        held = {each.step: each.stored for each in listed if each.verified and each.stored}
        origin = held.get(max((step for step in held if step < steps.start), default=0))
        if origin is None and lineage.parent:
            origin = locate_parent(lineage)
            if origin.step >= steps.start:
                raise InputError(f"The run branched at step {origin.step}. Replay earlier steps in its parent.")
        needed = range(origin.step + 1 if origin else 1, steps.stop)
        logged = read_records(run_dir / METRICS_FILE, is_sound_step)
        records = {record["step"]: record for record in logged if record["step"] in needed}
        if missing := next((step for step in needed if records.get(step, {}).get("lr") is None), None):
            raise InputError(f"{run_dir / METRICS_FILE} has no record of step {missing}, so it cannot be replayed.")
        return cls(
            run_dir,
            steps,
            origin,
            recipe[1],
            records,
            held,
            read_events(run_dir),
            Beginning.read(run_dir, lineage.run_id),
        )

    @property
    def origin_step(self) -> int:
        return self.origin.step if self.origin else 0

    def config(self, overrides: Sequence[str]) -> Config:
        """The config that these steps ran with, less the keys that a stored config may not set (see foreign.py)."""
        values, where = self._stored_config()
        recorded = as_recorded(values, where)
        recorded = self.beginning.applied_to(recorded) if self.beginning else recorded
        return stored_config(recorded.model_dump(mode="json"), where, overrides, reads="data")

    def xla_flags(self) -> tuple[str, ...]:
        return as_recorded(*self._stored_config()).xla.flags

    def initial_weights(self, config: Config) -> StoredStep | None:
        if config.model.init_from is None:
            return None
        Place(config.model.init_from).require(self.run_dir, "give a copy's path as model.init_from")
        recorded = self.beginning or Beginning.asked(config)
        stored = recorded.find_weights(config.model.init_from)
        if recorded.changes_to(recorded.with_weights(stored)):
            raise InputError(f"{stored.location} does not hold the weights that the run began from.")
        return stored

    def _stored_config(self) -> tuple[Any, str]:
        """The config of these steps, and where it was found. The run folder holds only the last job's config."""
        changes = sorted(event.get("step") or 0 for event in self.events if event["event"] == "config_changed")
        if not (later := [step for step in changes if step > self.origin_step]):
            return read_yaml(self.run_dir / CONFIG_FILE), str(self.run_dir / CONFIG_FILE)
        if later[0] < self.steps[-1]:
            raise InputError(f"The config was changed after step {later[0]}. Replay the two sides separately.")
        since = max((step for step in changes if step <= self.origin_step), default=0)
        witnesses = list_checkpoints(self.run_dir, among=range(since + 1, later[0] + 1))
        if (stored := next((each.stored for each in witnesses if each.verified), None)) is None:
            raise InputError(f"The config was changed after step {later[0]}, and no checkpoint holds the one before.")
        return stored.item("config"), f"the config of {stored.location}"

    def starts(self) -> list[Record]:
        """The `start` events of the jobs whose steps the replay repeats, newest first."""
        found, until = [], self.steps[-1]
        for event in reversed(self.events):
            if event["event"] == "start" and (event.get("step") or 0) < until > self.origin_step:
                found.append(event)
                until = event.get("step") or 0
        return found
