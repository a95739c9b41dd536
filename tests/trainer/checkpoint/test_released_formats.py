"""Each `format-N` folder is a run that was stopped at step 4 of 8, with its corpus, its config and the metrics of the
unbroken run. They are never written again: every later release must resume them as they are."""

import shutil
from pathlib import Path

import pytest

from longstride.trainer.checkpoint.format.records import FORMAT
from support.commands import call
from support.runs import metrics, records


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_resumes_with_the_same_data_and_losses(tmp_path, monkeypatch, version):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(f"format-{version}"), tmp_path / "stored"))
    call("checkpoint", "verify", "run@4").expect(0)
    assert "Resuming from step 4" in call("train", "stored.yaml").expect(0).err
    for resumed, unbroken in zip(metrics("run"), records("unbroken.jsonl"), strict=True):
        assert (resumed["batch_hash"], resumed["tokens"]) == (unbroken["batch_hash"], unbroken["tokens"])
        assert (resumed["loss"], resumed["lr"]) == pytest.approx((unbroken["loss"], unbroken["lr"]), rel=1e-5)
