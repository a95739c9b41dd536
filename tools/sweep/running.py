"""Runs a sweep's trials, each as a `train` or a `launch` of its own. Imports no JAX."""

import ctypes
import dataclasses
import logging
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from longstride.data.base.errors import Exit, InputError
from longstride.data.base.storage import Folder
from longstride.tools.launch.backends.base import python_command
from longstride.tools.launch.backends.kubernetes import submit as kubernetes
from longstride.tools.launch.backends.slurm import commands as slurm
from longstride.tools.launch.backends.ssh import read_hosts
from longstride.tools.launch.logs import LOGS
from longstride.tools.launch.options import LaunchOptions
from longstride.tools.sweep.planning import Job
from longstride.tools.sweep.trials import read_result
from longstride.trainer.checkpoint.locate import list_checkpoints
from longstride.trainer.checkpoint.tiers import read_lineage
from longstride.trainer.config.changes import changes
from longstride.trainer.distributed.gpus import visible_gpus
from longstride.trainer.parallel.setup import expects_gpu
from longstride.trainer.run.vocabulary import load_run_config

log = logging.getLogger(__name__)
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS, _QUEUE_SECONDS = 0.1, 5.0
_LAST_LINES = 5


@dataclass(frozen=True)
class Lane:
    """A set of devices or hosts that runs one trial at a time."""

    options: LaunchOptions
    environment: dict[str, str]


def open_lanes(options: LaunchOptions, count: int) -> list[Lane]:
    """Divides the hosts, or this machine's GPUs, among parallel trials. A scheduler allocates for each itself."""

    def shared_out(items: Sequence[str], what: str) -> list[str]:
        if len(items) % count:
            raise InputError(f"--parallel {count} cannot share out {len(items)} {what} equally.")
        return [",".join(items[lane * len(items) // count :][: len(items) // count]) for lane in range(count)]

    if count > 1 and options.in_allocation:
        raise InputError("With --in-allocation a trial takes every node. For several at a time, use --slurm.")
    if count > 1 and options.hosts:
        hosts = shared_out(read_hosts(options.hosts, "--hosts"), "hosts")
        spares = read_hosts(options.spares, "--spares") if options.spares else ()
        own = (replace(options, hosts=hosts[n], spares=",".join(spares[n::count]) or None) for n in range(count))
        return [Lane(each, dict(os.environ)) for each in own]
    if count > 1 and not _has_scheduler(options) and expects_gpu():
        listed, visible = os.environ.get("CUDA_VISIBLE_DEVICES"), visible_gpus(os.environ)
        gpus = listed.split(",")[:visible] if listed else list(map(str, range(visible)))
        return [Lane(options, os.environ | {"CUDA_VISIBLE_DEVICES": own}) for own in shared_out(gpus, "GPUs")]
    return [Lane(options, dict(os.environ))] * count


def run_jobs(jobs: Sequence[Job], lanes: Sequence[Lane], folder: Path) -> dict[str, int]:
    """Runs the trials, and returns the exit codes of those left unfinished. On Ctrl-C, running ones save and stop."""
    waiting, free, codes = list(jobs), list(lanes), {}
    running: list[_Running] = []
    try:
        while waiting or running:
            open_names = {job.trial.name for job in (*waiting, *(each.job for each in running))}
            for job in [job for job in waiting if not job.parent or job.parent.name not in open_names][: len(free)]:
                waiting.remove(job)
                running.append(_Running(job, free.pop(), folder))
            time.sleep(_POLL_SECONDS)
            for ended in [each for each in running if each.has_ended()]:
                running.remove(ended)
                free.append(ended.lane)
                result, place = read_result(folder, ended.job.trial), len(jobs) - len(waiting) - len(running)
                said = result.state if result.loss is None else f"loss {result.loss:.4f}"
                log.info(f"{place} of {len(jobs)}: {result.trial.name}: {said}")
                if result.state == "unfinished":
                    codes[result.trial.name] = ended.exit_code
                    last = ended.log.read_text(errors="replace").splitlines()[-_LAST_LINES:]
                    log.warning("\n  ".join([f"The end of {ended.log}:", *last]))
    finally:
        processes = [each.process for each in running if each.process]
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()
    return codes


def exit_code(codes: Sequence[int]) -> int:
    """The sweep's exit code, given those of its unfinished trials. A stopped trial counts as preempted."""
    failed = set(codes) - {Exit.DONE, Exit.PREEMPTED}
    return max(failed, default=Exit.PREEMPTED) if failed <= {Exit.FAILED, Exit.BAD_INPUT} else Exit.CRASH


def _has_scheduler(options: LaunchOptions) -> bool:
    return options.slurm or options.kubernetes


class _Running:
    def __init__(self, job: Job, lane: Lane, folder: Path) -> None:
        self.job, self.lane, self.log = job, lane, folder / f"{job.trial.name}.log"
        self._run_dir, self._asked_at = folder / job.trial.name, 0.0
        self.process: subprocess.Popen[bytes] | None = None
        self.log.touch()
        if self._is_queued():  # An earlier start of the sweep has submitted it.
            return
        now = changes(job.config, load_run_config(job.arguments[0], job.arguments[1:]))
        if edited := [change for change in now if change.key not in ("run.dir", "checkpoint.keep_every")]:
            raise InputError(f"{job.arguments[0]} has changed during the sweep ({edited[0]}). Start the sweep again.")
        options, prctl = lane.options, ctypes.CDLL(None).prctl
        flags = options.flags(*(field.name for field in dataclasses.fields(options)))
        command = ["launch" if options.given else "train", *flags, *self._branch(folder), "--", *job.arguments]
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                [*python_command("longstride.tools"), *command],
                env=lane.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # The trial dies with the sweep.
            )

    @property
    def exit_code(self) -> int:
        """The exit code of an unfinished trial. A scheduler restarts a preempted job, so one that ended failed."""
        code = self.process.returncode if self.process else 0
        return code or (Exit.CRASH if _has_scheduler(self.lane.options) else Exit.DONE)

    def has_ended(self) -> bool:
        if (self.process and self.process.poll() is None) or time.monotonic() < self._asked_at + _QUEUE_SECONDS:
            return False
        self._asked_at = time.monotonic()
        try:
            return not self._is_queued()
        except InputError as error:  # The job goes on, whether or not the scheduler answers.
            log.warning(f"{self.job.trial.name}: {error}")
            return False

    def _is_queued(self) -> bool:
        if self.lane.options.kubernetes:
            return kubernetes.has_job(self.job.arguments[0], self.job.arguments[1:], self.lane.options)
        return self.lane.options.slurm and slurm.has_job(self._run_dir / LOGS)

    def _branch(self, folder: Path) -> list[str]:
        """Returns `--from` for a trial that has not begun. If its parent has no fork, it starts from step 0."""
        parent = self.job.parent
        if (
            not parent
            or read_lineage(Folder(str(self._run_dir)))
            or not read_lineage(Folder(str(folder / parent.name)))
        ):
            return []
        kept = list_checkpoints(folder / parent.name, archive=False, among=range(parent.fork, parent.fork + 1))
        return [f"--from={folder / parent.name}@{parent.fork}"] if any(step.verified for step in kept) else []
