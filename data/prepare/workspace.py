"""Locks the output folder of `data prepare`, and decides whether to resume the work in it, start again or refuse.

A new version of datatrove, Trafilatura or ftfy counts as a change only for an unfinished corpus.
"""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.data.base.lock import try_lock
from longstride.data.config import SourceConfig
from longstride.data.corpus.catalog import open_source
from longstride.data.corpus.manifest import mark_unfinished
from longstride.data.corpus.provenance import DROPPED_FOLDER, SPLITS
from longstride.data.formats.listing import MANIFEST_FILE, UNFINISHED_FILE
from longstride.data.prepare.job import read_json

log = logging.getLogger(__name__)

PLAN_VERSION = 1
Plan = dict[str, Any]
"""All that decides the corpus's bytes, as flat keys and values."""

INPUT_TIMES = "times of remote inputs"
"""A key that plans from release 0.1.0 lack."""
_OUR_VERSION = "versions.longstride"
_OUR_FILE = re.compile(r"\d{5}\.(bin|bin\.loss|idx|parquet|provenance\.parquet)|tokenizer\.json|\..*\.partial")


class Workspace:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.report_json, self.report_text = out / "report.json", out / "report.txt"
        self._state = out / ".prepare"
        self.scratch = self._state / "scratch"
        self._plan, self._finished, self._refused = (
            self._state / name for name in ("plan.json", "finished", "refused")
        )
        self._folders = [out / name for name in (*SPLITS, DROPPED_FOLDER)]

    @property
    def own_paths(self) -> list[Path]:
        """What must not be read as input when the output lies inside an input folder."""
        return [self._state, self.report_json, self.report_text, *self._folders] if self._state.exists() else []

    @property
    def is_finished(self) -> bool:
        return self._finished.exists()

    @property
    def is_begun(self) -> bool:
        return self._plan.exists() and not self._refused.exists()

    @property
    def begun_by(self) -> str:
        """The version of Longstride that began the corpus, once the folder is claimed."""
        return str(read_json(self._plan)[_OUR_VERSION])

    @contextmanager
    def claim(self, plan: Plan, *, overwrite: bool) -> Iterator[None]:
        """Hold the folder for this plan. The work done for it so far is kept, and any other plan's is discarded."""
        with self._lock():
            self._adopt({"version": PLAN_VERSION} | plan, overwrite)
            try:
                yield
            except InputError:
                durable.write_bytes(self._refused, b"")  # The next try may change settings without --overwrite.
                raise

    def clear_output(self) -> None:
        """Deletes the old corpus, once and as late as possible, so that bad input does not destroy it."""
        cleared = self.scratch / "cleared"
        if cleared.exists():
            return
        for folder in (self.out / split for split in SPLITS):
            if folder.exists():
                mark_unfinished(folder)
                (folder / MANIFEST_FILE).unlink(missing_ok=True)
        for path in (path for folder in self._folders for path in folder.glob("*") if _OUR_FILE.fullmatch(path.name)):
            path.unlink()
        self.report_json.unlink(missing_ok=True)
        self.report_text.unlink(missing_ok=True)
        durable.write_bytes(cleared, b"")

    def remove_split(self, split: str) -> None:
        """Removes the folder of a split that the old corpus had and the new one lacks."""
        folder = self.out / split
        if [path.name for path in folder.glob("*")] == [UNFINISHED_FILE]:
            shutil.rmtree(folder)

    def finish(self) -> None:
        durable.write_bytes(self._finished, b"")
        if self.scratch.exists():
            shutil.rmtree(self.scratch)

    def _lock(self) -> ExitStack:
        try:
            if not self._state.exists():
                self._refuse_strangers()
            self._state.mkdir(parents=True, exist_ok=True)
            held = try_lock(self._state / "lock")
        except OSError as error:
            raise InputError(f"{self.out}: the corpus cannot be written here: {error.strerror}.") from error
        if not held:
            raise InputError(f"{self.out} is being written by another `data prepare`.")
        return held

    def _refuse_strangers(self) -> None:
        for path in (*self._folders, self.report_json, self.report_text):
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                raise InputError(
                    f"{path} was not written by `data prepare`, which leaves it alone. Choose another --out."
                )

    def _adopt(self, plan: Plan, overwrite: bool) -> None:
        earlier = read_json(self._plan) if self._plan.exists() and not overwrite else {}
        if (version := earlier.get("version", PLAN_VERSION)) > PLAN_VERSION:
            raise InputError(f"{self._plan} has version {version}, and this Longstride reads {PLAN_VERSION}. Upgrade.")
        has_corpus = (self.out / SPLITS[0] / MANIFEST_FILE).exists()
        has_work = bool(earlier) and not self.is_finished
        # Longstride's version may always differ. A library's version may differ only once the corpus is finished.
        free = {key for key in earlier if key == _OUR_VERSION or (key.startswith("versions.") and not has_work)}
        free |= {INPUT_TIMES} - earlier.keys()
        changed = [key for key in earlier | plan if key not in free and earlier.get(key) != plan.get(key)]
        if overwrite:
            self._start_afresh(plan)
        elif not changed and has_work:
            log.info("Resuming the work in %s.", self.out)
        elif not changed and has_corpus:
            self._check_whole()
            log.info("%s is already prepared.", self.out)
        elif has_corpus or (has_work and not self._refused.exists()):
            changes = [f"  {key}: was {earlier.get(key)}, is now {plan.get(key)}\n" for key in changed if earlier]
            raise InputError(
                f"{self.out} holds {'a' if has_corpus else 'an unfinished'} corpus that was made differently.\n"
                f"{''.join(changes)}Choose another --out, or replace it with --overwrite."
            )
        else:
            self._start_afresh(plan)
        self._refused.unlink(missing_ok=True)

    def _check_whole(self) -> None:
        report = read_json(self.report_json)
        for split in SPLITS:
            try:
                found = open_source(split, SourceConfig(path=str(self.out / split))).documents if report[split] else 0
                if found != report[split]:
                    raise InputError(f"{self.out / split} has {found} documents, and its report says {report[split]}.")
            except InputError as error:
                raise InputError(f"{error}\nTo prepare the corpus again, add --overwrite.") from error

    def _start_afresh(self, plan: Plan) -> None:
        self._plan.unlink(missing_ok=True)  # Half-removed scratch files belong to no plan.
        self._finished.unlink(missing_ok=True)
        if self.scratch.exists():
            shutil.rmtree(self.scratch)
        self.scratch.mkdir()
        durable.write_json(self._plan, plan)
