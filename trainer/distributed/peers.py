"""Lets a job's processes agree on decisions, through JAX's coordination service.

Each process sends one small message to the leader, which is rank 0, and gets one back. No collective is launched, so
any thread may use this.
"""

import contextlib
import json
import logging
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from longstride.data.base.deadline import within
from longstride.data.base.errors import FaultError, LongstrideError
from longstride.trainer.distributed import shared_files

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")
_LARGEST_MESSAGE = 1000
_GROUP = 30
"""This many ranks share a 32-bit counter, in which each sets its bit when it arrives."""


class Peers:
    """Lets a job's processes agree on things. Get one from `Peers.of_this_job()`. `Peers()` is a job of one process.

    Every rank makes the same calls on it, in the same order, from one thread at a time. Values travel as JSON.
    """

    def __init__(self, rank: int = 0, size: int = 1, client: Any = None, timeout: float = 1800.0, name: str = "ls"):
        self.rank, self.size, self.timeout = rank, size, timeout
        self.folder: Path | None = None
        """If set, a folder that all ranks see. The leader's large answers then go through it."""
        self._client, self._name = client, name
        self._round = self._cleared = 0

    @classmethod
    def of_this_job(cls, timeout: float = 1800.0) -> "Peers":
        """With several processes, call this once after `jax.distributed.initialize`, and pass the result as `peers`."""
        from jax._src.distributed import global_state

        return cls(global_state.process_id, global_state.num_processes, global_state.client, timeout)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def channel(self, timeout: float | None = None, folder: Path | None = None) -> "Peers":
        """A separate conversation, as for another thread. All ranks must open their channels in the same order."""
        self._round += 1
        channel = Peers(self.rank, self.size, self._client, timeout or self.timeout, f"{self._name}.{self._round}")
        channel.folder = folder or self.folder
        return channel

    def decide(self, what: str, contribute: Callable[[], T], decision: Callable[[list[T]], R]) -> R:
        """Every rank contributes a value, the leader decides from all of them, and every rank gets the decision.

        If any rank raises, all do: that rank its own exception, and the others one that quotes it.
        """
        if self.size == 1:
            return decision([contribute()])
        return self._deliver(what, contribute, lambda values: [decision(values)])  # type: ignore[no-any-return]

    def from_leader(self, what: str, produce: Callable[[], R]) -> R:
        """Only the leader runs `produce`, without waiting for the others; every rank gets its result or its error."""
        if self.size == 1:
            return produce()
        return self._deliver(what, None, lambda _: [produce()])  # type: ignore[no-any-return]

    def scatter(self, what: str, produce: Callable[[], Sequence[R]]) -> R:
        """Like `from_leader`, but the leader produces a value for each rank, and each gets only its own."""
        if self.size == 1:
            return produce()[0]
        return self._deliver(what, None, lambda _: produce())  # type: ignore[no-any-return]

    def together(self, what: str, action: Callable[[], object] = lambda: None) -> None:
        """Every rank runs `action` and waits for the others. If it fails on one, it fails on all."""

        def contribute() -> None:
            action()

        self.decide(what, contribute, lambda _: None)

    def _deliver(
        self, what: str, contribute: Callable[[], Any] | None, answer: Callable[[list[Any]], Sequence[Any]]
    ) -> Any:
        """The leader answers with one part for all ranks, or with one for each."""
        with contextlib.ExitStack() as cleanup:
            posted = self._exchange(what, contribute, lambda values: self._post(answer(values), cleanup))
            if isinstance(posted, list):
                return posted[self.rank % len(posted)]
            assert self.folder is not None
            path, number, read = self.folder / posted["file"], self.rank % posted["parts"], list[bytes]()
            self.together(what, lambda: read.append(shared_files.read_part(path, number)))
            return json.loads(read[0])

    def _post(self, parts: Sequence[Any], cleanup: contextlib.ExitStack) -> Any:
        encoded = list(map(_encode, parts))
        if self.folder is None or sum(map(len, encoded)) <= _LARGEST_MESSAGE:
            return list(parts)
        try:
            if not self.folder.is_dir():  # A start that is refused later leaves no trace.
                self.folder.mkdir(parents=True)
                cleanup.enter_context(contextlib.suppress(OSError))
                cleanup.callback(self.folder.rmdir)
            name = shared_files.write_parts(self.folder, encoded)
        except OSError as error:
            log.warning("%s cannot be written (%s), so a large message goes through rank 0.", self.folder, error)
            return list(parts)
        cleanup.callback((self.folder / name).unlink, missing_ok=True)
        return {"file": name, "parts": len(parts)}

    def _exchange(self, what: str, contribute: Callable[[], Any] | None, decision: Callable[[list[Any]], Any]) -> Any:
        self._round += 1
        failure = None
        if contribute is not None:
            mine, failure = self._attempt(contribute)
            self._arrive(mine)
        outcome: dict[str, Any] | None
        if self.is_leader:
            outcome, own = self._attempt(lambda: decision(self._collect(what) if contribute else []), quote=False)
            failure = failure or own
            self._send("all", outcome)
        else:
            # The leader waits `timeout` for the others and then names the missing, so give it time to say so.
            outcome = self._wait_for(self._key("all"), 2 * self.timeout)
        if contribute is None and outcome and "error" in outcome:
            self.together(what)  # The leader may exit with this error, and the others must have it by then.
        # Ranks may fail in different ways. All must raise the same kind of error, so the leader's choice counts.
        if failure is not None and (outcome is None or outcome["kind"] == _kind_of(failure)):
            raise failure
        if outcome is None:
            raise FaultError(f"Rank 0 did not answer within {2 * self.timeout:.0f} s, at: {what}.")
        return _unpack(outcome)

    def _arrive(self, message: dict[str, Any]) -> None:
        """Post this rank's message, if it has one, and count the rank in. The last of a group tells the leader."""
        if message:
            self._send(f"r/{self.rank}", message)
        group, bit = divmod(self.rank, _GROUP)
        arrived = self._client.key_value_increment(self._key(f"n{group}"), 1 << bit)
        if arrived.bit_count() == min(_GROUP, self.size - group * _GROUP):
            self._send(f"full{group}", {})

    def _key(self, name: str) -> str:
        return f"{self._name}/{self._round}/{name}"

    def _send(self, name: str, message: dict[str, Any]) -> None:
        self._client.key_value_set_bytes(self._key(name), zlib.compress(_encode(message)))

    def _attempt(self, action: Callable[[], Any], quote: bool = True) -> tuple[dict[str, Any], Exception | None]:
        try:
            return {} if (value := action()) is None else {"value": value}, None
        except Exception as error:
            known = isinstance(error, LongstrideError)
            message = str(error) if known else f"{type(error).__name__}: {error}"
            return {"error": f"Rank {self.rank}: {message}" if quote else message, "kind": _kind_of(error)}, error

    def _collect(self, what: str) -> list[Any]:
        deadline, missing = time.monotonic() + self.timeout, list[int]()
        for group, first in enumerate(range(0, self.size, _GROUP)):
            if self._wait_for(self._key(f"full{group}"), max(deadline - time.monotonic(), 0.01)) is None:
                bits = self._client.key_value_increment(self._key(f"n{group}"), 0)
                missing += [
                    rank for rank in range(first, min(first + _GROUP, self.size)) if not bits >> rank - first & 1
                ]
        if missing:
            listed = ", ".join(map(str, missing[:20])) + (" and more" if len(missing) > 20 else "")
            raise FaultError(f"No word from rank {listed} within {self.timeout:.0f} s, at: {what}.")
        for earlier in range(self._cleared, self._round):  # Everyone has arrived here, so everyone has read those.
            self._client.key_value_delete(f"{self._name}/{earlier}/")
        self._cleared = self._round
        sent = self._client.key_value_dir_get_bytes(self._key("r/"))
        messages = {int(key.rpartition("/")[2]): json.loads(zlib.decompress(message)) for key, message in sent}
        return [_unpack(messages.get(rank, {})) for rank in range(self.size)]

    def _wait_for(self, key: str, seconds: float) -> dict[str, Any] | None:
        """Wait for a key in one call, and return None on a timeout.

        The service still answers calls that have timed out, so polling would fill a slow link with copies of the value.
        """
        try:
            sent = within(seconds + 60, key, lambda: self._client.blocking_key_value_get_bytes(key, int(seconds * 1e3)))
        except Exception as error:
            if "DEADLINE_EXCEEDED" in str(error):
                return None
            raise FaultError(f"The job's coordinator is gone: {str(error).splitlines()[0]}") from error
        return dict(json.loads(zlib.decompress(sent)))


def _encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _kind_of(error: Exception) -> str:
    return type(error).__name__ if isinstance(error, LongstrideError) else FaultError.__name__


def _kinds(base: type[LongstrideError] = LongstrideError) -> dict[str, type[LongstrideError]]:
    return {base.__name__: base} | {name: kind for sub in base.__subclasses__() for name, kind in _kinds(sub).items()}


def _unpack(message: dict[str, Any]) -> Any:
    if "error" in message:
        raise _kinds().get(message["kind"], FaultError)(message["error"])
    return message.get("value")
