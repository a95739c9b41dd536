"""Decides why an attempt ended and which host is to blame, as a pure function of what the agents reported."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from longstride.data.base.errors import CheckFailedError, Exit, FaultError, InputError
from longstride.trainer.distributed.heartbeat import Heartbeat

_STOP_SIGNALS = (-signal.SIGTERM, -signal.SIGUSR1, -signal.SIGINT)
_EXPLAINED = re.compile(r"^(?:error: |Traceback \(most recent call last\))", re.MULTILINE)
_FATAL = re.compile(r"^(?:F\d{4} |Fatal Python error|terminate called)", re.MULTILINE)
# The errors of a rank that has only lost a peer. NCCL's are untested: only gloo's have been seen in a real job.
_ECHO = re.compile(
    r"connection (closed|reset) by peer|coordinator is gone|coordination service|another task died|"
    r"gloo.* failed|nccl.*remote|remote process exit|left the rendezvous",
    re.IGNORECASE,
)
_NAMES_A_RANK = re.compile(r"(?:Rank|No word from rank) (\d+)")
_COMPUTES_WRONGLY = re.compile(r"Rank \d+ computes wrong results")
_MAX_LINES = 20


@dataclass(frozen=True)
class Exited:
    """A rank ended by itself."""

    rank: int
    code: int
    tail: str = ""


@dataclass(frozen=True)
class Stuck:
    rank: int
    complaint: str
    suspended: bool = False


@dataclass(frozen=True)
class Lost:
    """A host could not be reached, fell silent or could not start its ranks."""

    host: str
    cause: str


Incident = Exited | Stuck | Lost


@dataclass(frozen=True)
class AttemptVerdict:
    code: Exit
    cause: str = ""
    """What happened, in one line."""
    error: str = ""
    """What the rank itself wrote."""
    blamed: frozenset[str] = field(default_factory=frozenset)
    unfit: bool = False
    """Whether the blamed hosts are replaced at once and for good, as after silent data corruption."""
    lost_hosts: bool = False
    """Whether the hosts are blamed because their agents were lost, and not for what a rank did."""

    @property
    def message(self) -> str:
        return "\n".join(filter(None, (self.cause, self.error)))

    def raise_if_failed(self, logs: Path) -> None:
        if self.code == Exit.CRASH:
            raise FaultError(f"{self.message}\nThe logs are in {logs}")
        if self.code in (Exit.BAD_INPUT, Exit.FAILED):
            kind = InputError if self.code == Exit.BAD_INPUT else CheckFailedError
            raise kind(self.error or f"{self.cause}\nThe logs are in {logs}")


def judge(
    incidents: Sequence[Incident],
    heartbeats: Mapping[int, Heartbeat],
    hosts: Sequence[str],
    stopping: bool,
    excuse: str | None = None,
) -> AttemptVerdict:
    """`incidents` are in order of arrival, and `hosts` has each rank's host. `stopping` says that we asked for a stop.

    `excuse` describes a pause, of the supervisor or of shared storage, that came just before the first failure.
    """
    troubles = [incident for incident in incidents if is_trouble(incident)]
    if not troubles:
        codes = [incident.code for incident in incidents if isinstance(incident, Exited)]
        return AttemptVerdict(Exit.DONE if codes == [Exit.DONE] * len(hosts) else Exit.PREEMPTED)
    first = min(troubles, key=lambda incident: _precedence(incident, heartbeats))
    if excuse and not isinstance(first, Exited):
        verdict = judge(incidents, heartbeats, hosts, stopping)
        return replace(verdict, cause=f"No host is blamed, as {excuse}. {verdict.cause}", blamed=frozenset())
    if isinstance(first, Lost):
        lost = frozenset(incident.host for incident in troubles if isinstance(incident, Lost))
        others = f" So were {len(lost) - 1} more." if len(lost) > 1 else ""
        return AttemptVerdict(
            Exit.CRASH, f"Host {first.host} was lost: {first.cause}.{others}", blamed=lost, lost_hosts=True
        )
    if isinstance(first, Stuck):
        return _judge_stuck(first, heartbeats, hosts)
    if stopping and first.code in _STOP_SIGNALS and all(heartbeat.resumed is None for heartbeat in heartbeats.values()):
        # The signal came before the rank had a handler for it, and before there was anything to lose.
        return AttemptVerdict(Exit.PREEMPTED)
    return _judge_exit(first, heartbeats.get(first.rank), hosts)


def exit_code(returned: int, heartbeat: Heartbeat | None) -> int:
    """The exit code that the rank meant. A second stop signal may kill it after it has finished and recorded that."""
    codes = {"done": Exit.DONE, "stopped": Exit.DONE, "preempted": Exit.PREEMPTED}
    return codes.get(heartbeat.outcome or "", returned) if heartbeat and returned in _STOP_SIGNALS else returned


def is_trouble(incident: Incident) -> bool:
    return not (isinstance(incident, Exited) and incident.code in (Exit.DONE, Exit.PREEMPTED))


def is_final(exited: Exited, heartbeat: Heartbeat | None) -> bool:
    """Whether starting again is useless. Python and some libraries exit with 1 too when they crash."""
    is_ours = heartbeat.outcome is not None if heartbeat else "Traceback" not in exited.tail
    return exited.code == Exit.BAD_INPUT or (exited.code == Exit.FAILED and is_ours)


def last_error(tail: str) -> str:
    """The error with which a log ends, or nothing."""
    if starts := [match.start() for match in _EXPLAINED.finditer(tail)]:
        lines = re.split(r"\n+Ending rank ", tail[starts[-1] :])[0].removeprefix("error: ").splitlines()
        return "\n".join(lines if len(lines) <= _MAX_LINES else [lines[0], "  ...", *lines[-_MAX_LINES:]])
    fatal = _FATAL.search(tail)
    return "\n".join(tail[fatal.start() :].splitlines()[:_MAX_LINES]) if fatal else ""


def laggards(heartbeats: Mapping[int, Heartbeat], size: int) -> list[int]:
    """All ranks pass through the same phases, so those that have passed fewest are the ones that the rest wait for.

    If more than half are behind, the cause is something that they share, and nobody is named.
    """
    serials = [heartbeats[rank].serial if rank in heartbeats else 0 for rank in range(size)]
    fewest = min(serials)
    behind = [rank for rank, serial in enumerate(serials) if serial == fewest]
    return behind if len(behind) <= max(size // 2, 1) else []


def _precedence(incident: Incident, heartbeats: Mapping[int, Heartbeat]) -> int:
    """Orders incidents so that the root cause comes first. When one rank fails, the others soon fail because of it."""
    if not isinstance(incident, Exited):
        return 1 if isinstance(incident, Lost) else 2
    if is_final(incident, heartbeats.get(incident.rank)):
        return 0
    return 3 if _ECHO.search(last_error(incident.tail)) else 2


def _judge_stuck(stuck: Stuck, heartbeats: Mapping[int, Heartbeat], hosts: Sequence[str]) -> AttemptVerdict:
    suspects = [stuck.rank] if stuck.suspended else laggards(heartbeats, len(hosts))
    cause, rank = f"Rank {stuck.rank} on {hosts[stuck.rank]} {stuck.complaint}", stuck.rank
    if suspects and rank not in suspects:
        rank = suspects[0]
        cause += f" It was waiting for rank {rank} on {hosts[rank]}, in {heartbeats.get(rank, 'phase start')}."
    return AttemptVerdict(Exit.CRASH, cause, blamed=frozenset(hosts[suspect] for suspect in suspects))


def _judge_exit(exited: Exited, heartbeat: Heartbeat | None, hosts: Sequence[str]) -> AttemptVerdict:
    error = last_error(exited.tail)
    how = f"exited with {exited.code}" if exited.code >= 0 else f"was killed by {_signal_name(-exited.code)}"
    where = f" in {heartbeat}" if heartbeat and heartbeat.phase != "exit" else ""
    cause = f"Rank {exited.rank} on {hosts[exited.rank]} {how}{where}."
    if is_final(exited, heartbeat):
        return AttemptVerdict(Exit(exited.code), cause, error)
    # An error on which the ranks agreed is raised by all of them, and starts by naming the one that had it.
    named = _NAMES_A_RANK.match(error)
    culprit = int(named[1]) if named and int(named[1]) < len(hosts) else exited.rank
    is_unknown = error.startswith("One of ranks") or (_ECHO.search(error) and not named)
    blamed = frozenset() if is_unknown else frozenset([hosts[culprit]])
    return AttemptVerdict(Exit.CRASH, cause, error, blamed, unfit=bool(_COMPUTES_WRONGLY.match(error)))


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
