"""A shell script stands in for a controller that is busy, or that refuses."""

import os
import signal

import pytest

from longstride.data.base.errors import FaultError
from longstride.tools.launch.backends.slurm import requeue
from longstride.tools.launch.status import read_status
from support.launching import stand_in_job

BUSY = "Socket timed out on send/recv operation"
JOB = "JobId=7\n   Partition=all AllocNode:Sid=x:1\n   ReqNodeList=(null) ExcNodeList=n[5-6]\n   NumNodes={} NumCPUs=8"


def plant_slurm(folder, answers, nodes=2):
    """`answers` are the complaints about the first calls that change the job. Returns the PATH to run with."""
    (folder / "answers").write_text("".join(f"{answer}\n" for answer in answers))
    programs = {
        "scontrol": f'[ "$1" = show ] && exec echo "{JOB.format(nodes)}"\necho "$*" >> calls\n'
        'answer=$(sed -n "$(wc -l < calls)p" answers); echo "$answer" >&2; [ -z "$answer" ]',
        "sinfo": "seq -f n%g 6",
        "squeue": 'case "$*" in *%N*) echo "7 localhost";; *%L*) echo "7 9:00";; esac',
        "srun": 'while [ "${1#-}" != "$1" ]; do shift; done\n'
        'SLURM_LAUNCH_NODE_IPADDR=127.0.0.1 SLURMD_NODENAME=localhost exec "$@"',
    }
    for name, body in programs.items():
        (folder / name).write_text(f'#!/bin/sh\ncd "{folder}"\n{body}\n')
        (folder / name).chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


@pytest.fixture
def calls(tmp_path, monkeypatch):
    monkeypatch.setattr(requeue, "_FIRST_WAIT", 0.001)

    def run(answers, bad=(), nodes=2, is_ending=False):
        monkeypatch.setenv("PATH", plant_slurm(tmp_path, answers, nodes))
        requeue.requeue("7", bad, lambda: is_ending)
        return (tmp_path / "calls").read_text().splitlines()

    return run


def test_a_busy_controller_is_asked_again_for_the_requeue_and_the_exclusion(calls):
    answers = [BUSY, "Unable to contact slurm controller (connect failure)", "", BUSY]
    assert calls(answers, ["n2"]) == ["requeue 7"] * 3 + ["update JobId=7 ExcNodeList=n2,n5,n6"] * 2


def test_no_node_is_excluded_if_too_few_would_be_left(calls):
    assert calls([], ["n2"], nodes=4) == ["requeue 7"]


@pytest.mark.parametrize(("answer", "is_ending"), [("Requested operation is presently disabled", False), (BUSY, True)])
def test_a_refusal_or_the_jobs_end_stops_the_asking(calls, answer, is_ending):
    with pytest.raises(FaultError, match=f"submit it: {answer}"):
        calls([answer], is_ending=is_ending)


def test_the_last_alert_and_status_tell_of_a_requeue_that_failed(tmp_path):
    with stand_in_job(tmp_path, steps=10**6) as job:
        slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "localhost", "ENVIRONMENT": "BATCH"}
        slurm["PATH"] = plant_slurm(tmp_path, ["Access/permission denied"])
        job.start("--in-allocation", f"log.alert_command=cat >> {tmp_path}/alerts", env=slurm).wait_for_step(1)
        job.process.send_signal(signal.SIGUSR1)
        job.result().expect(70)
    assert "did not confirm the requeue" in (tmp_path / "alerts").read_text().splitlines()[-1]
    assert read_status(job.run, now=0)["state"] == "error"
