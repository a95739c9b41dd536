"""Manages `RUN/logs`, which has a folder for each attempt and the lock that keeps a second supervisor out."""

import contextlib
import errno
import tempfile
from pathlib import Path

from longstride.data.base.errors import InputError
from longstride.data.base.lock import try_lock
from longstride.trainer.checkpoint.tiers import WorkingStore
from longstride.trainer.metrics.events import read_record

LOGS = "logs"
_ATTEMPT = "attempt-"


def make_logs(run_dir: Path) -> Path:
    logs = run_dir / LOGS
    free_a_full_disk(run_dir)
    try:
        logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The run folder {run_dir} cannot be written: {error}") from error
    return logs


def free_a_full_disk(run_dir: Path) -> None:
    """If the disk is full, remove a dead job's scratch files. No attempt could get far enough to remove them."""
    try:
        with tempfile.TemporaryFile(dir=run_dir, buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            with contextlib.suppress(OSError, InputError):
                WorkingStore(run_dir).claim().close()


def attempt_folder(logs: Path, number: int) -> Path:
    return logs / f"{_ATTEMPT}{number:04d}"


def last_attempt(logs: Path) -> int:
    numbers = (path.name.removeprefix(_ATTEMPT) for path in logs.glob(f"{_ATTEMPT}*"))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def last_hosts(logs: Path) -> list[str]:
    """The hosts of the last attempt that started its ranks, in the order of those ranks."""
    ranks = next((read_record(path) for path in sorted(logs.glob(f"{_ATTEMPT}*/ranks.json"))[-1:]), None) or {}
    return list(dict.fromkeys(rank["host"] for rank in ranks.get("ranks", ())))


def sole_supervisor(logs: Path) -> contextlib.ExitStack:
    try:
        held = try_lock(logs / "launch.lock")
    except OSError as error:
        raise InputError(f"The run folder {logs.parent} cannot be written: {error}") from error
    if not held:
        raise InputError(
            f"Another `longstride launch` is running in {logs.parent}. Stop it, or choose another run.dir."
        )
    return held
