"""What `data prepare` hands to Slurm. A shell script stands in for its commands, and runs nothing."""

import os

from support.texts import prepare, prose, write_jsonl


def test_no_secret_goes_into_the_script_and_the_pickled_job_is_private(tmp_path, monkeypatch):
    for name, body in {"sbatch": "echo Submitted batch job 1", "squeue": "true"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    write_jsonl(path := tmp_path / "in.jsonl", [prose(0)])
    out, leak = tmp_path / "out", "executor.sbatch.export=ALL,HF_TOKEN=tulip-7f3a9c1e"

    said = prepare(out, path, "executor.kind=slurm", leak).expect(2).err
    assert "executor.sbatch.export holds a secret" in said and "tulip" not in said
    assert not [file for file in out.rglob("*") if file.is_file() and b"tulip" in file.read_bytes()]

    assert "did not finish" in prepare(out, path, "executor.kind=slurm").expect(70).err
    (pickled,) = out.rglob("executor.*")
    assert pickled.parent.stat().st_mode & 0o077 == 0
