"""Faults that come together, each pair by name. `test_histories.py` tries them at random."""

import errno
import fcntl
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

from longstride.data.base.errors import FaultError, InputError
from longstride.data.base.storage import Folder
from longstride.trainer.checkpoint.format import records
from longstride.trainer.checkpoint.format.lineage import LINEAGE_FILES
from longstride.trainer.checkpoint.locate import list_checkpoints, locate
from longstride.trainer.checkpoint.tiers import read_lineage
from support.commands import call, child_environment
from support.runs import events, steps
from support.states import flip_array_data, opened, resume, save_steps, state_at


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def archive(tmp_path):
    return {"path": str(tmp_path / "archive"), "every": "1 step", "patience": "10ms"}


@pytest.fixture
def toggle_archive(tmp_path):
    """Takes the archive out of reach, or brings it back."""

    def toggle(path=tmp_path / "archive", away=tmp_path / "away"):
        if path.is_symlink():
            path.unlink()
            away.rename(path)
        else:
            path.rename(away)
            path.symlink_to(path.name)

    return toggle


def rewind(run, step, **settings):
    with opened(run, **settings) as checkpointer:
        checkpointer.go_back(range(step, step + 1), state_at(0), lambda *_: None, "test")


def test_a_step_that_the_run_fell_back_from_never_returns(run, archive, toggle_archive):
    save_steps(run, [10, 20, 30], archive=archive)
    flip_array_data(run / "checkpoints/30")
    toggle_archive()
    with pytest.raises(FaultError, match="Step 25 is safe in the run folder"):
        save_steps(run, [25], archive=archive)
    toggle_archive()
    save_steps(run, [], archive=archive)
    assert (steps(run), steps(run, "archive")) == ([10, 20, 25], [10, 20, 25])
    shutil.rmtree(run)
    assert resume(run, archive=archive) == 25


def test_of_two_copies_the_first_to_start_owns_the_archive(run, archive, tmp_path):
    save_steps(run, [10, 20], archive=archive)
    first, second = shutil.copytree(run, tmp_path / "first"), run.rename(tmp_path / "second")
    save_steps(first, [30, 40], archive=archive)
    for start in (lambda: resume(second, archive=archive), lambda: rewind(second, 10, archive=archive)):
        with pytest.raises(InputError, match=f"belongs to another copy of its folder, in {first}"):
            start()
    assert resume(first, archive=archive) == 40
    assert resume(second, archive=archive | {"path": str(tmp_path / "other")}) == 20


def test_a_job_whose_place_in_the_archive_is_taken_writes_nothing_more_there(run, archive, tmp_path, monkeypatch):
    monkeypatch.setattr("longstride.trainer.checkpoint.registry._refuse_a_copy", lambda *_: None)  # Another cluster.
    with pytest.raises(FaultError, match="belongs to another copy"), opened(run, archive=archive) as checkpointer:
        checkpointer.save(1, state_at(1), {"note": {"step": 1}})
        checkpointer.archive_newest()
        save_steps(shutil.copytree(run, tmp_path / "copy"), [2], archive=archive)
        checkpointer.save(3, state_at(3))
    assert steps(archive["path"], "archive") == [1, 2]


def test_a_folder_that_is_put_back_from_a_backup_goes_on_from_the_archive(run, archive, tmp_path):
    save_steps(run, [1], archive=archive)
    shutil.copytree(run, tmp_path / "backup")
    save_steps(run, [2], archive=archive)
    shutil.rmtree(run)
    assert resume((tmp_path / "backup").rename(run), archive=archive) == 2


@pytest.mark.parametrize("torn", [LINEAGE_FILES[:1], LINEAGE_FILES])
def test_a_torn_lineage_and_an_absent_archive_erase_no_rewind(run, archive, toggle_archive, torn):
    save_steps(run, [10, 20, 30], archive=archive)
    rewind(run, 10, archive=archive)
    for name in torn:
        (run / name).write_bytes(b"")
    toggle_archive()
    if torn == LINEAGE_FILES:
        with pytest.raises(FaultError, match="cannot tell where this run stands"):
            resume(run, archive=archive)
    else:
        assert resume(run, archive=archive) == 10
    toggle_archive()
    assert resume(run, archive=archive) == 10
    assert read_lineage(Folder(archive["path"]) / locate(run).lineage.run_id).generation == 1


def test_an_archive_that_never_answers_holds_up_no_start(run, archive, monkeypatch):
    monkeypatch.setattr("longstride.trainer.checkpoint.tiers.archive.SHORTEST_DEADLINE", 1.0)
    save_steps(run, [1])
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        archive |= {"path": "s3://bucket/runs", "options": {"endpoint_url": url}}
        assert resume(run, archive=archive) == 1
        with pytest.raises(FaultError, match=r"out of reach.* did not answer within 1 s"):
            resume(run.with_name("new"), archive=archive)


def test_a_start_reads_a_few_archived_steps_however_many_there_are(run, archive, monkeypatch):
    save_steps(run, [300], archive=archive)
    newest = list_checkpoints(run)[-1].folder
    for step in range(1, 300):
        fields = records.read(newest, "seal.json") | {"step": step}
        (newest.path.with_name(str(step))).mkdir()
        (newest.path.with_name(str(step)) / "seal.json").write_bytes(records.encode(fields))
    calls = []
    for name in ("names", "entry", "read", "write"):
        original = getattr(Folder, name)
        monkeypatch.setattr(Folder, name, lambda at, *more, call=original: calls.append(at) or call(at, *more))
    assert resume(run, archive=archive) == locate(archive["path"]).step == 300 and locate(f"{run}@7").step == 7
    assert 0 < sum(folder.location.startswith(archive["path"]) for folder in calls) < 100


def test_a_clock_that_was_a_day_ahead_delays_no_later_copy(run, archive, monkeypatch):
    archive |= {"every": "1h"}
    with monkeypatch.context() as ahead:
        ahead.setattr(time, "time", lambda now=time.time: now() + 86400)
        save_steps(run, [1], archive=archive)
    save_steps(run, [2, 3, 4], archive=archive)
    assert steps(run, "archive") == [1, 2, 4]


def test_a_pin_holds_the_archives_copy_and_outlives_the_run_folder(run, archive):
    archive |= {"keep": 1}
    save_steps(run, [1], archive=archive)
    call("checkpoint", "pin", run).expect(0)
    shutil.rmtree(run)
    save_steps(run, [2, 3], keep=1, archive=archive)
    assert steps(run, "archive") == [1, 3]
    call("checkpoint", "pin", f"{run}@1", "--remove").expect(0)
    save_steps(run, [4], keep=1, archive=archive)
    assert steps(run, "archive") == [4]


def test_a_file_system_without_locks_is_refused_at_the_start(run, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(InputError, match="has no locks"):
        opened(run)


def test_what_is_set_aside_is_bounded_but_pins_and_milestones_stay(run):
    save_steps(run, range(1, 7), keep=9)
    call("checkpoint", "pin", f"{run}@2").expect(0)
    rewind(run, 1)
    save_steps(run, [2], keep=1, keep_every=4)
    assert sorted(path.name.split("-")[1] for path in (run / "set-aside").iterdir()) == ["2", "4", "6"]
    assert [event["reason"] for event in events(run, "rewound")] == ["test"]


ON_A_SMALL_DISK = """
import os, pathlib, sys
from support.runs import events, steps
from support.states import flip_array_data, opened, state_at
run = pathlib.Path(sys.argv[1]) / "run"

def job(*saves):
    with opened(run, keep=2) as checkpointer:
        checkpointer.restore_latest(state_at(0, rows=1024))
        for step in saves:
            checkpointer.save(step, state_at(step, rows=1024))
    print(steps(run), len(events(run, "save_failed")))

def fill(path):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(bytes(os.statvfs(run).f_bavail * os.statvfs(run).f_frsize))

job(1, 2)
flip_array_data(run / "checkpoints/2")
job(2, 3, 4)
fill(run / "checkpoints/.longstride-writing-5-dead-1/arrays")
(run / "lineage.json").unlink()
(run / ".claim").unlink()
fill(run / "neighbour")
job(5)
"""


def test_with_room_for_keep_and_one_neither_a_damaged_step_nor_a_dead_jobs_scratch_stops_saves(tmp_path):
    mount = 'mount -t tmpfs -o size=2400k none "$0" && exec "$@"'  # A step takes 0.7 MB.
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system here")
    environment = child_environment(PYTHONPATH=os.pathsep.join(sys.path))
    command = [*private, sys.executable, "-c", ON_A_SMALL_DISK, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.stdout.splitlines() == ["[1, 2] 0", "[3, 4] 0", "[4, 5] 0"], done.stderr


def test_a_lost_lineage_is_not_guessed_while_the_archive_is_an_empty_mount_point(run, archive, tmp_path):
    save_steps(run, [1], archive=archive)
    for name in LINEAGE_FILES:
        (run / name).write_bytes(b"")
    (tmp_path / "archive").rename(tmp_path / "away")
    (tmp_path / "archive").mkdir()
    with pytest.raises(FaultError, match="no longer knows this run"):
        resume(run, archive=archive)


def test_a_run_moves_away_from_a_place_that_cannot_be_read(run, archive, tmp_path):
    save_steps(run, [1], archive=archive)
    moved = run.rename(tmp_path / "moved")
    run.symlink_to(run.name)
    assert resume(moved, archive=archive) == 1
