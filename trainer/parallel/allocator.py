"""Tunes glibc's malloc. By default it unmaps XLA's buffers after each step, and the next step faults them in again."""

import ctypes
import functools
import mmap
import platform
import threading
import time

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_GROWTH, _POLL_SECONDS = 2**26, 0.05
_SMALL_PROCESS = 3 * 2**29
"""Below this many resident bytes, holes are kept: filling their pages again costs more than they are worth."""


@functools.cache
def keep_freed_memory() -> None:
    """Make glibc serve everything from one heap that does not shrink. With another C library, do nothing."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
        libc.mallopt(option, value)
    threading.Thread(target=_tend_heap, args=(libc,), name="heap", daemon=True).start()


def return_freed_memory() -> None:
    """Make glibc return large freed blocks at once, for a tool that streams. By default each thread would keep one."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 256 << 10)


def _tend_heap(libc: ctypes.CDLL) -> None:
    """Trims the heap whenever a large process grows. A step's buffer sometimes just fails to fit the hole that the last
    one left, and such holes would add up to several times what a step needs. Huge pages make it cheap to fill the
    buffer's new place."""
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_ssize_t, [ctypes.c_ssize_t]
    libc.madvise.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t, ctypes.c_int]
    process, start = psutil.Process(), libc.sbrk(0) // mmap.PAGESIZE * mmap.PAGESIZE
    end = level = 0
    while True:
        time.sleep(_POLL_SECONDS)
        if (top := libc.sbrk(0)) != end:
            end = top
            libc.madvise(start, end - start, mmap.MADV_HUGEPAGE)
        if (resident := process.memory_info().rss) > max(level + _GROWTH, _SMALL_PROCESS):
            libc.malloc_trim(ctypes.c_size_t(0))
            level = resident
        level = min(level, resident)
