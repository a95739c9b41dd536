"""A tier that the product has never heard of takes part in resuming, going back, retention and listing."""

import shutil

import pytest

from longstride.data.base.storage import Folder
from longstride.trainer.checkpoint import tiers
from longstride.trainer.checkpoint.format.files import copy_step
from longstride.trainer.checkpoint.tiers import base
from longstride.trainer.distributed.peers import Peers
from support.runs import events, steps
from support.states import flip_array_data, opened, resume, state_at


class Mirror:
    """All that `Tier` asks for, and nothing else."""

    name, title, keep, keep_every, patience, is_slow = "mirror", "mirror", 3, 0, 0.0, False

    def __init__(self, folder):
        self.root = Folder(str(folder))

    def steps(self, lineage, among=tiers.ANY_STEP):
        return (step for step in base.list_steps(self.root, self.name, among) if step.belongs_to(lineage))

    def read_lineage(self, run_id):
        return base.read_lineage(self.root)

    def write_lineage(self, lineage):
        base.write_lineage(self.root, lineage)

    def find_run(self, run_dir):
        return base.read_lineage(self.root)

    def set_damaged_aside(self, folder):
        folder.remove_all()
        return "It was deleted."

    def retire(self, folder):
        folder.remove_all()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Steps 1 to 5 were saved. The mirror has 2 to 4, the archive 5 and the run folder 5."""
    mirror, built_in = Mirror(tmp_path / "mirror"), tiers.open_tiers
    monkeypatch.setattr(tiers, "open_tiers", lambda *where: [(found := built_in(*where))[0], mirror, *found[1:]])
    with opened(tmp_path / "run", keep=1, archive=archive_of(tmp_path / "run")) as checkpointer:
        for step in range(1, 6):
            checkpointer.save(step, state_at(step), {"note": {"step": step}})
            checkpointer.wait()
            if step < 5:
                copy_step(checkpointer.newest, mirror.root / step, Peers())
    return tmp_path / "run"


def archive_of(run):
    return {"path": str(run.with_name("archive")), "every": "never"}


def test_it_is_listed_and_pruned_by_its_own_rule(run):
    assert [steps(run, tier) for tier in ("working", "mirror", "archive")] == [[5], [2, 3, 4], [5]]


def test_the_newest_good_step_of_any_tier_is_restored(run):
    for damaged in (run / "checkpoints/5", next(run.parent.glob("archive/*/*/5")), run.parent / "mirror/4"):
        flip_array_data(damaged)
    assert resume(run, archive=archive_of(run)) == 3
    assert [event["tier"] for event in events(run, "damaged")] == ["working", "archive", "mirror"]
    assert events(run, "restored")[-1]["tier"] == "mirror"


def test_it_hears_of_a_rewind_and_outlives_the_other_tiers(run):
    with opened(run, archive=archive_of(run)) as checkpointer:
        checkpointer.go_back(range(3, 4), state_at(0), lambda *_: None, "test")
    shutil.rmtree(run)
    shutil.rmtree(run.with_name("archive"))
    assert resume(run) == 3 and run.with_name("mirror").joinpath("4").exists()
