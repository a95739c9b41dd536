"""The archive as a tier: a folder or a bucket, which several runs may share.

ARCHIVE/<run id>/lineage.json, lineage-copy.json
ARCHIVE/<run id>/generation-<n>-<id>/<step>/
"""

import logging
import re
from collections.abc import Iterator

from longstride.data.base.errors import InputError
from longstride.data.base.storage import DEADLINE, Folder
from longstride.data.base.units import Span
from longstride.trainer.checkpoint.format.lineage import Lineage
from longstride.trainer.checkpoint.format.stored import DAMAGED_SEAL_FILE, OUR_ENTRIES, SEAL_FILE, StoredStep
from longstride.trainer.checkpoint.tiers import base
from longstride.trainer.checkpoint.tiers.base import ANY_STEP, Listed
from longstride.trainer.config.checkpoint import CheckpointConfig

log = logging.getLogger(__name__)
SHORTEST_DEADLINE = 10.0
_RUN_ID = re.compile(r"[0-9a-f]{16}")
_NOT_FOR_ARCHIVES = ("http://", "https://", "memory://", "builtin:")


class Archive:
    name, title, is_slow = "archive", "archive", True

    def __init__(
        self, root: Folder, keep: int | None = None, patience: float = 0.0, keep_every: int | Span = 0
    ) -> None:
        self.root, self.keep, self.patience, self.keep_every = root, keep, patience, keep_every

    def steps(self, lineage: Lineage, among: range = ANY_STEP) -> Iterator[Listed]:
        """Lists the steps, including those that are only half copied."""
        run = self.root / lineage.run_id
        there = run.names()
        for generation in reversed(range(lineage.generation + 1)):
            if (name := lineage.generation_name(generation)) in there:
                stop = min([among.stop, *(rewind.step + 1 for rewind in lineage.rewinds[generation:])])
                found = base.list_steps(run / name, self.name, range(among.start, stop))
                yield from (listed for listed in found if listed.belongs_to(lineage))

    def abandoned(self, lineage: Lineage) -> Iterator[Listed]:
        """The steps that this run has gone back from."""
        run = self.root / lineage.run_id
        there = run.names()
        for generation in range(lineage.generation):
            if (name := lineage.generation_name(generation)) in there:
                first = min(rewind.step for rewind in lineage.rewinds[generation:]) + 1
                yield from base.list_steps(run / name, self.name, range(first, ANY_STEP.stop))

    def read_lineage(self, run_id: str) -> Lineage | None:
        return base.read_lineage(self.root / run_id)

    def write_lineage(self, lineage: Lineage) -> None:
        base.write_lineage(self.root / lineage.run_id, lineage)

    def find_run(self, run_dir: str) -> Lineage | None:
        runs = self.runs()
        found = next((lineage for lineage in reversed(runs) if lineage.run_dir == run_dir), None)
        if runs and found is None:
            log.info("The archive holds other folders' runs. To go on from one of them, use --from.")
        return found

    def set_damaged_aside(self, folder: Folder) -> str:
        if folder.has(SEAL_FILE):
            folder.write(DAMAGED_SEAL_FILE, folder.read(SEAL_FILE))
            folder.remove(SEAL_FILE)
        return "Its seal was withdrawn."

    def retire(self, folder: Folder) -> None:
        """Deletes a step. Object stores cannot rename, so the seal is removed first."""
        folder.remove(SEAL_FILE)
        ours = (
            [folder / name for name in OUR_ENTRIES if name in folder.names()]
            if base.added_by_others(folder)
            else [folder]
        )
        for entry in ours:
            entry.remove_all()

    def runs(self) -> list[Lineage]:
        """The runs that have a folder here, oldest first."""
        found = (self.read_lineage(name) for name in self.root.names() if _RUN_ID.fullmatch(name))
        return sorted(filter(None, found), key=lambda lineage: lineage.created)

    def folder_for(self, stored: StoredStep) -> Folder:
        return self.root / stored.lineage.run_id / stored.lineage.generation_name(stored.generation) / stored.step


def archive_of(config: CheckpointConfig) -> Archive | None:
    if (path := config.archive.path) is None:
        return None
    if path.startswith(_NOT_FOR_ARCHIVES):
        raise InputError(f"checkpoint.archive.path: {path} cannot keep files. Use a folder, or a URL such as s3://.")
    deadline = min(max(config.archive.patience, SHORTEST_DEADLINE), DEADLINE)
    root = Folder(path, config.archive.options, deadline)
    return Archive(root, config.archive.keep, config.archive.patience, config.keep_every)
