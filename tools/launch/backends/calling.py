"""Accepts connections from agents that a scheduler has started. Each agent identifies itself with a secret.

The connection is not encrypted.
"""

import contextlib
import queue
import secrets
import socket
import threading
from collections.abc import Callable, Iterable

from longstride.tools.launch import wire
from longstride.tools.launch.backends.base import AgentGroup
from longstride.tools.launch.link import Link

_SPEAK_SECONDS = 5.0


class Switchboard:
    """Passes each caller that has the secret to `answer`, with its host's name and in a thread of its own."""

    def __init__(self, port: int, secret: str, answer: Callable[[str, socket.socket], None]) -> None:
        self._secret, self._answer, both = secret, answer, socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        self._listener = socket.create_server(("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
        threading.Thread(target=self._accept, name="agents", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._identify, args=self._listener.accept()[:1], daemon=True).start()

    def _identify(self, connection: socket.socket) -> None:
        connection.settimeout(_SPEAK_SECONDS)
        introduction = b""
        with contextlib.suppress(OSError):  # No more than this is read: the agent's first message follows.
            while (left := wire.INTRODUCTION_BYTES - len(introduction)) and (more := connection.recv(left)):
                introduction += more
        secret, _, host = introduction.strip().partition(b" ")
        if secrets.compare_digest(secret, self._secret.encode()):
            self._answer(host.decode(errors="replace"), connection)
        else:
            connection.close()


class CallingAgents(AgentGroup):
    """A group whose agents connect to `port`, which they learn from `wire.CONTACT_VARIABLE`."""

    def __init__(self, hosts: Iterable[str], port: int, secret: str) -> None:
        super().__init__(*map(Link, hosts))
        self._calls = queue.SimpleQueue[tuple[str, socket.socket]]()
        self._switchboard = Switchboard(port, secret, lambda host, connection: self._calls.put((host, connection)))

    def admit(self) -> dict[Link, str]:
        self._answer_calls()
        awaited = [link for link in self.links.values() if link.running and link.inbox is None]
        causes = self.never_calling() if awaited else {}
        return {link: causes[link.host] for link in awaited if link.host in causes}

    def never_calling(self) -> dict[str, str]:
        """The hosts whose agents the scheduler has failed to start, each with the cause."""
        return {}

    def close(self, patience: float) -> None:
        self._switchboard.close()
        self._answer_calls()  # The links are hung up, so this closes the connections that came late.

    def _answer_calls(self) -> None:
        while not self._calls.empty():
            host, connection = self._calls.get()
            if (link := self.links.get(host)) and link.running and link.inbox is None:
                link.connect(connection.fileno(), connection)
            else:
                connection.close()
