"""The generated script under a real Slurm, with stand-ins for `train`."""

import json
import shlex
import sys

import pytest

from longstride.trainer.distributed.gpus import own_gpus, visible_gpus
from longstride.trainer.distributed.rendezvous import LocalRank
from support.commands import COMMAND
from support.launching import stand_in_job, wait_for
from support.sandbox import slurm_cluster

AWKWARD = 'it\'s $(touch planted) `touch planted`; "a" * %j #'


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as box:
        yield box


@pytest.mark.slow
def test_three_nodes_through_a_spare_the_warning_signal_a_requeue_and_a_cancellation(slurm, tmp_path):
    with stand_in_job(tmp_path / "job", steps=10**6) as job:
        job.run = tmp_path / AWKWARD
        job.plant("kill", rank=None, host="node2", phase="step", times=9)
        options = ["--nodes=3", "--spare-nodes=1", "--time=1h", "--rewind=3", f"--sbatch=--comment={AWKWARD}"]
        job_id = slurm.submit(job, *options, f"run.dir={job.run}")
        job.wait_for_step(8)
        assert [job.seen(rank)["env"]["SLURMD_NODENAME"] for rank in range(3)] == ["node1", "node4", "node3"]
        assert f"Comment={AWKWARD}" in slurm.run("scontrol", "show", "job", job_id).stdout

        for fault in job.faults.glob("*.planted"):
            fault.unlink()
        slurm.run("scancel", "--batch", "--signal=USR1", job_id)
        slurm.hurry(job_id)
        (stop,) = job.events("stop")
        job.wait_for_step(stop["step"] + 1)
        assert job.events("start")[-1]["step"] == stop["step"] and len(job.events("rewound")) == 1

        slurm.run("scancel", job_id)
        slurm.wait_for_state(job_id, "CANCELLED")

    assert [event["outcome"] for event in job.events("stop")] == ["preempted", "preempted"]
    assert slurm.slurm_says(job_id, "Restarts") == "1"
    assert (job.run / "logs" / f"slurm-{job_id}.log").read_text().count("Stopped with its progress saved") == 2
    assert not list(slurm.folder.glob("planted"))


@pytest.mark.chaos
def test_slurm_itself_sends_the_warning_before_the_time_limit(slurm, tmp_path):
    with stand_in_job(tmp_path, steps=10**6) as job:
        job_id = slurm.submit(job, "--time=1min")
        wait_for(lambda: job.events("stop"), "the warning")
        slurm.wait_for_state(job_id, "PENDING", "TIMEOUT")
        assert slurm.slurm_says(job_id, "Restarts") == "1"
        slurm.run("scancel", job_id)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (["--ntasks-per-node=1", "--gpus-per-node=2"], [None] * 2),
        (["--ntasks-per-node=2", "--gpus-per-node=2"], [[0], [1], [0], [1]]),
        (["--ntasks-per-node=2", "--gpus-per-task=1"], [None] * 4),
    ],
    ids=["a task per node", "a task per GPU", "gpus-per-task"],
)
def test_sruns_tasks_find_their_ranks_and_gpus(slurm, layout, expected):
    task = """if True:
        import json, os
        from longstride.trainer.distributed import gpus, rank_info, rendezvous
        env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
        me, machine = rank_info.find_rank_info(env), env["SLURMD_NODENAME"] + env["CUDA_VISIBLE_DEVICES"]
        seat = rendezvous.rendezvous(me, rendezvous.Member(me.rank, "", machine, {}, {}), 300)
        print(json.dumps([me.rank, me.size, gpus.own_gpus(env, gpus.visible_gpus(env), seat, None)]))
    """
    output = slurm.run("srun", "--nodes=2", *layout, sys.executable, "-c", task).stdout

    assert sorted(map(json.loads, output.splitlines())) == [[r, len(expected), own] for r, own in enumerate(expected)]


def test_a_shell_in_an_allocation_is_not_taken_for_a_task(slurm):
    task = "import os; from longstride.trainer.distributed.rank_info import *; e = os.environ\n"
    task += "print(find_rank_info(e).size, unused_slurm_tasks(e))"
    assert slurm.run("salloc", "--ntasks=4", sys.executable, "-c", task).stdout.split() == ["1", "4"]


def test_slurms_refusal_is_shown(slurm, tmp_path):
    with stand_in_job(tmp_path) as job:
        done = slurm.run(*COMMAND, "launch", job.config, "--slurm", "--partition=nowhere", check=False)
    assert done.returncode == 2 and "nowhere" in done.stderr


def steps_so_far(job):
    """Slurm numbers a job's steps from 0."""
    return int(job.seen(0)["env"]["SLURM_STEP_ID"]) + 1


@pytest.mark.slow
def test_an_attempt_takes_one_step_and_a_step_that_is_cancelled_blames_no_host(slurm, tmp_path):
    with stand_in_job(tmp_path, steps=10**6) as job:
        job_id = slurm.submit(job, "--nodes=4")
        job.wait_for_step(1)
        before = steps_so_far(job)
        slurm.run("scancel", "--signal=KILL", f"{job_id}.{before - 1}")
        wait_for(lambda: len(job.events("start")) > 1, "the restart")
        assert before <= 2 and steps_so_far(job) <= 3  # One more is the guard's.
        assert len({job.seen(rank)["env"]["SLURM_STEP_ID"] for rank in range(4)}) == 1
        slurm.run("scancel", job_id)
    assert [event["hosts"] for event in job.events("attempt_failed")] == [[]]


@pytest.mark.slow
def test_a_node_whose_agent_cannot_start_gives_way_at_once(slurm, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\n[ "$SLURMD_NODENAME" = node2 ] && exit 9\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    with stand_in_job(tmp_path, steps=1) as job:
        job_id = slurm.submit(job, "--nodes=3", "--spare-nodes=1", f"--python={python}")
        slurm.wait_for_state(job_id, "COMPLETED", "FAILED")
    assert [event["hosts"] for event in job.events("attempt_failed")] == [["node2"]] * 2
    assert "exit code 9" in job.events("attempt_failed")[0]["cause"] and job.events("stop")


@pytest.mark.slow
def test_the_ranks_run_in_a_container_without_slurms_commands_and_the_supervisor_outside(slurm, tmp_path):
    """As under Apptainer. Its `python3` is another than the host's."""
    (image := tmp_path / "an image").mkdir()
    (image / "python3").write_text(f'#!/bin/sh\nIN_IMAGE=1 exec {sys.executable} "$@"\n')
    (image / "python3").chmod(0o755)
    enter = 'for tool in srun scontrol squeue; do mount --bind /dev/null "$(command -v $tool)"; done; PATH=$0 exec "$@"'
    container = shlex.join(["unshare", "--mount", "sh", "-c", enter, str(image)])
    with stand_in_job(tmp_path, steps=10) as job:
        job.plant("kill", rank=1, phase="step", step=7)
        job_id = slurm.submit(job, "--nodes=2", f"--container={container}", "--srun=--cpus-per-task=2")
        slurm.wait_for_state(job_id, "COMPLETED", "FAILED")
    assert [event["step"] for event in job.events("start", "stop")] == [0, 5, 10]
    assert [job.seen(rank)["env"]["IN_IMAGE"] for rank in range(2)] == ["1", "1"]
    assert job.seen(0)["env"]["SLURM_CPUS_PER_TASK"] == "2"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "inherited"),
    [
        ("--sbatch=--gpus-per-task=2", {}),
        ("--gpus-per-node=2", {"SLURM_TRES_PER_TASK": "gres:gpu:1", "SLURM_GPUS": "1"}),
    ],
)
def test_the_ranks_of_a_host_get_a_gpu_each_however_slurm_was_asked(slurm, tmp_path, option, inherited):
    with stand_in_job(tmp_path, steps=1) as job:
        job.variables |= inherited
        slurm.wait_for_state(slurm.submit(job, "--nodes=2", "--processes-per-host=2", option), "COMPLETED", "FAILED")
    for rank in range(4):
        env = job.seen(rank)["env"] | {"JAX_PLATFORMS": ""}
        assert own_gpus(env, visible_gpus(env), LocalRank(rank % 2, 2), 1) == [rank % 2]


@pytest.mark.chaos
def test_a_node_that_dies_before_slurm_knows_it_gives_way_to_the_spare(slurm, tmp_path):
    with stand_in_job(tmp_path, steps=10**6) as job:
        job_id = slurm.submit(job, "--nodes=3", "--spare-nodes=1")
        job.wait_for_step(1)
        with slurm.without_power("node2"):
            wait_for(lambda: len(job.events("start")) > 1, "the restart")
            slurm.run("scancel", job_id)
    assert [event["hosts"] for event in job.events("attempt_failed")] == [["node2"]] * 2
    assert [rank["host"] for rank in job.ranks()] == ["node1", "node4", "node3"]


@pytest.mark.chaos
def test_losing_the_supervisors_node_costs_one_restart(slurm, tmp_path):
    with stand_in_job(tmp_path, steps=10**6) as job:
        job_id = slurm.submit(job, "--nodes=3", "launch.heartbeat_timeout=5s")
        job.wait_for_step(6)
        with slurm.without_power(first := slurm.slurm_says(job_id, "BatchHost")):
            slurm.run("scontrol", "update", f"NodeName={first}", "State=DOWN", "Reason=test")
            slurm.hurry(job_id)
            wait_for(lambda: len(job.events("start")) > 1, "the restart")
            assert slurm.slurm_says(job_id, "Restarts") == "1"
            slurm.run("scancel", job_id)
    assert job.events("start")[1]["step"] >= 5 and first not in [rank["host"] for rank in job.ranks()]


@pytest.mark.chaos
def test_a_save_that_overruns_the_warning_is_requeued_all_the_same(slurm, tmp_path):
    with stand_in_job(tmp_path, steps=10**6) as job:
        job.plant("hang", phase="data", step=2)
        job_id = slurm.submit(job, "--time=1min", "launch.warning=50s")
        job.wait_for_step(2)
        slurm.wait_for_state(job_id, "PENDING", "TIMEOUT", "FAILED")
        assert slurm.slurm_says(job_id, "Restarts") == "1" and not job.events("stop")
        slurm.run("scancel", job_id)


@pytest.mark.chaos
def test_a_requeued_job_has_its_secrets_and_leaves_out_the_node_that_was_replaced(slurm, tmp_path):
    with stand_in_job(tmp_path, steps=10**6) as job:
        job.plant("kill", rank=None, host="node2", phase="step", times=99)
        secrets = ["--env=PLANTED=tulip-7f3a9c1e", "log.alert_command=true tulip-7f3a9c1e"]
        job_id = slurm.submit(job, "--nodes=2", "--spare-nodes=1", *secrets)
        job.wait_for_step(3)
        slurm.run("scancel", "--batch", "--signal=USR1", job_id)
        slurm.wait_for_state(job_id, "PENDING")
        wait_for(lambda: slurm.slurm_says(job_id, "ExcNodeList") == "node2", "the exclusion", patience=60)
        slurm.hurry(job_id)
        job.wait_for_step(job.events("stop")[0]["step"] + 1)
        assert slurm.slurm_says(job_id, "NodeList") == "node[1,3-4]"
        assert job.seen(0)["env"]["PLANTED"] == "tulip-7f3a9c1e"
        assert "tulip" not in slurm.run("ps", "-e", "-ww", "-o", "args").stdout
        slurm.run("scancel", job_id)
    assert {event["exit"] for event in job.events("launch_ended")} == {75}
    assert not [path for path in (job.run / "logs").glob("slurm-*") if "tulip" in path.read_text()]


@pytest.mark.slow
def test_a_node_that_slurm_takes_down_gives_way_to_the_spare(slurm, tmp_path):
    """It comes last: for minutes afterwards, Slurm may keep a job that needs this node waiting."""
    with stand_in_job(tmp_path, steps=10**6) as job:
        job_id = slurm.submit(job, "--nodes=3", "--spare-nodes=1", "launch.heartbeat_timeout=10s")
        job.wait_for_step(1)
        slurm.run("scontrol", "update", "NodeName=node3", "State=DOWN", "Reason=test")
        try:
            wait_for(lambda: len(job.events("start")) > 1, "the restart")
        finally:
            slurm.run("scontrol", "update", "NodeName=node3", "State=RESUME")
            slurm.run("scancel", job_id)
    assert [rank["host"] for rank in job.ranks()] == ["node1", "node2", "node4"]
