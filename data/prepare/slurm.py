"""datatrove's Slurm executor, changed to wait for its job array and to accept paths with special characters."""

import logging
import math
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from datatrove.executor import SlurmPipelineExecutor

from longstride.data.base.errors import InputError
from longstride.data.base.redaction import is_secret
from longstride.data.prepare.config import ExecutorConfig
from longstride.data.prepare.job import digest

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 30.0


class WaitingSlurmExecutor(SlurmPipelineExecutor):  # type: ignore[misc]
    def __init__(self, pipeline: list[Any], tasks: int, folder: Path, config: ExecutorConfig) -> None:
        for name, value in config.sbatch.items():
            if any(is_secret(*part.partition("=")[::2]) for part in value.split(",") if "=" in part):
                raise InputError(
                    f"executor.sbatch.{name} holds a secret, which every user of Slurm could read. "
                    "Export it instead: the tasks get this command's environment."
                )
        folder.chmod(0o700)  # It gets the whole job as a pickle, and the tasks' logs.
        super().__init__(
            pipeline,
            tasks,
            time=None,
            partition=None,
            qos=None,
            workers=config.workers or -1,
            job_name=f"longstride-prepare-{folder.name}-{digest(str(folder))[:8]}",
            sbatch_args={"mem-per-cpu": None, "mem": f"{math.ceil(config.memory / 2**20)}M"} | config.sbatch,
            logging_dir=str(folder),
        )
        self._in_task = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only the copy that a task unpickles runs work, even if the driver is itself part of a job array."""
        self.__dict__.update(state, _in_task=True)

    def run(self) -> None:
        if self._in_task:
            super().run()
            return
        try:
            self._wait()  # The array of a driver that was killed may still be at work.
            self.launch_job()
            self._wait()
        except subprocess.CalledProcessError as error:
            raise InputError(
                "sbatch refused the job, for the reason above. executor.sbatch sets its options."
            ) from error
        except KeyboardInterrupt:
            subprocess.run(["scancel", "--name", self.job_name], check=False)
            raise

    def launch_merge_stats(self) -> None:
        """The report takes the place of datatrove's statistics."""

    def save_executor_as_json(self, indent: int = 4) -> None:
        """Skipped, since nothing reads this second copy of the job."""

    def get_launch_file_contents(self, sbatch_args: dict[str, Any], run_script: str) -> str:
        options = {name: value for name, value in sbatch_args.items() if value is not None}
        for name in ("output", "error"):
            options[name] = options[name].replace(self.slurm_logs_folder, self.slurm_logs_folder.replace("%", "%%"))
        header = [
            f"#SBATCH --{name}" + (f"={shlex.quote(str(value))}" if value else "") for name, value in options.items()
        ]
        pickled = self.logging_dir.resolve_paths("executor.pik")
        command = shlex.join([sys.executable, "-m", "datatrove.tools.launch_pickled_pipeline", pickled])
        return "\n".join(["#!/bin/bash", *header, f"exec {command}", ""])

    def _wait(self) -> None:
        pause = 0.25
        while True:
            queue = subprocess.run(["squeue", "--noheader", "--name", self.job_name], capture_output=True, text=True)
            if queue.returncode:
                log.warning("squeue failed, and will be asked again: %s", queue.stderr.strip())
            elif not queue.stdout.strip():
                return
            time.sleep(pause)
            pause = min(pause * 1.2, _LONGEST_PAUSE)
