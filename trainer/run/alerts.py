"""Runs `log.alert_command` for the events that someone should hear of. Imports no JAX."""

import logging
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from longstride.data.base.redaction import hide_known, redact, redact_values
from longstride.trainer.config import Config
from longstride.trainer.config.private import require_secrets
from longstride.trainer.distributed.heartbeat import HEARTBEAT_FILE_VARIABLE
from longstride.trainer.metrics.events import LISTENERS, Record, encode_record

log = logging.getLogger(__name__)
ALERTS = ("diverged", "wrong_results", "host_replaced", "replicas_dropped", "gave_up")
TIME_LIMIT = 60.0
_OUTPUT_SHOWN = 2000


class Alerts:
    """Listens to this process's events. The commands run in order in one thread, and `with` waits for them."""

    def __init__(self, config: Config, *, is_leader: bool = True) -> None:
        require_secrets("log.alert_command", config.log.alert_command)
        self._run_dir, self._command = config.run.dir, config.log.alert_command if is_leader else None
        self._thread = ThreadPoolExecutor(1, "alerts")

    def __enter__(self) -> Self:
        LISTENERS.append(self._hear)
        return self

    def __exit__(self, *_: object) -> None:
        LISTENERS.remove(self._hear)
        self._thread.shutdown()

    def ended(self, **fields: Any) -> None:
        """Under a supervisor, a rank's end is not the job's."""
        if HEARTBEAT_FILE_VARIABLE not in os.environ:
            self._send({"event": "ended", "time": time.time(), **fields})

    def _hear(self, event: Record) -> None:
        if event["event"] == "launch_ended":
            self._send(event | {"event": "ended"})
        elif event["event"] in ALERTS:
            self._send(event)

    def _send(self, event: Record) -> None:
        if self._command:
            self._thread.submit(_run, self._command, redact_values(event) | {"run": self._run_dir})


def _run(command: str, event: Record) -> None:
    """In a session of its own, so that a Ctrl-C to the job spares it, and all that it starts can be ended together."""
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
                return
        if said := _without_secrets(output.decode(errors="replace").strip(), command)[-_OUTPUT_SHOWN:]:
            log.log(logging.WARNING if process.returncode else logging.INFO, "log.alert_command says: %s", said)
        if process.returncode:
            log.warning("log.alert_command exited %d for the event %s.", process.returncode, event["event"])
    except (OSError, ValueError) as error:
        log.warning("log.alert_command could not be run for the event %s: %s", event["event"], error)


def _without_secrets(output: str, command: str) -> str:
    """Any longer word of the command, or of a variable that it names, may be a secret."""
    return redact(hide_known(output, re.findall(r"[\w+-]{6,}", os.path.expandvars(command))))
