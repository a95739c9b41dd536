"""`python crashes.py FAULT ARGUMENTS...` is the `longstride` command with a fault planted in its checkpoints.

`kill:MOMENT:N` sends SIGKILL to this process the Nth time that it comes to that moment of a checkpoint's life.
`limit:RANK` makes the kernel refuse that rank's large writes during its first save, as a full disk would.
`count` prints the bytes of array data that the process has read, and says when it reads or encodes items.
"""

import itertools
import os
import resource
import signal
import sys

from longstride.tools import cli


def moments():
    from longstride.data.base.storage import Folder
    from longstride.trainer.checkpoint import save, tiers
    from longstride.trainer.checkpoint.format import arrays, files

    return {
        "writing": (save.Save, "_wait_until_written"),
        "committing": (arrays, "finish_writing"),
        "verifying": (files, "seal"),
        "archiving": (Folder, "write_blocks"),
        "pruning": (tiers.WorkingStore, "retire"),
        "deleting": (Folder, "remove_all"),
    }


def wrap(owner, name, before=lambda: None, after=lambda: None):
    original = getattr(owner, name)

    def wrapped(*arguments, **keywords):
        before()
        try:
            return original(*arguments, **keywords)
        finally:
            after()

    setattr(owner, name, wrapped)


def kill_at(moment, nth):
    calls = itertools.count(1)
    wrap(*moments()[moment], before=lambda: next(calls) == int(nth) and os.kill(os.getpid(), signal.SIGKILL))


def limit(rank):
    from longstride.trainer.checkpoint import save

    def set_limit(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    saves = itertools.count()
    if os.environ.get("LONGSTRIDE_RANK", "0") == rank:
        wrap(save.Save, "__init__", before=lambda: next(saves) == 0 and set_limit(16_000))
        wrap(save.Save, "finish", after=lambda: set_limit(resource.RLIM_INFINITY))


def count():
    from longstride.trainer.checkpoint.format import arrays, stored
    from longstride.trainer.run.loop_state import LoopState

    original = arrays.read

    def read(folder, wanted):
        restored = original(folder, wanted)
        print(f"array bytes read: {sum(s.data.nbytes for a in restored.values() for s in a.addressable_shards)}")
        return restored

    arrays.read = read
    wrap(LoopState, "items", before=lambda: print(f"rank {os.environ['LONGSTRIDE_RANK']} encodes the items"))
    wrap(stored.StoredStep, "item", before=lambda: print(f"rank {os.environ['LONGSTRIDE_RANK']} reads an item"))


if __name__ == "__main__":
    fault, *details = sys.argv.pop(1).split(":")
    {"kill": kill_at, "limit": limit, "count": count}[fault](*details)
    cli.main()
