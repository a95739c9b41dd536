"""Standby processes, hangs and stragglers, with real processes that stand in for `train`."""

from pathlib import Path

import psutil
import pytest

from longstride.tools.launch.pace import StragglerWatch
from longstride.tools.launch.standby import STANDBY_VARIABLE
from longstride.trainer.distributed.heartbeat import HEARTBEAT_FILE_VARIABLE, Heartbeat
from support.commands import call
from support.launching import is_gone, stand_in_job, wait_for


@pytest.fixture
def job(tmp_path):
    with stand_in_job(tmp_path, steps=1_000_000) as job:
        yield job


def standbys(job):
    found = []
    for process in psutil.Process(job.process.pid).children(recursive=True):
        if not is_gone(process.pid) and process.pid not in [rank["pid"] for rank in job.ranks()]:
            env = process.environ()
            if STANDBY_VARIABLE in env and Path(env[HEARTBEAT_FILE_VARIABLE]).read_bytes():
                found.append(process.pid)
    return found


def test_a_restart_takes_the_processes_that_stood_by_and_none_outlives_the_job(job):
    job.start("--processes=2").wait_for_step(3)
    waiting = wait_for(lambda: len(found := standbys(job)) == 2 and found, "two standbys")
    job.plant("kill", rank=1, phase="data")
    wait_for(lambda: len(job.events("start")) == 2, "the restart")
    assert sorted(rank["pid"] for rank in job.ranks()) == sorted(waiting)
    waiting = wait_for(lambda: len(found := standbys(job)) == 2 and found, "two more")
    job.process.terminate()
    job.result().expect(75)
    wait_for(lambda: all(map(is_gone, waiting)), "the standbys to end")
    [restart] = call("status", job.run, "--json").json["ledger"]["restarts"]
    assert len(restart) > 3 and min(restart.values()) >= 0


@pytest.mark.slow
def test_a_hang_is_noticed_by_the_runs_own_pace_long_before_the_deadline(job):
    job.plant("hang", rank=1, phase="data", step=30)
    said = job.launch("--processes=2", "train.length=40 steps", "launch.hang_timeout=1s").expect(0).err
    assert "though recent steps took at most" in said
    assert [event["hosts"] for event in job.events("attempt_failed")] == [["local-1"]]


@pytest.mark.slow
def test_a_slow_host_is_named_in_status(job):
    (job.folder / "slow-1").touch()
    job.start("--processes=2")
    [event] = wait_for(lambda: job.events("straggler"), "the straggler")
    assert event["host"] == "local-1" and "local-1: rank 1 spends" in call("status", job.run).out


@pytest.mark.parametrize(("slow_windows", "named"), [(range(99), {"c"}), (range(0, 99, 2), set())])
def test_a_device_is_a_straggler_only_if_it_stays_slow(slow_windows, named):
    watch, found = StragglerWatch(["a", "b", "c"]), set()
    for window in range(12):
        probes = [(1.0, 1.1), (1.0, 1.1), (2.0, 2.1) if window in slow_windows else (1.0, 1.1)]
        beats = {rank: Heartbeat("step", 0, step=20 * window, probe=probe) for rank, probe in enumerate(probes)}
        found |= {host for host, cause in watch.look(beats, 5.0 * window).items() if cause}
    assert found == named
