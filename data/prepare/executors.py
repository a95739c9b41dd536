"""Runs the tasks of a stage through one of datatrove's executors, which remember the tasks that are done."""

import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from datatrove.executor import LocalPipelineExecutor, RayPipelineExecutor
from datatrove.pipeline.base import PipelineStep
from datatrove.utils.logging import logger as datatrove_log

from longstride.data.base import durable
from longstride.data.base.errors import FaultError, InputError, import_extra
from longstride.data.prepare.config import ExecutorConfig
from longstride.data.prepare.job import Job, read_json
from longstride.data.prepare.progress import show_progress
from longstride.data.prepare.slurm import WaitingSlurmExecutor

Work = Callable[[Job, int], None]

datatrove_log.disable("datatrove")  # It would print a dozen lines for each task.


class Runner:
    def __init__(self, config: ExecutorConfig) -> None:
        self._config = config
        self._workers = config.workers or (_usable_cores() if config.kind == "local" else -1)
        self._pool = _Pool(self._workers)
        if config.kind == "slurm" and not shutil.which("sbatch"):
            raise InputError("executor.kind is slurm, but there is no sbatch on this machine's PATH.")
        if config.kind == "ray":
            _join_ray()

    def warm_up(self) -> None:
        """Let the local workers' imports run beside this process's own work."""
        if self._config.kind == "local" and self._workers > 1:
            self._pool.warm_up()

    def run(self, title: str, work: Work, job: Job, tasks: int) -> None:
        """Do `work(job, n)` for each n below `tasks` that an earlier run has not done."""
        folder = job.scratch / "stages" / title.lower()
        for name in ("completions", "errors"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("errors/*"):
            stale.unlink()
        executor = self._executor([_Step(work, job, folder / "errors")], tasks, folder)
        with show_progress(title, tasks, lambda: len(os.listdir(folder / "completions"))):
            executor.run()
            if unfinished := executor.get_incomplete_ranks():
                for refusal in sorted(folder.glob("errors/*.json")):
                    raise InputError(read_json(refusal))
                raise FaultError(
                    f"{title}: {len(unfinished)} of {tasks} tasks did not finish. Their logs are in {folder}.\n"
                    "Run the same command again to resume."
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    def _executor(self, pipeline: list[Any], tasks: int, folder: Path) -> Any:
        if self._config.kind == "slurm":
            return WaitingSlurmExecutor(pipeline, tasks, folder, self._config)
        if self._config.kind == "ray":
            memory = self._config.memory / 2**30
            return RayPipelineExecutor(pipeline, tasks, self._workers, logging_dir=str(folder), mem_per_cpu_gb=memory)
        return _LocalExecutor(pipeline, tasks, folder, self._pool)


class _Step(PipelineStep):  # type: ignore[misc]
    name = type = "longstride"

    def __init__(self, work: Work, job: Job, errors: Path) -> None:
        super().__init__()
        self._work, self._job, self._errors = work, job, errors

    def run(self, data: None, rank: int = 0, world_size: int = 1) -> None:
        try:
            self._work(self._job, rank)
        except InputError as error:
            durable.write_json(self._errors / f"{rank:05d}.json", str(error))  # For a driver on another machine.
            raise


class _LocalExecutor(LocalPipelineExecutor):  # type: ignore[misc]
    """Uses our own pool, because datatrove's hangs when a worker is killed, and outlives a killed parent."""

    def __init__(self, pipeline: list[Any], tasks: int, folder: Path, pool: "_Pool") -> None:
        super().__init__(pipeline, tasks, logging_dir=str(folder))
        self._pool = pool

    def run(self) -> None:
        plain = LocalPipelineExecutor(self.pipeline, self.tasks, logging_dir=self.logging_dir.path)
        self._pool.run(plain._run_for_rank, self.get_incomplete_ranks())


class _Pool:
    """Processes that start when first needed, serve all stages, and end at once when this one does."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._processes: ProcessPoolExecutor | None = None
        self._lifeline, self._held_end = multiprocessing.Pipe(duplex=False)

    def warm_up(self) -> None:
        forkserver.set_forkserver_preload(["longstride.data.prepare.pipeline"])
        forkserver.ensure_running()

    def run(self, action: Callable[[int], object], tasks: list[int]) -> None:
        """Runs the tasks. If several fail, raises the error of the earliest in the list."""
        if min(self._workers, len(tasks)) <= 1:
            for task in tasks:
                action(task)
            return
        self.warm_up()
        self._processes = self._processes or ProcessPoolExecutor(
            self._workers, multiprocessing.get_context("forkserver"), _start_worker, (self._lifeline,)
        )
        try:
            for future in [self._processes.submit(action, task) for task in tasks]:
                future.result()
        except BrokenProcessPool as error:
            raise FaultError(
                "A worker process died, perhaps for lack of memory. Run the same command again to resume, "
                "with fewer --workers if it happens again."
            ) from error

    def close(self) -> None:
        self._held_end.close()
        if self._processes:
            self._processes.shutdown()
        self._lifeline.close()


def _start_worker(lifeline: Connection) -> None:
    def end_with_parent() -> None:
        lifeline.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    threading.Thread(target=end_with_parent, daemon=True).start()


def _join_ray() -> None:
    """Joins an existing Ray cluster. Without an address, Ray would silently start one on this machine alone."""
    ray = import_extra("ray", "ray")
    try:
        ray.init(address=os.environ.get("RAY_ADDRESS", "auto"), ignore_reinit_error=True, log_to_driver=False)
    except ConnectionError as error:
        raise InputError("executor.kind is ray, but no Ray cluster answers. Start one, or set RAY_ADDRESS.") from error


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
