"""Requeues a Slurm job whose first node, which runs the supervisor, has gone down.

The job has `--no-kill`, so that a spare can replace a node. Slurm would therefore let it idle until its time limit.
"""

import subprocess
import sys
import time

from longstride.tools.launch.backends.base import python_command
from longstride.tools.launch.backends.slurm import commands

_GUARDS = 2
_POLL_SECONDS = 10.0


class Guard:
    """A step on the job's last nodes, which lasts from one attempt to the next."""

    def __init__(self, job: str, python: str | None) -> None:
        self._job, self._python = job, python
        self._nodes: list[str] = []
        self._srun: subprocess.Popen[bytes] | None = None

    def renew(self, own: str) -> None:
        """Start the step, unless it is running on nodes that are all still in the job. `own` is the node to watch."""
        nodes = [node for node in commands.nodes_of(self._job) or self._nodes if node != own][-_GUARDS:]
        if nodes and (nodes != self._nodes or self._srun is None or self._srun.poll() is not None):
            self.close()
            command = [*commands.srun(self._job, nodes), *python_command(__name__, self._python), self._job, own]
            quiet = subprocess.DEVNULL
            self._srun = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
            self._nodes = nodes

    def close(self) -> None:
        if self._srun is not None:
            self._srun.kill()
            self._srun.wait()


def main(job: str, supervisors_node: str) -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        if supervisors_node not in (commands.nodes_of(job) or [supervisors_node]):
            subprocess.run(["scontrol", "requeue", job])  # That ends this step. If it fails, it is tried again.


if __name__ == "__main__":
    main(*sys.argv[1:])
