"""The real command, agents, processes and signals, with stand-ins for `train` that start quickly."""

import json
import os
import signal
import time

import psutil
import pytest

from longstride.tools.launch.attempt import Attempt
from longstride.tools.launch.cluster import open_cluster
from longstride.tools.launch.options import LaunchOptions
from longstride.tools.launch.status import read_status
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.metrics.goodput import read_ledger
from support.launching import is_gone, stand_in_job, wait_for

ENDLESS = "train.length=1M steps"


@pytest.fixture
def job(tmp_path):
    with stand_in_job(tmp_path) as job:
        yield job


def test_a_killed_rank_ends_the_others_with_their_stacks_and_the_job_resumes(job):
    job.plant("kill", rank=1, phase="data", step=7)
    result = job.launch("--processes=2", "--devices-per-process=3", "--env=GREETING=a b").expect(0)

    assert "Rank 1 on local-1 was killed by SIGKILL in phase data after step 7" in result.err
    assert "starting after step 5" in result.err
    assert "Ending rank 0 in phase" in job.log(0, attempt=0) and "in train" in job.log(0, attempt=0)
    assert [(rank["exit"], rank["step"]) for rank in job.ranks(0)] == [(None, 7), (-9, 7)]
    assert [event["hosts"] for event in job.events("attempt_failed")] == [["local-1"]]
    seen = job.seen(1)
    assert (seen["env"]["JAX_NUM_CPU_DEVICES"], seen["env"]["GREETING"]) == ("3", "a b")
    assert seen["config"]["launch"]["devices_per_process"] == 3
    ledger = read_ledger(job.run)
    assert (ledger.useful_steps, ledger.failures) == (10, 1) and ledger.seconds["downtime"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("action", ["hang", "hang_holding_gil"])
def test_the_rank_that_the_others_wait_for_is_blamed(job, action):
    job.plant(action, rank=1, phase="data", step=3)
    result = job.launch("--processes=2", "launch.deadlines.step=2s").expect(0)

    assert (
        "no progress for 2 s in phase step" in result.err
        and "waiting for rank 1 on local-1, in phase data" in result.err
    )
    assert job.events("attempt_failed")[0]["hosts"] == ["local-1"]
    assert "Ending rank 1 in phase data after step 3" in job.log(1, attempt=0) and "in fire" in job.log(1, attempt=0)


def test_a_suspended_rank_is_noticed_long_before_the_step_deadline(job):
    job.plant("stop", rank=0, phase="step", step=2)
    result = job.launch("--processes=2", "launch.heartbeat_timeout=3s").expect(0)

    assert "Rank 0 on local-0 was suspended" in result.err
    assert "in fire" in job.log(0, attempt=0)


def test_a_frozen_host_is_lost_and_its_ranks_do_not_survive(job):
    job.start("--processes=2", ENDLESS, "launch.heartbeat_timeout=3s").wait_for_step(1)
    rank = job.ranks()[1]["pid"]
    psutil.Process(rank).parent().suspend()

    (failure,) = wait_for(lambda: job.events("attempt_failed"), "the failure")
    assert failure["hosts"] == ["local-1"] and "silent for 3 s" in failure["cause"]
    wait_for(lambda: is_gone(rank), "the rank to end")


def test_hosts_that_all_never_answer_are_lost(tmp_path):
    options = LaunchOptions(hosts="a,b", ssh="sh -c 'exec sleep 60'")
    config = with_overrides(Config(), ["launch.deadlines.join=0.5s"])
    with open_cluster(options) as mute, Attempt(mute, ["train"], config, logs=tmp_path) as attempt:
        verdict = attempt.finish()
    assert (verdict.code, verdict.blamed) == (70, {"a", "b"}) and "silent for 0.5 s" in verdict.cause


def test_a_launch_that_is_refused_does_not_stay_starting(job):
    job.plant("bad_input", phase="join")
    job.launch().expect(2)
    assert read_status(job.run, time.time())["state"] == "error"


@pytest.mark.parametrize(("action", "code"), [("bad_input", 2), ("diverge", 1)])
def test_bad_input_and_divergence_are_not_tried_again(job, action, code):
    job.plant(action, phase="step", step=2)
    result = job.launch().expect(code)

    assert result.err.count("the planted") == 1 and result.err.splitlines()[-1].startswith("error: the planted")
    assert len(job.attempts()) == 1


def test_a_library_that_exits_with_1_is_a_crash(job):
    job.plant("exit_1", phase="step", step=2)
    job.launch().expect(0)
    assert len(job.attempts()) == 2


def test_it_gives_up_after_attempts_with_no_progress_and_shows_the_error(job):
    job.plant("crash", phase="step", step=2, times=9)
    result = job.launch("launch.max_failures=2", f"log.alert_command=cat >> {job.folder}/alerts").expect(70)

    failed, gave_up, ended = map(json.loads, (job.folder / "alerts").read_text().splitlines())
    assert (failed["event"], failed["urgent"], ended["urgent"]) == ("attempt_failed", False, True)
    assert (gave_up["event"], gave_up["attempts"], gave_up["run"]) == ("gave_up", 2, str(job.run))
    assert (ended["event"], ended["exit"]) == ("ended", 70) and "the planted crash" in ended["cause"]
    assert len(job.attempts()) == 3  # The first did make progress.
    assert "RuntimeError: the planted crash" in result.err.partition("Gave up after 2 attempts")[2]


def test_a_signal_to_one_rank_saves_and_starts_again(job):
    job.plant("term", rank=1, phase="data", step=2)
    job.launch("--processes=2").expect(0)

    assert [event["step"] for event in job.events("start")] == [0, 3]
    assert not job.events("attempt_failed")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_the_supervisors_group_stops_the_job_with_75(job, number):
    job.start("--processes=2", ENDLESS).wait_for_step(1)
    os.killpg(job.process.pid, number)

    job.result().expect(75)
    assert [rank["exit"] for rank in job.ranks()] == [75, 75] and len(job.attempts()) == 1


def test_a_signal_before_the_ranks_can_handle_it_is_no_crash(job):
    job.start("--processes=2", ENDLESS)
    wait_for(job.ranks, "the ranks to start")
    job.process.terminate()
    job.result().expect(75)


def test_the_time_limit_covers_all_attempts(job):
    job.launch(ENDLESS, "run.time_limit=2s").expect(75)
    assert len(job.attempts()) == 1


def test_a_crash_while_stopping_is_not_reported_as_preemption(job):
    job.plant("hang", rank=1, phase="data", step=2)
    job.start("--processes=2", ENDLESS).wait_for_step(2)
    job.process.terminate()
    wait_for(lambda: "Asking all ranks" in job.output(job.process), "the request")
    os.kill(job.ranks()[1]["pid"], signal.SIGKILL)

    assert "killed by SIGKILL" in job.result().expect(70).err


@pytest.mark.parametrize("victim", ["supervisor", "agent"])
def test_no_orphans(job, victim):
    job.start("--processes=2", ENDLESS, env={"TEST_CHILD": 1} if victim == "supervisor" else {}).wait_for_step(1)
    supervisor = psutil.Process(job.process.pid)
    on_each_host = 4 if victim == "supervisor" else 3  # An agent, a rank, its standby, and perhaps the rank's child.
    wait_for(lambda: len(supervisor.children(recursive=True)) == 2 * on_each_host, "the standbys")
    family = supervisor.children(recursive=True)
    if victim == "agent":
        job.process.send_signal(signal.SIGSTOP)  # So that only the kernel can end the ranks.
        for agent in supervisor.children():
            agent.kill()
    job.process.kill()

    wait_for(lambda: all(is_gone(process.pid) for process in family), "all to end", patience=60)


def test_a_second_supervisor_is_refused_and_a_dead_one_blocks_nobody(job):
    first = job.start(ENDLESS).process
    job.wait_for_step(1)
    assert "Another `longstride launch`" in job.launch().expect(2).err
    assert first.poll() is None
    first.kill()
    wait_for(lambda: is_gone(job.ranks()[0]["pid"]), "the rank to end")

    job.launch().expect(0)
    assert [path.name for path in job.attempts()] == ["attempt-0001", "attempt-0002"]


def test_rewind_is_passed_on_only_until_it_has_taken_effect(job):
    job.plant("kill", phase="join")
    job.plant("kill", phase="step", step=7)
    job.launch("--rewind=3", "--from=a b@2", "--new-stage", "--accept-changes").expect(0)

    assert job.seen(0, attempt=1)["flags"] == ["--from=a b@2", "--new-stage", "--accept-changes", "--rewind=3"]
    assert job.seen(0, attempt=2)["flags"] == ["--from=a b@2", "--new-stage", "--accept-changes"]


def test_with_no_spare_a_replica_is_dropped_if_allowed(job):
    job.plant("kill", rank=1, phase="step", times=2)
    job.launch("--processes=3", "mesh.data=3", "train.batch_size=6", "launch.min_replicas=2").expect(0)

    assert [rank["host"] for rank in job.ranks()] == ["local-0", "local-2"]
    assert job.seen(0)["config"]["mesh"]["data"] == 2
    assert [event["hosts"] for event in job.events("replicas_dropped")] == [["local-1"]]


RETURNING = "launch={min_replicas: 1, host_failures: 1, host_probation: 1ms, standby: false}"


def test_a_dropped_replica_is_taken_up_again_at_a_save(job):
    job.plant("kill", rank=1, phase="step")
    job.start("--processes=2", "mesh.data=2", ENDLESS, RETURNING)
    wait_for(lambda: len(job.events("start")) == 3, "the job to grow")

    starts = [(start["processes"], start["step"]) for start in job.events("start")]
    assert starts == [(2, 0), (1, 0), (2, job.events("stop")[0]["step"])]
    assert [event["hosts"] for event in job.events("replicas_restored")] == [["local-1"]]
    assert job.seen(0)["config"]["mesh"]["data"] == 2 and len(job.events("attempt_failed")) == 1


@pytest.mark.slow
def test_a_host_that_computed_wrongly_does_not_return(job):
    job.plant("fail_health_check", rank=1, phase="step")
    job.launch("--processes=2", "mesh.data=2", "train.length=400 steps", RETURNING).expect(0)
    assert job.events("replicas_dropped") and not job.events("host_returned")
