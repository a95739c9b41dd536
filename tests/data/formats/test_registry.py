"""A shard format is one new file and one entry in a list, and then does all that the others do."""

import shutil
import subprocess
from pathlib import Path

import numpy as np

import longstride.data
from support import shards
from support.commands import COMMAND, Result, child_environment

TOY = """
from longstride.data.formats.shard import Candidate, Format, Layout


def probe(file: Candidate) -> Layout | None:
    return Layout("uint16", (file.size - 4) // 2, offset=4) if file.head.startswith(b"TOY1") else None


FORMAT = Format("toy", ".toy", probe)
"""


def test_a_new_format_takes_one_file_and_one_entry(tmp_path):
    package = tmp_path / "longstride"
    for part in ("configs", "data", "tools", "trainer"):
        shutil.copytree(Path(longstride.data.__file__).parents[1] / part, package / part)
    (package / "data/formats/toy.py").write_text(TOY)
    registry = package / "data/formats/registry.py"
    registry.write_text(registry.read_text().replace("_BUILT_IN = (", "from . import toy\n_BUILT_IN = (toy, "))
    docs = shards.documents(30)
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/a.toy").write_bytes(b"TOY1" + np.array(shards.flat(docs), "<u2").tobytes())

    arguments = ["data", "inspect", "corpus", "--eos-id", str(shards.EOS), "--verify", "--json"]
    done = subprocess.run(
        [*COMMAND, *arguments], cwd=tmp_path, env=child_environment(PYTHONPATH=tmp_path), capture_output=True, text=True
    )
    report = Result(done.returncode, done.stdout, done.stderr).expect(0).json
    assert (report["format"], report["documents"], report["samples"][0]["tokens"]) == ("toy", len(docs), docs[0])
