"""JAX's persistent compilation cache, which the ranks of a job either all hit or all miss.

On GPUs only rank 0 writes the cache, and each rank looks a program up for itself. A rank that misses compiles, and XLA
then waits for every rank's share of the autotuning, which a rank that hit never sends. So the ranks vote after each
look-up, and they compile the programs that they share in the same order. Turning shared autotuning off is no cure:
ranks that tune alone may choose different kernels, and then order their collectives differently.

JAX has no hook for either, so this patches `_cache_read` and `compile_or_get_cached` in its compiler.
`test_patched_jax.py` fails when JAX changes them.
"""

import contextlib
import functools
import inspect
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax._src import compiler

from longstride.trainer.config import Config
from longstride.trainer.distributed.checked_cache import check_cached_programs
from longstride.trainer.distributed.heartbeat import is_supervised
from longstride.trainer.distributed.peers import Peers

log = logging.getLogger(__name__)
T = TypeVar("T")


def enable_compilation_cache(config: Config, peers: Peers) -> None:
    """Keep compiled programs between starts. Call it on every rank, before the first compilation."""
    wanted = config.xla.compilation_cache and jax.config.values["jax_enable_compilation_cache"]
    # Each CPU process has its own key for a program, and JAX writes only rank 0's, so the ranks could never all hit.
    can_hit = peers.size == 1 or jax.default_backend() != "cpu"
    if not peers.decide("turning the compilation cache on", lambda: wanted and can_hit, all):
        jax.config.update("jax_enable_compilation_cache", False)
        return
    check_cached_programs()
    if is_supervised():  # The many small programs of a restore add up.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if peers.size > 1:
        _hit_or_miss_together(peers.channel())
    if config.xla.cache_dir is None and os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        return
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(config.xla.cache_dir or home / "longstride" / "xla")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.warning(f"Compiled programs will not be kept, since {folder} cannot be made: {error.strerror}.")
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if not is_supervised():
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@contextlib.contextmanager
def compiling_first(
    compile: Callable[[], T], waiting: Callable[[], contextlib.AbstractContextManager[None]]
) -> Iterator[Future[T]]:
    """Runs `compile` in another thread during the block. Any other program that spans processes waits for it, so
    that all ranks compile in the same order. The block's thread waits exactly once, inside the `waiting` context."""
    usual, owner, pool = compiler.compile_or_get_cached, threading.current_thread(), ThreadPoolExecutor(1, "compile")
    future = pool.submit(compile)
    pool.shutdown(wait=False)

    @functools.cache
    def finish() -> None:
        with waiting():
            future.exception()

    def afterwards(backend: Any, module: Any, devices: Any, *more: Any, **named: Any) -> Any:
        if threading.current_thread() is owner and len({device.process_index for device in devices.flat}) > 1:
            finish()
        return usual(backend, module, devices, *more, **named)

    vars(compiler)["compile_or_get_cached"] = afterwards
    try:
        yield future
        finish()
    finally:
        vars(compiler)["compile_or_get_cached"] = usual


def _hit_or_miss_together(peers: Peers) -> None:
    """Put a vote after each look-up, so that a file that is lost, torn or late on one host is a miss for all."""
    read, one_thread = inspect.unwrap(compiler._cache_read), threading.Lock()

    @functools.wraps(read)
    def read_together(name: str, key: str, options: Any, backend: Any, devices: Any, *more: Any) -> Any:
        ranks = len({device.process_index for device in devices})
        if 1 < ranks < peers.size:  # The other ranks would not come to the vote.
            return None, None
        executable, seconds = read(name, key, options, backend, devices, *more)
        mine = None if executable is None else key
        with one_thread:
            hit = ranks == 1 or peers.decide(f"looking {name} up in the compilation cache", lambda: mine, _all_hit)
        return (executable, seconds) if hit else (None, None)

    vars(compiler)["_cache_read"] = read_together


def _all_hit(keys: list[str | None]) -> bool:
    """`keys` has, for each rank, the key under which it found the program."""
    others = [rank for rank, key in enumerate(keys) if key != keys[0]]
    if keys[0] and others:
        _warn_once(others[0])
    return keys[0] is not None and not others


@functools.cache
def _warn_once(rank: int) -> None:
    log.warning(
        f"Rank {rank} does not find in the compilation cache what rank 0 does, so all ranks compile it again. "
        "Put xla.cache_dir on storage that all hosts share."
    )
