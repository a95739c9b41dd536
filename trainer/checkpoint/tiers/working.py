"""The run folder as a tier. Steps are saved here, and restored from here.

RUN/lineage.json, lineage-copy.json
RUN/checkpoints/<step>/
RUN/set-aside/<why>-<step>-<id>/
"""

import contextlib
import logging
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from longstride.data.base import durable
from longstride.data.base.retry import READ_PATIENCE, retrying
from longstride.data.base.storage import Folder
from longstride.data.base.units import Span
from longstride.trainer.checkpoint.format.lineage import LINEAGE_FILES, Lineage
from longstride.trainer.checkpoint.format.records import DamageError
from longstride.trainer.checkpoint.format.stored import PIN_FILE, is_step, read_step
from longstride.trainer.checkpoint.tiers import base
from longstride.trainer.checkpoint.tiers.base import ANY_STEP, CHECKPOINTS_FOLDER, Listed
from longstride.trainer.checkpoint.tiers.claim import claim
from longstride.trainer.config.checkpoint import CheckpointConfig
from longstride.trainer.metrics.events import read_events

log = logging.getLogger(__name__)
SET_ASIDE_FOLDER = "set-aside"
_ROOM_MARGIN = 1.1
_LEFTOVER = re.compile(r"\.longstride-(writing|fetching|retired|message)-[\w-]+")
_STEP_SET_ASIDE = re.compile(r"(?:damaged|abandoned)-(\d+)-[0-9a-f]{8}")


class InRunFolder:
    """The part of `Tier` that is common to the tiers that list their steps in the run folder and use its lineage."""

    patience, is_slow = READ_PATIENCE, False
    keep: int | None = None
    keep_every: int | Span = 0

    def __init__(self, run_dir: Path) -> None:
        self.root = Folder(str(run_dir))

    def read_lineage(self, run_id: str = "") -> Lineage | None:
        return retrying(f"Reading {self.root}", lambda: base.read_lineage(self.root), patience=READ_PATIENCE)

    def write_lineage(self, lineage: Lineage) -> None:
        base.write_lineage(self.root, lineage)

    def find_run(self, run_dir: str) -> Lineage | None:
        return self.read_lineage()


class WorkingStore(InRunFolder):
    name, title = "working", "run folder"

    def __init__(self, run_dir: Path, config: CheckpointConfig | None = None) -> None:
        super().__init__(run_dir)
        config = config or CheckpointConfig()
        self.checkpoints, self.keep, self.keep_every = self.root / CHECKPOINTS_FOLDER, config.keep, config.keep_every

    def steps(self, lineage: Lineage, among: range = ANY_STEP) -> Iterator[Listed]:
        return (listed for listed in self.all_steps(among) if listed.belongs_to(lineage))

    def all_steps(self, among: range = ANY_STEP) -> list[Listed]:
        """Lists every step in the folder, including abandoned steps and those of other runs."""

        def look() -> list[Listed]:
            return list(base.list_steps(self.checkpoints, self.name, among, is_whole=True))

        return retrying(f"Listing {self.checkpoints}", look, patience=READ_PATIENCE)

    def set_damaged_aside(self, folder: Folder) -> str:
        return f"It was moved to {self.set_aside(folder, 'damaged')}."

    def retire(self, folder: Folder) -> None:
        """The step disappears in one rename, so that a crash cannot leave half of it under its own name."""
        for name in [] if folder.path.is_symlink() else base.added_by_others(folder):
            kept = self.set_aside(folder / name, f"from-{folder.path.name}")
            log.warning("%s was not written by Longstride, so it is kept, as %s.", folder / name, kept)
        retired = self.scratch("retired", uuid.uuid4().hex[:8])
        durable.rename(folder.path, retired.path)
        retired.remove_all()

    def strangers(self) -> list[Folder]:
        """Folders that are named like a step, but that we did not write."""
        return [self.checkpoints / n for n in base.step_numbers(self.checkpoints) if not is_step(self.checkpoints / n)]

    def scratch(self, purpose: Literal["writing", "fetching", "retired"], label: str) -> Folder:
        """A temporary folder, which no reader takes for a step and which the next start removes."""
        return self.checkpoints / f".longstride-{purpose}-{label}"

    def claim(self) -> contextlib.ExitStack:
        """Take the run folder, and first of all remove what a dead job left half written: it may fill the disk."""
        durable.make_folder(self.checkpoints.path)
        with claim(self.root.path) as held:
            for home in (self.checkpoints, self.root):
                for name in filter(_LEFTOVER.fullmatch, home.names()):
                    (home / name).remove_all()
            return held.pop_all()

    def recorded_lineages(self) -> list[Lineage | None]:
        return retrying(f"Reading {self.root}", lambda: base.recorded_lineages(self.root), patience=READ_PATIENCE)

    def shows_progress(self) -> bool:
        """Whether a job seems to have saved here. This is asked when the lineage cannot be read."""
        if any(map(self.root.has, (*LINEAGE_FILES, SET_ASIDE_FOLDER))):
            return True
        return any(event["event"] == "sealed" for event in read_events(self.root.path))

    def make_room(self, size: float) -> bool:
        """Deletes steps in `set-aside/`, oldest first, until at most `keep` are left and `size` bytes are free.

        Milestones are deleted only to free bytes, and pinned steps never. Returns whether any step was deleted.
        """
        found = [path for home in (self.root, self.checkpoints) for path in (home.path / SET_ASIDE_FOLDER).glob("*")]
        named = {path: int(name[1]) for path in found if (name := _STEP_SET_ASIDE.fullmatch(path.name))}
        steps = sorted((p for p in named if not (p / PIN_FILE).exists()), key=lambda p: (p.lstat().st_ctime, named[p]))
        ordinary = [p for p in steps if not (base.is_multiple(named[p], self.keep_every) or _was_milestone(p))]
        deleted = False
        for path in sorted(steps, key=lambda path: path not in ordinary):
            if path in ordinary[: -(self.keep or 0)] or shutil.disk_usage(path.parent).free < size * _ROOM_MARGIN:
                log.warning("%s was set aside, and is now deleted to make room.", path)
                self.retire(Folder(str(path)))
                deleted = True
        return deleted

    def set_aside(self, folder: Folder, why: str) -> Path:
        same_disk = self.root.path.stat().st_dev == self.checkpoints.path.stat().st_dev
        home = self.root if same_disk else self.checkpoints
        target = home.path / SET_ASIDE_FOLDER / f"{why}-{folder.path.name}-{uuid.uuid4().hex[:8]}"
        durable.make_folder(target.parent)
        durable.rename(folder.path, target)
        durable.sync(folder.path.parent)
        return target


def _was_milestone(path: Path) -> bool:
    try:
        return base.was_milestone(read_step(Folder(str(path))))
    except DamageError:
        return False
