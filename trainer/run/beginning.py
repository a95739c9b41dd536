"""Records what a run's step 0 was made from, so that a rewind to step 0 gives the same state. Imports no JAX."""

import contextlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from longstride.data.base.durable import json_bytes
from longstride.data.base.errors import InputError, LongstrideError
from longstride.data.base.storage import Folder
from longstride.trainer.checkpoint.format import records
from longstride.trainer.checkpoint.format.lineage import Lineage
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.config import Config
from longstride.trainer.config.changes import Change
from longstride.trainer.config.foreign import Place
from longstride.trainer.run.branch import identity

BEGINNING_FILE = "beginning.json"


@dataclass(frozen=True)
class Beginning:
    init_from: str | None
    init_std: float
    initial_loss_scale: float
    step: int | None = None
    """The checkpoint that `init_from` resolved to. If it names a run, that run may since have saved newer ones."""
    weights: str | None = None
    """A hash of that checkpoint's weights."""

    @classmethod
    def asked(cls, config: Config) -> "Beginning":
        return cls(config.model.init_from, config.model.init_std, config.optimizer.initial_loss_scale)

    @classmethod
    def read(cls, run_dir: Path, run_id: str) -> "Beginning | None":
        try:
            fields = records.read(Folder(str(run_dir)), BEGINNING_FILE)
        except records.DamageError:
            return None
        return cls(**fields["beginning"]) if fields["run_id"] == run_id else None

    def write(self, run_dir: Path, run_id: str) -> None:
        with contextlib.suppress(OSError):  # Each checkpoint holds this record too.
            Folder(str(run_dir)).write(BEGINNING_FILE, records.encode({"run_id": run_id, "beginning": asdict(self)}))

    def applied_to(self, config: Config) -> Config:
        model = config.model.model_copy(update={"init_from": self.init_from, "init_std": self.init_std})
        optimizer = config.optimizer.model_copy(update={"initial_loss_scale": self.initial_loss_scale})
        return config.model_copy(update={"model": model, "optimizer": optimizer})

    def find_weights(self, checkpoint: str) -> StoredStep:
        """Returns the recorded weights if `checkpoint` still has them, or else whatever it names now."""
        stored = locate(checkpoint)
        if self.weights in (None, _hash(stored)):
            return stored
        with contextlib.suppress(InputError):
            return locate(f"{checkpoint}@{self.step}")
        return stored

    def with_weights(self, stored: StoredStep | None) -> "Beginning":
        return replace(self, step=stored.step, weights=_hash(stored)) if stored else self

    def changes_to(self, other: "Beginning") -> list[Change]:
        """Lists the differences. The same weights at another path are no difference."""
        found = [
            Change("model.init_std", self.init_std, other.init_std),
            Change("optimizer.initial_loss_scale", self.initial_loss_scale, other.initial_loss_scale),
        ]
        is_same = self.weights == other.weights if self.weights else bool(self.init_from) == bool(other.init_from)
        weights = [] if is_same else [Change("model.init_from", self._origin, other._origin)]
        return weights + [change for change in found if change.before != change.after]

    @property
    def _origin(self) -> str:
        return f"{self.init_from} (step {self.step}, weights {self.weights})" if self.weights else str(self.init_from)


def choose_beginning(
    config: Config, recorded: Beginning | None, accept_changes: bool
) -> tuple[Beginning, StoredStep | None]:
    """Returns the config's beginning and its weights. Without `accept_changes` they must match `recorded`."""
    asked = Beginning.asked(config)
    if recorded and accept_changes and recorded.init_from != asked.init_from:
        recorded = None
    stored = (recorded or asked).find_weights(asked.init_from) if asked.init_from else None
    chosen = asked.with_weights(stored)
    if changes := recorded.changes_to(chosen) if recorded and not accept_changes else []:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"The run would not begin at step 0 as it did before:{listed}\n"
            "Put that back. To begin it anew in this way, give --rewind 0 --accept-changes."
        )
    return chosen, stored


def refuse_other_weights(recorded: Beginning, init_from: str) -> None:
    """Refuses another `init_from` on resume, which would be ignored. A path that no longer exists is allowed."""
    try:
        found = replace(recorded, init_from=init_from).with_weights(recorded.find_weights(init_from))
    except LongstrideError:
        return
    if changes := recorded.changes_to(found):
        raise InputError(
            f"The run did not begin from the weights that the config now names:\n  {changes[0]}\n"
            "To train those, choose another run.dir. To go on with this run's own weights, add --accept-changes."
        )


def locate_parent(lineage: Lineage) -> StoredStep:
    """Finds the checkpoint that a branch began from, and checks that no other has taken its place."""
    parent = lineage.parent or {}
    Place(parent["location"], parent["options"]).require("The run's lineage", "branch again into a new run.dir")
    stored = locate(parent["location"], parent["options"])
    if any(parent.get(key, value) != value for key, value in identity(stored).items()):
        raise InputError(f"{stored.location} is no longer the checkpoint that this run branched from.")
    return stored


def _hash(stored: StoredStep) -> str:
    weights = {name: array.fingerprint for name, array in stored.arrays.items() if name.startswith("params/")}
    return records.sha256(json_bytes(sorted(weights.items())))[:16]
