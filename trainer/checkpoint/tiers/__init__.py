"""The places where steps are kept. Imports no JAX.

To add a tier, write a `Tier` in a module of this package, and list it in `open_tiers`.
"""

from pathlib import Path

from longstride.trainer.checkpoint.tiers.archive import Archive, archive_of
from longstride.trainer.checkpoint.tiers.base import (
    ANY_STEP,
    CHECKPOINTS_FOLDER,
    Listed,
    Tier,
    read_lineage,
    set_pinned,
)
from longstride.trainer.checkpoint.tiers.local.tier import LocalTier
from longstride.trainer.checkpoint.tiers.working import SET_ASIDE_FOLDER, WorkingStore
from longstride.trainer.config.checkpoint import CheckpointConfig

__all__ = [
    "ANY_STEP",
    "CHECKPOINTS_FOLDER",
    "SET_ASIDE_FOLDER",
    "Archive",
    "Listed",
    "LocalTier",
    "Tier",
    "WorkingStore",
    "archive_of",
    "open_tiers",
    "read_lineage",
    "set_pinned",
]


def open_tiers(run_dir: Path, config: CheckpointConfig) -> list[Tier]:
    """Of two copies of a step, the one in the earlier tier is tried first. Nothing is read or written here."""
    local = None if config.local.dir is None else LocalTier(run_dir)
    return list(filter(None, [WorkingStore(run_dir, config), archive_of(config), local]))
