"""One job at a time in a run folder. The claim is a file lock, so it ends with the process that holds it."""

import contextlib
import logging
import time
from pathlib import Path

from longstride.data.base.errors import InputError
from longstride.data.base.lock import holder, try_lock

log = logging.getLogger(__name__)
CLAIM_FILE = ".claim"
_SAME_HOST_WAIT = 3.0
# A network file system frees a dead host's lock only when its lease ends: after 90 s, for NFS.
_OTHER_HOST_WAIT = 150.0


def claim(run_dir: Path) -> contextlib.ExitStack:
    """Take the run folder, until the result is closed."""
    path, started, warned = run_dir / CLAIM_FILE, time.monotonic(), False
    while not (held := try_lock(path)):
        name, elsewhere = holder(path)
        name = name or "another process"
        if time.monotonic() - started > (_OTHER_HOST_WAIT if elsewhere else _SAME_HOST_WAIT):
            raise InputError(f"{run_dir} is in use by another job ({name}). Stop it, or choose another run.dir.")
        if elsewhere and not warned:
            log.warning("%s is claimed by %s. Waiting, in case that host has died.", run_dir, name)
            warned = True
        time.sleep(0.1)
    return held
