"""What a tier is, and the layout that tiers share: a lineage file, and folders of steps named by number."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from longstride.data.base import durable
from longstride.data.base.storage import Folder
from longstride.data.base.units import Span
from longstride.trainer.checkpoint.format import records
from longstride.trainer.checkpoint.format.lineage import LINEAGE_FILES, Lineage, most_advanced
from longstride.trainer.checkpoint.format.records import DamageError
from longstride.trainer.checkpoint.format.stored import (
    MILESTONE_ITEM,
    OUR_ENTRIES,
    PIN_FILE,
    StoredStep,
    is_step,
    read_step,
)

ANY_STEP = range(2**63 - 1)
CHECKPOINTS_FOLDER = "checkpoints"
LOCAL_FOLDER = "local-steps"
_STEP_NAME = re.compile(r"0|[1-9][0-9]*")


@dataclass(frozen=True)
class Listed:
    """A step's folder as found. `stored` is None, and `problem` says why, if its description cannot be trusted."""

    step: int
    tier: str
    folder: Folder
    stored: StoredStep | None
    pinned: bool
    problem: str | None = None
    is_whole: bool = False
    """Whether the tier lists a step only once it is fully written. Such a step is worth trying without a seal."""

    @property
    def verified(self) -> bool:
        return self.sealed_at is not None

    @property
    def sealed_at(self) -> float | None:
        return self.stored.seal.sealed_at if self.stored and self.stored.seal else None

    def belongs_to(self, lineage: Lineage) -> bool:
        """A step whose manifest is damaged counts as belonging, so that it is reported and not skipped silently."""
        return self.stored is None or self.stored.lineage.leads_to(lineage, self.step)


class Tier(Protocol):
    """A place that holds steps and a copy of the lineage. Only the leader calls it, and any call may raise.

    Resuming, going back, retention and `checkpoint list` use only this protocol. It does not cover how steps get there.
    """

    name: str
    """The name in events and in `checkpoint list`."""
    title: str
    """The name in messages."""
    root: Folder
    keep: int | None
    """How many of its newest verified steps stay. None keeps all."""
    keep_every: int | Span
    """Steps that are multiples of this are kept too, as are those that were saved as milestones."""
    patience: float
    """How many seconds to keep retrying when the job cannot go on without this tier."""
    is_slow: bool
    """If true, a save does not wait for this tier. The thread that copies steps to it also prunes it."""

    def steps(self, lineage: Lineage, among: range = ANY_STEP) -> Iterator[Listed]:
        """The steps of the run's current history, newest first. Each is read only when the caller reaches it."""

    def read_lineage(self, run_id: str) -> Lineage | None: ...

    def write_lineage(self, lineage: Lineage) -> None: ...

    def find_run(self, run_dir: str) -> Lineage | None:
        """The run that was last trained in that folder."""

    def set_damaged_aside(self, folder: Folder) -> str:
        """Take a step out of use, and say what was done."""

    def retire(self, folder: Folder) -> None:
        """Delete a step. A crash must not leave a part of it that looks whole."""


def list_steps(parent: Folder, tier: str, among: range = ANY_STEP, *, is_whole: bool = False) -> Iterator[Listed]:
    """Lists the steps in a folder, newest first."""
    for step in reversed([step for step in step_numbers(parent) if step in among]):
        folder = parent / step
        try:
            stored = read_step(folder)
            if stored.step != step:
                raise DamageError(f"{folder} holds step {stored.step}.")
        except DamageError as error:
            if is_step(folder):
                yield Listed(step, tier, folder, None, folder.has(PIN_FILE), str(error), is_whole)
        else:
            yield Listed(step, tier, folder, stored, folder.has(PIN_FILE), None, is_whole)


def is_multiple(step: int, keep_every: int | Span) -> bool:
    """Whether a step is a milestone by its number."""
    return isinstance(keep_every, int) and keep_every > 0 and step % keep_every == 0


def was_milestone(stored: StoredStep) -> bool:
    """The seals of earlier releases do not record this, so their steps are judged by the config that they hold."""
    if stored.milestone is not None:
        return stored.milestone
    try:
        config = stored.optional_item("config")
        return MILESTONE_ITEM in stored.item_hashes or is_multiple(stored.step, config["checkpoint"]["keep_every"])
    except (KeyError, TypeError):  # A user's own loop may save anything under that name.
        return MILESTONE_ITEM in stored.item_hashes
    except DamageError:
        return True


def step_numbers(parent: Folder) -> list[int]:
    return sorted(int(name) for name in parent.names() if _STEP_NAME.fullmatch(name))


def recorded_lineages(run: Folder) -> list[Lineage | None]:
    """Each copy of the lineage in a run's folder of any tier; None for one that is torn or missing."""

    def read(name: str) -> Lineage | None:
        try:
            return Lineage.from_json(records.read(run, name))
        except DamageError:
            return None

    return [read(name) for name in LINEAGE_FILES]


def read_lineage(run: Folder) -> Lineage | None:
    """The lineage in a run's folder of any tier. Each step also stores the lineage as it was at its save. That one is
    used if both lineage files are lost, or if it is newer than they are, as after a crash in the middle of a save."""
    recorded = most_advanced(filter(None, recorded_lineages(run)))
    carried = [listed.stored for listed in list_steps(run / CHECKPOINTS_FOLDER, "") if listed.stored]
    for name in [] if recorded else [name for name in run.names() if name.startswith(("generation-", LOCAL_FOLDER))]:
        carried += itertools.islice((listed.stored for listed in list_steps(run / name, "") if listed.stored), 1)
    ahead = [stored.lineage for stored in carried if recorded is None or recorded.precedes(stored.lineage)]
    return most_advanced(filter(None, [recorded, *ahead]))


def write_lineage(run: Folder, lineage: Lineage) -> None:
    content = records.encode(lineage.to_json())
    for name in LINEAGE_FILES:
        run.write(name, content)


def set_pinned(step: Folder, pinned: bool) -> None:
    if not pinned:
        step.remove(PIN_FILE)
    elif step.is_local and step.deadline is None:
        durable.write_bytes(step.path / PIN_FILE, b"")  # Fails, and makes no folder, if the step has just been pruned.
    else:
        step.write(PIN_FILE, b"")


def added_by_others(step: Folder) -> list[str]:
    return [name for name in step.names() if name not in OUR_ENTRIES and not name.endswith(durable.PARTIAL_SUFFIX)]
