"""Runs `log.alert_command` for the events that a person should hear about. Imports no JAX."""

import logging
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from longstride.data.base.errors import Exit
from longstride.data.base.redaction import hide_known, redact, redact_values
from longstride.trainer.config import Config
from longstride.trainer.config.private import require_secrets
from longstride.trainer.distributed.heartbeat import HEARTBEAT_FILE_VARIABLE
from longstride.trainer.metrics.event_kinds import EVENTS
from longstride.trainer.metrics.events import LISTENERS, Events, Record, encode_record, read_events

log = logging.getLogger(__name__)
ALERTS = {name: kind.alert == "urgent" for name, kind in EVENTS.items() if kind.alert}
"""The events that are sent, and whether each is urgent."""
NEVER_HELD_BACK = ("ended", "gave_up", "diverged", "wrong_results", "replicas_dropped", "replicas_restored")
TIME_LIMIT = 60.0
_OUTPUT_SHOWN = 2000


class Alerts:
    """Listens to this process's events. The commands run in order in one thread, and `with` waits for them."""

    def __init__(self, config: Config, *, is_leader: bool = True) -> None:
        require_secrets("log.alert_command", config.log.alert_command)
        self._run_dir, self._command = config.run.dir, config.log.alert_command if is_leader else None
        self._thread, self._interval = ThreadPoolExecutor(1, "alerts"), config.log.alert_every
        self._last_sent: dict[str, float] = {}

    def __enter__(self) -> Self:
        LISTENERS.append(self._hear)
        return self

    def __exit__(self, *_: object) -> None:
        LISTENERS.remove(self._hear)
        self._thread.shutdown()

    def ended(self, **fields: Any) -> None:
        """Sends the `ended` alert. Under a supervisor the job may outlive this rank, so the supervisor sends it."""
        if HEARTBEAT_FILE_VARIABLE not in os.environ:
            self._send({"event": "ended", "time": time.time(), **fields})

    def _hear(self, event: Record) -> None:
        if event["event"] == "launch_ended":
            self._send(event | {"event": "ended"})
        elif event["event"] in ALERTS:
            self._send(event)

    def _send(self, event: Record) -> None:
        if self._command:
            is_urgent = ALERTS.get(event["event"], event.get("exit") not in (Exit.DONE, Exit.PREEMPTED))
            alert = redact_values(event) | {"run": self._run_dir, "urgent": is_urgent}
            self._thread.submit(_run if event["event"] in NEVER_HELD_BACK else self._run_if_due, self._command, alert)

    def _run_if_due(self, command: str, alert: Record) -> None:
        """Applies `log.alert_every`. Each alert is recorded as an event, so the limit holds across restarts."""
        kind, now, run_dir = alert["event"], alert["time"], Path(self._run_dir)
        if abs(now - self._last_sent.get(kind, 0)) < self._interval:
            return
        events = read_events(run_dir)
        sent = [event.get("since") or 0 for event in events if (event["event"], event.get("of")) == ("alerted", kind)]
        last = self._last_sent[kind] = sent[-1] if sent else 0
        if abs(now - last) >= self._interval:
            self._last_sent[kind] = now
            held_back = sum(event["event"] == kind and last < event["time"] < now for event in events) if sent else 0
            if _run(command, alert | {"held_back": held_back}):
                Events(run_dir).write("alerted", of=kind, since=now)
            elif alert["urgent"]:  # Nobody has heard, so the next one is not held back.
                self._last_sent[kind] = last


def _run(command: str, event: Record) -> bool:
    """Runs the command in a session of its own, so that Ctrl-C spares it and its children can be killed with it."""
    pipe = subprocess.PIPE
    try:
        with subprocess.Popen(
            command, shell=True, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
        ) as process:
            try:
                output, _ = process.communicate(encode_record(event), TIME_LIMIT)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                log.warning("log.alert_command was ended after %g s, for the event %s.", TIME_LIMIT, event["event"])
                return False
        if said := _without_secrets(output.decode(errors="replace").strip(), command)[-_OUTPUT_SHOWN:]:
            log.log(logging.WARNING if process.returncode else logging.INFO, "log.alert_command says: %s", said)
        if process.returncode:
            log.warning("log.alert_command exited %d for the event %s.", process.returncode, event["event"])
        return not process.returncode
    except (OSError, ValueError) as error:
        log.warning("log.alert_command could not be run for the event %s: %s", event["event"], error)
        return False


def _without_secrets(output: str, command: str) -> str:
    """Hides each longer word of the command, and of the variables that it names, since any may be a secret."""
    return redact(hide_known(output, re.findall(r"[\w+-]{6,}", os.path.expandvars(command))))
