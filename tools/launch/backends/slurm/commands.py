"""Writes and submits batch scripts, and queries Slurm. Within the allocation, the supervisor starts the ranks."""

import contextlib
import math
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from longstride.data.base.errors import InputError
from longstride.data.base.redaction import is_secret
from longstride.data.base.units import parse_seconds
from longstride.tools.launch.backends.base import AGENT, python_command
from longstride.tools.launch.options import LaunchOptions
from longstride.trainer.distributed.hostlist import expand_hosts

_DEFAULT_WARNING = 600
_LONGEST_WARNING = 65535
_OWN_RESOURCES = ("--cpus", "--mem", "--exclusive", "--oversubscribe")
_ANSWER_SECONDS = 20
_STEP_OPTIONS = (
    *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
    *("--overlap", "--cpu-bind=none", "--quiet", "--export=ALL", "--job-name=longstride"),
)
# srun reads these as requests, and a job inherits them from its own options and from the shell that submitted it.
_STEP_REQUESTS = ("SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPU_BIND", "SLURM_NTASKS_PER_GPU")
_PASSED_ON = (
    "processes",
    "processes_per_host",
    "devices_per_process",
    "spare_nodes",
    "python",
    "env",
    "srun",
    "container",
)
_SCRIPT = """\
#!/bin/bash
{directives}

# The supervisor starts the ranks with srun, and again after a failure. On the warning signal they
# all save the same step; it then runs `scontrol requeue`, and the next allocation resumes.
cd {folder} || exit 70
exec {command}
"""


def batch_script(options: LaunchOptions, arguments: Sequence[str], logs: Path, warning: float | None) -> str:
    """A script that runs `longstride launch ARGUMENTS` in its allocation."""
    agent_command(options)  # A mistake should not wait in the queue.
    if "\\" in str(logs):
        raise InputError(f"Slurm cannot write its log under {logs}, because that path holds a backslash.")
    directives = [
        "--job-name=" + re.sub(r"[^\w.-]", "_", logs.parent.name, flags=re.ASCII)[:64],
        f"--output={str(logs).replace('%', '%%')}/slurm-%j.log",
        "--open-mode=append",
        f"--signal=B:USR1@{_warning_seconds(warning, options.time)}",
        "--requeue",
        *_resources(options),
    ]
    launch = [*python_command("longstride.tools", host_python(options)), "launch"]
    lines = [launch, ["--in-allocation", *options.flags(*_PASSED_ON)], arguments]
    return _SCRIPT.format(
        directives="\n".join(map(_directive, directives)),
        folder=shlex.quote(os.getcwd()),
        command=" \\\n    ".join(map(shlex.join, lines)),
    )


def submit(script: str, logs: Path, variables: Mapping[str, str], options: LaunchOptions) -> str:
    """Submit the script with these further variables, keep a copy of it in `logs`, and return the job's id."""
    _require("sbatch")
    asked = [option.partition("=")[2] for option in options.sbatch or () if option.startswith("--export=")]
    exported, command = os.environ.get("SBATCH_EXPORT") or ["ALL", *asked][-1], ["sbatch", "--parsable"]
    if variables and "ALL" not in exported.upper().split(","):
        kept = [] if exported.upper() in ("NONE", "NIL") else [exported]
        command.append(f"--export={','.join([*kept, *variables])}")
    done = subprocess.run(command, input=script, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise InputError(f"Slurm did not take the job:\n{done.stderr.strip()}\nTo see the script, add --print.")
    job = done.stdout.strip().split(";")[0]
    (logs / f"slurm-{job}.sbatch").write_text(script)
    return job


@contextlib.contextmanager
def allocation(options: LaunchOptions) -> Iterator[tuple[str, list[str]]]:
    """A job's id and nodes. The job ends when its standard input closes, so it cannot outlive this process."""
    _require("salloc")
    hold = 'echo "$SLURM_JOB_ID $SLURM_JOB_NODELIST"; read -r _ || true'
    command = ["salloc", "--job-name=longstride", *_resources(options), "sh", "-c", hold]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as salloc:
        assert salloc.stdout is not None
        job, _, nodes = salloc.stdout.readline().strip().partition(" ")
        if not nodes:
            raise InputError("Slurm granted no allocation. Its reason is above.")
        yield job, expand_hosts(nodes)


def current_allocation() -> tuple[str, list[str]]:
    job, nodes = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_NODELIST")
    if not job or not nodes:
        raise InputError("--in-allocation works only inside sbatch or salloc. To ask for an allocation, use --slurm.")
    _require("srun")
    return job, expand_hosts(nodes)


def srun(job: str, nodes: Sequence[str]) -> list[str]:
    """The command for a step with one task on each node. A task gets all its node's GPUs, and survives the others."""
    inherited = [f"--unset={name}" for name in _STEP_REQUESTS]
    tasks = [f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", "--ntasks-per-node=1"]
    return ["env", *inherited, "srun", f"--jobid={job}", *tasks, *_STEP_OPTIONS]


def has_job(logs: Path) -> bool:
    """Whether a job that was submitted for this run is pending or running. True also if Slurm does not answer."""
    if not (ours := {script.stem.removeprefix("slurm-") for script in logs.glob("slurm-*.sbatch")}):
        return False
    _require("squeue")
    command = ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%A"]
    try:
        queue = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS, check=True).stdout
    except subprocess.SubprocessError:
        return True
    return not ours.isdisjoint(queue.split())


def agent_command(options: LaunchOptions) -> list[str]:
    """What follows `srun` and our own options in the steps that run the ranks."""
    extra, container = _long_options("srun", options.srun or []), options.command("container")
    if _holds_secret(",".join(container)):
        raise InputError("--container holds a secret, which every user of Slurm could read. Use --env.")
    if deaf := {"--cleanenv", "--containall"} & set(container):
        raise InputError(f"--container: {min(deaf)} drops the variables by which the ranks find the job. Leave it out.")
    python = options.python or ("python3" if _has_container(options) else None)
    return [*extra, *container, *python_command(AGENT, python)]


def host_python(options: LaunchOptions) -> str | None:
    """The Python for the supervisor and the guard, which need Slurm's commands and so run outside any container."""
    return None if _has_container(options) else options.python


def nodes_of(job: str) -> list[str] | None:
    """The job's nodes now, which exclude any that have gone down. None if Slurm does not answer."""
    return expand_hosts(_ask(job, "%N")) or None


def seconds_left(job: str) -> float:
    left = _ask(job, "%L")
    return parse_time_limit(left) if left[:1].isdigit() else math.inf


def parse_time_limit(text: str) -> int:
    """Seconds, from Slurm's own notation (`90`, `12:00:00`, `2-0`) or ours (`12h`)."""
    if match := re.fullmatch(r"(?:(\d{1,5})-)?(\d{1,7}(?::\d{1,2}){0,2})", text):
        parts = [int(part) for part in match[2].split(":")]
        sizes = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        return int(match[1] or 0) * 86400 + sum(part * size for part, size in zip(parts, sizes, strict=False))
    try:
        return math.ceil(parse_seconds(text))
    except ValueError as error:
        raise InputError(f"--time: {error}, or like 12:00:00.") from error


def _ask(job: str, field: str) -> str:
    """One of squeue's fields, or "" unless the job is running. The id of an array's last job lists its siblings too."""
    command = ["squeue", "--noheader", f"--jobs={job}", "--states=RUNNING", f"--format=%A {field}"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return next((line.partition(" ")[2].strip() for line in answer.splitlines() if line.startswith(f"{job} ")), "")


def _has_container(options: LaunchOptions) -> bool:
    return bool(options.container) or any(option.startswith("--container") for option in options.srun or ())


def _holds_secret(text: str) -> bool:
    return is_secret("", text) or any(is_secret(*part.partition("=")[::2]) for part in text.split(",") if "=" in part)


def _long_options(tool: str, extra: list[str]) -> list[str]:
    if wrong := [option for option in extra if not re.fullmatch(r"--[a-z][a-z-]*(=.*)?", option, re.DOTALL)]:
        raise InputError(f"--{tool} takes one long option of {tool}, like --{tool}=--qos=high, not {wrong[0][:100]!r}.")
    for name, _, value in (option.partition("=") for option in extra):
        if _holds_secret(value):
            raise InputError(f"--{tool}={name} holds a secret, which every user of Slurm could read. Use --env.")
    return extra


def _resources(options: LaunchOptions) -> list[str]:
    extra = _long_options("sbatch", options.sbatch or [])
    if inside := [option.partition("=")[0] for option in extra if option.startswith("--container")]:
        raise InputError(f"--sbatch={inside[0]} would put the supervisor where Slurm's commands are not. Use --srun.")
    nodes = options.nodes or math.ceil((options.processes or 1) / (options.processes_per_host or 1))
    options.per_host(nodes)
    resources = [f"--nodes={nodes + (options.spare_nodes or 0)}", "--ntasks-per-node=1", "--no-kill"]
    if not any(option.startswith(_OWN_RESOURCES) for option in extra):
        resources += ["--exclusive", "--mem=0"]
    if options.time is not None:
        hours, minutes = divmod(math.ceil(parse_time_limit(options.time) / 60), 60)
        resources.append(f"--time={hours:02d}:{minutes:02d}:00")
    return [*resources, *options.flags("gpus_per_node", "partition", "account"), *extra]


def _warning_seconds(warning: float | None, time: str | None) -> int:
    limit = (parse_time_limit(time) if time else 0) or math.inf
    seconds = math.ceil(warning or min(_DEFAULT_WARNING, limit / 4))
    if seconds >= limit or seconds > _LONGEST_WARNING:
        raise InputError(f"launch.warning ({seconds} s) must be shorter than --time, and at most {_LONGEST_WARNING} s.")
    return seconds


def _directive(option: str) -> str:
    """An `#SBATCH` line. sbatch parses these itself: it understands quotes and backslashes, and expands nothing."""
    if not option.isprintable():
        raise InputError(f"An sbatch script cannot hold a control character, as in {option[:200]!r}.")
    name, equals, value = option.partition("=")
    if re.search(r"[^\w@%+=:,./-]", value):
        value = '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return f"#SBATCH {name}{equals}{value}"


def _require(program: str) -> None:
    if not shutil.which(program):
        raise InputError(f"Slurm's {program} is not on PATH. Run this on the cluster's login node.")
