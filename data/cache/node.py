"""The node cache: fetches the rows of a process's coming steps ahead of time, onto the host's own disk.

Under a global shuffle every host touches every shard, so whole files are never cached, only the rows that are needed.
"""

import contextlib
import hashlib
import logging
import threading
import time
from collections import deque

import numpy as np

from longstride.data.base.errors import FaultError, InputError
from longstride.data.cache.disk import DiskCache, footprint
from longstride.data.config import CacheConfig
from longstride.data.packing import Windows
from longstride.data.sampling.step_reader import RowsRequest, StepReader

log = logging.getLogger(__name__)

_AHEAD_SHARE = 0.5
"""The share of the quota for reading ahead. The rest keeps consumed steps, which a restart reads again."""
_PAUSE = 0.05
_PAUSE_AFTER_FAILURE = 0.5
_RECOUNT_SECONDS = 2.0
_REPAIR_SECONDS = 60.0


class NodeCache:
    def __init__(self, steps: StepReader, config: CacheConfig, position: int, last_step: int) -> None:
        self._steps, self._config, self._last_step = steps, config, last_step
        sources = steps.catalog.sources.values()
        redacted = sorted(shard.redaction.checksum for source in sources for shard in source.shards if shard.redaction)
        self._ending = _digest(redacted)[:8] if redacted else ""
        """A hash of the redactions. Rows cached under another hash may hold text that has since been redacted."""
        self._stream = _stream_of(steps) + self._ending
        self._consumed = self._requested = self.ready_step = position
        self._ahead: deque[tuple[int, int]] = deque()
        self._held, self._streams, self._next_count = 0, 1, 0.0
        self._closed = threading.Event()
        self._warned: set[str] = set()
        self._disk = self._open()
        threading.Thread(target=self._read_ahead, name="longstride-cache", daemon=True).start()

    def read(self, step: int, request: RowsRequest) -> Windows:
        self._requested = max(self._requested, step)
        content = self._get(step, request)
        return self._steps.fetch(request) if content is None else self._decode(content, request)

    def consumed(self, step: int) -> None:
        self._consumed = step
        if disk := self._disk:
            try:
                disk.consumed(step)
            except OSError as error:
                self._give_up(disk, error)

    def close(self) -> None:
        self._closed.set()
        if disk := self._disk:
            disk.close()

    def _read_ahead(self) -> None:
        while not self._closed.is_set() and (step := max(self.ready_step, self._requested) + 1) <= self._last_step:
            if self._disk is None:
                self._closed.wait(_REPAIR_SECONDS)
                self._disk = None if self._closed.is_set() else self._open()
                continue
            request = self._steps.request(step)
            size = footprint(self._size(request))
            while not self._within_reach(step, size):
                if self._closed.wait(_PAUSE):
                    return
            if step <= self._requested:  # The training thread got there first, and may have evicted it since.
                continue
            if self._fill(step, request):
                self._ahead.append((step, size))
                self._held, self.ready_step = self._held + size, step
            else:
                self._closed.wait(_PAUSE_AFTER_FAILURE)

    def _within_reach(self, step: int, size: int) -> bool:
        """Each stream on the host reads ahead into an equal part of the quota."""
        while self._ahead and self._ahead[0][0] <= self._consumed:
            self._held -= self._ahead.popleft()[1]
        if (disk := self._disk) and time.monotonic() > self._next_count:
            with contextlib.suppress(OSError):  # The next read or write gets the same error, and reports it.
                self._streams, self._next_count = disk.streams(), time.monotonic() + _RECOUNT_SECONDS
        fits = self._held + size <= self._config.size * _AHEAD_SHARE / self._streams
        return step <= self._consumed + self._config.ahead and (fits or not self._ahead)

    def _fill(self, step: int, request: RowsRequest) -> bool:
        try:
            return self._get(step, request) is not None
        except InputError as error:  # The training thread gets the same error when it reaches this step.
            self._warn_once("bad step", f"Step {step} will stop the run: {error}")
            return True
        except FaultError as error:
            if not self._closed.is_set():
                log.warning("Reading ahead failed, %d steps before it is needed: %s", step - self._consumed, error)
            return False

    def _get(self, step: int, request: RowsRequest) -> bytes | None:
        if (disk := self._disk) is None:
            return None
        try:
            found = disk.get(step, self._key(request), self._size(request), lambda: _encode(self._steps.fetch(request)))
        except OSError as error:
            self._give_up(disk, error)
            return None
        if found is None:
            if step <= self._requested:
                self._warn_once(
                    "full", f"data.cache.size leaves no room for step {step}. Such steps are read directly."
                )
            return None
        content, was_damaged = found
        if was_damaged:
            self._warn_once(
                "damage", f"The cached copy of step {step} in {disk.folder} was damaged, and was read anew."
            )
        return content

    def _open(self) -> DiskCache | None:
        try:
            return DiskCache(self._config, self._stream, self._consumed, self._ending)
        except OSError as error:
            self._give_up(None, error)
            return None

    def _give_up(self, disk: DiskCache | None, error: Exception) -> None:
        self._disk = None
        if disk:
            disk.close()
        self._warn_once(
            "disk",
            f"The cache in {self._config.dir} cannot be used ({error}). "
            f"Reading directly, and trying the cache again every {_REPAIR_SECONDS:.0f} s.",
        )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned and not self._closed.is_set():
            self._warned.add(kind)
            log.warning("%s", message)

    def _key(self, request: RowsRequest) -> str:
        sources = self._steps.catalog.sources
        places = [(sources[name].stamp, start) for name, start in request.places]
        return _digest((places, request[1:], self._steps.reader.dtype.name, self._steps.vocab_size))

    def _size(self, request: RowsRequest) -> int:
        count = len(request.places) * request.length
        return count * self._steps.reader.dtype.itemsize + -(-count // 8) * sum(_has_bits(request))

    def _decode(self, content: bytes, request: RowsRequest) -> Windows:
        shape = len(request.places), request.length
        tokens = np.frombuffer(content, self._steps.reader.dtype, shape[0] * shape[1]).reshape(shape)
        packed = iter(np.frombuffer(content, np.uint8, offset=tokens.nbytes).reshape(-1, -(-tokens.size // 8)))
        bits = (np.unpackbits(next(packed), count=tokens.size) if there else None for there in _has_bits(request))
        return Windows(tokens, *(None if array is None else array.view(np.bool_).reshape(shape) for array in bits))


def _has_bits(request: RowsRequest) -> tuple[bool, bool]:
    """Whether the request's windows have a `starts` array, and whether they have a `scored` array."""
    return request.packing.needs_boundaries, bool(request.ruled)


def _encode(windows: Windows) -> bytes:
    return windows.tokens.tobytes() + b"".join(np.packbits(bits).tobytes() for bits in windows[1:] if bits is not None)


def _stream_of(steps: StepReader) -> str:
    """A name shared by all processes that read the same rows of the same run, across restarts."""
    first = steps.recipe.phase_at(steps.recipe.stage_start + 1).settings
    sources = [(name, weight, steps.recipe.stocks[name].tokens) for name, weight in sorted(first.weights.items())]
    rows = steps.rows(first.batch_size)
    return _digest((first.seed, first.batch_size, first.seq_len, first.packing, sources, rows))[:12]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
