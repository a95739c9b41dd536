"""The supervisor's own pause, its blocked output and a pause of shared storage are no fault of a host."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time

import pytest

from longstride.tools.launch import wire
from longstride.tools.launch.backends.calling import CallingAgents
from longstride.trainer.distributed.rank_info import free_port
from support.commands import COMMAND, child_environment
from support.launching import stand_in_job, wait_for

ENDLESS = ("--processes=2", "train.length=1M steps")


@pytest.fixture
def job(tmp_path):
    with stand_in_job(tmp_path) as job:
        yield job


def goes_on(job):
    job.wait_for_step(job.metrics()[-1]["step"] + 10)


def test_output_that_nobody_reads_holds_nothing_up(job):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n" * 4096)
    os.set_blocking(writing, True)
    job.plant("kill", rank=1, phase="data", step=7)
    command = [*COMMAND, "launch", job.config, "--processes=2"]
    with (
        open(reading) as output,
        subprocess.Popen(command, env=child_environment(**job.variables), stderr=writing) as p,
    ):
        os.close(writing)
        try:
            assert wait_for(lambda: job.events("launch_ended"), "the job to end", patience=120)[0]["exit"] == 0
            assert "Rank 1 on local-1 was killed" in output.read()
        finally:
            p.kill()


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "blamed"), [(4, []), (10, [[]])], ids=["short", "so long that the agents leave"])
def test_a_pause_of_the_supervisor_blames_nobody(job, seconds, blamed):
    job.start(*ENDLESS, "launch.heartbeat_timeout=2s").wait_for_step(1)
    job.process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    job.process.send_signal(signal.SIGCONT)
    goes_on(job)

    assert [failure["hosts"] for failure in job.events("attempt_failed")] == blamed
    assert all("the supervisor itself was held up" in failure["cause"] for failure in job.events("attempt_failed"))


@pytest.mark.slow
@pytest.mark.parametrize("stalls", [False, True], ids=["the ranks outlast it", "a rank passes its deadline"])
def test_a_pause_of_shared_storage_is_told_from_a_dead_host(job, stalls):
    pause = job.folder / "pause"
    limits = ["launch.heartbeat_timeout=3s", *["launch.deadlines.step=3s"] * stalls]
    job.start(*ENDLESS, *limits, env={"TEST_STORAGE_PAUSE": pause}).wait_for_step(1)
    pause.touch()
    if stalls:
        job.plant("hang", rank=0, phase="data")
    time.sleep(6)
    pause.unlink()
    goes_on(job)

    assert [failure["hosts"] for failure in job.events("attempt_failed")] == [[]] * stalls
    assert "did not answer" in job.output(job.process)


def test_only_a_caller_with_the_secret_becomes_an_agent():
    group = CallingAgents(["a"], port := free_port(), "secret")
    link = group.links["a"]
    link.running = {0}
    with contextlib.ExitStack() as calls:
        calls.callback(group.close, 1)
        stranger, agent = (calls.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(2))
        stranger.sendall(b"wrong a".ljust(wire.INTRODUCTION_BYTES))
        assert stranger.recv(1) == b"" and not group.admit() and link.inbox is None
        agent.sendall(b"secret a".ljust(wire.INTRODUCTION_BYTES))
        wait_for(lambda: group.admit() or link.inbox, "the agent")
        link.send(wire.Signal(15))
        assert wire.Inbox(agent.fileno()).read() == [wire.Signal(15)]
        link.hang_up()


@pytest.mark.parametrize("change", [(b'"version": ', b'"version": 1'), (b'"gpus"', b'"tpus"'), (b"ready", b"hello")])
def test_an_agent_of_another_version_is_a_fault_and_a_login_scripts_output_is_ignored(tmp_path, change):
    greeting = wire.Ready(wire.VERSION, "a", "", 1, 8, True)
    (tmp_path / "said").write_bytes(b"Welcome!\n$ " + wire.encode(greeting) + wire.encode(greeting).replace(*change))
    with (tmp_path / "said").open() as said:
        assert wire.Inbox(said.fileno()).read() == [greeting, wire.Fault("it has another version of Longstride")]


def test_a_disk_that_a_dead_jobs_scratch_has_filled_is_freed_before_the_first_attempt(job):
    fill = '''mount -t tmpfs -o size=1m,nr_inodes=200 none "$0" && (
        cd "$0" && touch .claim && mkdir -p checkpoints/.longstride-writing-1-a && cd checkpoints/.l* &&
        head -c 2M /dev/zero > arrays; touch $(seq 200); true) && exec "$@"'''
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", fill, job.run]
    job.run.mkdir()
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system here")
    assert "starting after step 0" in job.launch(prefix=private).expect(0).err
