"""The output folder: who may write to it, and whether to resume what is there, start again or refuse."""

import fcntl
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from longstride.data import durable
from longstride.data.errors import InputError
from longstride.data.manifest import MANIFEST_FILE, UNFINISHED_FILE, mark_unfinished
from longstride.data.prepare.job import DROPPED_FOLDER, SPLITS, read_json

log = logging.getLogger(__name__)

PLAN_VERSION = 1
Plan = dict[str, Any]
"""All that decides the corpus's bytes, as flat keys and values."""

_OUR_FILE = re.compile(r"\d{5}\.(bin|idx|parquet|provenance\.parquet)|tokenizer\.json|\..*\.partial")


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

    @contextmanager
    def claim(self, plan: Plan, *, overwrite: bool) -> Iterator[None]:
        """Hold the folder for this plan. The work done for it so far is kept, and any other plan's is discarded."""
        with self._lock():
            self._adopt({"version": PLAN_VERSION} | plan, overwrite)
            try:
                yield
            except InputError:
                durable.write_bytes(self._refused, b"")  # The user will now change something, and may without asking.
                raise

    def clear_output(self) -> None:
        """Once for each plan, and as late as can be, so that bad input never costs the corpus that was here."""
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
        """The corpus that was here had this split, and the new one has none."""
        folder = self.out / split
        if [path.name for path in folder.glob("*")] == [UNFINISHED_FILE]:
            shutil.rmtree(folder)

    def finish(self) -> None:
        durable.write_bytes(self._finished, b"")
        if self.scratch.exists():
            shutil.rmtree(self.scratch)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        try:
            if not self._state.exists():
                self._refuse_strangers()
            self._state.mkdir(parents=True, exist_ok=True)
            lock = (self._state / "lock").open("w")
        except OSError as error:
            raise InputError(f"{self.out}: the corpus cannot be written here: {error.strerror}.") from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{self.out} is being written by another `data prepare`.") from None
            except OSError as error:
                log.warning("%s cannot be locked (%s). Run only one `data prepare` on it.", self.out, error.strerror)
            yield

    def _refuse_strangers(self) -> None:
        for path in (*self._folders, self.report_json, self.report_text):
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                raise InputError(
                    f"{path} was not written by `data prepare`, which leaves it alone. Choose another --out."
                )

    def _adopt(self, plan: Plan, overwrite: bool) -> None:
        earlier = read_json(self._plan) if self._plan.exists() else None
        if earlier and earlier["version"] > PLAN_VERSION:
            raise InputError(
                f"{self._plan} has version {earlier['version']}, and this Longstride reads {PLAN_VERSION}."
            )
        has_corpus = (self.out / SPLITS[0] / MANIFEST_FILE).exists()
        if earlier == plan and not overwrite and (has_corpus or not self.is_finished):
            log.info("%s is already prepared." if self.is_finished else "Resuming the work in %s.", self.out)
        else:
            protected = has_corpus or not (self._refused.exists() or self.is_finished)
            if earlier and protected and not overwrite:
                raise InputError(
                    f"{self.out} holds {'a' if has_corpus else 'an unfinished'} corpus that was made differently:\n"
                    f"{_differences(earlier, plan)}\nChoose another --out, or replace it with --overwrite."
                )
            self._start_afresh(plan)
        self._refused.unlink(missing_ok=True)

    def _start_afresh(self, plan: Plan) -> None:
        self._finished.unlink(missing_ok=True)
        durable.write_json(self._plan, {"version": PLAN_VERSION})  # Half-removed scratch files belong to no plan.
        if self.scratch.exists():
            shutil.rmtree(self.scratch)
        self.scratch.mkdir()
        durable.write_json(self._plan, plan)


def _differences(earlier: Plan, plan: Plan) -> str:
    changed = [key for key in plan if earlier.get(key) != plan[key]]
    return "\n".join(f"  {key}: was {earlier.get(key)}, is now {plan[key]}" for key in changed)
