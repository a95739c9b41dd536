"""`--hosts` against real sshd servers, with stand-ins for `train`."""

import json
import shlex
import sys
import time

import psutil
import pytest

from longstride.tools.launch.status import read_status
from support.launching import stand_in_job, wait_for
from support.sandbox import ssh_hosts

AWKWARD = 'it\'s $(touch planted) `touch planted`; "a" * %j #'


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with ssh_hosts(tmp_path_factory.mktemp("ssh")) as box:
        yield box


@pytest.mark.slow
def test_a_spare_takes_over_from_a_host_that_keeps_failing_and_text_stays_text(hosts, tmp_path):
    python = tmp_path / AWKWARD.replace("/", "")
    python.write_text(f'#!/bin/sh\necho "a login banner"\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    with stand_in_job(tmp_path / f"{AWKWARD} folder") as job:
        job.plant("kill", rank=None, host="node2", phase="step", times=9)
        options = ["--hosts=host[1-2]", "--spares=host3", "--processes-per-host=2", f"--python={python}"]
        options += [f"data.sources.a.path=/{AWKWARD}", f"--env=WORDS={AWKWARD}", *hosts.ssh_options(job)]
        job.launch(*options, f"log.alert_command=cat >> {tmp_path}/alerts", prefix=hosts.prefix).expect(0)

    assert [(event["host"], event["spare"]) for event in job.events("host_replaced")] == [("host2", "host3")]
    _failed, replaced, ended = map(json.loads, (tmp_path / "alerts").read_text().splitlines())
    assert (replaced["event"], replaced["host"], ended["exit"], ended["run"]) == (
        "host_replaced",
        "host2",
        0,
        str(job.run),
    )
    seen = [job.seen(rank) for rank in range(4)]
    assert [rank["env"]["TEST_HOST"] for rank in seen] == ["node1", "node1", "node3", "node3"]
    assert seen[3]["env"]["LONGSTRIDE_COORDINATOR"].startswith("127.0.0.11:")
    assert (seen[3]["env"]["WORDS"], seen[3]["config"]["data"]["sources"]["a"]["path"]) == (AWKWARD, f"/{AWKWARD}")
    assert not list(hosts.folder.glob("planted"))


def test_hosts_that_are_down_are_named_with_sshs_reason_and_replaced_together(hosts, tmp_path):
    with stand_in_job(tmp_path) as job:
        options = ["--hosts=127.0.0.98,host1,127.0.0.99", "--spares=host2,host3", *hosts.ssh_options(job)]
        result = job.launch(*options, prefix=hosts.prefix).expect(0)

    assert "Connection refused" in result.err and len(job.attempts()) == 3
    assert [rank["host"] for rank in job.ranks()] == ["host2", "host1", "host3"]


@pytest.mark.slow
def test_a_straggler_gives_way_to_a_spare_and_no_step_is_lost(hosts, tmp_path):
    with stand_in_job(tmp_path, steps=10**6) as job:
        (tmp_path / "slow-node2").touch()
        options = ["--hosts=host[1-2]", "--spares=host3", "launch.replace_stragglers=true", *hosts.ssh_options(job)]
        job.start(*options, prefix=hosts.prefix)
        wait_for(lambda: len(job.events("start")) == 2, "the restart")

    assert [(event["host"], event["spare"]) for event in job.events("host_replaced")] == [("host2", "host3")]
    assert job.events("start")[1]["step"] == job.events("stop")[0]["step"] and not job.events("attempt_failed")
    assert not read_status(job.run, time.time())["stragglers"]


def test_a_host_without_the_shared_mount_is_named(hosts, tmp_path):
    with stand_in_job(tmp_path) as job:
        python = tmp_path / "python"
        hidden = f'mount -t tmpfs tmpfs {job.run} && exec {sys.executable} "$@"'
        python.write_text(f'#!/bin/sh\nexec unshare --mount sh -c {shlex.quote(hidden)} - "$@"\n')
        python.chmod(0o755)
        options = ["--hosts=host1", f"--python={python}", "launch={max_failures: 1, heartbeat_timeout: 4s}"]
        result = job.launch(*options, *hosts.ssh_options(job), prefix=hosts.prefix).expect(70)

    assert "Host host1 was lost: it cannot see" in result.err and "storage that all hosts share" in result.err


def test_killing_the_supervisor_leaves_no_rank_on_any_host(hosts, tmp_path):
    with stand_in_job(tmp_path, steps=10**6) as job:
        job.start("--hosts=host1,host2", *hosts.ssh_options(job), prefix=hosts.prefix).wait_for_step(1)

        def living():
            return [
                rank for rank in job.ranks() if not hosts.run("ls", f"/proc/{rank['pid']}/exe", check=False).returncode
            ]

        assert len(living()) == 2
        (supervisor,) = psutil.Process(job.process.pid).children()
        supervisor.kill()
        wait_for(lambda: not living(), "the ranks to end", patience=60)
