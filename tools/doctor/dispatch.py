"""Starts the doctor on every host through the launcher, and collects its findings."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from longstride.data.base import durable
from longstride.data.base.errors import Exit, FaultError
from longstride.tools.doctor.findings import DoctorRequest, Finding
from longstride.tools.doctor.scratch import scratch_folder, scratch_path
from longstride.tools.launch.attempt import Attempt
from longstride.tools.launch.cluster import Cluster, open_cluster
from longstride.tools.launch.logs import LOGS
from longstride.tools.launch.options import LaunchOptions
from longstride.tools.launch.verdict import AttemptVerdict
from longstride.trainer.config import Config

_FINDINGS_FILE = "findings.json"
_CLEANUP_SECONDS = 30.0


def dispatch(config: Config, request: DoctorRequest, options: LaunchOptions) -> list[Finding]:
    """Spares get the checks of the hosts, as a job of their own."""
    with open_cluster(options) as cluster:
        findings = _send(cluster, config, request)
        if cluster.spares:
            any_number = config.model_copy(update={"cluster": config.cluster.model_copy(update={"hosts": None})})
            of_spares = _send(
                replace(cluster, hosts=cluster.spares), any_number, DoctorRequest(request.seconds, quick=True)
            )
            findings += [replace(finding, name=f"spares: {finding.name}") for finding in of_spares]
    return findings


def hand_back(config: Config, request: DoctorRequest, findings: list[Finding]) -> None:
    """Rank 0 leaves its findings for the process that started the ranks."""
    logs = scratch_path(Path(config.run.dir) / LOGS, request.name)
    durable.write_json(logs / _FINDINGS_FILE, [asdict(finding) for finding in findings])


def _send(cluster: Cluster, config: Config, request: DoctorRequest) -> list[Finding]:
    """The ranks' scratch folder is held here too, so that it goes even if they are killed."""
    run_dir = Path(config.run.dir)
    try:
        with scratch_folder(run_dir, request.name), scratch_folder(run_dir / LOGS, request.name) as logs:
            verdict = _attempt(cluster, config, request, logs)
            if (logs / _FINDINGS_FILE).exists():
                return [Finding(**finding) for finding in json.loads((logs / _FINDINGS_FILE).read_bytes())]
            if verdict.code == Exit.BAD_INPUT:
                verdict.raise_if_failed(logs)
            kept = logs.rename(logs.with_name(f"doctor-{request.name}"))
            cause = verdict.message or "The ranks ended without their findings."
            return [Finding("hosts", "failed", f"{cause}\nThe logs are in {kept}")]
    except FaultError as error:
        return [Finding("run folder", "failed", str(error))]


def _attempt(cluster: Cluster, config: Config, request: DoctorRequest, logs: Path) -> AttemptVerdict:
    flags = [f"--visit={request.name}", f"--seconds={request.seconds}", *["--quick"] * request.quick]
    with Attempt(cluster, ["doctor"], config, flags, logs=logs) as attempt:
        try:
            return attempt.finish()
        except KeyboardInterrupt:
            attempt.stop()  # Only the ranks can clear their hosts' own disks.
            attempt.wait(_CLEANUP_SECONDS)
            raise
