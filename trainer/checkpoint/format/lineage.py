"""The lineage: the record of a run's rewinds, which decides which stored steps still count. Pure functions.

1. Every departure from the recorded history starts a generation (`resumed_at`, `rewound`).
2. Generations from two starts are never confused (`Rewind.id`, `leads_to`).
3. A lineage only grows: a record is replaced only by one that it `precedes`.
4. One run folder owns a run's place in another tier (`check_owner`, `reconcile`).

A rewind waits for the archive, but a fall-back does not. So a step that the run fell back from can return in one case:
every record of the fall-back, and every step saved since, is destroyed before the archive hears of it. With no archive,
a lost lineage is rebuilt from the steps, and a rewind since the last save is lost. Object stores offer no lock, so two
copies of a run folder that first write at the same moment both succeed. One of them is refused at its next write.
"""

import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from longstride.data.base.errors import InputError
from longstride.trainer.checkpoint.format.records import DamageError

LINEAGE_FILE = "lineage.json"
LINEAGE_FILES = (LINEAGE_FILE, "lineage-copy.json")
FALL_BACK = "fall-back"
"""The reason recorded when the newest step could not be restored, so the run resumed from an older one."""


@dataclass(frozen=True)
class Rewind:
    step: int
    """The new generation goes on from this step of the one before."""
    reason: str
    skip: int = 0
    """How many steps' worth of data the run skips from there."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    """Empty in format 1."""
    request: str = ""
    """For `--rewind`: a hash of the config that it was given with."""


@dataclass(frozen=True)
class Lineage:
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    created: float = field(default_factory=time.time)
    parent: dict[str, Any] | None = None
    """The checkpoint that the run branched from, and as `new_stage` whether it began a stage there."""
    rewinds: tuple[Rewind, ...] = ()
    ever_sealed: bool = False
    """Once set, a job that finds no good step stops instead of starting from zero."""
    run_dir: str = ""
    """The run folder's path. A job that has lost its run folder finds its run in the archive by this."""
    archive: dict[str, Any] | None = None
    head: int = 0
    """The newest step that this generation has written, or the one that it began from."""
    changes: dict[str, int] = field(default_factory=dict)
    """A version vector: how often each start of a job has changed this record."""

    @property
    def generation(self) -> int:
        return len(self.rewinds)

    @property
    def chosen_history(self) -> str:
        """A name that changes whenever the run chooses to go back."""
        return f"{self.run_id}-{len(self.chosen_rewinds())}"

    def generation_name(self, generation: int) -> str:
        unique = self.rewinds[generation - 1].id if generation else ""
        return f"generation-{generation}" + (f"-{unique}" if unique else "")

    def changed_by(self, start: str, **fields: Any) -> "Lineage":
        return replace(self, changes=self.changes | {start: self.changes.get(start, 0) + 1}, **fields)

    def rewound(self, rewind: Rewind) -> "Lineage":
        ever_sealed = self.ever_sealed and rewind.step > 0
        return replace(self, rewinds=(*self.rewinds, rewind), ever_sealed=ever_sealed, head=rewind.step)

    def resumed_at(self, step: int) -> "Lineage":
        """Resuming before the newest step starts a generation, since the later steps may still exist out of reach."""
        return self.rewound(Rewind(step, FALL_BACK)) if step < self.head else replace(self, head=step)

    def precedes(self, other: "Lineage") -> bool:
        """Whether `other` is this record, or has grown from it."""
        same_past = self.run_id == other.run_id and self.rewinds == other.rewinds[: self.generation]
        return same_past and all(count <= other.changes.get(start, 0) for start, count in self.changes.items())

    def holds(self, generation: int, step: int) -> bool:
        """Whether that step of that generation is still part of the run, and was not abandoned by a rewind."""
        return generation <= self.generation and all(step <= rewind.step for rewind in self.rewinds[generation:])

    def leads_to(self, present: "Lineage", step: int) -> bool:
        """Whether a step that was saved with this lineage is part of the history of `present`."""
        return self.precedes(present) and present.holds(self.generation, step)

    def chosen_rewinds(self, since: int = 0) -> list[Rewind]:
        """The rewinds without the fall-backs, after which the run must go on as if nothing had happened."""
        return [rewind for rewind in self.rewinds[since:] if rewind.reason != FALL_BACK]

    def skips_since(self, generation: int) -> list[Rewind]:
        """The skips of data that still hold, and that a checkpoint of that generation does not know about."""
        chosen = self.chosen_rewinds(generation)
        return [r for place, r in enumerate(chosen) if r.skip and all(r.step <= later.step for later in chosen[place:])]

    def data_between(self, step: int, later: int) -> int:
        """How many steps' data lies between two steps, counting what was jumped over on the way."""
        return later - step + sum(rewind.skip for rewind in self.skips_since(0) if step < rewind.step < later)

    def to_json(self) -> dict[str, Any]:
        rewinds = [{key: value for key, value in asdict(r).items() if key != "request" or value} for r in self.rewinds]
        return asdict(self) | {"rewinds": rewinds}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Lineage":
        rewinds = tuple(Rewind(**{"id": ""} | rewind) for rewind in fields["rewinds"])
        if not all(re.fullmatch(r"[\w-]*", name) for name in (fields["run_id"], *(rewind.id for rewind in rewinds))):
            raise DamageError("The lineage has an id that cannot name a folder.")
        return replace(cls(**fields), rewinds=rewinds)


def most_advanced(copies: Iterable[Lineage]) -> Lineage | None:
    """The latest of several versions of one lineage. Among equals, the first is taken."""
    return max(copies, key=lambda c: (sum(c.changes.values()), c.generation, c.head, c.ever_sealed), default=None)


def check_owner(ours: Lineage, theirs: Lineage | None, where: object) -> None:
    """A run folder may write to another tier only if its lineage includes every change in that tier's lineage."""
    if theirs is not None and not theirs.precedes(ours):
        raise InputError(
            f"This run's place in {where} belongs to another copy of its folder, in {theirs.run_dir}, which has gone "
            "on without this one. Go on there; or give this one another checkpoint.archive.path; or branch with --from."
        )


def check_parent(lineage: Lineage, asked: dict[str, Any], run: object) -> None:
    """`--from` may be given again, as a requeued job does, but it cannot change where or how a run began."""
    recorded = lineage.parent or {}
    if recorded.get("given") != asked["given"]:
        raise InputError(f"{run} already holds a run, which did not branch from there. Choose a new run.dir.")
    if bool(recorded.get("new_stage")) != bool(asked.get("new_stage")):
        how = "with" if recorded.get("new_stage") else "without"
        raise InputError(f"{run} already holds a branch from there, begun {how} --new-stage. Choose a new run.dir.")


def reconcile(ours: Lineage, theirs: Lineage | None, run_dir: str, where: object) -> Lineage:
    """Chooses between the run folder's lineage and another tier's. The tier's is taken over if it was written from this
    same path and the run folder's adds nothing to it, as when the folder was restored from a backup."""
    if theirs is None or not (theirs.run_dir == run_dir and ours.precedes(theirs)):
        check_owner(ours, theirs, where)
    return most_advanced(filter(None, [ours, theirs])) or ours
