import errno
import shutil
from collections import Counter

import numpy as np
import pytest

from longstride.data.base.errors import CheckFailedError, FaultError, InputError
from longstride.data.base.storage import Folder
from longstride.trainer.checkpoint.format import arrays, records
from longstride.trainer.checkpoint.format.verify import verify
from longstride.trainer.checkpoint.locate import locate
from support.commands import call
from support.runs import events, steps
from support.states import DAMAGE, damage, files_of, flip_array_data, mesh_of, opened, resume, save_steps, state_at


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("longstride.trainer.checkpoint.search._PAUSES", (0.0, 0.0))
    save_steps(tmp_path / "run", [1, 2], mesh_of(2, 2))
    return tmp_path / "run"


def is_reported(folder):
    try:
        return bool(verify(locate(folder)))
    except records.DamageError:
        return True


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.chaos)])
def test_300_corruptions_give_no_silently_wrong_restore(run, tmp_path, stride):
    """`resume` asserts that whatever is restored is, bit for bit, what was saved at that step."""
    names = [path.relative_to(run) for path in files_of(run / "checkpoints/2")]
    outcomes = Counter()
    for seed in range(0, 300, stride):
        random, copy = np.random.default_rng(seed), tmp_path / "copy"
        shutil.copytree(run, copy)
        name, kind = names[seed // len(DAMAGE) % len(names)], DAMAGE[seed % len(DAMAGE)]
        before = (copy / name).read_bytes()
        others = [path for path in files_of(copy / "checkpoints/2") if path.read_bytes() != before]
        damage(copy / name, kind, others[random.integers(len(others))], random)
        assert is_reported(copy / "checkpoints/2"), (seed, name, kind)
        outcomes[resume(copy)] += 1
        shutil.rmtree(copy)
    assert len(names) * len(DAMAGE) <= 300, "every file must meet every kind of damage"
    assert set(outcomes) == {1, 2}, "some files are not needed to restore, and damage to the rest falls back"


def test_a_damaged_step_is_set_aside_with_the_name_of_the_array(run):
    flip_array_data(run / "checkpoints/2")
    assert "array params/" in call("checkpoint", "verify", run).expect(1).out
    assert resume(run) == 1
    [event] = events(run, "damaged")
    assert event["step"] == 2 and "array params/" in event["cause"]
    assert [path.name.rpartition("-")[0] for path in (run / "set-aside").iterdir()] == ["damaged-2"]
    save_steps(run, [2])
    assert resume(run) == 2


def test_another_steps_arrays_are_noticed(run):
    shutil.rmtree(run / "checkpoints/2/arrays")
    shutil.copytree(run / "checkpoints/1/arrays", run / "checkpoints/2/arrays")
    assert resume(run) == 1


def test_a_renamed_step_is_not_believed(run):
    shutil.copytree(run / "checkpoints/1", run / "checkpoints/3")
    assert resume(run) == 2


def failing(monkeypatch, owner, name, times):
    original, left = getattr(owner, name), [times]

    def flaky(*arguments):
        if left[0] and "lineage" not in str(arguments):
            left[0] -= 1
            raise OSError(errno.EIO, "Input/output error")
        return original(*arguments)

    monkeypatch.setattr(owner, name, flaky)


@pytest.mark.parametrize(("owner", "name", "times"), [(arrays, "read", 4), (Folder, "read", 2)])
def test_a_passing_read_error_is_not_damage(run, monkeypatch, owner, name, times):
    failing(monkeypatch, owner, name, times)
    assert resume(run) == 2 and not events(run, "damaged")


def test_intact_files_are_kept_however_often_the_restore_fails(run, monkeypatch):
    failing(monkeypatch, arrays, "read", 1000)
    with pytest.raises(FaultError, match="No file is found to be damaged"):
        resume(run)
    assert steps(run) == [1, 2]


def test_a_written_step_is_sealed_at_the_next_start(run):
    for name in ("seal.json", "files.json"):
        (run / "checkpoints/2" / name).unlink()
    assert steps(run) == [1]
    assert resume(run) == 2 and steps(run) == [1, 2]
    assert verify(locate(run)) == []


def test_a_written_step_that_is_wrong_is_not_sealed(run):
    (run / "checkpoints/2/seal.json").unlink()
    flip_array_data(run / "checkpoints/2")
    assert resume(run) == 1 and steps(run) == [1]


@pytest.mark.parametrize("loss", ["damaged", "deleted", "damaged with the lineage lost"])
def test_with_no_good_step_left_the_job_stops_at_every_start(run, loss):
    for step in ("1", "2"):
        (shutil.rmtree if loss == "deleted" else flip_array_data)(run / "checkpoints" / step)
    if "lineage" in loss:
        (run / "lineage.json").unlink()
    for _ in range(3):
        with pytest.raises(CheckFailedError, match="no good one is left"):
            resume(run)


def test_a_damaged_lineage_is_rebuilt_from_the_steps(run):
    run_id = locate(run).lineage.run_id
    (run / "lineage.json").write_text("{}")
    save_steps(run, [3])
    assert locate(run).lineage.run_id == run_id


def test_a_newer_format_is_refused_and_not_set_aside(run):
    folder = Folder(str(run / "checkpoints/2"))
    folder.write("seal.json", records.encode(records.read(folder, "seal.json") | {"format": records.FORMAT + 1}))
    with pytest.raises(InputError, match=f"has format {records.FORMAT + 1}"):
        resume(run)
    assert not (run / "set-aside").exists()


def test_going_back_to_a_step_that_is_not_there_changes_nothing(run):
    with opened(run) as checkpointer, pytest.raises(InputError, match="no good checkpoint of step 7"):
        checkpointer.go_back(range(7, 8), state_at(0), lambda *_: None, "test")
    assert steps(run) == [1, 2] and locate(run).generation == 0


@pytest.mark.parametrize("sealed", [True, False])
def test_a_store_that_keeps_failing_costs_no_step(run, monkeypatch, sealed):
    monkeypatch.setattr("longstride.trainer.checkpoint.format.files.READ_PATIENCE", 0)
    failing(monkeypatch, arrays, "read", 1000)
    if sealed:
        failing(monkeypatch, Folder, "read_blocks", 1000)
    else:
        (run / "checkpoints/2/seal.json").unlink()
    with pytest.raises(FaultError, match="The step is kept"):
        resume(run)
    assert not (run / "set-aside").exists()
