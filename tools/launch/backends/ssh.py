"""The back end for hosts that are reached over ssh. Each agent talks through its own connection's input and output."""

import re
import shlex
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from longstride.data.base.errors import InputError
from longstride.tools.launch import wire
from longstride.tools.launch.backends.base import AGENT, AgentGroup, Backend, Role, python_command
from longstride.tools.launch.link import ProcessLink
from longstride.tools.launch.options import LaunchOptions
from longstride.trainer.distributed.hostlist import expand_hosts
from longstride.trainer.distributed.rank_info import is_loopback

_HOST = re.compile(r"\w[\w.@:%/-]{0,252}", re.ASCII)
_SSH_OPTIONS = ("-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30")
_MAX_HOST_FILE = 16 << 20


class SshBackend(Backend):
    def __init__(self, options: LaunchOptions) -> None:
        self.hosts = read_hosts(options.hosts or "", "--hosts")
        self.spares = read_hosts(options.spares, "--spares") if options.spares is not None else ()
        if twice := [host for host, count in Counter(self.hosts + self.spares).items() if count > 1]:
            raise InputError(
                f"{twice[0]} is listed twice. To run several processes on a host, use --processes-per-host."
            )
        self._ssh = options.command("ssh", "ssh")
        if not self._ssh or not shutil.which(self._ssh[0]):
            raise InputError(f"--hosts needs the command {''.join(self._ssh[:1])!r}, which is not on PATH.")
        self._agent = shlex.join(["exec", *python_command(AGENT, options.python)])

    def start_agents(self, hosts: Mapping[str, int], role: Role, logs: Path) -> Iterator[AgentGroup]:
        for host, number in hosts.items():
            command = [*self._ssh, *_SSH_OPTIONS, host, self._agent]
            yield AgentGroup(ProcessLink(host, command, logs / f"{role}-{number}.log"))

    def coordinator_host(self, greetings: Mapping[str, wire.Ready]) -> str:
        """An ssh host may be an alias that only this machine knows, so use the address at which it was reached."""
        first, *others = greetings.values()
        all_loopback = all(is_loopback(other.address) for other in others)
        return first.address if first.address and (all_loopback or not is_loopback(first.address)) else first.name


def read_hosts(text: str, flag: str) -> tuple[str, ...]:
    if text.startswith("@"):
        try:
            with Path(text[1:]).open() as file:
                content = file.read(_MAX_HOST_FILE + 1)
        except (OSError, ValueError) as error:
            raise InputError(f"{flag} {text}: this file cannot be read: {error}") from error
        if len(content) > _MAX_HOST_FILE:
            raise InputError(f"{flag} {text}: a list of hosts has at most 16 MiB.")
        text = re.sub(r"#.*", "", content)
    hosts = tuple(expand_hosts(text))
    if not hosts:
        raise InputError(f"{flag} names no host.")
    if wrong := [host for host in hosts if not _HOST.fullmatch(host)]:
        raise InputError(f"{flag}: {wrong[0][:100]!r} is not a host name. Write name, user@name or ssh://name:port.")
    return hosts
