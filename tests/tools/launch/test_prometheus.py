"""The metrics, the rules and the dashboard, with Prometheus' own parser, server and promtool."""

import json
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from longstride.trainer.metrics.events import append_record
from support.commands import call, free_port
from support.launching import stand_in_job, wait_for

DEPLOY = Path(__file__).parents[3] / "deploy"
AWKWARD = 'a "b" \\ {c="d"} 1\nlongstride_loss 0 # 中文'
RULES = yaml.safe_load((DEPLOY / "prometheus-rules.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]
QUERIES = [target["expr"].replace("$run", "(?s).*") for panel in PANELS for target in panel["targets"]]
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="not installed: prometheus, promtool"
)


@pytest.fixture
def run(tmp_path):
    """It has taken 30 steps of 2 s, has archived step 10 and has a straggler."""
    (run := tmp_path / AWKWARD).mkdir()
    start = {"step": 0, "total_steps": 100, "total_tokens": 100_000, "save_every": "5 steps", "archive_every": "1d"}
    events = {"start": start, "archived": {"step": 10}, "straggler": {"host": 'n"1'}, "loss_spike": {"step": 7}}
    for name, fields in events.items():
        append_record(run / "events.jsonl", {"event": name, "time": time.time(), **fields})
    speeds = {"tokens_per_second": 500, "step_seconds": 2, "slowest_rank_seconds": 0.1, "mfu": 0.4}
    others = {"loss": 2.5, "grad_norm": 1, "device_memory_bytes": 7e10, "expert_load_max": 2}
    append_record(run / "metrics.jsonl", {"step": 30, "tokens": 30_000, **speeds, **others})
    return run


def samples(text):
    return {
        (sample.name.removeprefix("longstride_"), *(sample.labels[key] for key in sorted(sample.labels))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_a_runs_name_stays_text_and_a_missing_run_hides_no_other(run, tmp_path):
    found = samples(call("status", run, tmp_path / "typo", run, "--prometheus").expect(0).out)
    name = str(run)
    assert {key: value for key, value in found.items() if name not in key} == {("readable", f"{tmp_path}/typo"): 0}
    assert (found["step", name], found["loss", name], found["goodput_ratio", name]) == (30, 2.5, 0)
    assert (found["unsaved_seconds", name, "verified"], found["unsaved_seconds", name, "archived"]) == (60, 40)
    assert (found["save_interval_seconds", name], found["archive_interval_seconds", name]) == (10, 86400)
    assert (found["events_total", "loss_spike", name, "false"], found["straggler", 'n"1', name]) == (1, 1)


def test_the_rules_and_the_dashboard_use_only_metrics_that_exist_and_the_docs_list_all(run):
    exported = {key[0] for key in samples(call("status", run, "--prometheus").out)}
    assert set(re.findall(r"longstride_(\w+)", " ".join([*QUERIES, *(rule["expr"] for rule in RULES)]))) <= exported
    assert exported <= set(re.findall(r"`longstride_(\w+)", (DEPLOY.parent / "docs/reference/metrics.md").read_text()))
    tested = set(re.findall(r"alertname: (\w+)", (DEPLOY / "prometheus-rules-test.yaml").read_text()))
    assert tested == {rule["alert"] for rule in RULES}


def test_several_runs_get_a_line_each_and_a_watch_sees_one_begin(run, tmp_path, monkeypatch):
    later = tmp_path / "later"
    result = call("status", run, later).expect(2)
    assert "30 of 100" in result.out and "1 loss_spike" in result.out and "no such run folder" in result.err

    def sleep(seconds, real=time.sleep):
        if threading.current_thread() is not threading.main_thread():  # Earlier tests may have left some.
            return real(seconds)
        if later.exists():
            raise KeyboardInterrupt
        return shutil.copytree(run, later)

    monkeypatch.setattr(time, "sleep", sleep)
    lines = call("status", run, later, "--watch", "--json").expect(130).out.splitlines()
    assert [[each.get("step") for each in json.loads(line)["runs"]] for line in lines] == [[30, None], [30, 30]]


@needs_prometheus
def test_promtool_passes_the_metrics_the_rules_and_their_tests(run):
    for words in (
        ["check", "metrics"],
        ["check", "rules", "prometheus-rules.yaml"],
        ["test", "rules", "prometheus-rules-test.yaml"],
    ):
        text = call("status", run, "--prometheus").out
        done = subprocess.run(["promtool", *words], input=text, cwd=DEPLOY, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_a_port_that_is_taken_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, stand_in_job(tmp_path) as job:
        assert (
            "cannot listen" in call("launch", job.config, f"launch.metrics_port={taken.getsockname()[1]}").expect(2).err
        )


@pytest.mark.slow
@needs_prometheus
def test_a_real_prometheus_scrapes_a_supervisor_through_a_failure(tmp_path):
    port, server = free_port(), f"127.0.0.1:{free_port()}"
    scrape = {"job_name": "longstride", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    settings = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": [scrape]}
    (tmp_path / "prometheus.yaml").write_text(
        json.dumps(settings | {"rule_files": [f"{DEPLOY}/prometheus-rules.yaml"]})
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(query):
        with direct.open(f"http://{server}/api/v1/query?query={urllib.parse.quote(query)}") as answer:
            return json.load(answer)["data"]["result"]

    def soon(query):
        return wait_for(lambda: time.sleep(0.5) or ask(query), query, 120)

    with stand_in_job(tmp_path, steps=10**6) as job:
        job.run = tmp_path / AWKWARD
        flags = [f"--config.file={tmp_path}/prometheus.yaml", f"--storage.tsdb.path={tmp_path}/tsdb"]
        prometheus = job.spawn(["prometheus", *flags, f"--web.listen-address={server}"], "prometheus")
        job.plant("kill", phase="step", step=7)
        job.start(f"run.dir={job.run}", f"launch.metrics_port={port}", "launch.standby=false").wait_for_step(8)
        wait_for(lambda: "Server is ready" in job.output(prometheus), "Prometheus")
        sockets = psutil.Process(job.process.pid).net_connections()
        assert [each.laddr for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", port)]

        [series] = soon('longstride_step > 7 and on (run) longstride_state{state="running"} == 1')
        assert series["metric"]["run"] == str(job.run) and soon("longstride_failures_total == 1")
        append_record(job.run / "events.jsonl", {"event": "blown_up", "time": time.time()})
        [alert] = soon('ALERTS{alertstate="firing"}')
        assert (alert["metric"]["alertname"], alert["metric"]["run"]) == ("LongstrideUrgentEvent", str(job.run))
        assert sum(bool(ask(query)) for query in QUERIES) >= 4  # A query that is wrong raises.
        job.process.send_signal(signal.SIGTERM)
        job.result().expect(75)
