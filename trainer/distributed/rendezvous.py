"""The ranks' first meeting, on the coordinator's port and before JAX takes that port. It has no authentication.

JAX aborts when a peer is late, and cannot talk to a peer of another version. The rendezvous finds both problems first,
and names the rank.
"""

import contextlib
import hashlib
import json
import logging
import resource
import socket
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from longstride.data.base.errors import FaultError, InputError, LongstrideError
from longstride.trainer.distributed.rank_info import RankInfo, is_loopback

log = logging.getLogger(__name__)

_MAX_MESSAGE = 16 << 20
_SPEAK_SECONDS = 5.0
_REMINDER_SECONDS = 30.0


@dataclass(frozen=True)
class Member:
    rank: int
    host: str
    machine: str
    """Equal for processes that see the same GPUs."""
    versions: dict[str, str]
    settings: dict[str, str]


@dataclass(frozen=True)
class LocalRank:
    """A process's place among those that see the same GPUs."""

    index: int = 0
    count: int = 1


def rendezvous(info: RankInfo, me: Member, timeout: float) -> LocalRank:
    """Wait for all ranks. If one is missing or differs from the others, raise on every rank that came."""
    answer = _lead(info, me, timeout) if info.rank == 0 else _attend(info, me, timeout)
    if "error" in answer:
        raise (InputError if answer["bad_input"] else FaultError)(answer["error"])
    return LocalRank(**answer)


def connect(info: RankInfo, timeout: float) -> socket.socket:
    """A connection to rank 0's port, as soon as it listens."""
    deadline, wait = time.monotonic() + timeout, 0.02
    while True:
        try:
            return socket.create_connection((info.host, info.port), min(timeout, 10))
        except OSError as error:
            if time.monotonic() >= deadline:
                raise FaultError(
                    f"Rank 0 did not answer at {info.coordinator} within {timeout:g} s ({error}). {_expected(info)}"
                ) from error
            time.sleep(wait)
            wait = min(wait * 1.1, 1.0)


def check_members(members: Sequence[Member]) -> None:
    members = sorted(members, key=lambda member: member.rank)  # One fault gives one message, whoever came first.
    if difference := _odd_one_out(members, [member.versions for member in members]):
        raise FaultError(f"{difference} Install the same versions on every host.")
    if difference := _odd_one_out(members, [member.settings for member in members]):
        raise InputError(f"{difference} Give every process the same config and overrides.")


def list_ranks(ranks: Sequence[int]) -> str:
    return ", ".join(map(str, ranks[:20])) + (f" and {len(ranks) - 20:,} more" if len(ranks) > 20 else "")


def allow_many_sockets() -> None:
    """Raise the soft limit on open files to the hard one. A socket for each peer soon passes the usual 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _lead(info: RankInfo, me: Member, timeout: float) -> dict[str, Any]:
    allow_many_sockets()
    arrived: list[tuple[Member, socket.socket]] = []
    try:
        with _listen(info) as listener:
            _admit(listener, info, timeout, arrived)
        members = _with_settings(me, arrived)
        check_members(members)
        answers = _local_ranks(members)
    except LongstrideError as error:
        refusal = {"error": str(error), "bad_input": isinstance(error, InputError)}
        answers = dict.fromkeys([0, *(member.rank for member, _ in arrived)], refusal)
    for member, connection in arrived:
        with connection, contextlib.suppress(OSError):
            _send(connection, answers[member.rank])
    return answers[0]


def _with_settings(me: Member, arrived: Sequence[tuple[Member, socket.socket]]) -> list[Member]:
    """Fill in each member's settings. Ranks send only a digest, so one rank is asked for each unknown digest."""
    known = {_digest(me.settings): me.settings}
    for member, connection in arrived:
        if (digest := member.settings.get("digest")) is not None and digest not in known:
            try:
                _send(connection, {"send": "settings"})
                known[digest] = _receive(connection, _SPEAK_SECONDS)
            except (OSError, ValueError) as error:
                raise FaultError(f"Rank {member.rank} on {member.host} left the rendezvous ({error}).") from error
    return [me, *(replace(member, settings=known.get(member.settings.get("digest", ""), {})) for member, _ in arrived)]


def _digest(settings: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:32]


def _listen(info: RankInfo) -> socket.socket:
    everywhere = not is_loopback(info.host)
    both = everywhere and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in info.host else socket.AF_INET
    try:
        address = ("" if everywhere else info.host, info.port)
        return socket.create_server(address, family=family, backlog=max(info.size, 128), dualstack_ipv6=both)
    except OSError as error:
        raise FaultError(f"Rank 0 cannot listen at {info.coordinator}: {error}") from error


def _admit(
    listener: socket.socket, info: RankInfo, timeout: float, arrived: list[tuple[Member, socket.socket]]
) -> None:
    deadline, missing = time.monotonic() + timeout, set(range(1, info.size))
    while missing:
        if (left := deadline - time.monotonic()) <= 0:
            raise FaultError(f"Rank {list_ranks(sorted(missing))} did not join within {timeout:g} s. {_expected(info)}")
        listener.settimeout(min(left, _REMINDER_SECONDS))
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            log.info("Waiting for rank %s", list_ranks(sorted(missing)))
            continue
        try:
            member = Member(**_receive(connection, _SPEAK_SECONDS))
        except (OSError, ValueError, TypeError):
            connection.close()  # A port scanner or a health check, not one of us.
            continue
        arrived.append((member, connection))
        if member.rank not in missing:
            cause = "was given to two processes" if member.rank < info.size else "is not in this job"
            raise InputError(f"Rank {member.rank} on {member.host} {cause}: {info.origin} is {info.size}.")
        missing.remove(member.rank)


def _attend(info: RankInfo, me: Member, timeout: float) -> dict[str, Any]:
    with connect(info, timeout) as connection:
        try:
            _send(connection, asdict(replace(me, settings={"digest": _digest(me.settings)})))
            while "send" in (answer := _receive(connection, timeout + 2 * _SPEAK_SECONDS)):
                _send(connection, me.settings)
            return answer
        except (OSError, ValueError) as error:
            raise FaultError(f"Rank 0 at {info.coordinator} left the rendezvous unanswered ({error}).") from error


def _expected(info: RankInfo) -> str:
    return (
        f"{info.size} processes were expected, as {info.origin} says. To wait longer, raise launch.deadlines.join; "
        "if that variable is left over from another job, set LONGSTRIDE_PROCESSES=1."
    )


def _local_ranks(members: Sequence[Member]) -> dict[int, dict[str, Any]]:
    counts, taken = Counter(member.machine for member in members), Counter[str]()
    local_ranks = {}
    for member in sorted(members, key=lambda member: member.rank):
        local_ranks[member.rank] = asdict(LocalRank(taken[member.machine], counts[member.machine]))
        taken[member.machine] += 1
    return local_ranks


def _odd_one_out(members: Sequence[Member], facts: Sequence[Mapping[str, str]]) -> str | None:
    for name in sorted(set[str]().union(*facts)):
        values = [fact.get(name, "unset") for fact in facts]
        usual = Counter(values).most_common(1)[0][0]
        for member, value in zip(members, values, strict=True):
            if value != usual:
                other = members[values.index(usual)].rank
                return f"Rank {member.rank} on {member.host} has {name} {value}, but rank {other} has {usual}."
    return None


def _send(connection: socket.socket, message: dict[str, Any]) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket, timeout: float) -> dict[str, Any]:
    connection.settimeout(timeout)
    with connection.makefile("rb") as stream:
        if not (line := stream.readline(_MAX_MESSAGE)):
            raise ConnectionError("the connection was closed")
        return dict(json.loads(line))
