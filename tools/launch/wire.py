"""The messages between the supervisor and an agent, which travel as JSON lines on the agent's input and output."""

import json
import os
import typing
from dataclasses import dataclass

from longstride.tools.launch.verdict import Stuck
from longstride.trainer.distributed.heartbeat import Heartbeat

VERSION = 5
BEAT_SECONDS = 0.5
CONTACT_VARIABLE = "LONGSTRIDE_SUPERVISOR"
"""For an agent that must call the supervisor: `ADDRESS PORT SECRET HOST_NAME`. The agent expands any `$VARIABLE`."""
INTRODUCTION_BYTES = 320
_MARK = b"longstride "


@dataclass
class Orders:
    """What the ranks of all hosts have in common. It comes before `Start` and `StandBy`."""

    command: list[str]
    config: str
    environment: dict[str, str]
    folder: str
    logs: str
    start_deadline: float
    heartbeat_timeout: float
    processes: int
    devices: int | None
    standby: bool


@dataclass
class Start:
    ranks: list[int]
    flags: list[str]
    place: dict[str, str]
    """The variables by which the ranks find each other."""


class StandBy:
    """Start standbys now, without waiting for ranks to take a step. Sent to spares."""


class Greet:
    """Send `Ready` again, with a port that is free now."""


class Ping:
    """The supervisor is alive."""


@dataclass
class Signal:
    number: int


@dataclass
class Abort:
    stacks: bool
    """Whether the ranks log their stacks before they are killed."""


@dataclass
class Ready:
    """An agent's greeting."""

    version: int
    name: str
    address: str
    """The address at which ssh reached the host, or empty."""
    port: int
    gpus: int
    has_plugin: bool
    domain: str = ""
    """The NVLink domain, where that can span hosts."""


@dataclass
class Started:
    pids: list[tuple[int, int]]
    """Each rank with its process id."""


@dataclass
class Alive:
    ranks: list[tuple[int, Heartbeat | None, bool]]
    """Each rank with its heartbeat, and whether it is suspended."""

    def __post_init__(self) -> None:
        self.ranks = [(rank, Heartbeat(*beat) if beat else None, suspended) for rank, beat, suspended in self.ranks]


@dataclass
class Output:
    """Lines that rank 0 has logged."""

    text: str


@dataclass
class Ended:
    rank: int
    code: int | None
    """None if the agent ended the rank."""
    heartbeat: Heartbeat | None
    tail: str

    def __post_init__(self) -> None:
        self.heartbeat = Heartbeat(*self.heartbeat) if self.heartbeat else None


@dataclass
class Fault:
    """The agent cannot go on."""

    cause: str


ToAgent = Orders | Start | StandBy | Greet | Ping | Signal | Abort
FromAgent = Ready | Started | Alive | Output | Stuck | Ended | Fault
Message = ToAgent | FromAgent
_KINDS: dict[str, type[Message]] = {kind.__name__.lower(): kind for kind in typing.get_args(Message)}


def introduction(secret: str, host: str) -> bytes:
    """The first bytes that an agent or a pod sends when it connects to the supervisor."""
    return f"{secret} {host}".encode().ljust(INTRODUCTION_BYTES)


def encode(message: Message) -> bytes:
    return _MARK + json.dumps({"kind": type(message).__name__.lower(), **vars(message)}).encode() + b"\n"


def _decode(line: bytes) -> Message:
    fields, mismatch = json.loads(line), Fault("it has another version of Longstride")
    try:
        return _KINDS[fields.pop("kind")](**fields) if fields.get("version", VERSION) == VERSION else mismatch
    except (KeyError, TypeError):
        return mismatch


class Inbox:
    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.closed = descriptor, False
        self._partial = b""

    def read(self) -> list[Message]:
        """Read the whole messages that have arrived, ignoring other lines such as a login script's. It may block."""
        try:
            chunk = os.read(self.descriptor, 1 << 16)
        except (ConnectionError, TimeoutError):
            chunk = b""
        self.closed = not chunk
        *lines, self._partial = (self._partial + chunk).split(b"\n")
        return [_decode(line.partition(_MARK)[2]) for line in lines if _MARK + b'{"kind"' in line]
