"""The doctor's visit, as each rank makes it."""

import contextlib
from dataclasses import replace
from pathlib import Path

from longstride.data.errors import FaultError
from longstride.tools.doctor import devices, hosts, places
from longstride.tools.doctor.acceptance import Acceptance
from longstride.tools.doctor.checklist import Checklist
from longstride.tools.doctor.findings import Finding, Visit
from longstride.trainer.cluster.activity import Activity
from longstride.trainer.cluster.join import joined
from longstride.trainer.cluster.peers import Peers
from longstride.trainer.config import Config
from longstride.trainer.devices.setup import enable_compilation_cache


def examine(config: Config, visit: Visit) -> list[Finding]:
    """Join the job and run every check. Ranks that differ in their devices or versions fail to join."""
    with contextlib.ExitStack() as job:
        activity = Activity(config)
        job.callback(activity.close, "done")
        try:
            with activity.phase("join"):
                peers = job.enter_context(joined(config))
        except FaultError as error:
            return [Finding("hosts", "failed", str(error))]
        enable_compilation_cache(config, peers.size)
        visit = replace(visit, name=peers.from_leader("naming the visit", lambda: visit.name))
        checks = Checklist(peers, activity)
        with contextlib.ExitStack() as cleanup:
            _check_hosts(config, visit, peers, checks, cleanup)
            if not visit.quick:
                Acceptance(config, visit, peers, checks).run()
        with activity.phase("finish"):
            peers.together("removing the scratch folder")
        return list(checks.findings.values())


def _check_hosts(config: Config, visit: Visit, peers: Peers, checks: Checklist, cleanup: contextlib.ExitStack) -> None:
    run_dir = Path(config.run.dir)
    checks.run("devices", lambda: devices.count_devices(peers, config.cluster), deadline="step")
    checks.run("versions", lambda: hosts.report_versions(peers), deadline="step")
    checks.run("clocks", lambda: hosts.check_clocks(peers), deadline="step")
    checks.run("matrix product", lambda: devices.check_products(peers, config.model.compute_dtype), deadline="step")
    checks.run("collective", lambda: devices.check_collective(peers), deadline="step")
    checks.run("run folder", lambda: places.check_run_folder(peers, run_dir, visit.name, cleanup), deadline="save")
    checks.run("archive", lambda: places.check_archive(peers, config, visit.name), deadline="save")
