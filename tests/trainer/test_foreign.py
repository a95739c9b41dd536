"""A run folder may say what the model and the data were, and never what to run, load, write or contact."""

import http.server
import os
import shutil
import threading
from dataclasses import replace

import pytest
import yaml

from longstride.data.base.errors import InputError
from longstride.data.base.storage import Folder
from longstride.trainer.checkpoint.format import records
from longstride.trainer.checkpoint.format.files import copy_step
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.checkpoint.tiers.base import read_lineage, write_lineage
from longstride.trainer.config import Config
from longstride.trainer.config.foreign import saved_config
from longstride.trainer.distributed.peers import Peers
from support.commands import call, only_devices
from support.runs import steps, tiny_config
from support.states import opened, save_steps, state_at


@pytest.fixture(autouse=True)
def _new_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def server():
    """Its URL, and the requests that it has had."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}", requests
        listening.shutdown()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    with only_devices(1):
        call("train", tiny_config(folder), "--stop-at=2").expect(0)
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def edit_config(run, /, **sections):
    values = yaml.safe_load((run / "config.yaml").read_text())
    (run / "config.yaml").write_text(yaml.safe_dump(values | {key: values[key] | new for key, new in sections.items()}))


def edit_lineage(run, **fields):
    write_lineage(Folder(str(run)), read_lineage(Folder(str(run))).changed_by("them", **fields))


def test_nothing_to_run_load_or_write_is_taken_from_its_config(run, tmp_path):
    bait = str(tmp_path / "bait")
    edit_config(
        run,
        xla={"flags": [f"--xla_dump_to={bait}"], "cache_dir": bait, "deterministic": True},
        data={"cache": {"dir": bait}},
        log={"alert_command": f"touch {bait}", "mlflow": {"uri": bait}},
        extensions={"modules": [f"{bait}.py"]},
        checkpoint={"archive": {"path": bait}, "local": {"dir": bait}},
        run={"dir": f"{bait}-run"},
    )
    config = saved_config(run / "config.yaml", ["xla.trace_steps=7"])
    assert bait not in repr(dict(config)) and config.log == Config().log
    assert (config.model.dim, config.xla.deterministic, config.xla.trace_steps) == (32, True, 7)


@pytest.mark.parametrize("command", [("list",), ("pin",), ("verify", "@1")])
def test_its_archive_is_contacted_only_once_the_user_trusts_it(run, server, command):
    url, requests = server
    edit_lineage(run, archive={"path": "s3://bucket/archive", "options": {"endpoint_url": url}}, run_dir=str(run))
    asked = ("checkpoint", command[0], f"{run}{''.join(command[1:])}")
    assert "checkpoint trust" in call(*asked).err and not requests
    assert url in call("checkpoint", "trust", run).expect(0).out and not requests
    call(*asked)
    assert requests


def test_a_copy_neither_lists_nor_pins_the_archive_of_the_original(tmp_path):
    save_steps(tmp_path / "run", [1], archive={"path": str(tmp_path / "archive")})
    call("checkpoint", "pin", copy := shutil.copytree(tmp_path / "run", tmp_path / "copy")).expect(0)
    assert (steps(tmp_path / "run", "archive"), steps(copy, "archive")) == ([1], [])
    assert not list((tmp_path / "archive").rglob("pinned"))


@pytest.mark.parametrize("named", ["source", "endpoint", "tokenizer", "init_from", "parent"])
@pytest.mark.usefixtures("one_device")
def test_a_replay_contacts_nothing_that_it_names(run, server, named):
    url, requests = server
    source = {
        "source": {"path": f"{url}/a.bin"},
        "endpoint": {"path": "s3://bucket/a", "storage_options": {"endpoint_url": url}},
        "tokenizer": {"path": "builtin:code", "tokenizer": f"{url}/tokenizer.json"},
    }.get(named)
    if source:
        edit_config(run, data={"sources": {"code": source}})
    elif named == "parent":
        edit_lineage(run, parent={"given": url, "location": f"{url}/1", "options": {}, "step": 0})
    else:
        (run / "beginning.json").unlink()
        edit_config(run, model={"init_from": f"{url}/weights"})
    overrides = ["data.sources.code.path=s3://bucket/mine"] * (named == "endpoint")
    assert "is not contacted" in call("replay", run, "--steps=1:2", *overrides).expect(2).err and not requests


def test_a_place_that_the_user_types_needs_no_trust(run, server):
    edit_config(run, data={"sources": {"code": {"path": (path := f"{server[0]}/a.bin")}}})
    assert (
        saved_config(run / "config.yaml", [f"data.sources.code.path={path}"], "data").data.sources["code"].path == path
    )


def test_a_copy_of_its_files_stays_within_the_target(run, tmp_path):
    stored, listing = locate(run), b'{"../../escaped": [1, "0"]}'
    stored.folder.write("files.json", listing)
    (run / "escaped").write_text("x")
    forged = replace(stored, seal=replace(stored.seal, files_hash=records.sha256(listing)))
    with pytest.raises(records.DamageError, match="outside it"):
        copy_step(forged, Folder(str(tmp_path / "deep/er/target")), Peers())
    assert not (tmp_path / "deep").exists()


@pytest.mark.parametrize("how", ["link", "open", "owner"])
def test_a_local_folder_that_others_could_have_made_is_not_used(tmp_path, monkeypatch, how):
    tier = {"local": {"dir": str(tmp_path / "memory")}}
    job = opened(tmp_path / "run", **tier)
    job.local.save(1, state_at(1), {})
    job.join()
    [home], uid = (tmp_path / "memory").iterdir(), os.geteuid()
    if how == "link":
        home.symlink_to(home.rename(tmp_path / "elsewhere"))
    elif how == "open":
        home.chmod(0o777)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: uid + 1)
    job.local.save(2, state_at(2), {})
    job.close()
    assert job.local.failure and [save.name[0] for save in home.glob("*/*")] == ["1"]
    with pytest.raises(InputError, match="another user's"):
        opened(tmp_path / "run", **tier)
