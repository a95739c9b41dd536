"""Puts a Slurm job back in the queue, without its bad nodes, through a controller that may be busy or restarting."""

import logging
import re
import subprocess
import time
from collections.abc import Callable, Collection

from longstride.data.base.errors import FaultError
from longstride.trainer.distributed.hostlist import expand_hosts

log = logging.getLogger(__name__)

_PATIENCE, _PATIENCE_AFTERWARDS = 1800.0, 20.0
"""How long to keep asking, before and after the requeue. Slurm kills a requeued job's processes, by default in 30 s."""
_ANSWER_SECONDS, _FIRST_WAIT, _LONGEST_WAIT = 120.0, 0.5, 15.0
_REFUSED = re.compile(r"disabled|invalid|only batch|permission denied|already (finish|complet)|not found", re.I)
_DEAF = ("sh", "-c", 'trap "" TERM; exec "$@"', "sh")
"""Runs a command with SIGTERM ignored. A requeue sends it to every process of the job, including scontrol itself."""


def requeue(job: str, bad_nodes: Collection[str], is_ending: Callable[[], bool]) -> None:
    """`is_ending` is true once Slurm has signalled the job: it was cancelled, or a call that timed out took effect."""
    log.info("Requeueing Slurm job %s", job)
    excluded = _to_exclude(job, bad_nodes) if bad_nodes else []
    if failure := _insist(["scontrol", "requeue", job], _PATIENCE, is_ending):
        raise FaultError(f"Slurm did not confirm the requeue of job {job}. Unless it is queued, submit it: {failure}")
    if excluded:  # Slurm takes this only for a job that is pending.
        update = ["scontrol", "update", f"JobId={job}", f"ExcNodeList={','.join(excluded)}"]
        if failure := _insist(update, _PATIENCE_AFTERWARDS, lambda: False):
            log.warning("The job may get %s again: %s", ", ".join(bad_nodes), failure)
        else:
            log.info("The next allocation leaves out %s.", ", ".join(bad_nodes))


def _to_exclude(job: str, bad_nodes: Collection[str]) -> list[str]:
    """The bad nodes and those already excluded. Empty if too few nodes would be left for the job to start."""
    _, description = _run(["scontrol", "show", "job", job])
    fields = dict(re.findall(r"^ *(?:ReqNodeList=\S+ )?(ExcNodeList|Partition|NumNodes)=(\S+)", description, re.M)[:3])
    if len(fields) == 3:
        excluded = {*bad_nodes, *expand_hosts(fields["ExcNodeList"].replace("(null)", ""))}
        worked, nodes = _run(["sinfo", "--noheader", "--Node", "--format=%N", f"--partition={fields['Partition']}"])
        if worked and len(set(nodes.split()) - excluded) >= int(fields["NumNodes"].partition("-")[0]):
            return sorted(excluded)
    log.warning("The job may get %s again, since Slurm does not show enough other nodes.", ", ".join(bad_nodes))
    return []


def _insist(command: list[str], patience: float, gives_up: Callable[[], bool]) -> str | None:
    """Retry the command. Returns None once it has worked, or Slurm's last error message."""
    deadline, wait = time.monotonic() + patience, _FIRST_WAIT
    while True:
        worked, answer = _run(command)
        if worked:
            return None
        if _REFUSED.search(answer) or time.monotonic() + wait > deadline:
            return answer
        log.warning("%s failed, and is tried again in %g s: %s", " ".join(command[:2]), wait, answer)
        time.sleep(wait)
        if gives_up():
            return answer
        wait = min(2 * wait, _LONGEST_WAIT)


def _run(command: list[str]) -> tuple[bool, str]:
    try:
        done = subprocess.run([*_DEAF, *command], capture_output=True, text=True, timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return (False, done.stderr.strip() or f"exit {done.returncode}") if done.returncode else (True, done.stdout)
