"""The local tier, as rank 0 sees it. Imports no JAX.

The hosts keep a local step's arrays, and `copies.py` saves and restores them. The run folder keeps the step's manifest
and items in `RUN/local-steps/<step>`. These are written last, so a step that is listed there was once complete.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from longstride.data.base.storage import Folder
from longstride.trainer.checkpoint.format.lineage import Lineage
from longstride.trainer.checkpoint.format.stored import MANIFEST_FILE
from longstride.trainer.checkpoint.tiers.base import ANY_STEP, LOCAL_FOLDER, Listed, list_steps, step_numbers
from longstride.trainer.checkpoint.tiers.working import InRunFolder


class LocalTier(InRunFolder):
    """It needs no retention rule, because each save removes the steps before the last."""

    name, title = "local", "local tier"

    def __init__(self, run_dir: Path) -> None:
        super().__init__(run_dir)
        self.manifests = self.root / LOCAL_FOLDER

    def steps(self, lineage: Lineage, among: range = ANY_STEP) -> Iterator[Listed]:
        """Only a restore shows whether the hosts still have a step's pieces."""
        found = list_steps(self.manifests, self.name, among, is_whole=True)
        return (listed for listed in found if listed.belongs_to(lineage))

    def set_damaged_aside(self, folder: Folder) -> str:
        """The manifest stays until the job has resumed: the step may be intact, and only out of this job's reach."""
        return "An older step is used: a local one, or else the run folder's."

    def retire(self, folder: Folder) -> None:
        (folder.path / MANIFEST_FILE).unlink(missing_ok=True)
        folder.remove_all()

    def retire_where(self, is_obsolete: Callable[[int], bool]) -> None:
        with contextlib.suppress(OSError):  # The lineage alone decides which steps count.
            for step in filter(is_obsolete, step_numbers(self.manifests)):
                self.retire(self.manifests / step)
