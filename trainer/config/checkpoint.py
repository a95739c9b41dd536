"""When checkpoints are saved, how many stay, and where their copies go."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from longstride.data.base.schema import (
    Cadence,
    Interval,
    LocalPath,
    Location,
    Positive,
    Seconds,
    Section,
    StorageOptions,
)
from longstride.data.base.units import Span, parse_count, parse_span


def _milestones(value: Any) -> int | Span:
    """Steps are a bare number, which is 0 for no milestones."""
    if "step" not in (text := str(value)).lower() and "token" not in text.lower():
        return parse_count(text)
    span = parse_span(text, time=False)
    return span if span.unit == "tokens" and span.amount else span.amount


Milestones = Annotated[
    int | Span, PlainValidator(_milestones), PlainSerializer(lambda n: str(n) if isinstance(n, Span) else n)
]


class ArchiveConfig(Section):
    path: Location | None = None
    """A folder or an fsspec URL, outside the run folder. Runs may share one."""
    options: StorageOptions = {}
    """Arguments for fsspec, such as `endpoint_url` or `profile`."""
    every: Interval = parse_span("1 day", time=True)
    """The first save at or after each such point is copied. So is the last step of every job that exits 0."""
    keep: Positive | None = None
    """How many archived steps stay, beside milestones and pinned ones. If unset, all stay, abandoned ones too."""
    patience: Seconds = 120.0
    """How long an unreachable archive is tried when the job cannot go on without it: to restore, and to finish."""


class LocalConfig(Section):
    dir: LocalPath | None = None
    """A folder in each host's own memory or on its own disk. It turns the tier on. `{host}` stands for the host."""
    every: Cadence = "auto"
    """Between two local saves."""
    copies: Positive = Field(default=2, le=8)
    """On how many hosts each piece of a step is kept."""
    lost_share: float = Field(default=0.02, ge=1e-6, le=1)
    """The share of failures that take every copy of a piece, as `plan` and `checkpoint.every: auto` assume it."""

    @model_validator(mode="after")
    def _has_a_folder(self) -> Self:
        if self.dir is None and any(value != LocalConfig.model_fields[key].default for key, value in self):
            raise ValueError("set dir too, or turn the local tier off with checkpoint.local=null")
        if unknown := re.search(r"\{(?!host\})\w*\}", self.dir or ""):
            raise ValueError(f"dir holds {unknown[0]}, but only {{host}} is filled in")
        return self


class CheckpointConfig(Section):
    every: Cadence = parse_span("1h", time=True)
    """There is always a save at the end of a job too."""
    keep: Positive = 3
    """How many of the newest verified checkpoints stay in the run folder."""
    keep_every: Milestones = 0
    """Milestones: also save, and keep for good, the first step that reaches each multiple of these steps or tokens."""
    deadline: Seconds = 600.0
    """A save that takes longer than this to be sealed gets a warning."""
    mean_time_between_failures: Seconds = 6 * 3600.0
    """Where `every: auto` starts from, before the run has seen failures of its own."""
    local: LocalConfig = LocalConfig()
    archive: ArchiveConfig = ArchiveConfig()
