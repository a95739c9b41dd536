import shutil
import threading

import pytest

from longstride.data.base.errors import CheckFailedError, FaultError, InputError
from longstride.data.base.storage import Folder
from longstride.trainer.checkpoint import archiver
from longstride.trainer.checkpoint.locate import locate
from support.commands import call
from support.runs import events, steps, wait_until
from support.states import files_of, flip_array_data, opened, resume, save_steps, state_at


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def local(tmp_path):
    return {"path": str(tmp_path / "archive"), "every": "1 step"}


@pytest.fixture(params=["folder", "s3"])
def archive(request, local):
    if request.param == "folder":
        return local
    s3 = request.getfixturevalue("s3")
    return local | {"path": f"{s3.new_bucket()}/runs", "options": {"endpoint_url": s3.endpoint}}


def archived(archive, step):
    return locate(f"{archive['path']}@{step}").folder.path


@pytest.fixture
def outage(monkeypatch, local):
    """While it is set, the archive neither lists nor takes files."""
    down = threading.Event()

    def guard(original):
        def guarded(folder, *arguments):
            if down.is_set() and folder.location.startswith(local["path"]):
                raise ConnectionRefusedError("the archive is down")
            return original(folder, *arguments)

        return guarded

    for name in ("write", "write_blocks", "names", "size", "read"):
        monkeypatch.setattr(Folder, name, guard(getattr(Folder, name)))
    monkeypatch.setattr(archiver, "_LONGEST_PAUSE", 0.02)
    return down


def test_it_has_its_own_cadence_gets_the_last_step_and_outlives_the_run_folder(run, archive):
    archive |= {"every": "4 steps"}
    save_steps(run, [2, 4, 6, 9, 10], keep=1, archive=archive)
    assert (steps(run), steps(run, "archive")) == ([10], [4, 9, 10])
    call("checkpoint", "verify", f"{run}@4").expect(0)
    assert not call("compare", f"{run}@9", run, "--json").expect(1).json["identical"]
    shutil.rmtree(run)
    assert resume(run, archive=archive) == 10
    assert [event["tier"] for event in events(run, "restored")] == ["archive"]


def test_abandoned_steps_never_come_back_from_either_tier(run, archive):
    save_steps(run, [10, 20, 30], archive=archive)
    with opened(run, archive=archive) as checkpointer:
        checkpointer.go_back(range(10, 11), state_at(0), lambda *_: None, "test")
    assert resume(run, archive=archive) == 10
    shutil.rmtree(run)
    assert resume(run, archive=archive) == 10
    save_steps(run, [20], archive=archive)
    shutil.rmtree(run)
    assert resume(run, archive=archive) == 20 and locate(run).generation == 1


def test_it_keeps_a_number_of_steps_if_asked(run, archive):
    save_steps(run, [1, 2, 3], archive=archive | {"keep": 2})
    assert steps(run, "archive") == [2, 3]


def test_a_newer_archived_step_wins_over_an_older_local_one(run, local):
    save_steps(run, [1, 2], archive=local)
    flip_array_data(run / "checkpoints/2")
    assert resume(run, archive=local) == 2


def test_damage_in_both_tiers_falls_back_and_is_replaced(run, local):
    save_steps(run, [1, 2], archive=local)
    flip_array_data(run / "checkpoints/2")
    flip_array_data(archived(local, 2))
    assert resume(run, archive=local) == 1
    assert [(event["step"], event["tier"]) for event in events(run, "damaged")] == [(2, "working"), (2, "archive")]
    save_steps(run, [2], archive=local)
    call("checkpoint", "verify", archived(local, 2)).expect(0)


def test_a_half_copied_step_is_refused_and_then_finished_without_copying_twice(run, local):
    save_steps(run, [1, 2], archive=local)
    half = archived(local, 2)
    (half / "seal.json").unlink()
    spoiled, *whole = files_of(half / "arrays")
    spoiled.write_bytes(bytes(spoiled.stat().st_size))
    times = [path.stat().st_mtime_ns for path in whole]
    assert "half copied" in call("checkpoint", "verify", half).expect(1).out
    shutil.move(run, run.with_name("kept"))
    assert resume(run, archive=local) == 1
    shutil.rmtree(run)
    shutil.move(run.with_name("kept"), run)
    save_steps(run, [], archive=local)
    call("checkpoint", "verify", half).expect(0)
    assert [path.stat().st_mtime_ns for path in whole] == times


def test_a_copy_that_arrives_changed_is_made_again(run, local, monkeypatch):
    write_blocks, spoiled = Folder.write_blocks, []

    def once_wrong(folder, name, blocks):
        if name.endswith("_METADATA") and not spoiled:
            spoiled.append(name)
            blocks = [b"".join(blocks)[::-1]]
        write_blocks(folder, name, blocks)

    monkeypatch.setattr(Folder, "write_blocks", once_wrong)
    monkeypatch.setattr(archiver, "_LONGEST_PAUSE", 0.02)
    save_steps(run, [1], archive=local)
    assert "does not match its checksum" in events(run, "archive_failed")[0]["cause"]
    call("checkpoint", "verify", archived(local, 1)).expect(0)


def test_an_outage_stops_nothing_and_waiting_steps_are_not_pruned(run, local, outage):
    with opened(run, keep=1, archive=local) as checkpointer:
        outage.set()
        for step in range(1, 7):
            checkpointer.save(step, state_at(step))
        checkpointer.wait()
        wait_until(lambda: len(events(run, "archive_skipped")) == 3, "the oldest steps to give way")
        assert {4, 5, 6} <= set(steps(run)) and events(run, "archive_failed")
        outage.clear()
    assert (steps(run), steps(run, "archive")) == ([6], [4, 5, 6])


def test_a_job_does_not_end_well_without_its_last_copy(run, local, outage):
    local |= {"patience": "50ms"}
    save_steps(run, [1], archive=local)
    outage.set()
    with pytest.raises(FaultError, match="Step 2 is safe in the run folder, but has not reached the archive"):
        save_steps(run, [2], archive=local)
    outage.clear()
    save_steps(run, [], archive=local)
    assert steps(run, "archive") == [1, 2]


def test_a_lost_run_does_not_start_from_zero_while_the_archive_is_down(run, local, outage):
    save_steps(run, [1], archive=local)
    shutil.rmtree(run)
    outage.set()
    with pytest.raises(FaultError, match="out of reach"):
        resume(run, archive=local | {"patience": "50ms"})
    outage.clear()
    assert resume(run, archive=local) == 1


def test_a_lost_run_whose_steps_were_never_archived_stops(run, local):
    checkpointer = opened(run, archive=local | {"every": "never"})
    checkpointer.save(1, state_at(1))
    checkpointer.wait()
    [lineage] = run.parent.glob("archive/*/lineage.json")
    wait_until(lambda: '"ever_sealed": true' in lineage.read_text(), "the archive to hear of the seal")
    checkpointer.close()
    shutil.rmtree(run)
    with pytest.raises(CheckFailedError, match="no good one is left"):
        resume(run, archive=local)


def test_runs_that_share_an_archive_stay_apart(tmp_path, local):
    save_steps(tmp_path / "one", [1, 2], archive=local)
    assert resume(tmp_path / "two", archive=local) is None
    save_steps(tmp_path / "two", [1], archive=local)
    shutil.rmtree(tmp_path / "two")
    assert resume(tmp_path / "two", archive=local) == 1
    assert "several runs" in call("checkpoint", "list", local["path"]).expect(2).err


@pytest.mark.parametrize(
    "path", ["/proc/archive", "{file}/archive", "nothing://bucket/x", "http://127.0.0.1:1/x", "s3"]
)
def test_a_destination_that_cannot_work_fails_at_the_start(run, tmp_path, request, path):
    (tmp_path / "file").touch()
    archive = {"path": path.format(file=tmp_path / "file")}
    if path == "s3":
        archive = {"path": "s3://no-such-bucket/x", "options": {"endpoint_url": request.getfixturevalue("s3").endpoint}}
    with pytest.raises(InputError):
        opened(run, archive=archive)
    assert not (run / "lineage.json").exists()


def test_a_copy_of_a_run_cannot_share_its_archive(run, local, tmp_path):
    save_steps(run, [1], archive=local)
    copy = shutil.copytree(run, tmp_path / "copy")
    with pytest.raises(InputError, match="is a copy of"):
        resume(copy, archive=local)
    shutil.rmtree(run)
    assert resume(copy, archive=local) == 1


def test_a_step_that_was_trained_again_replaces_its_archived_copy(run, local, outage):
    save_steps(run, [1, 2], archive=local)
    flip_array_data(run / "checkpoints/2")
    outage.set()
    with opened(run, archive=local) as checkpointer:
        assert checkpointer.restore_latest(state_at(0)).step == 1
        checkpointer.save(2, state_at(99))
        outage.clear()
    call("compare", run, archived(local, 2)).expect(0)


def test_a_save_that_may_not_prune_protects_both_tiers_to_the_end(run, local):
    with opened(run, keep=1, archive=local | {"keep": 1}) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step, state_at(step), prune=step == 1)
    assert steps(run) == steps(run, "archive") == [1, 2, 3]


def test_an_archive_that_has_served_and_now_refuses_does_not_stop_training(run, local, tmp_path):
    save_steps(run, [1], archive=local)
    shutil.rmtree(local["path"])
    (tmp_path / "archive").touch()
    assert resume(run, archive=local) == 1


@pytest.mark.parametrize(("keep", "left"), [(2, [1, 3, 4]), (None, [1, 2, 3, 4, 5])])
def test_abandoned_steps_are_pruned_too_but_for_milestones_and_pins(run, local, tmp_path, keep, left):
    save_steps(run, range(1, 6), keep=9, keep_every=4, archive=local)
    call("checkpoint", "pin", f"{run}@3").expect(0)
    with opened(run, archive=local | {"keep": keep}) as checkpointer:
        checkpointer.go_back(range(1, 2), state_at(0), lambda *_: None, "test")
        checkpointer.save(2, state_at(2))
    assert sorted(int(seal.parent.name) for seal in (tmp_path / "archive").glob("*/generation-0/*/seal.json")) == left
    assert steps(run, "archive") == [1, 2]
