"""Exports what `status` knows as Prometheus metrics. `deploy/` has alert rules and a dashboard for them."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from longstride.data.base.errors import InputError
from longstride.tools.launch.status import read_statuses
from longstride.trainer.config.launch import LaunchConfig
from longstride.trainer.run.alerts import ALERTS

log = logging.getLogger(__name__)
Report = dict[str, Any]
_STATES = ("running", "starting", "down", "gave up", "done", "stopped", "preempted", "diverged", "error")
_GAUGES = {
    "step": ("step", "The last step that the run has taken."),
    "planned_steps": ("total_steps", "The run's length in steps."),
    "tokens": ("tokens", "The tokens that the run has trained on so far."),
    "loss": ("loss", "The training loss of the last step."),
    "grad_norm": ("grad_norm", "The gradient norm of the last step, before clipping."),
    "tokens_per_second": ("tokens_per_second", "Throughput, as the median of the recent steps."),
    "mfu_ratio": ("mfu", "Model FLOPs utilization (MFU) from 0 to 1, as the median of the recent steps."),
    "step_seconds": ("step_seconds", "The time of a step, as the median of the recent steps."),
    "slowest_rank_seconds": ("slowest_rank_seconds", "The time that the slowest rank takes to prepare a step."),
    "device_memory_bytes": ("device_memory_bytes", "The peak memory use of the fullest device."),
    "expert_load_max_ratio": ("expert_load_max", "In an MoE, the busiest expert's load divided by the mean load."),
    "goodput_ratio": ("goodput", "Goodput: the share of the run's wall time that went to useful steps."),
    "remaining_seconds": ("remaining_seconds", "The training time that is left, at the present speed."),
    "silent_seconds": ("silent_seconds", "The time since the job's last sign of life."),
    "save_interval_seconds": ("save_interval", "The configured time between two saves to the run folder."),
    "archive_interval_seconds": ("archive_interval", "The configured time between two copies to the archive."),
}


def as_text(reports: Sequence[Report]) -> str:
    return generate_latest(_registry(lambda: reports)).decode()


@contextlib.contextmanager
def serving(run_dir: Path, config: LaunchConfig) -> Iterator[None]:
    """Serve the metrics during the block, if `launch.metrics_port` is set. Each request reads the run folder."""
    with contextlib.ExitStack() as stack:
        if port := config.metrics_port:
            try:
                server, _ = start_http_server(port, config.metrics_address, _registry(lambda: read_statuses([run_dir])))
            except (OSError, UnicodeError) as error:
                raise InputError(
                    f"launch.metrics_port: cannot listen on port {port} of {config.metrics_address}: {error}"
                ) from error
            stack.callback(server.server_close)
            stack.callback(server.shutdown)
            log.info("Metrics for Prometheus are on port %d of %s.", port, config.metrics_address)
        yield


def _registry(read: Callable[[], Sequence[Report]]) -> CollectorRegistry:
    class Runs(Collector):
        def collect(self) -> Iterator[Metric]:
            families: dict[str, Metric] = {}
            for report in read():
                run = os.fsencode(os.path.abspath(report["run"])).decode(errors="backslashreplace")
                for name, meaning, labels, value in _samples(report):
                    if value is not None:
                        stem, kind = name.removesuffix("_total"), "counter" if name.endswith("_total") else "gauge"
                        family = families.setdefault(name, Metric(f"longstride_{stem}", meaning, kind))
                        family.add_sample(f"longstride_{name}", {"run": run, **labels}, float(value))
            yield from families.values()

    registry = CollectorRegistry()
    registry.register(Runs())
    return registry


def _samples(report: Report) -> Iterator[tuple[str, str, dict[str, str], float | None]]:
    yield "readable", "1 if the run folder could be read and its job has started, else 0.", {}, "error" not in report
    if "error" in report:
        return
    for name, (key, meaning) in _GAUGES.items():
        yield name, meaning, {}, report[key]
    for state in _STATES:
        yield "state", "1 for the state that the run is in, else 0.", {"state": state}, report["state"] == state
    for tier in ("local", "verified", "archived"):
        last, labels = report[f"last_{tier}"], {"tier": tier}
        yield "checkpoint_step", "The step of the tier's newest checkpoint.", labels, last and last["step"]
        yield "checkpoint_age_seconds", "The age of the tier's newest checkpoint.", labels, last and last["age_seconds"]
        # Unlike the age, this does not grow while the job waits in a queue.
        steps = max(report["step"] - (last["step"] if last else report["first_step"]), 0)
        is_used = last or tier == "verified" or (tier == "archived" and report["archive_interval"])
        if is_used and (pace := report["step_seconds"]):
            yield "unsaved_seconds", "Training time since the tier's newest checkpoint.", labels, steps * pace
    for category, seconds in report["ledger"]["seconds"].items():
        yield "wall_seconds", "The run's wall time, by the goodput ledger's category.", {"category": category}, seconds
    yield "failures_total", "How many starts of the run have ended in a failure.", {}, report["ledger"]["failures"]
    for event, count in report["alerts"].items():
        labels = {"event": event, "urgent": str(ALERTS[event]).lower()}
        yield "events_total", "How often each event that raises an alert has happened.", labels, count
    for host in () if report["state"] in ("done", "stopped") else report["stragglers"]:
        yield "straggler", "1 for each host that is now slowing the others down.", {"host": host}, 1
