import json
import shutil
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from longstride.data.corpus import sample
from longstride.trainer.checkpoint.format import arrays
from longstride.trainer.checkpoint.policy.cadence import FailureHistory
from support.commands import call, longstride
from support.plans import input_named, plan
from support.runs import Ranks, snapshot, tiny_config, wait_until
from support.throttle import throttled

# A slow pace, so that a busy test machine does not miss the rate of rows.
UNHURRIED = "cluster.deadline=10 min"
IN_A_FOLDER_OF_ITS_OWN = """
import os
from longstride.tools import cli
from longstride.trainer.distributed import shared_files

folder = os.path.join({!r}, "host-" + os.environ["LONGSTRIDE_RANK"])
os.mkdir(folder)
os.chdir(folder)
shared_files._APPEAR_SECONDS = 0.5
cli.main()
"""


def checks(result):
    assert result.json["passed"] == (result.code == 0)
    return {check["name"]: check for check in result.json["checks"]}


def failures(result):
    return {name: check["detail"] for name, check in checks(result.expect(1)).items() if check["status"] == "failed"}


def names_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.slow
def test_two_processes_pass_and_leave_only_their_figures(tmp_path):
    folder = tmp_path / "集群 a"
    folder.mkdir()
    config, places = (
        tiny_config(folder),
        [f"data.cache.dir={folder}/nvme/cache", f"checkpoint.archive.path={folder}/far"],
    )
    result = longstride("doctor", config, UNHURRIED, *places, "--processes=2", "--json").expect(0)

    found = checks(result)
    assert not [name for name, check in found.items() if check["status"] == "skipped"]
    assert [rank["steps"] for rank in found["cold fill"]["figures"]["ranks"]] == [100, 100]
    assert found["cold fill"]["figures"]["duplicate_bytes"] < 0.1 * found["cold fill"]["figures"]["bytes_fetched"]
    assert names_under(folder) == ["run", "run.yaml", "run/doctor.json"]

    report, saved = plan(config), found["save"]["figures"]
    assert sum(rank["bytes"] for rank in found["bulk read"]["figures"]["ranks"]) == report["corpus_bytes"]
    assert report["checkpoint_bytes"] < saved["checkpoint_bytes"] < 1.1 * report["checkpoint_bytes"]
    assert report["machine"]["devices"] == 2
    assert input_named(report, "Stall")["value"] == saved["save_stall_seconds"]
    assert input_named(report, "Read rate")["basis"] == "measured"
    assert FailureHistory.of_run(folder / "run").save_cost == saved["save_stall_seconds"]


def test_a_run_folder_that_the_hosts_do_not_share_fails(tmp_path):
    if not Path("/proc/self/cwd").exists():
        pytest.skip("needs /proc, where one path leads each process to a folder of its own")
    command = [sys.executable, "-c", IN_A_FOLDER_OF_ITS_OWN.format(str(tmp_path))]
    arguments = ["doctor", tiny_config(tmp_path), "run.dir=/proc/self/cwd/run", UNHURRIED]
    output = Ranks(2, *arguments, logs=tmp_path, command=command).expect(1).err
    assert "run folder: /proc/self/cwd/run is not shared" in output
    assert "Rank 1" in output and "Is a mount missing?" in output
    assert names_under(tmp_path / "host-0") == names_under(tmp_path / "host-1") == []


@pytest.mark.slow
def test_a_throttled_store_fails_and_the_same_store_at_full_speed_does_not(tmp_path, s3):
    corpus = f"{s3.new_bucket()}/prose"
    s3.filesystem.put(str(sample.corpus_folder("builtin:prose")), corpus, recursive=True)

    def examine(endpoint, *arguments):
        sources = f"data.sources={{far: {{path: '{corpus}', storage_options: {{endpoint_url: '{endpoint}'}}}}}}"
        needs = ["cluster.targets.load=25s", "checkpoint.archive.path=" + corpus + "-archive"]
        archive = f"checkpoint.archive.options.endpoint_url={s3.endpoint}"
        return call("doctor", tiny_config(tmp_path), sources, *needs, archive, *arguments, "--json")

    with throttled(s3.endpoint, 20_000) as slow:
        failed = failures(examine(slow, "--seconds=1"))
    assert sorted(failed) == ["bulk read", "cold fill"]
    assert "reads too slowly" in failed["bulk read"] and "Rows come too slowly" in failed["cold fill"]
    examine(s3.endpoint, "cluster.deadline=1h", "--seconds=3").expect(0)
    assert not s3.filesystem.find(corpus + "-archive")


def test_a_store_that_writes_slowly_fails_and_a_real_run_beside_it_is_untouched(tmp_path, monkeypatch):
    start_writing = arrays.start_writing

    def slowly(folder, state):
        wait = start_writing(folder, state)
        return lambda: (time.sleep(0.5), wait())

    monkeypatch.setattr(arrays, "start_writing", slowly)
    for name in (
        "run/checkpoints/1/arrays",
        "run/.doctor-0ther/file",
        "cache/longstride-rows-1/ledger",
        "cache/.doctor-1eft/file",
    ):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("not the doctor's")
    config = tiny_config(tmp_path)
    before = snapshot(tmp_path)
    limits = ["cluster.targets.write=0.1s", "checkpoint.deadline=0.4s", f"data.cache.dir={tmp_path}/cache"]
    result = call("doctor", config, UNHURRIED, *limits, "--json")

    failed = failures(result)
    assert list(failed) == ["save"]
    assert "writes too slowly" in failed["save"] and "usable too late" in failed["save"]
    assert checks(result)["restore"]["status"] == "ok"
    assert ".doctor-0ther is another doctor's" in checks(result)["run folder"]["detail"]
    assert ".doctor-1eft is another doctor's" in checks(result)["free space"]["detail"]
    after = snapshot(tmp_path)
    assert json.loads(after.pop("run/doctor.json"))["write_seconds"] >= 0.5
    assert after == before


def test_a_cluster_that_is_far_too_small_fails_without_trying_the_save(tmp_path):
    places = [f"run.dir={tmp_path}/run", "checkpoint.archive.path=null", "data.cache.dir=null"]
    result = call("doctor", "500b", *places, "data.sources={web: {path: /absent, stock: 5T}}", "--json")
    failed = failures(result)
    assert "cluster.gpu is B200" in failed["devices"] and "cluster.hosts is 640" in failed["devices"]
    assert "/absent" in failed["corpus"] and "5,120 devices" in failed["fit"]
    assert {checks(result)[name]["status"] for name in ("bulk read", "cold fill", "save", "restore")} == {"skipped"}


def test_a_model_that_the_memory_cannot_hold_is_not_made(tmp_path):
    result = call("doctor", tiny_config(tmp_path), "model={layers: 4096, dim: 65536}", "--json")
    assert "gradients alone" in failures(result)["fit"]


def test_a_full_disk_fails_before_anything_large_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    folders = f"data.cache.dir={tmp_path}/cache", f"checkpoint.local.dir={tmp_path}/memory"
    failed = failures(call("doctor", tiny_config(tmp_path), UNHURRIED, *folders, "--json"))
    assert "can write 1 kB to checkpoint.local.dir" in failed["free space"]
    assert "checkpoints need" in failed["free space"] and "of cache" in failed["free space"]
    assert "The test needs" in failed["save"]


@pytest.mark.parametrize(("archive", "cause"), [("link/archive", "not separate"), ("run.yaml/a", "cannot be written")])
def test_an_archive_that_would_not_help_fails(tmp_path, archive, cause):
    (tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to("run")
    result = call("doctor", tiny_config(tmp_path), f"checkpoint.archive.path={tmp_path}/{archive}", "--quick", "--json")
    assert cause in failures(result)["archive"]
    assert names_under(tmp_path) == ["link", "run", "run.yaml"]


def test_a_missing_device_fails_by_name(tmp_path):
    result = call("doctor", tiny_config(tmp_path), "launch.devices_per_process=9", "--json")
    assert "9 were expected" in failures(result)["hosts"]


def test_sigterm_in_mid_test_leaves_nothing(tmp_path):
    config, work = tiny_config(tmp_path), tmp_path / "work"
    with Ranks(1, "doctor", config, f"run.dir={work}/run", f"data.cache.dir={work}/cache", logs=tmp_path) as doctor:
        wait_until(lambda: list(work.glob("run/.doctor-*/checkpoints")) or not doctor.running, "the save")
        doctor.processes[0].send_signal(signal.SIGTERM)
        doctor.expect(130)
    assert not work.exists()
