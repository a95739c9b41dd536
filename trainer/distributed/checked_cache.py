"""A checksum on each entry of JAX's compilation cache. With zstd JAX has none, and would run a damaged program.

This patches JAX's private `_get_cache`. `test_patched_jax.py` fails when JAX changes it.
"""

import functools
import hashlib
import inspect
import logging
from typing import Any

import jax
from jax._src import compilation_cache

log = logging.getLogger(__name__)

_FORMAT = "sha256v1"
"""A suffix for each key, so that other programs that share the folder neither read our entries nor write them."""


def check_cached_programs() -> None:
    """From now on a damaged entry is a miss, and is replaced when the program has been compiled again."""
    usual, checked = inspect.unwrap(compilation_cache._get_cache), functools.cache(_CheckedCache)

    @functools.wraps(usual)
    def get_cache(backend: Any) -> _CheckedCache | None:
        return None if (files := usual(backend)) is None else checked(files)

    vars(compilation_cache)["_get_cache"] = get_cache
    # XLA's own caches of kernels and autotuning results have no checksum, and the ranks cannot vote on them.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


class _CheckedCache:
    def __init__(self, files: Any) -> None:
        self._files, self._damaged = files, set[str]()

    def get(self, key: str) -> bytes | None:
        if (entry := self._files.get(f"{key}-{_FORMAT}")) is None:
            return None
        size = hashlib.sha256().digest_size
        if entry[:size] == _checksum(key, program := bytes(entry[size:])):
            return program
        log.warning("%s is damaged, so the program is compiled again.", self._file(key))
        self._damaged.add(key)
        return None

    def put(self, key: str, program: bytes) -> None:
        if key in self._damaged:  # JAX never overwrites an entry.
            self._damaged.discard(key)
            self._file(key).unlink(missing_ok=True)
        self._files.put(f"{key}-{_FORMAT}", _checksum(key, program) + program)

    def _file(self, key: str) -> Any:
        return self._files._path / f"{key}-{_FORMAT}-cache"


def _checksum(key: str, program: bytes) -> bytes:
    """The checksum covers the key, so an intact program that is stored under the wrong key fails too."""
    checksum = hashlib.sha256(key.encode())
    checksum.update(program)
    return checksum.digest()
