import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

from longstride.data import api as data_api
from longstride.tools import api as tools_api
from longstride.trainer import api as trainer_api

ROOT = Path(__file__).parent.parent
GUIDE = (ROOT / "docs/guides/python.md").read_text()
REFERENCE = (ROOT / "docs/reference/python-api.md").read_text()


def example_under(heading):
    return re.search(rf"## {heading}\n.*?```python\n(.*?)```", GUIDE, re.DOTALL)[1]


@pytest.mark.slow
@pytest.mark.usefixtures("one_device")
def test_the_notebook_trains_evaluates_exports_and_loads_the_better_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example_under("In a notebook"), found := {})
    curve, best = found["curve"], found["best"]
    assert best == str(tmp_path / "runs/lr-0.01") and len(curve) == 20 and curve[-1] == found["losses"][best]
    assert found["result"]["sets"]["code"]["loss"] < curve[0]
    assert found["exported"]["dtype"] == "bfloat16" and Path("best-model/model.safetensors").exists()
    exec(example_under("Load a model"), found)
    assert found["logits"].shape == (1, 7, 320)


def test_the_example_runs_and_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = example_under("Your own loop")
    unbroken, resumed = {}, {}
    exec(example, unbroken)
    shutil.rmtree("runs/bigram/checkpoints/60")
    exec(example, resumed)
    assert resumed["restored"].step == 40 and np.any(unbroken["state"]["table"])
    np.testing.assert_array_equal(resumed["state"]["table"], unbroken["state"]["table"])


def test_every_public_name_is_documented():
    names = data_api.__all__ + trainer_api.__all__ + tools_api.__all__
    assert [name for name in names if not re.search(rf"\n### {name}\n\n```py\n[^`]+```\n\n[^#]", REFERENCE)] == []


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent for top in ("configs", "data", "tools", "trainer") for path in (ROOT / top).rglob("*.py")}
    assert sorted(listed) == sorted(".".join(("longstride", *folder.relative_to(ROOT).parts)) for folder in folders)
