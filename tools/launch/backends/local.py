"""The back end for processes on this machine. With `--processes`, each process counts as a separate host."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from longstride.tools.launch import wire
from longstride.tools.launch.backends.base import AGENT, AgentGroup, Backend, Role, python_command
from longstride.tools.launch.link import ProcessLink
from longstride.tools.launch.options import LaunchOptions


class LocalBackend(Backend):
    is_local = True

    def __init__(self, options: LaunchOptions) -> None:
        self.hosts = tuple(f"local-{index}" for index in range(options.per_host(1) or 1))

    def start_agents(self, hosts: Mapping[str, int], role: Role, logs: Path) -> Iterator[AgentGroup]:
        for host, number in hosts.items():
            yield AgentGroup(ProcessLink(host, python_command(AGENT), logs / f"{role}-{number}.log"))

    def coordinator_host(self, greetings: Mapping[str, wire.Ready]) -> str:
        return "127.0.0.1"
