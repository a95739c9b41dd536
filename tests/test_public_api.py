import re
import shutil
import tomllib
from pathlib import Path

import numpy as np

from longstride.data import api as data_api
from longstride.trainer import api as trainer_api

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/api.md").read_text()


def test_the_example_runs_and_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [example] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    unbroken, resumed = {}, {}
    exec(example, unbroken)
    shutil.rmtree("runs/bigram/checkpoints/60")
    exec(example, resumed)
    assert resumed["restored"].step == 40 and np.any(unbroken["state"]["table"])
    np.testing.assert_array_equal(resumed["state"]["table"], unbroken["state"]["table"])


def test_every_public_name_is_documented():
    assert [name for name in data_api.__all__ + trainer_api.__all__ if not re.search(rf"\b{name}\b", PAGE)] == []


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent for top in ("configs", "data", "tools", "trainer") for path in (ROOT / top).rglob("*.py")}
    assert sorted(listed) == sorted(".".join(("longstride", *folder.relative_to(ROOT).parts)) for folder in folders)
