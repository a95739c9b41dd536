"""The doctor through real sshd servers and a real Slurm."""

import json
import sys
from types import SimpleNamespace

import pytest

from support.commands import COMMAND
from support.runs import tiny_config
from support.sandbox import slurm_cluster, ssh_hosts

pytestmark = pytest.mark.chaos
ONE_DEVICE = {"JAX_NUM_CPU_DEVICES": "1"}
LOSES_THE_MOUNT = """#!/bin/sh
[ "$TEST_HOST" = node3 ] || exec {python} "$@"
exec unshare --mount sh -c 'mount -t tmpfs tmpfs {run} && exec "$@"' - {python} "$@"
"""


def statuses(done):
    return {check["name"]: check["status"] for check in json.loads(done.stdout)["checks"]}


def test_over_ssh_two_hosts_pass_and_a_spare_without_the_mount_fails(tmp_path):
    python = tmp_path / "python"
    python.write_text(LOSES_THE_MOUNT.format(python=sys.executable, run=tmp_path / "run"))
    python.chmod(0o755)
    with ssh_hosts(tmp_path) as box:
        hosts = ["--hosts=host1,host2", "--spares=host3", f"--python={python}"]
        hosts += box.ssh_options(SimpleNamespace(variables={}))
        arguments = ["doctor", tiny_config(tmp_path), "cluster.deadline=10 min", *hosts, "--json"]
        done = box.run(*COMMAND, *arguments, env=ONE_DEVICE, check=False)
    assert done.returncode == 1, done.stderr
    assert [name for name, status in statuses(done).items() if status == "failed"] == ["spares: hosts"]
    assert statuses(done)["restore"] == "ok"
    assert "host3" in done.stderr and "storage that all hosts share" in done.stderr


def test_under_slurm_two_nodes_and_a_spare_pass(tmp_path):
    with slurm_cluster(tmp_path) as box:
        nodes = ["--slurm", "--nodes=2", "--spare-nodes=1"]
        done = box.run(*COMMAND, "doctor", tiny_config(tmp_path), *nodes, "--quick", "--json", env=ONE_DEVICE)
    assert statuses(done)["collective"] == statuses(done)["spares: run folder"] == "ok"
    assert not (tmp_path / "run").exists()
