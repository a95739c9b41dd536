"""Starts the agents of some hosts as one Slurm step, however many there are. Each then calls the supervisor."""

import contextlib
import os
import re
import secrets
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from longstride.data.base.errors import Exit
from longstride.tools.launch import wire
from longstride.tools.launch.backends.calling import CallingAgents
from longstride.tools.launch.backends.slurm import commands
from longstride.tools.launch.link import Link, end_process
from longstride.tools.launch.verdict import AttemptVerdict
from longstride.trainer.distributed.hostlist import expand_hosts
from longstride.trainer.distributed.rank_info import free_port

_ENDED_TASKS = re.compile(r"^srun: error: (\S+): tasks? [\d,-]+: (.*)$", re.MULTILINE)
_FAILED_LAUNCH = re.compile(r"Task launch for \S+ failed on node ([^\s:]+): (.*)")


class SlurmStep(CallingAgents):
    def __init__(self, job: str, hosts: Sequence[str], agent: Sequence[str], log: Path) -> None:
        self._log, self._complaints = log, ""
        self._down = set(hosts) - set(commands.nodes_of(job) or hosts)
        port, secret = free_port(), secrets.token_hex(16)
        super().__init__(hosts, port, secret)
        self._srun: subprocess.Popen[bytes] | None = None
        if not self._down:
            contact = f"$SLURM_LAUNCH_NODE_IPADDR {port} {secret} $SLURMD_NODENAME"
            with log.open("wb") as output:
                self._srun = subprocess.Popen(
                    [*commands.srun(job, hosts), *agent],
                    env=os.environ | {wire.CONTACT_VARIABLE: contact},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )

    def never_calling(self) -> dict[str, str]:
        if self._srun is None:
            return {host: "Slurm has taken it out of the job" * (host in self._down) for host in self.links}
        ended = dict.fromkeys(self.links if self._srun.poll() is not None else (), "srun has ended")
        with contextlib.suppress(OSError):
            for nodes, how in _ENDED_TASKS.findall(self._log.read_text(errors="replace")):
                ended |= dict.fromkeys(expand_hosts(nodes), f"its agent did not start ({how})")
        return {host: f"{cause}. See {self._log}" for host, cause in ended.items()}

    def ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._srun is not None and self._srun.wait(seconds) is not None
        return False

    def close(self, patience: float) -> None:
        super().close(patience)
        if self._srun:
            self._complaints = end_process(self._srun, patience, self._log)

    def review(self, verdict: AttemptVerdict, working: set[Link], ended_later: set[str]) -> AttemptVerdict:
        """A step that fails takes all its agents along, so their loss is no fault of their hosts."""
        hosts = {host for host, link in self.links.items() if link in working}
        if failed := {host: why for host, why in _FAILED_LAUNCH.findall(self._complaints) if host in hosts}:
            cause = f"Host {min(failed)} was lost: srun says: {failed[min(failed)]}."
            return AttemptVerdict(Exit.CRASH, cause, blamed=frozenset(failed), lost_hosts=True)
        if self._srun and len(hosts) > 1 and hosts <= verdict.blamed | ended_later:
            said = "".join(self._complaints.splitlines()[-1:])
            return replace(verdict, cause=f"The Slurm step ended on all hosts. {said}".strip(), blamed=frozenset())
        return verdict
