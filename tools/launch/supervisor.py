"""The supervisor: starts `train` on all hosts, and starts it again until the run is done or cannot go on.

It reads the config once. Which hosts have failed, and how far the mesh has shrunk, lasts only for this launch.
"""

import contextlib
import itertools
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
from longstride.tools.launch import wire
from longstride.tools.launch.agent_pool import AgentPool
from longstride.tools.launch.attempt import Attempt
from longstride.tools.launch.cluster import Cluster
from longstride.tools.launch.logs import attempt_folder, free_a_full_disk, last_attempt, make_logs, sole_supervisor
from longstride.tools.launch.policy import RestartBudget, backoff_seconds
from longstride.tools.launch.prometheus import serving
from longstride.tools.launch.roster import Roster
from longstride.tools.launch.verdict import AttemptVerdict
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.metrics.events import Events, Record, read_events

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_REQUEUE_MARGIN = 10.0
"""A job that is still saving this many seconds before its time limit is requeued, or it would end for good."""


class Supervisor:
    """Passes `flags` to every start of `train`, and `rewind` only until it has taken effect."""

    def __init__(self, cluster: Cluster, config: Config, flags: Sequence[str] = (), rewind: int | None = None) -> None:
        self._launch, self._flags, self._rewind = config.launch, list(flags), rewind
        self._run_dir = Path(config.run.dir)
        self._logs, self._events = make_logs(self._run_dir), Events(self._run_dir)
        self._backend, self._budget = cluster.backend, RestartBudget()
        self._job = self._backend.job or uuid.uuid4().hex[:12]
        self._ends_at = time.monotonic() + (config.run.time_limit or math.inf)
        self._signals: list[int] = []
        self._number, self._last_error, self._has_requeued = 0, "", False
        self._agents = AgentPool(self._backend, keeps=True)
        self._roster = Roster(cluster, config, self._agents)
        self._stragglers: set[str] = set()
        self._hung_at: int | None = None

    def run(self) -> Exit:
        """Returns DONE or PREEMPTED, and raises for any other ending."""
        with sole_supervisor(self._logs), self._catching_signals(), serving(self._run_dir, self._launch):
            self._number = last_attempt(self._logs)
            if self._backend.was_requeued:
                self._take_over(read_events(self._run_dir))
            self._events.write(
                "launch", job=self._job, requeued=self._backend.was_requeued, processes=self._roster.processes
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

    def _take_over(self, events: Sequence[Record]) -> None:
        """Carry on from the earlier supervisors of the same job, and record a failure if the last of them was lost."""
        ours = list(itertools.dropwhile(lambda event: event.get("job") != self._job, events))
        self._roster.recall(ours)
        if [event["event"] for event in ours if event["event"] in ("launch", "launch_ended")][-1:] == ["launch"]:
            self._events.write("attempt_failed", attempt=self._number, cause="The supervisor was lost.", hosts=[])

    def _keep_alive_and_record(self) -> Exit:
        """Always write `launch_ended`. If no rank got as far as training, nothing else shows that the job has ended."""
        code, facts = Exit.CRASH, {}
        try:
            code = self._keep_alive()
        except LongstrideError as error:
            code, facts = error.exit_code, {"cause": str(error)}
            raise
        finally:
            self._roster.close()
            self._agents.close()
            self._events.write("launch_ended", exit=int(code), **facts)
        return code

    def _keep_alive(self) -> Exit:
        while self._await_hosts():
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
                self._backend.requeue(sorted(self._roster.bad_hosts), self._is_ending)
            except FaultError as error:  # Whoever has heard that the job will go on must hear that it will not.
                self._events.write("launch_ended", exit=int(error.exit_code), cause=str(error))
                raise

    def _is_ending(self) -> bool:
        """SIGTERM means that the job was cancelled, or that its scheduler is requeueing it already."""
        return bool({signal.SIGTERM, signal.SIGINT} & set(self._signals))

    def _await_hosts(self) -> bool:
        """On Kubernetes, wait until every rank has a host. Returns False if the job was asked to stop."""
        overdue_at, is_told, was_missing = time.monotonic() + self._launch.deadlines.join, False, False
        while not self._is_stopping() and (missing := self._roster.fill()):
            cause = f"{len(missing):,} of the job's {len(self._roster.pool.hosts):,} hosts are missing."
            if not was_missing:
                log.info("%s Waiting for them.", cause)
            if time.monotonic() >= overdue_at and self._roster.shrink(missing) and not is_told:
                log.warning("%s The job goes on waiting.", cause)
                is_told = True
                self._events.write("waiting_for_hosts", cause=cause)
            was_missing = True
            self._agents.tend()
            time.sleep(wire.BEAT_SECONDS)
        return not self._is_stopping()

    def _attempt(self) -> AttemptVerdict:
        self._number += 1
        roster, logs = self._roster, attempt_folder(self._logs, self._number)
        size = f"{roster.processes} processes" if roster.processes else f"{len(roster.pool.hosts)} hosts"
        log.info("Attempt %d: %s. Logs: %s", self._number, size, logs)
        try:
            free_a_full_disk(self._run_dir)
            self._backend.before_attempt()
            flags = self._train_flags()
            with Attempt(roster.cluster, ["train"], roster.config, flags, logs=logs, agents=self._agents) as attempt:
                verdict = self._watch(attempt)
        except OSError as error:
            self._budget = self._budget.after(None, None)
            return AttemptVerdict(Exit.CRASH, f"The processes could not be started: {error}")
        # From now on a GPU that has gone is a host's failure, and does not make the job smaller.
        roster.processes_per_host = attempt.processes_per_host or roster.processes_per_host
        reached = _highest(heartbeat.step for heartbeat in attempt.ranks.heartbeats.values())
        resumed = _highest(heartbeat.resumed for heartbeat in attempt.ranks.heartbeats.values())
        budget = self._budget.after(resumed, reached)
        if evicted := set(self._backend.evicted()) & set(roster.pool.hosts):  # That is no failure, however it ended.
            budget = replace(budget, fruitless=min(budget.fruitless, self._budget.fruitless))
            cause = f"The scheduler has taken back {', '.join(sorted(evicted)[:10])}. {verdict.cause}".strip()
            verdict = replace(verdict, cause=cause, blamed=verdict.blamed if verdict.unfit else frozenset())
        self._budget = budget
        if verdict.code == Exit.CRASH:
            facts = {"cause": verdict.cause, "error": verdict.error, "hosts": sorted(verdict.blamed), "step": reached}
            self._events.write("attempt_failed", attempt=self._number, noticed=attempt.troubles.noticed, **facts)
        if attempt.troubles.has_hung and reached == self._hung_at:
            log.warning("The job stood still after step %d before too, so only the fixed deadlines now hold.", reached)
            roster.config = with_overrides(roster.config, ["launch.hang_timeout=never"])
        elif attempt.troubles.has_hung:
            self._hung_at = reached
        return verdict

    def _watch(self, attempt: Attempt) -> AttemptVerdict:
        has_asked, requeue_at, leaving, cause = False, math.inf, list[str](), ""
        while (verdict := attempt.wait(_POLL_SECONDS)) is None:
            slow = self._name_stragglers(attempt.ranks.stragglers.look(attempt.ranks.heartbeats, time.monotonic()))
            is_short, spares = self._roster.missing(), self._roster.pool.spares
            attempt.spares = spares
            if not attempt.is_stopping:
                if slow and self._launch.replace_stragglers and spares:
                    leaving = slow[: len(spares)]
                    cause = f"The job saved its progress, to go on without {', '.join(leaving)}."
                elif attempt.has_stepped and self._roster.growth():
                    cause = "The job saved its progress, to go on with more replicas."
                if cause or is_short:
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
        if cause and verdict.code == Exit.PREEMPTED:
            return replace(verdict, cause=cause, blamed=frozenset(leaving), unfit=bool(leaving))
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
        launch, fruitless = self._launch, self._budget.fruitless
        if verdict.code == Exit.PREEMPTED and not verdict.cause:
            verdict = replace(verdict, cause="A rank was asked to stop, and the job saved its progress.")
        is_repeat, self._last_error = verdict.error and verdict.error == self._last_error, verdict.error
        account = f"{verdict.cause} The error is the same as before." if is_repeat else verdict.message
        log.warning("Attempt %d ended. %s", self._number, account)
        has_other_hosts = self._roster.retire(verdict)
        if verdict.code == Exit.PREEMPTED:  # After a crash, the newest step may be a local one, tied to this mesh.
            has_other_hosts |= self._roster.grow()
        computes_wrongly = verdict.unfit and verdict.code == Exit.CRASH and not self._backend.is_local
        if computes_wrongly and (unfit := verdict.blamed & set(self._roster.pool.hosts)):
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
