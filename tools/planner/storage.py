"""Works out the space and the read and write rates that a run needs from its storage."""

import math
from dataclasses import dataclass

from longstride.data.base.units import Span
from longstride.tools.planner.timing import Timing
from longstride.tools.planner.workload import Workload
from longstride.trainer.config import Config

CUSTOMARY_BYTES = 14
"""Bytes a parameter in the checkpoints that most published figures count, which also hold bfloat16 weights. Ours hold
float32 weights and two moments: 12 bytes, or 10 with a bfloat16 first moment."""
INDEX_ALLOWANCE = 1.5
HEADROOM = 1.25
_MARGIN = 1.05
_ROUND_FIGURES = (1, 1.25, 1.6, 2, 2.5, 3.15, 4, 5, 6.3, 8)


@dataclass(frozen=True)
class Reading:
    """What reading the corpus needs. Sizes are in bytes, and rates in bytes a second over all hosts."""

    corpus_tokens: int
    corpus_bytes: int
    with_indexes: float
    mean_rate: float
    cold_start_rate: float
    """The rate that reads the corpus, or a checkpoint if that is larger, within `cluster.targets.load`."""
    target_rate: float
    cache_per_host: int
    cache_total: int
    cache_seconds: float
    """How long a host can train from a full cache."""


@dataclass(frozen=True)
class Footprint:
    """What checkpoints of one size need. Sizes are in bytes, and rates in bytes a second over all hosts."""

    checkpoint_bytes: int
    copies: int
    """The number of checkpoints that are kept, plus the one being written."""
    kept: int
    with_headroom: float
    workspace: float
    """The shared storage in all: the checkpoints with their headroom, the corpus and its indexes."""
    archive_copies: int
    archive: int
    needed_rate: float
    target_rate: float
    write_seconds: float
    written_a_day: float


def acceptance_target(needed: float) -> float:
    """The rate needed plus 5%, rounded up to one of `_ROUND_FIGURES` times a power of ten."""
    decade = 10.0 ** math.floor(math.log10(needed * _MARGIN))
    return next((figure * decade for figure in _ROUND_FIGURES if figure * decade >= needed * _MARGIN), 10 * decade)


def cold_start_rate(config: Config, workload: Workload, checkpoint_bytes: int) -> float:
    return max(workload.corpus_bytes, checkpoint_bytes) / config.cluster.targets.load


def write_rate_needed(config: Config, checkpoint_bytes: int) -> float:
    return checkpoint_bytes / config.cluster.targets.write


def plan_reading(config: Config, workload: Workload, timing: Timing, hosts: int, checkpoint_bytes: int) -> Reading:
    cache, cold = config.data.cache, cold_start_rate(config, workload, checkpoint_bytes)
    while_training = workload.bytes_read / timing.training_seconds
    quota = cache.size if cache.dir else 0
    return Reading(
        corpus_tokens=workload.corpus_tokens,
        corpus_bytes=workload.corpus_bytes,
        with_indexes=INDEX_ALLOWANCE * workload.corpus_bytes,
        mean_rate=workload.bytes_read / timing.wall_seconds,
        cold_start_rate=cold,
        target_rate=acceptance_target(max(cold, while_training)),
        cache_per_host=quota,
        cache_total=quota * hosts,
        cache_seconds=min(quota * hosts / while_training, min(cache.ahead, workload.steps) * timing.step_seconds),
    )


def plan_footprint(config: Config, workload: Workload, timing: Timing, size: int, write_rate: float) -> Footprint:
    copies = min(config.checkpoint.keep + 1, timing.saves) + _milestones(config, workload)
    archived = _archive_copies(config, workload, timing)
    needed = write_rate_needed(config, size)
    return Footprint(
        checkpoint_bytes=size,
        copies=copies,
        kept=copies * size,
        with_headroom=HEADROOM * copies * size,
        workspace=HEADROOM * copies * size + INDEX_ALLOWANCE * workload.corpus_bytes,
        archive_copies=archived,
        archive=archived * (size + config.cluster.storage.side_files),
        needed_rate=needed,
        target_rate=acceptance_target(needed),
        write_seconds=size / write_rate,
        written_a_day=size * timing.saves_a_day,
    )


def _milestones(config: Config, workload: Workload) -> int:
    if isinstance(every := config.checkpoint.keep_every, Span):
        return min(workload.tokens // every.amount, workload.steps)
    return workload.steps // every if every else 0


def _archive_copies(config: Config, workload: Workload, timing: Timing) -> int:
    """How many checkpoints the archive will hold. The run's last is always among them."""
    archive = config.checkpoint.archive
    if archive.every == "never":
        return 1
    length = {"steps": workload.steps, "tokens": workload.tokens, "seconds": round(1000 * timing.wall_seconds)}
    copies = max(math.ceil(length[archive.every.unit] / archive.every.amount), 1)
    return min(copies, timing.saves, archive.keep or copies)
