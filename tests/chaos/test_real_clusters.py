"""The real `train` under a real Slurm, and over real ssh connections."""

import pytest

from support.launching import real_job
from support.runs import assert_same_run
from support.sandbox import slurm_cluster, ssh_hosts

pytestmark = pytest.mark.chaos
THREE = ["mesh.data=3", "train.batch_size=6"]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as box:
        yield box


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with ssh_hosts(tmp_path_factory.mktemp("ssh")) as box:
        yield box


def test_three_slurm_nodes_through_the_warning_a_requeue_and_a_resume_equal_a_plain_srun(slurm, tmp_path):
    settings = [*THREE, "train.length=80 steps", "checkpoint.every=never"]
    with real_job(tmp_path / "job") as job, real_job(tmp_path / "control") as control:
        job_id = slurm.submit(job, "--nodes=3", "--devices-per-process=1", "--time=1h", *settings)
        job.wait_for_step(1)
        slurm.run("scancel", "--batch", "--signal=USR1", job_id)
        slurm.hurry(job_id)
        slurm.wait_for_state(job_id, "COMPLETED", "FAILED")

        srun = [*slurm.prefix, "srun", "--nodes=3", "--ntasks-per-node=1"]
        control.launch(*settings, command="train", prefix=srun, env=slurm.env).expect(0)

    preempted, done = job.events("stop")
    assert (preempted["outcome"], done["outcome"], slurm.slurm_says(job_id, "Restarts")) == ("preempted", "done", "1")
    assert [(start["step"], start["processes"]) for start in job.events("start")] == [(0, 3), (preempted["step"], 3)]
    assert_same_run(job.run, control.run)


@pytest.mark.parametrize("layout", ["--gpus-per-node=2", "--gpus-per-task=1"])
def test_a_slurm_task_for_each_gpu(slurm, tmp_path, layout):
    with real_job(tmp_path) as job:
        srun = [*slurm.prefix, "srun", "--nodes=1", "--ntasks-per-node=2", layout]
        job.launch("--stop-at=1", command="train", prefix=srun, env=slurm.env).expect(0)
    assert [(start["processes"], start["devices"]) for start in job.events("start")] == [(2, 2)]


def test_a_spare_takes_over_over_ssh_and_the_run_is_identical(hosts, tmp_path):
    with real_job(tmp_path / "job") as job, real_job(tmp_path / "control") as control:
        job.plant("kill", rank=0, host="node1", phase="step", step=25, times=5)
        job.launch("--hosts=host1,host2", "--spares=host3", *hosts.ssh_options(job), prefix=hosts.prefix).expect(0)
        control.launch("--processes=2").expect(0)

    assert [rank["host"] for rank in job.ranks()] == ["host3", "host2"] and len(job.attempts()) == 3
    assert_same_run(job.run, control.run)


def test_a_rank_that_sees_another_folder_under_the_same_path_is_named(hosts, tmp_path):
    with real_job(tmp_path) as job:
        job.run.mkdir()
        hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', job.run]
        for rank in [job.start_rank(0, 2, prefix=hosts.prefix), job.start_rank(1, 2, prefix=[*hosts.prefix, *hidden])]:
            assert "is not the folder that rank 0 sees" in job.result(rank).expect(70).err


def test_a_drill_in_a_slurm_allocation_uses_the_spare_node(slurm, tmp_path):
    with real_job(tmp_path) as job:
        options = ["--slurm", "--nodes=2", "--spare-nodes=1", "--json", f"data.cache.dir={tmp_path}/cache"]
        report = job.launch(*options, command="drill", prefix=slurm.prefix, env=slurm.env).expect(0).json

    assert report["passed"] and [recovery["spare"] for recovery in report["recoveries"]] == [None, "node3"]
    assert not (tmp_path / "cache").exists()
