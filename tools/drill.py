"""The drill: kills a job, restores it from each tier in new processes, and compares the result with an unbroken run.

It works in a new folder `drill-ID`, and in one of the same name inside the archive. It removes both, also after Ctrl-C
or SIGTERM, but leaves the first if a comparison fails.
"""

import contextlib
import json
import logging
import math
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from longstride.data.base.errors import Exit, FaultError, InputError
from longstride.data.base.redaction import redact
from longstride.data.base.storage import Folder, nearest_existing
from longstride.tools.launch.attempt import Attempt
from longstride.tools.launch.cluster import Cluster
from longstride.tools.launch.dispatch import interruptible
from longstride.trainer.checkpoint.format.records import DamageError
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.checkpoint.locate import list_checkpoints, locate
from longstride.trainer.checkpoint.tiers import CHECKPOINTS_FOLDER
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.config.log import REHEARSAL
from longstride.trainer.metrics.events import Record, read_events, read_records
from longstride.trainer.metrics.step_log import METRICS_FILE
from longstride.trainer.run.recipe import open_run_data

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tolerance:
    rtol: float = 0.0
    atol: float = 0.0

    def allows(self, x: float | None, y: float | None) -> bool:
        if x is None or y is None:
            return x is y
        return abs(x - y) <= self.atol + self.rtol * max(abs(x), abs(y))


LOOSE = Tolerance(rtol=1e-2, atol=1e-3)
"""The default for GPU kernels that add in a different order on every run. It is a guess, untried on a GPU."""


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass
class Recovery:
    tier: str
    spare: str | None = None
    restore_seconds: float | None = None
    first_step_seconds: float | None = None
    """From starting the processes to the end of their first step."""
    checks: list[Check] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)


@dataclass(frozen=True)
class Report:
    processes: int
    restored_step: int
    last_step: int
    killed: bool
    """False if the job was so short that it ended before the signal."""
    tolerance: Tolerance
    recoveries: list[Recovery]

    @property
    def passed(self) -> bool:
        return all(recovery.passed for recovery in self.recoveries)

    def to_json(self) -> dict[str, Any]:
        recoveries = [asdict(recovery) | {"passed": recovery.passed} for recovery in self.recoveries]
        return {"passed": self.passed} | asdict(self) | {"recoveries": recoveries}


def drill(
    config: Config,
    cluster: Cluster,
    *,
    steps: int = 5,
    tolerance: Tolerance | None = None,
    scratch_in: Path | None = None,
    keep: bool = False,
) -> Report:
    """Save after `steps` steps and train as many again. The scratch folder stays with `keep`, or on failure."""
    name = f"drill-{uuid.uuid4().hex[:8]}"
    scratch = (scratch_in or nearest_existing(Path(config.run.dir).parent)).absolute() / name
    total = open_run_data(with_overrides(config, [_set("run.dir", scratch)])).last_step
    if total < 2:
        raise InputError("A drill needs a run of at least 2 steps. Raise train.length.")
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise InputError(
            f"The drill cannot make {scratch}: {error.strerror}. Choose a place with --scratch."
        ) from error
    with interruptible(), _own_archive(config, scratch, keep) as archive:
        try:
            report = _Drill(config, cluster, scratch, archive, min(steps, total // 2)).run(tolerance)
        except (InputError, KeyboardInterrupt):
            shutil.rmtree(scratch, ignore_errors=True)
            raise
    if keep or not report.passed:
        log.info("The drill's runs and logs are in %s", scratch)
    else:
        shutil.rmtree(scratch)
    return report


class _Drill:
    def __init__(self, config: Config, cluster: Cluster, scratch: Path, archive: Folder, step: int) -> None:
        self._cluster, self._scratch, self._archive, self._step = cluster, scratch, archive, step
        self._control, self._victim = scratch / "control", scratch / "victim"
        saves = [f"checkpoint.every={step} steps", "checkpoint.keep=2", f"checkpoint.archive.every={step} steps"]
        quiet = ["eval=null", "run.time_limit=null", "xla.trace_from=null", "checkpoint.keep_every=0", *REHEARSAL]
        self._config = with_overrides(config, [*saves, *quiet, "checkpoint.archive.keep=null"])
        self._local = config.checkpoint.local

    def run(self, tolerance: Tolerance | None) -> Report:
        log.info("1/4: training an unbroken control to step %d", 2 * self._step)
        with self._start("control", self._control) as attempt:
            _finish(attempt)
        start = _last_event(self._control, "start")
        is_exact = start["device_kind"] == "cpu" or self._config.xla.deterministic
        tolerance = tolerance or (Tolerance() if is_exact else LOOSE)

        log.info("2/4: training again, to be killed once step %d is archived", self._step)
        killed = self._train_and_kill()
        copies = self._leave_only_the_first_checkpoint()

        log.info("3/4: restoring from the run folder")
        working = self._recover(Recovery("working"), self._cluster, copies["working"], tolerance)

        cluster = with_spare(self._cluster)
        spare = None if cluster.hosts == self._cluster.hosts else cluster.hosts[-1]
        log.info("4/4: deleting the run folder, and restoring from the archive%s", f" with {spare}" if spare else "")
        shutil.rmtree(self._victim)
        shutil.rmtree(self._cache(len(cluster.hosts) - 1), ignore_errors=True)
        archived = self._recover(Recovery("archive", spare), cluster, copies["archive"], tolerance)
        local = [self._recover_locally(tolerance)] if self._local.dir else []
        return Report(start["processes"], self._step, 2 * self._step, killed, tolerance, [working, archived, *local])

    def _recover_locally(self, tolerance: Tolerance) -> Recovery:
        """Restore from the local tier, with the last host's copies lost.

        A blocked path makes the save to the run folder fail, so the job leaves only a local checkpoint. The last host
        writes its copies where it will not look again, so it must fetch them from its peers.
        """
        log.info("And from the local tier, with the last host's copies lost")
        shutil.rmtree(self._victim)
        (blocked := self._victim / CHECKPOINTS_FOLDER / str(self._step) / "in-the-way").mkdir(parents=True)
        hosts = self._cluster.hosts
        lost = {hosts[-1]: [_set("checkpoint.local.dir", self._scratch / "lost")]}
        with self._start(
            "local-victim",
            self._victim,
            stop_at=self._step,
            flags=lost if min(len(hosts), self._local.copies) > 1 else {},
        ) as attempt:
            attempt.finish()
        shutil.rmtree(blocked.parent)
        return self._recover(Recovery("local"), self._cluster, None, tolerance)

    def _start(
        self,
        leg: str,
        run_dir: Path,
        cluster: Cluster | None = None,
        stop_at: int | None = None,
        flags: Mapping[str, list[str]] | None = None,
    ) -> Attempt:
        """Start one job of the drill, with only the tier that this leg tests. `flags` has extra flags for each host."""
        cluster, is_archived = cluster or self._cluster, leg in ("victim", "archive")
        path = _set("checkpoint.archive.path", self._archive) if is_archived else "checkpoint.archive.path=null"
        local = ["checkpoint.every=never", f"checkpoint.local.every={self._step} steps"]
        tiers = [path, *(local if leg.startswith("local") else ["checkpoint.local=null"])]
        config = with_overrides(self._config, [_set("run.dir", run_dir), *tiers])
        own = {
            host: [_set("data.cache.dir", self._cache(index))] * bool(config.data.cache.dir)
            + (flags or {}).get(host, [])
            for index, host in enumerate(cluster.hosts)
        }
        stop, logs = f"--stop-at={stop_at or 2 * self._step}", self._scratch / "logs" / leg
        return Attempt(cluster, ["train"], config, [stop], logs=logs, relay=False, host_flags=own)

    def _cache(self, index: int) -> Path:
        return self._scratch / "caches" / str(index)

    def _train_and_kill(self) -> bool:
        with self._start("victim", self._victim) as attempt:
            while attempt.wait(0.02) is None:
                if _last_event(self._victim, "archived"):
                    attempt.kill()
                    return not _last_event(self._victim, "stop")
            _finish(attempt)
        return False

    def _leave_only_the_first_checkpoint(self) -> dict[str, StoredStep]:
        """A fast job may have saved again before it died. Both restores are to start from the same step."""
        found = list_checkpoints(self._victim)
        for listed in found:
            if listed.step != self._step:
                listed.folder.remove_all()
        copies: dict[str, StoredStep] = {s.tier: s.stored for s in found if s.step == self._step and s.stored}
        if missing := {"working", "archive"} - set(copies):
            raise FaultError(f"Step {self._step} never reached the {min(missing)} tier. See {self._scratch / 'logs'}")
        return copies

    def _recover(
        self, recovery: Recovery, cluster: Cluster, source: StoredStep | None, tolerance: Tolerance
    ) -> Recovery:
        checks, step = recovery.checks, self._step
        checks += self._compare("restored", source, tolerance) if source else []
        started = time.time()
        with self._start(recovery.tier, self._victim, cluster) as attempt:
            verdict = attempt.finish()
        restored = _last_event(self._victim, "restored")
        if verdict.code != Exit.DONE or (restored.get("tier"), restored.get("step")) != (recovery.tier, step):
            why = verdict.message or _last_event(self._victim, "damaged").get("cause", "it did not")
            checks.append(Check("resume", False, f"step {step} was to be restored and trained on, but: {redact(why)}"))
            return recovery
        ours, theirs = (list(read_records(run / METRICS_FILE)) for run in (self._victim, self._control))
        recovery.restore_seconds = restored["seconds"]
        recovery.first_step_seconds = next((r["time"] - started for r in ours if r["step"] > step), None)
        # The metrics of the steps before the checkpoint are lost with the run folder.
        checks += compare_metrics(ours, theirs[step * (recovery.tier == "archive") :], tolerance)
        checks += self._compare("final", locate(f"{self._victim}@{2 * step}"), tolerance)
        return recovery

    def _compare(self, when: str, stored: StoredStep, tolerance: Tolerance) -> list[Check]:
        import jax

        from longstride.trainer.checkpoint.compare import compare

        jax.config.update("jax_platforms", "cpu")  # Not in the environment, which the ranks inherit.
        try:
            parts = compare(locate(f"{self._control}@{stored.step}"), stored, tolerance.rtol, tolerance.atol).parts
        except DamageError as error:
            return [Check(f"{when} state", False, str(error))]
        checks = []
        for part in parts:
            worst = max((array.max_absolute for array in part.arrays), default=None)
            how = "; ".join(map(str, part.values)) if worst is None else f"differs by up to {worst:.3g}"
            checks.append(Check(f"{when} {part.name}", part.within_tolerance, "identical" if part.identical else how))
        return checks


def compare_metrics(ours: Sequence[Record], control: Sequence[Record], tolerance: Tolerance) -> list[Check]:
    """Compare the batches and the losses. The tolerance applies only to the losses."""
    steps, wanted = [record["step"] for record in ours], [record["step"] for record in control]
    if steps != wanted:
        return [Check("steps", False, f"the run logged steps {steps}, and the control {wanted}")]
    pairs = list(zip(ours, control, strict=True))
    other = [a["step"] for a, b in pairs if a["batch_hash"] != b["batch_hash"]]
    gaps = [math.inf if None in (x, y) else abs(x - y) for a, b in pairs if (x := a["loss"]) != (y := b["loss"])]
    close = all(tolerance.allows(a["loss"], b["loss"]) for a, b in pairs)
    return [
        Check("batches", not other, f"differ from step {other[0]}" if other else "identical"),
        Check("losses", close, f"differ by up to {max(gaps):.3g}" if gaps else "identical"),
    ]


def with_spare(cluster: Cluster) -> Cluster:
    """Replaces the last host with a spare. On one machine, the spare is only another name."""
    spares = ("local-spare",) if cluster.backend.is_local and len(cluster.hosts) > 1 else cluster.spares
    if not spares and not cluster.backend.is_local:
        log.warning("There is no spare, so the drill only empties the last host's cache.")
    return replace(cluster, hosts=(*cluster.hosts[:-1], spares[0])) if spares else cluster


@contextlib.contextmanager
def _own_archive(config: Config, scratch: Path, keep: bool) -> Iterator[Folder]:
    """The drill's archive: a new folder inside the configured archive, or in the scratch folder if there is none."""
    settings = config.checkpoint.archive
    if settings.path is None:
        yield Folder(str(scratch / "archive"))
        return
    root = Folder(settings.path, settings.options)
    archive, was_absent = root / scratch.name, root.is_local and not root.path.exists()
    try:
        yield archive
    finally:
        try:
            if keep:
                log.info("The drill's archive is %s", archive)
            elif archive.names():
                archive.remove_all()
                if was_absent:
                    os.rmdir(root.path)
        except Exception as error:  # Each store has its own exceptions.
            log.warning("%s could not be removed: %s", archive, error)


def _finish(attempt: Attempt) -> None:
    verdict = attempt.finish()
    verdict.raise_if_failed(attempt.logs)
    if verdict.code != Exit.DONE:
        raise FaultError(f"A signal stopped the drill's job. The logs are in {attempt.logs}")


def _last_event(run_dir: Path, name: str) -> Record:
    return next((event for event in reversed(read_events(run_dir)) if event["event"] == name), {})


def _set(key: str, location: object) -> str:
    return f"{key}={json.dumps(str(location), ensure_ascii=False)}"
