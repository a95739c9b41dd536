"""Keeps a run alive: starts `train` on all hosts, and starts it again until it is done or cannot go on."""

import contextlib
import logging
import math
import signal
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from longstride.data.base.errors import Exit, FaultError, LongstrideError
from longstride.data.base.units import format_seconds
from longstride.tools.launch.agent_pool import AgentPool
from longstride.tools.launch.attempt import Attempt
from longstride.tools.launch.cluster import Cluster
from longstride.tools.launch.logs import attempt_folder, free_a_full_disk, last_attempt, make_logs, sole_supervisor
from longstride.tools.launch.policy import HostPool, RestartBudget, backoff_seconds, plan_shrink
from longstride.tools.launch.verdict import AttemptVerdict
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.metrics.events import Events, Record, read_events

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_REQUEUE_MARGIN = 10.0
"""A job that is still saving this many seconds before its time limit is requeued, or it would end for good."""


class Supervisor:
    """`flags` go to every start of `train`; `rewind` only until it has taken effect."""

    def __init__(self, cluster: Cluster, config: Config, flags: Sequence[str] = (), rewind: int | None = None) -> None:
        self._cluster, self._config, self._flags, self._rewind = cluster, config, list(flags), rewind
        self._run_dir = Path(config.run.dir)
        self._logs, self._events = make_logs(self._run_dir), Events(self._run_dir)
        self._pool, self._budget = HostPool(cluster.hosts, cluster.spares), RestartBudget()
        self._backend = cluster.backend
        self._job = self._backend.job or uuid.uuid4().hex[:12]
        self._ends_at = time.monotonic() + (config.run.time_limit or math.inf)
        self._signals: list[int] = []
        self._number, self._last_error, self._has_requeued = 0, "", False
        self._agents = AgentPool(self._backend, keeps=True)
        self._stragglers: set[str] = set()
        self._goes_by_gpus = cluster.processes_per_host is None
        self._bad_hosts: set[str] = set()
        self._hung_at: int | None = None

    def run(self) -> Exit:
        """DONE or PREEMPTED. Anything else is raised."""
        with sole_supervisor(self._logs), self._catching_signals():
            self._number = last_attempt(self._logs)
            self._events.write(
                "launch", job=self._job, requeued=self._backend.was_requeued, processes=self._processes()
            )
            try:
                code = self._keep_alive_and_record()
            except FaultError:
                if self._is_stopping() or self._budget.has_progressed:  # Other nodes may do better.
                    self._requeue()
                raise
            if code == Exit.PREEMPTED:
                log.info("Stopped with its progress saved. The same command resumes the run.")
                self._requeue()
            return code

    def _keep_alive_and_record(self) -> Exit:
        """Ranks that never got to train record nothing, so only this event tells that nobody is starting them."""
        code, facts = Exit.CRASH, {}
        try:
            code = self._keep_alive()
        except LongstrideError as error:
            code, facts = error.exit_code, {"cause": str(error)}
            raise
        finally:
            self._agents.close()
            self._events.write("launch_ended", exit=int(code), **facts)
        return code

    def _keep_alive(self) -> Exit:
        while not self._is_stopping():
            verdict = self._attempt()
            if verdict.code == Exit.DONE:
                return Exit.DONE
            if verdict.code in (Exit.BAD_INPUT, Exit.FAILED) or self._is_stopping():
                verdict.raise_if_failed(attempt_folder(self._logs, self._number))
            else:
                self._recover(verdict)
        return Exit.PREEMPTED

    def _requeue(self) -> None:
        if self._backend.can_requeue and not (self._has_requeued or self._is_ending()):
            self._has_requeued = True
            try:
                self._backend.requeue(sorted(self._bad_hosts), self._is_ending)
            except FaultError as error:  # Whoever has heard that the job will go on must hear that it will not.
                self._events.write("launch_ended", exit=int(error.exit_code), cause=str(error))
                raise

    def _is_ending(self) -> bool:
        """SIGTERM means that the job was cancelled, or that its scheduler is requeueing it already."""
        return bool({signal.SIGTERM, signal.SIGINT} & set(self._signals))

    def _attempt(self) -> AttemptVerdict:
        self._number += 1
        cluster = replace(self._cluster, hosts=self._pool.hosts, spares=self._pool.spares)
        logs = attempt_folder(self._logs, self._number)
        size = f"{self._processes()} processes" if self._processes() else f"{len(cluster.hosts)} hosts"
        log.info("Attempt %d: %s. Logs: %s", self._number, size, logs)
        try:
            free_a_full_disk(self._run_dir)
            self._backend.before_attempt()
            flags = self._train_flags()
            with Attempt(cluster, ["train"], self._config, flags, logs=logs, agents=self._agents) as attempt:
                verdict = self._watch(attempt)
        except OSError as error:
            self._budget = self._budget.after(None, None)
            return AttemptVerdict(Exit.CRASH, f"The processes could not be started: {error}")
        # From now on a GPU that has gone is a host's failure, and does not make the job smaller.
        self._cluster = replace(self._cluster, processes_per_host=attempt.processes_per_host)
        reached = _highest(heartbeat.step for heartbeat in attempt.ranks.heartbeats.values())
        self._budget = self._budget.after(
            _highest(heartbeat.resumed for heartbeat in attempt.ranks.heartbeats.values()), reached
        )
        if verdict.code == Exit.CRASH:
            facts = {"cause": verdict.cause, "error": verdict.error, "hosts": sorted(verdict.blamed), "step": reached}
            self._events.write("attempt_failed", attempt=self._number, noticed=attempt.troubles.noticed, **facts)
        if attempt.troubles.has_hung and reached == self._hung_at:
            log.warning("The job stood still after step %d before too, so only the fixed deadlines now hold.", reached)
            self._config = with_overrides(self._config, ["launch.hang_timeout=never"])
        elif attempt.troubles.has_hung:
            self._hung_at = reached
        return verdict

    def _watch(self, attempt: Attempt) -> AttemptVerdict:
        has_asked, requeue_at, leaving = False, math.inf, list[str]()
        while (verdict := attempt.wait(_POLL_SECONDS)) is None:
            slow = self._name_stragglers(attempt.ranks.stragglers.look(attempt.ranks.heartbeats, time.monotonic()))
            if slow and self._config.launch.replace_stragglers and self._pool.spares and not (leaving or has_asked):
                leaving = slow[: len(self._pool.spares)]
                attempt.stop()
            if self._is_stopping() and not has_asked:
                has_asked = True
                hint = " Ctrl-C again ends them at once." * (signal.SIGINT in self._signals)
                log.info("Asking all ranks to save and stop.%s", hint)
                attempt.stop()
                requeue_at = time.monotonic() + self._backend.seconds_left() - _REQUEUE_MARGIN
            if time.monotonic() >= requeue_at:
                log.warning("The ranks are still saving at the time limit. Raise launch.warning.")
                requeue_at = math.inf
                self._requeue()
        if leaving and verdict.code == Exit.PREEMPTED:
            cause = f"The job saved its progress, to go on without {', '.join(leaving)}."
            return replace(verdict, cause=cause, blamed=frozenset(leaving), unfit=True)
        return verdict

    def _name_stragglers(self, findings: Mapping[str, str | None]) -> list[str]:
        for host, cause in findings.items():
            if cause and host not in self._stragglers:
                self._stragglers.add(host)
                log.warning("Host %s is a straggler: %s.", host, cause)
                self._events.write("straggler", host=host, cause=cause)
            elif not cause and host in self._stragglers:
                self._stragglers.remove(host)
                log.info("Host %s keeps up again.", host)
                self._events.write("straggler_recovered", host=host)
        return [host for host, cause in findings.items() if cause]

    def _recover(self, verdict: AttemptVerdict) -> None:
        launch, fruitless = self._config.launch, self._budget.fruitless
        strikes = launch.host_failures if verdict.unfit else 1
        self._pool = self._pool.blaming([*verdict.blamed] * strikes, time.monotonic())
        if verdict.code == Exit.PREEMPTED and not verdict.cause:
            verdict = replace(verdict, cause="A rank was asked to stop, and the job saved its progress.")
        is_repeat, self._last_error = verdict.error and verdict.error == self._last_error, verdict.error
        account = f"{verdict.cause} The error is the same as before." if is_repeat else verdict.message
        log.warning("Attempt %d ended. %s", self._number, account)
        has_other_hosts = self._retire_failing_hosts()
        computes_wrongly = verdict.unfit and verdict.code == Exit.CRASH and not self._backend.is_local
        if computes_wrongly and (unfit := verdict.blamed & set(self._pool.hosts)):
            self._events.write("gave_up", attempts=fruitless, cause=verdict.cause)
            raise FaultError(f"Gave up, since {min(unfit)} must not train, and no spare is left.\n{verdict.message}")
        if has_other_hosts:
            return
        if fruitless >= launch.max_failures:
            self._events.write("gave_up", attempts=fruitless, cause=verdict.cause)
            raise FaultError(
                f"Gave up after {fruitless} attempts in a row with no progress (launch.max_failures). The last:\n"
                f"{verdict.message}\nThe logs are in {attempt_folder(self._logs, self._number)}"
            )
        if wait := backoff_seconds(launch, fruitless):
            log.info("Starting again in %s", format_seconds(wait))
        resume_at = time.monotonic() + wait
        while time.monotonic() < resume_at and not self._is_stopping():
            self._agents.tend()
            time.sleep(_POLL_SECONDS)

    def _retire_failing_hosts(self) -> bool:
        """Whether the next attempt runs on other hosts."""
        before, limit = self._pool.hosts, self._config.launch.host_failures
        self._bad_hosts.update(self._pool.failing(limit))
        for host, spare in zip(self._pool.failing(limit), self._pool.spares, strict=False):
            self._pool = self._pool.replacing(host)
            log.warning("The spare %s takes the place of host %s.", spare, host)
            self._events.write("host_replaced", host=host, spare=spare)
        if failing := self._pool.failing(limit):
            self._drop_replicas(failing)
        return self._pool.hosts != before

    def _drop_replicas(self, failing: list[str]) -> None:
        hosts, names = len(self._pool.hosts), ", ".join(failing)
        plan = plan_shrink(self._config, self._count_devices(), hosts, hosts - len(failing))
        if isinstance(plan, str):
            if not self._backend.is_local or self._config.launch.min_replicas:
                log.warning("Host %s keeps failing, but stays: there is no spare, and %s.", names, plan)
            return
        self._pool = self._pool.shrunk(plan.hosts, failing)
        self._config = with_overrides(self._config, [f"mesh.data={plan.replicas}"])
        log.warning("Host %s keeps failing and there is no spare, so mesh.data becomes %d.", names, plan.replicas)
        self._events.write("replicas_dropped", hosts=failing, replicas=plan.replicas)

    def _processes(self) -> int | None:
        each = self._cluster.processes_per_host
        return each and each * len(self._pool.hosts)

    def _count_devices(self) -> int:
        mesh, processes = self._config.mesh, self._processes() or len(self._pool.hosts)
        if isinstance(mesh.data, int) and isinstance(mesh.fsdp, int):
            return mesh.least_devices
        each = self._cluster.devices_per_process or self._config.launch.devices_per_process
        has_one_gpu = self._goes_by_gpus and processes > len(self._pool.hosts)
        if each is None and not has_one_gpu and self._config.launch.min_replicas:
            starts = [
                event for event in read_events(self._run_dir) if event["event"] == "start" and event.get("processes")
            ]
            each = (starts[-1].get("devices") or 0) // starts[-1]["processes"] if starts else None
        return processes * (each or 1)

    def _train_flags(self) -> list[str]:
        if self._rewind is not None and has_rewound(read_events(self._run_dir), self._job, self._rewind):
            self._rewind = None
        return self._flags + ([] if self._rewind is None else [f"--rewind={self._rewind}"])

    def _is_stopping(self) -> bool:
        return bool(self._signals) or time.monotonic() >= self._ends_at

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, _: object) -> None:
            if number == signal.SIGINT and number in self._signals:
                raise KeyboardInterrupt
            self._signals.append(number)

        numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks to run on when the terminal closes.
            numbers.append(signal.SIGHUP)
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def has_rewound(events: Iterable[Record], job: str, step: int) -> bool:
    """Whether the run has gone back to `step` since `job` was launched. A requeued job is the same launch."""
    is_ours = done = False
    for event in events:
        if event["event"] == "launch" and event.get("job") == job:
            is_ours, done = True, done and bool(event.get("requeued"))
        elif event["event"] == "rewound" and is_ours and event["step"] == step:
            done = True
    return done


def _highest(steps: Iterable[int | None]) -> int | None:
    return max((step for step in steps if step is not None), default=None)
