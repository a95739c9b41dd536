"""Examines a cluster's hosts, and then its spares as a job of their own."""

from dataclasses import replace
from pathlib import Path

from longstride.data.base.errors import Exit, FaultError
from longstride.tools.doctor.findings import DoctorRequest, Finding
from longstride.tools.doctor.scratch import scratch_folder
from longstride.tools.launch.cluster import Cluster, open_cluster
from longstride.tools.launch.dispatch import run_on_ranks
from longstride.tools.launch.logs import LOGS
from longstride.tools.launch.options import LaunchOptions
from longstride.trainer.config import Config

_CLEANUP_SECONDS = 30.0
"""How long the ranks get to clean up after Ctrl-C. Only they can clear their hosts' own disks."""


def examine_cluster(config: Config, request: DoctorRequest, options: LaunchOptions) -> list[Finding]:
    with open_cluster(options) as cluster:
        findings = _examine(cluster, config, request)
        if cluster.spares:
            any_number = config.model_copy(update={"cluster": config.cluster.model_copy(update={"hosts": None})})
            quick = DoctorRequest(request.seconds, quick=True)
            of_spares = _examine(replace(cluster, hosts=cluster.spares), any_number, quick)
            findings += [replace(finding, name=f"spares: {finding.name}") for finding in of_spares]
    return findings


def _examine(cluster: Cluster, config: Config, request: DoctorRequest) -> list[Finding]:
    """This process also holds the ranks' scratch folder, so that it is removed even if they are killed."""
    run_dir = Path(config.run.dir)
    command = ["doctor", f"--visit={request.name}", f"--seconds={request.seconds}", *["--quick"] * request.quick]
    try:
        with scratch_folder(run_dir, request.name), scratch_folder(run_dir / LOGS, request.name) as logs:
            verdict, report = run_on_ranks(cluster, command, config, logs, _CLEANUP_SECONDS)
            if report:
                return [Finding(**finding) for finding in report["checks"]]
            if verdict.code == Exit.BAD_INPUT:
                verdict.raise_if_failed(logs)
            kept = logs.rename(logs.with_name(f"doctor-{request.name}"))
            cause = verdict.message or "The ranks ended without their findings."
            return [Finding("hosts", "failed", f"{cause}\nThe logs are in {kept}")]
    except FaultError as error:
        return [Finding("run folder", "failed", str(error))]
