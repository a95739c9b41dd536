"""Which steps belong to a run. After going back there are two step 20s, so a number alone identifies nothing."""

import time
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

LINEAGE_FILE = "lineage.json"


@dataclass(frozen=True)
class Rewind:
    step: int
    """The new generation goes on from this step of the one before."""
    reason: str
    skip: int = 0
    """How many steps' data it jumps over."""


@dataclass(frozen=True)
class Lineage:
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    created: float = field(default_factory=time.time)
    parent: dict[str, Any] | None = None
    """The checkpoint that the run branched from."""
    rewinds: tuple[Rewind, ...] = ()
    ever_sealed: bool = False
    """Once set, a job that finds no good step stops instead of starting from zero."""
    run_dir: str = ""
    """How a job that has lost its run folder finds its own run in an archive that several share."""
    archive: dict[str, Any] | None = None

    @property
    def generation(self) -> int:
        return len(self.rewinds)

    def holds(self, generation: int, step: int) -> bool:
        """Whether that step of that generation leads to the present, or was abandoned by going back."""
        return generation <= self.generation and all(step <= rewind.step for rewind in self.rewinds[generation:])

    def rewound(self, rewind: Rewind) -> "Lineage":
        return replace(self, rewinds=(*self.rewinds, rewind), ever_sealed=self.ever_sealed and rewind.step > 0)

    def skips_since(self, generation: int) -> list[Rewind]:
        """The jumps in the data that still stand, and that a checkpoint of that generation does not know of."""
        later = list(enumerate(self.rewinds))[generation:]
        return [rewind for before, rewind in later if rewind.skip and self.holds(before, rewind.step)]

    def data_between(self, step: int, later: int) -> int:
        """How many steps' data lies between two steps, counting what was jumped over on the way."""
        return later - step + sum(rewind.skip for rewind in self.skips_since(0) if step < rewind.step < later)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Lineage":
        return replace(cls(**fields), rewinds=tuple(Rewind(**rewind) for rewind in fields["rewinds"]))


def most_advanced(copies: Iterable[Lineage]) -> Lineage | None:
    """Copies of one run's lineage differ only in how much they have seen. Among equals, the first is taken."""
    return max(copies, key=lambda copy: (copy.generation, copy.ever_sealed), default=None)
