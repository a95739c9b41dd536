"""However a run is stopped or spread over workers, it ends with the same bytes; until then it is no corpus."""

import errno
import fcntl
import os
import pty
import signal
import subprocess
import sys
import time
from importlib import metadata

import psutil
import pytest

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.data.config import SourceConfig
from longstride.data.corpus.catalog import open_source
from longstride.data.prepare import pipeline
from support.commands import COMMAND
from support.texts import edited, files_of, prepare, prepare_records, prose, texts_of, write_jsonl
from support.web_store import web_store

SETTINGS = ("--validation", "0.2", "shards.size=15 kB")


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    for file in range(4):
        texts = [prose(50 * file + n) for n in range(50)]
        write_jsonl(folder / f"{file}.jsonl", [*texts, prose(0), edited(prose(1), file, 1), ""])
    return folder


@pytest.fixture(scope="module")
def unbroken(raw, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    prepare(out, raw, *SETTINGS).expect(0)
    return files_of(out)


def start(raw, out, **options):
    command = [*COMMAND, "data", "prepare", raw, "--out", out, "--tokenizer", "bytes", "--workers", "2", *SETTINGS]
    return subprocess.Popen(command, **{"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE} | options)


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, "the run ended or stalled too early"
        time.sleep(0.002)


def stall(out, process):
    """Make the worker that screens part 3 wait for ever, on a pipe in the place of its file."""
    wait_for((out / "train/UNFINISHED").exists, process)
    pipe = out / ".prepare/scratch/screened/00003.parquet"
    pipe.parent.mkdir(exist_ok=True)
    os.mkfifo(pipe)
    wait_for(lambda: len(list(out.glob(".prepare/scratch/stages/screening/completions/*"))) >= 4, process)
    return pipe


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_unfinished(out):
    with pytest.raises(InputError, match="unfinished"):
        open_source("corpus", SourceConfig(path=str(out / "train")))


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "code"), [("driver", -signal.SIGKILL), ("worker", 70), ("keyboard", 130)])
def test_a_killed_run_leaves_no_process_and_resumes_to_the_same_bytes(victim, code, raw, unbroken, tmp_path):
    with start(raw, tmp_path, start_new_session=True) as process:
        try:
            pipe = stall(tmp_path, process)
            children = psutil.Process(process.pid).children(recursive=True)
            if victim == "driver":
                process.kill()
            elif victim == "worker":
                next(child for child in children if child.ppid() != process.pid).kill()
            else:
                os.killpg(process.pid, signal.SIGINT)
            _, messages = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == code and b"Traceback" not in messages
    deadline = time.monotonic() + 60
    while any(map(is_running, children)):
        assert time.monotonic() < deadline, "a worker outlived its driver"
        time.sleep(0.05)
    assert_unfinished(tmp_path)
    pipe.unlink()
    assert "Resuming" in prepare(tmp_path, raw, *SETTINGS).expect(0).err
    assert files_of(tmp_path) == unbroken


def test_two_workers_give_the_same_bytes_and_show_bars_on_a_terminal(raw, unbroken, tmp_path):
    screen, terminal = pty.openpty()
    shown = b""
    with (
        start(raw, tmp_path, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process,
        open(screen, "rb") as file,
    ):
        os.close(terminal)
        with pytest.raises(OSError):  # The end of a terminal's output.
            while True:
                shown += file.read1()
    assert process.returncode == 0 and files_of(tmp_path) == unbroken
    assert b"Writing" in shown and "━".encode() in shown


@pytest.mark.parametrize("stride", [9, pytest.param(3, marks=pytest.mark.chaos)])
def test_a_full_disk_at_any_stage_loses_nothing(tmp_path, monkeypatch, stride):
    path = write_jsonl(tmp_path / "in.jsonl", [*(prose(n) for n in range(8)), prose(0)])
    arguments = (path, "--validation", 0.5, "shards.size=2 kB", "dedup.near=off")
    flushes = []
    monkeypatch.setattr(durable, "sync", flushes.append)
    prepare(tmp_path / "unbroken", *arguments).expect(0)
    assert len(flushes) > 30
    for fatal in range(0, len(flushes), stride):
        out, left = tmp_path / str(fatal), iter(range(fatal))

        def sync(_, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(durable, "sync", sync)
        assert "No space left" in prepare(out, *arguments).expect(70).err
        if (out / "train/manifest.json").exists():
            assert (out / "validation/manifest.json").exists() and (out / "report.json").exists()
        monkeypatch.setattr(durable, "sync", lambda _: None)
        prepare(out, *arguments).expect(0)
        assert files_of(out) == files_of(tmp_path / "unbroken"), flushes[fatal]


def test_finished_tasks_are_not_done_again_and_other_settings_are_not_mixed_in(raw, unbroken, tmp_path, monkeypatch):
    write_part, written = pipeline.write_part, []

    def stop_once_at_part_2(job, part):
        written.append(part)
        if written == [0, 1, 2]:
            raise KeyboardInterrupt
        write_part(job, part)

    monkeypatch.setattr(pipeline, "write_part", stop_once_at_part_2)
    prepare(tmp_path, raw, *SETTINGS).expect(130)
    assert_unfinished(tmp_path)
    refusal = prepare(tmp_path, raw, *SETTINGS, "dedup.near=remove").expect(2)
    assert "dedup.near: was cluster, is now remove" in refusal.err
    monkeypatch.setattr(pipeline, "read_files", None)
    prepare(tmp_path, raw, *SETTINGS).expect(0)
    assert written[:5] == [0, 1, 2, 2, 3] and files_of(tmp_path) == unbroken


def test_a_finished_corpus_is_replaced_only_on_request_and_only_by_a_good_one(tmp_path):
    path, out = tmp_path / "in.jsonl", tmp_path / "out"
    report = prepare_records(tmp_path, ["a", "b", "c", "c"], "--validation", 0.3, "shards.size=1 B")
    (out / "train/notes.txt").write_text("mine")
    before = [files_of(out / name) for name in ("train", "validation", "dropped")]
    assert prepare(out, path, "--validation", 0.3, "shards.size=1 B").expect(0).json == report

    path.write_text("{broken")
    assert "inputs: was" in prepare(out, path).expect(2).err
    assert "line 1" in prepare(out, path, "--overwrite").expect(2).err
    write_jsonl(path, ["new"])
    assert "--overwrite" in prepare(out, path).expect(2).err
    assert [files_of(out / name) for name in ("train", "validation", "dropped")] == before
    assert open_source("corpus", SourceConfig(path=str(out / "train"))).documents == 2

    prepare(out, path, "--overwrite").expect(0)
    prepare(tmp_path / "fresh", path).expect(0)
    assert texts_of(out / "train") == ["new"]
    assert files_of(out) == files_of(tmp_path / "fresh") | {"train/notes.txt": b"mine"}


def test_a_glob_that_covers_the_output_does_not_read_it(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    for flags in ((), (), ("--overwrite",)):
        assert prepare(tmp_path / "out", tmp_path / "**/*.[tj]*", *flags).expect(0).json["read"] == 1


def test_a_corpus_that_has_lost_a_shard_is_not_called_prepared(tmp_path):
    prepare_records(tmp_path, ["a"])
    (tmp_path / "out/train/00000.bin").unlink()
    assert "00000.bin" in prepare(tmp_path / "out", tmp_path / "in.jsonl").expect(2).err


def test_a_strangers_folder_and_a_busy_one_are_left_alone(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", ["a"])
    write_jsonl(tmp_path / "theirs/train/00000.bin", ["precious"])
    before = files_of(tmp_path / "theirs")
    assert "leaves it alone" in prepare(tmp_path / "theirs", path, "--overwrite").expect(2).err
    assert files_of(tmp_path / "theirs") == before

    prepare(tmp_path / "out", path).expect(0)
    with open(tmp_path / "out/.prepare/lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another `data prepare`" in prepare(tmp_path / "out", path, "--overwrite").expect(2).err


def test_it_needs_no_jax_and_names_its_extra(tmp_path):
    script = "import sys; sys.modules[sys.argv.pop(1)] = None; from longstride.tools.cli import main; main()"
    arguments = [
        "data",
        "prepare",
        write_jsonl(tmp_path / "in.jsonl", ["a"]),
        "--out",
        tmp_path,
        "--tokenizer",
        "bytes",
    ]
    without = {
        name: subprocess.run([sys.executable, "-c", script, name, *arguments], capture_output=True, text=True)
        for name in ("datatrove", "jax")
    }
    assert without["datatrove"].returncode == 2 and "pip install '.[prepare]'" in without["datatrove"].stderr
    assert without["jax"].returncode == 0, without["jax"].stderr


def upgraded(monkeypatch, library):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "99.0" if name == library else version(name))


def test_another_longstride_goes_on_with_the_work_and_gives_the_same_bytes(raw, unbroken, tmp_path, monkeypatch):
    write_part = pipeline.write_part

    def until_the_disk_is_full(job, part):
        if part == 4:
            raise OSError("No space left on device")
        write_part(job, part)

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "write_part", until_the_disk_is_full)
        prepare(tmp_path, raw, *SETTINGS).expect(70)
    with monkeypatch.context() as patch:
        upgraded(patch, "datatrove")
        assert "versions.datatrove" in prepare(tmp_path, raw, *SETTINGS).expect(2).err
    upgraded(monkeypatch, "longstride")
    assert "Resuming" in prepare(tmp_path, raw, *SETTINGS).expect(0).err
    upgraded(monkeypatch, "datatrove")
    assert "already prepared" in prepare(tmp_path, raw, *SETTINGS).expect(0).err
    assert files_of(tmp_path) == unbroken


def test_an_input_on_a_web_server_that_changes_at_the_same_size_is_noticed(tmp_path):
    os.utime(write_jsonl(tmp_path / "in.jsonl", ["one"]), (1e9, 1e9))
    with web_store(tmp_path) as server:
        arguments = (tmp_path / "out", f"{server.url}/in.jsonl", "dedup.near=off")
        prepare(*arguments).expect(0)
        assert "already prepared" in prepare(*arguments).expect(0).err
        write_jsonl(tmp_path / "in.jsonl", ["two"])
        assert "made differently" in prepare(*arguments).expect(2).err
