"""The `checkpoint:` section: when checkpoints are saved, how many are kept, and where their copies go."""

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
    """The archive: a folder or an fsspec URL outside the run folder, which gets copies of checkpoints. Runs may share
    one. `s3://` needs the extra `s3`. Give credentials in the environment or in fsspec's own config."""
    options: StorageOptions = {}
    """Arguments for fsspec, such as `endpoint_url` or `profile`. Credentials are refused here."""
    every: Interval = parse_span("1 day", time=True)
    """How often a checkpoint is archived. The first save at or after each such point is copied, and so is the last step
    of every job that exits 0."""
    keep: Positive | None = None
    """How many archived checkpoints are kept, besides milestones and pinned ones. Abandoned steps are then deleted once
    a step of the new generation is archived. If unset, nothing is deleted."""
    patience: Seconds = 120.0
    """How long a job retries an unreachable archive before it exits 70, when it needs the archive to restore, rewind or
    finish. A single listing or small read times out sooner: after this time, limited to between 10 and 30 s."""


class LocalConfig(Section):
    dir: LocalPath | None = None
    """Turns the local tier on: a folder in each host's memory or on its own disk. `{host}` becomes the host's name. A
    job that is killed and never resumed leaves its files there."""
    every: Cadence = "auto"
    """The interval between local saves, in the same forms as `checkpoint.every`."""
    copies: Positive = Field(default=2, le=8)
    """How many hosts keep each piece of a local step. Under `--processes`, each rank counts as a host."""
    lost_share: float = Field(default=0.02, ge=1e-6, le=1)
    """The share of failures that destroy every copy of a piece, as `plan` and `checkpoint.every: auto` assume."""

    @model_validator(mode="after")
    def _has_a_folder(self) -> Self:
        if self.dir is None and any(value != LocalConfig.model_fields[key].default for key, value in self):
            raise ValueError("set dir too, or turn the local tier off with checkpoint.local=null")
        if unknown := re.search(r"\{(?!host\})\w*\}", self.dir or ""):
            raise ValueError(f"dir holds {unknown[0]}, but only {{host}} is filled in")
        return self


class CheckpointConfig(Section):
    """The `checkpoint:` section, as keyword arguments. In your own loop, give `archive.every` in steps or as a time."""

    every: Cadence = parse_span("1h", time=True)
    """The interval between saves to the run folder, in steps, tokens or time, or `never`. A job also saves when it
    ends. `auto` is the Young-Daly interval, from the measured cost of a save and the failures seen so far."""
    keep: Positive = 3
    """How many of the newest verified checkpoints stay in the run folder."""
    keep_every: Milestones = 0
    """Makes milestones: the first step that reaches each multiple of these steps or tokens is saved, and is never
    pruned, even if this key changes later. To remove a milestone, delete its folder. 0 makes none."""
    deadline: Seconds = 600.0
    """If a save is not sealed within this time, the job warns and writes a `save_overdue` event."""
    mean_time_between_failures: Seconds = 6 * 3600.0
    """The MTBF that `every: auto` assumes at first. The run's own failures soon outweigh it."""
    local: LocalConfig = LocalConfig()
    archive: ArchiveConfig = ArchiveConfig()
