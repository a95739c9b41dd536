"""The same pipeline on a real Slurm cluster gives the bytes that it gives on this machine."""

import pytest

from support.commands import COMMAND
from support.sandbox import slurm_cluster
from support.texts import files_of, prepare, prose, write_jsonl

SETTINGS = ("--validation", 0.2, "shards.size=5 kB")
ON_SLURM = ("--tokenizer", "bytes", "executor.kind=slurm", "executor.memory=400 MB")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.mark.chaos
def test_slurm_gives_the_same_bytes_and_brings_errors_home(slurm, tmp_path):
    path, out = tmp_path / "in.jsonl", tmp_path / "it's 100%a corpus"

    def on_slurm(*arguments):
        command = [*COMMAND, "data", "prepare", path, "--out", out, *SETTINGS, *ON_SLURM, *arguments]
        return slurm.run(*command, check=False, env={"SLURM_ARRAY_TASK_ID": "7"})

    path.write_text('{"text": "fine"}\n{broken\n')
    refused = on_slurm("executor.sbatch.partition=absent")
    assert refused.returncode == 2 and "invalid partition" in refused.stderr.lower()
    stopped = on_slurm()
    assert stopped.returncode == 2 and f"{path}, line 2" in stopped.stderr

    write_jsonl(path, [prose(n % 20) for n in range(22)])
    done = on_slurm("executor.sbatch={partition: all, comment: two words}")
    assert done.returncode == 0, done.stderr
    prepare(tmp_path / "local", path, *SETTINGS).expect(0)
    assert files_of(out) == files_of(tmp_path / "local") and (out / "train/00001.bin").exists()
