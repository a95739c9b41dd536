"""What every task receives: the settings, and the paths of the files that the stages pass to each other."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from longstride.data.base.errors import InputError
from longstride.data.corpus.chat import Chat
from longstride.data.corpus.tokenizer import TokenizerRecord
from longstride.data.prepare.config import PrepareConfig
from longstride.data.prepare.tables import read_groups


@dataclass(frozen=True)
class Job:
    config: PrepareConfig
    out: Path
    scratch: Path
    tokenizer: TokenizerRecord
    processing_version: str
    chat: Chat | None = None
    read_cuts: tuple[int, ...] = ()
    """Reading task n gave documents `read_cuts[n]` to `read_cuts[n + 1]` of the whole input."""
    cuts: tuple[int, ...] = ()
    """The same for the parts that all later stages work on. Part n becomes shard n of each split."""

    @property
    def parts(self) -> int:
        return len(self.cuts) - 1

    @property
    def takedown_list(self) -> Path:
        return self.scratch / "takedown.json"

    @property
    def benchmark_index(self) -> Path:
        return self.scratch / "benchmarks.npz"

    def file_list(self, task: int) -> Path:
        return self.scratch / "files" / f"{task:05d}.json"

    def read_table(self, task: int) -> Path:
        return self.scratch / "read" / f"{task:05d}.parquet"

    def read_summary(self, task: int) -> Path:
        return self.read_table(task).with_suffix(".json")

    def screened_table(self, part: int) -> Path:
        return self.scratch / "screened" / f"{part:05d}.parquet"

    def decisions(self, part: int) -> Path:
        return self.scratch / "decisions" / f"{part:05d}.npy"

    @property
    def decision_summary(self) -> Path:
        return self.scratch / "decisions" / "summary.json"

    def part_summary(self, part: int) -> Path:
        return self.scratch / "written" / f"{part:05d}.json"

    def documents_as_read(self, part: int) -> Iterator[Any]:
        start, stop = self.cuts[part : part + 2]
        first_task = int(np.searchsorted(self.read_cuts, start, side="right")) - 1
        for task in range(first_task, int(np.searchsorted(self.read_cuts, stop))):
            offset = self.read_cuts[task]
            yield from read_groups(self.read_table(task), None, start - offset, stop - offset)

    def screened(self, columns: Sequence[str]) -> Iterator[Any]:
        for part in range(self.parts):
            yield from read_groups(self.screened_table(part), columns)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged. To prepare the corpus again, add --overwrite.") from error
