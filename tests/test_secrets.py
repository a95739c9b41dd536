"""Plants a marked secret wherever one can be, fails each service, and searches all that was written or sent."""

import gzip
import shutil
import stat
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from longstride.data.base.errors import InputError
from longstride.trainer.config.loader import load_config, save_config
from longstride.trainer.run.alerts import Alerts
from support.commands import call, longstride
from support.runs import records, snapshot, tiny_config

MARK = "M4RKED"
WANDB_KEY = MARK.ljust(40, "0")
CALLBACK = """
import logging, os, threading, warnings
from longstride.trainer.extensions import Callback, register

class Chatty(Callback):
    def __init__(self, context, token, url):
        super().__init__(context)
        assert (token[-6:], url[-4:]) == ("option", "path"), "the real values are needed"
        self.text = f"{token} {os.environ['HF_TOKEN']} https://me:{token[:6]}-unknown@host"

    def after_step(self, finished):
        logging.getLogger("a.library").error(self.text)
        warnings.warn(self.text)
        print(os.environ["HF_TOKEN"])
        threading.Thread(target=int, args=(self.text,)).start()
        if os.environ.get("CRASH") and finished.step == 4:
            raise RuntimeError(self.text)

register("callback", "chatty", Chatty)
"""


class Echoes(BaseHTTPRequestHandler):
    """A service that refuses each request with an error that quotes its secrets, as careless ones do."""

    def refuse(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.bodies.append(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        self.server.heads.append(quoted := f"{self.path} {' '.join(self.headers.values())}")
        message = f"{quoted} {MARK}-aws-secret {WANDB_KEY}".replace("&", " ")
        answer = f"<Error><Code>AccessDenied</Code><Message>{message}</Message></Error>".encode()
        self.send_response(403), self.send_header("Content-Length", len(answer)), self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else answer)

    do_GET = do_POST = do_PUT = do_HEAD = refuse

    def log_message(self, *_):
        pass


@pytest.fixture
def service():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echoes) as server:
        server.heads, server.bodies, server.address = [], [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


class Planted:
    """Commands in real processes. All that they may write or print goes to `shared`, which the user's own files are
    not in."""

    def __init__(self, folder, service):
        self.shared, self.run, self.service, self.printed = folder / "shared", folder / "shared/run", service, []
        self.shared.mkdir()
        (folder / "chatty.py").write_text(CALLBACK)
        alert = f"cat >> {self.shared}/alerts; echo {MARK}-word $HOOK {MARK}-word | tee {folder}/heard; false"
        self.config = [
            tiny_config(folder),
            *(f"run.dir={self.run}", "train.length=4 steps", "checkpoint.every=2 steps", "log.tensorboard=true"),
            *(f"log.alert_command={alert}", "log.tracker_wait=2 min", f"extensions.modules=[{folder}/chatty.py]"),
            f"extensions.callbacks.chatty={{token: {MARK}-option, url: 'https://chat/{MARK}-path'}}",
        ]
        self.heard = folder / "heard"
        self.env = {
            "XDG_STATE_HOME": folder / "home",
            "HOOK": f"https://chat/hooks/{MARK}-hook",
            "HF_TOKEN": f"{MARK}-hub",
            "AWS_SECRET_ACCESS_KEY": f"{MARK}-aws-secret",
            "AWS_SESSION_TOKEN": f"{MARK}-aws-session",
            "WANDB_API_KEY": WANDB_KEY,
            "WANDB_BASE_URL": f"http://{service.address}",
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": f"http://{service.address}",
            **{f"WANDB_{name}_DIR": self.shared for name in ("CONFIG", "DATA", "CACHE")},
            "MLFLOW_TRACKING_TOKEN": f"{MARK}-mlflow",
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        }

    def command(self, *arguments, code=0, **env):
        result = longstride(*arguments, cwd=self.shared, env=self.env | env)
        self.printed += [result.out, result.err]
        assert result.code == code, result.err
        return result

    def leaks(self):
        found = snapshot(self.shared) | {f"request {n}": body for n, body in enumerate(self.service.bodies)}
        found |= {f"output {n}": text.encode() for n, text in enumerate(self.printed)}
        at = {name: content.find(MARK.encode()) for name, content in found.items()}
        return {name: found[name][max(place - 150, 0) : place + 30] for name, place in at.items() if place >= 0}


@pytest.fixture
def planted(tmp_path, service):
    return Planted(tmp_path, service)


@pytest.mark.slow
def test_a_crash_with_mlflow_and_the_alert_failing_leaks_nothing(planted):
    trackers = ("log.wandb={project: p, mode: offline}", f"log.mlflow.uri=http://{planted.service.address}")
    archive = f"checkpoint.archive.path={planted.shared}/archive"
    planted.command("train", *planted.config, *trackers, archive, "--stop-at", 2)
    assert "while mlflow fails" in planted.printed[-1] and "alert_command exited 1" in planted.printed[-1]
    planted.heard.unlink()
    crash = planted.command("train", planted.run / "config.yaml", "log.wandb=null", code=70, CRASH="1")
    assert "RuntimeError: <hidden> <hidden> https://<hidden>@host" in crash.err
    assert planted.heard.read_text().count(MARK) == 3 and f"{MARK}-mlflow" in planted.service.heads[0]
    assert "<hidden>" in records(planted.shared / "alerts")[-1]["cause"]
    for command in (("report",), ("status", "--json"), ("checkpoint", "list", "--json")):
        planted.printed.append(call(*command, planted.run).expect(0).out)
    assert planted.leaks() == {}


@pytest.mark.chaos
@pytest.mark.parametrize("failing", ["archive", "source", "wandb", "mlflow"])
def test_a_service_that_quotes_its_secrets_leaks_nothing(planted, failing):
    address = planted.service.address
    options = f"{{endpoint_url: 'http://{address}'}}"
    override, code = {
        "archive": (f"checkpoint.archive={{path: 's3://bucket/a', options: {options}}}", 2),
        "source": (f"data.sources.code={{path: 's3://bucket/a', storage_options: {options}}}", 2),
        "wandb": ("log.wandb={project: p, mode: online}", 0),
        "mlflow": (f"log.mlflow.uri=http://me:{MARK}-password@{address}", 0),
    }[failing]
    planted.command("train", *planted.config, override, code=code, WANDB_MODE="online")
    for own_log in planted.run.glob("wandb/run-*/logs/debug-internal.log"):
        own_log.unlink()  # W&B's own process copies its server's answers there, as the tracking guide says.
    assert planted.service.heads and planted.leaks() == {}


@pytest.mark.chaos
def test_restarted_ranks_get_the_secrets_and_no_log_does(planted):
    flag = ("--env", f"HF_TOKEN={MARK}-flag", "--processes=2", "launch.max_failures=2", "launch.backoff=0s")
    planted.command("launch", *planted.config, f"log.mlflow.uri={planted.shared}/store", *flag, code=70, CRASH="1")
    logs = [path.read_text() for path in planted.run.glob("logs/attempt-*/*0.log")]
    assert len(logs) > 1 and all("RuntimeError: <hidden> <hidden>" in log for log in logs)
    assert planted.heard.read_text().count(MARK) == 3 and planted.leaks() == {}


def test_a_saved_config_has_its_secrets_only_for_the_user_who_saved_it_there(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    secrets = [f"log.alert_command=notify {MARK}", f"log.mlflow.uri=postgresql://me:{MARK}@db/runs"]
    config = load_config("smoke", [*secrets, f"extensions.callbacks.chat={{api_key: {MARK}, room: a, every: 5}}"])
    save_config(config, saved := tmp_path / "config.yaml")
    assert MARK not in saved.read_text() + repr(config.log) and "room: a" in saved.read_text()
    assert load_config(saved) == config
    [kept] = (tmp_path / "home").rglob("*.json")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (kept, kept.parent)] == [0o600, 0o700]
    copy = load_config(shutil.copy(saved, tmp_path / "copy.yaml"))
    with pytest.raises(InputError, match=r"give it again: log\.alert_command="):
        Alerts(copy)
