"""The doctor's request and its findings."""

import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["ok", "warning", "failed", "skipped"]
_MAX_NAMED = 5


@dataclass(frozen=True)
class DoctorRequest:
    """One run of the doctor."""

    seconds: float
    """How long each read test may take."""
    quick: bool
    """Whether to check only the hosts, and skip the storage checks."""
    name: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    """An id that all ranks share. The scratch folders are named after it."""


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)


def verdict(
    name: str, summary: str, *, failures: list[str], warnings: list[str] | None = None, **figures: Any
) -> Finding:
    """A finding that shows the summary and the first few problems. `figures` has every rank's numbers."""
    status: Status = "failed" if failures else "warning" if warnings else "ok"
    problems = failures + (warnings or [])
    more = [f"And {len(problems) - _MAX_NAMED:,} more."] if len(problems) > _MAX_NAMED else []
    return Finding(name, status, "\n".join([summary, *problems[:_MAX_NAMED], *more]), figures)


def who(record: dict[str, Any]) -> str:
    return f"Rank {record['rank']} on {record['host']}"
