"""Runs a command such as `check` or `doctor` once on all ranks of a cluster, and brings rank 0's report back.

The ranks run the same command with `--hand-back=FILE`, and rank 0 writes its report there.
"""

import contextlib
import json
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from longstride.data.base.errors import Exit, FaultError, InputError
from longstride.tools.launch.options import LaunchOptions
from longstride.trainer.metrics.events import Record, append_record

if TYPE_CHECKING:
    from longstride.tools.launch.cluster import Cluster
    from longstride.tools.launch.verdict import AttemptVerdict
    from longstride.trainer.config import Config
    from longstride.trainer.distributed.peers import Peers

HandBackOption = Annotated[Path | None, typer.Option("--hand-back", hidden=True)]
ResolvedConfigOption = Annotated[Path | None, typer.Option("--resolved-config", hidden=True)]
"""How the ranks get their config, in a command that takes none as an argument."""


def gather_report(
    work: Callable[["Peers"], Record],
    config: "Config",
    options: LaunchOptions,
    command: Sequence[str],
    hand_back: Path | None,
    shared: Path = Path(),
) -> Record | None:
    """Do `work` here, or on the ranks that `options` asks for. Only the process that is to print gets the report.

    The ranks run `longstride COMMAND CONFIG`. Their logs go to a new folder in `shared`, which is kept after a crash.
    """
    from longstride.trainer.distributed.join import joined
    from longstride.trainer.parallel.setup import prepare_process

    if options.given:
        return _send(options, command, config, new_scratch_folder(shared))
    prepare_process(config)
    with joined(config) as peers:
        report = work(peers)
    if peers.is_leader and hand_back:
        append_record(hand_back, report)
    return report if peers.is_leader and not hand_back else None


def run_on_ranks(
    cluster: "Cluster", command: Sequence[str], config: "Config", folder: Path, cleanup_seconds: float = 0
) -> tuple["AttemptVerdict", Record | None]:
    """The verdict, and the report if rank 0 left one. After Ctrl-C the ranks get `cleanup_seconds` to end."""
    from longstride.tools.launch.attempt import Attempt

    report = folder.absolute() / "report.json"
    with Attempt(cluster, command, config, [f"--hand-back={report}"], logs=folder) as attempt:
        try:
            verdict = attempt.finish()
        except KeyboardInterrupt:
            if cleanup_seconds:
                attempt.stop()
                attempt.wait(cleanup_seconds)
            raise
    return verdict, json.loads(report.read_bytes()) if report.exists() else None


def _send(options: LaunchOptions, command: Sequence[str], config: "Config", folder: Path) -> Record:
    from longstride.tools.launch.cluster import open_cluster

    crashed = False
    try:
        with interruptible(), open_cluster(options) as cluster:
            verdict, report = run_on_ranks(cluster, command, config, folder)
        crashed = verdict.code == Exit.CRASH
        verdict.raise_if_failed(folder)
        if report is None:
            raise FaultError(f"Rank 0 left no report in {folder}. Do all hosts share that folder?")
        return report
    finally:
        if not crashed:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM acts as Ctrl-C does, so that scratch folders are removed on the way out."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def new_scratch_folder(parent: Path) -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix=".longstride-scratch-", dir=parent.absolute()))
    except OSError as error:
        raise InputError(f"No scratch folder can be made in {parent}: {error.strerror}.") from error
