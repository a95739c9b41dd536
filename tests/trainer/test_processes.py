"""Jobs of real processes on loopback, and real SIGKILLs. tests/chaos has the long campaigns."""

import re
import shutil
import signal

import pytest

from longstride.trainer.checkpoint.locate import locate
from support.commands import call
from support.kills import kill_campaign
from support.launching import real_job
from support.runs import Ranks, assert_same_run, events, metrics, steps, tiny_config, trajectory, with_fault


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    """One process with one device."""
    folder = tmp_path_factory.mktemp("control")
    Ranks(1, "train", tiny_config(folder), logs=folder).expect(0)
    return folder / "run"


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    """The folder and the output of two processes that trained to step 15. Rank 1 could not write its first save."""
    folder = tmp_path_factory.mktemp("begun")
    arguments = ("checkpoint={every: 5 steps, keep: 1}", "xla.trace_from=2", "--stop-at", 15)
    job = Ranks(2, "train", tiny_config(folder), *arguments, logs=folder, command=with_fault("limit:1"))
    return folder / "run", job.expect(0).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "mesh"),
    [
        (2, "mesh={data: 2, fsdp: 1}"),
        (4, "mesh={data: 2, fsdp: 1, tensor: 2}"),  # Tensor spans two processes.
    ],
)
def test_a_run_moves_between_numbers_of_processes_with_the_same_batches(tmp_path, control, begun, processes, mesh):
    config, run = tiny_config(tmp_path), shutil.copytree(begun[0], tmp_path / "run")
    archive = f"checkpoint.archive.path={tmp_path / 'archive'}"
    assert begun[1].count("Wrote a profiler trace") == 1  # Only rank 0 has callbacks.
    Ranks(1, "train", config, archive, "--stop-at", 20, "data.prefetch=1", logs=tmp_path).expect(0)
    saved = locate(run)
    early = trajectory(run, ["batch_hash", "loss"])
    shutil.rmtree(run)

    # There are two data replicas, and only the archive is left.
    output = Ranks(processes, "train", config, archive, mesh, logs=tmp_path, command=with_fault("count")).expect(0).err
    read = [int(size) for size in re.findall(r"array bytes read: (\d+)", output)]
    assert len(read) == processes and sum(read) == sum(4 * array.elements for array in saved.arrays.values())
    assert set(re.findall(r"rank (\d) (reads|encodes)", output)) == {("0", "reads"), ("0", "encodes")}
    hashes, losses = zip(*early, *trajectory(run, ["batch_hash", "loss"]), strict=True)
    assert list(hashes) == [line["batch_hash"] for line in metrics(control)]
    assert list(losses) == pytest.approx([line["loss"] for line in metrics(control)], rel=1e-4)
    call("compare", run, control, "--atol", 1e-3).expect(0)
    call("checkpoint", "verify", tmp_path / "archive").expect(0)


def test_the_supervisor_takes_the_real_trainer_through_a_kill_to_the_same_bits(tmp_path, control):
    with real_job(tmp_path) as job:
        job.plant("kill", phase="step", step=25)
        job.launch().expect(0)
    assert [event["hosts"] for event in job.events("attempt_failed")] == [["local-0"]]
    first, second = (event["step"] for event in job.events("start"))
    assert first == 0 < second < 25
    assert_same_run(job.run, control)


@pytest.mark.slow
def test_one_ranks_write_error_is_named_by_all_and_the_next_save_is_made(begun):
    run, _ = begun
    [failed] = events(run, "save_failed")
    assert failed["step"] == 5 and "Rank 1" in failed["cause"] and "File too large" in failed["cause"]
    assert [event["step"] for event in events(run, "sealed")] == [10, 15]


@pytest.mark.parametrize(
    "moments",
    [
        ("verifying:2", "archiving:3"),
        pytest.param(
            ("writing:2", "committing:1", "verifying:1", "archiving:3", "deleting:1"), marks=pytest.mark.chaos
        ),
    ],
    ids=" ".join,
)
def test_a_kill_at_each_moment_of_a_checkpoints_life_leaves_a_verified_step(tmp_path, control, moments):
    config, run = tiny_config(tmp_path), tmp_path / "run"
    settings = ("checkpoint={every: 2 steps, keep: 1}", f"checkpoint.archive={{path: '{tmp_path}/a', every: 8 steps}}")
    for moment in moments:
        job = Ranks(1, "train", config, *settings, logs=tmp_path, command=with_fault(f"kill:{moment}"))
        job.expect(-signal.SIGKILL)
        call("checkpoint", "verify", run).expect(0)
    Ranks(1, "train", config, *settings, logs=tmp_path).expect(0)
    assert_same_run(run, control)
    assert any(event.get("recovered") for event in events(run, "sealed")) and not events(run, "damaged")
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["30"]
    assert steps(run, "archive") == [8, 16, 24, 30]


@pytest.mark.slow
def test_kills_at_random_moments_change_nothing(tmp_path):
    assert kill_campaign(tmp_path, processes=2, kills=1, seed=2).kills == 1
