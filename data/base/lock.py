"""The lock that keeps a second job out of a folder. It ends with the process that holds it.

File systems differ in which locks reach other hosts. GPFS shares fcntl's and not flock's, so both are taken. Some share
neither, so the holder also writes its name in the file and touches it every second.
"""

import contextlib
import errno
import fcntl
import os
import socket
import struct
import threading
import time
from pathlib import Path

from longstride.data.base.errors import InputError

ADVICE = "Mount it with locks (Lustre: -o flock; BeeGFS: tuneUseGlobalFileLocks), or choose another folder."
NODE_VARIABLE = "LONGSTRIDE_NODE"
_RANGE = struct.Struct("hhqqi4x")
"""Linux's `struct flock`: type, whence, start, length and pid."""
_WHOLE_FILE, _UNLOCKED = (_RANGE.pack(kind, os.SEEK_SET, 0, 0, 0) for kind in (fcntl.F_WRLCK, fcntl.F_UNLCK))
_HAS_RANGE_LOCKS = hasattr(fcntl, "F_OFD_SETLK")
_TOUCH_SECONDS, _WATCH_SECONDS, _STALE_SECONDS = 1.0, 4.0, 60.0


def machine_name() -> str:
    """The host's name. In a pod it is the node's, since a replacement pod on another node keeps the pod's name."""
    return os.environ.get(NODE_VARIABLE) or socket.gethostname()


def try_lock(path: Path) -> contextlib.ExitStack | None:
    """Lock a file until the result is closed. None if another job holds it."""
    with contextlib.ExitStack() as held:
        descriptor = _open(path, held)
        if not _lock(descriptor, path) or _is_touched_elsewhere(path):
            return None
        os.ftruncate(descriptor, 0)
        with contextlib.suppress(OSError):  # The holder of the lock may be about to free a full disk.
            os.write(descriptor, f"process {os.getpid()} on {machine_name()}\n".encode())
        released = threading.Event()
        threading.Thread(target=_keep_touching, args=(path, released), name="lock", daemon=True).start()
        held.callback(_sign_off, descriptor, released)
        return held.pop_all()


def can_lock(path: Path) -> bool:
    """Whether this process could take the lock. If it can while another host holds it, locks are not shared."""
    with contextlib.ExitStack() as held:
        return _lock(_open(path, held), path)


def holder(path: Path) -> tuple[str, bool]:
    """Returns the holder's name as written in the lock file, if any, and whether it is on another host."""
    with contextlib.suppress(OSError), path.open(errors="replace") as file:
        name = file.read(300).strip()
        return name, " on " in name and not name.endswith(f" on {machine_name()}")
    return "", False


def has_died(path: Path) -> bool:
    """Whether a holder on this host ended without releasing the lock. This check never takes the lock."""
    name, is_elsewhere = holder(path)
    if name and not is_elsewhere and _HAS_RANGE_LOCKS:
        with contextlib.suppress(OSError), path.open("rb") as file:
            return bool(_RANGE.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE))[0] == fcntl.F_UNLCK)
    return False


def _open(path: Path, held: contextlib.ExitStack) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    held.callback(os.close, descriptor)
    return descriptor


def _lock(descriptor: int, path: Path) -> bool:
    """Takes a flock and an OFD lock. A classic fcntl lock would end when any thread here closed the file."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _HAS_RANGE_LOCKS:
            try:
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE)
            except (BlockingIOError, PermissionError):  # On SMB the two are one lock, and ours is in the way.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        raise InputError(
            f"The file system of {path.parent} has no locks ({error.strerror}), so a second job there would not be "
            f"kept out. {ADVICE}"
        ) from error
    return True


def _is_touched_elsewhere(path: Path) -> bool:
    touched, deadline = path.stat().st_mtime, time.monotonic() + _WATCH_SECONDS
    while holder(path)[1] and time.time() - touched < _STALE_SECONDS and time.monotonic() < deadline:
        if path.stat().st_mtime != touched:
            return True
        time.sleep(0.1)
    return False


def _keep_touching(path: Path, released: threading.Event) -> None:
    while not released.wait(_TOUCH_SECONDS):
        with contextlib.suppress(OSError):
            os.utime(path)


def _sign_off(descriptor: int, released: threading.Event) -> None:
    released.set()
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, 0)
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough while a forked child has the file open.
        if _HAS_RANGE_LOCKS:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _UNLOCKED)
