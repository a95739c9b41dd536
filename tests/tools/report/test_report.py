import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

from longstride.tools.report.curves import MOST_POINTS, reduce_curve
from longstride.tools.report.timeline import timeline_events
from longstride.trainer.metrics.events import append_record
from support.commands import call
from support.runs import records

HOSTILE = "_$\\frac{a$ <img src=x onerror=alert(1)> \"'&amp; 中文"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)

    def has(self, text):
        return any(text in found for found in self.texts)


def test_a_report_shows_the_run_and_needs_nothing_else(evaluated_run, tmp_path):
    report = call("report", evaluated_run, "--out", tmp_path / "page.html", "--json").expect(0).json
    page, latest = Page(tmp_path / "page.html"), records(evaluated_run / "eval.jsonl")[-1]
    assert (report["runs"][0]["step"], report["runs"][0]["validation_loss"]) == (12, latest["loss"])
    charts = [label for name, label in page.attributes if name == "aria-label"]
    assert [label.partition(",")[0] for label in charts] == [
        *("Training loss", "Learning rate", "Gradient norm", "Largest logit", "Throughput"),
        *("Training loss on code", "Training loss on prose"),
        *("Loss on code", "Loss on prose", "Overall loss", "Share of the tokens", "Epochs", "Step reached"),
    ]
    for text in (f"{latest['sets']['prose']['bits_per_byte']:.4f}", "66.7%", "Step 5: restart", "compilation"):
        assert page.has(text), text
    assert all(link.startswith(("#", "data:")) for name, link in page.attributes if name in ("href", "src"))


def test_runs_overlay_and_all_their_text_stays_text(evaluated_run, tmp_path):
    other = shutil.copytree(evaluated_run, tmp_path / HOSTILE)
    for name in ("eval.jsonl", "recipe.json"):
        (other / name).write_text((other / name).read_text().replace('"prose"', json.dumps(HOSTILE + "</svg>")))
    (other / "config.yaml").write_text(json.dumps({"run": {HOSTILE: "</td><script>1</script>"}}))
    failure = {"event": "attempt_failed", "time": records(other / "events.jsonl")[-1]["time"] + 1}
    append_record(other / "events.jsonl", failure | {"cause": "</title><script>2</script>\ud800"})
    append_record(other / "metrics.jsonl", {"step": 13, "tokens": 3328, "loss": None})
    with (other / "metrics.jsonl").open("a") as file:
        file.write('{"step": 14, "torn')

    report = call("report", evaluated_run, other, "--out", tmp_path, "--by", "step", "--json").expect(0).json
    page = Page(tmp_path / "report.html")
    assert not {"script", "img"} & set(page.tags)
    for text in (f"Loss on {HOSTILE}</svg>", "<script>1</script>", "<script>2</script>", "not finite in 1 of"):
        assert page.has(text), text
    assert [run["name"] for run in report["runs"]] == ["run", HOSTILE]
    assert "the sets differ" in report["not_comparable"][0] and page.has(report["not_comparable"][0])


def test_a_run_with_only_tasks_shows_their_scores_and_no_table_of_losses(tmp_path):
    append_record(tmp_path / "events.jsonl", {"event": "start", "time": 1e9, "step": 0})
    for step, accuracy in ((1, 0.25), (2, 0.625)):
        tasks = {"quiz": {"accuracy": accuracy, "normalized_accuracy": None, "examples": 8, "content": "same"}}
        append_record(tmp_path / "metrics.jsonl", {"step": step, "tokens": step, "loss": 1.0})
        append_record(tmp_path / "eval.jsonl", {"step": step, "tokens": step, "sets": {}, "tasks": tasks})
    call("report", tmp_path).expect(0)
    page = Page(tmp_path / "report.html")
    assert page.has("Accuracy on quiz") and page.has("62.5%") and not page.has("Perplexity")


def test_a_run_with_no_steps_yet_has_a_report_that_a_later_one_replaces(tmp_path):
    append_record(tmp_path / "events.jsonl", {"event": "start", "time": 1e9, "step": 0})
    for _ in range(2):
        call("report", tmp_path).expect(0)
    assert Page(tmp_path / "report.html").has("Nothing has been evaluated")


def test_only_a_report_is_replaced(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    assert "is not a report" in call("report", tmp_path, "--out", tmp_path / "metrics.jsonl").expect(2).err
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n'


@pytest.mark.parametrize(
    ("runs", "message"),
    [(["absent"], "no such run folder"), (["."], "not a run folder"), (list(map(str, range(31))), "at most 30")],
)
def test_what_is_no_run_is_refused(tmp_path, runs, message):
    assert message in call("report", *(tmp_path / run for run in runs)).expect(2).err


def test_a_long_curve_is_thinned_but_keeps_a_spike_of_one_step():
    losses = np.full(2_400_001, 2.0)
    losses[[5, 1_234_567]] = np.nan, 9.0
    curve = reduce_curve(np.arange(len(losses), dtype=float), losses)
    assert len(curve.x) <= MOST_POINTS
    assert (curve.low.min(), curve.mean[0], curve.high.max()) == (2, 2, 9)


@pytest.mark.parametrize("supervised", [False, True])
def test_a_kill_shows_as_one_failure(supervised):
    def event(name, time, step, **fields):
        return {"event": name, "time": time, "step": step, **fields}

    killed = [event("start", 0, 0), *[event("attempt_failed", 3, 7)] * supervised]
    again = [event("start", 4, 5), event("ledger", 5, 7, until=2), event("stop", 6, 9), event("start", 7, 9)]
    expected = [("start", 0), ("failed", 7), ("restart", 5), ("stop", 9), ("restart", 9)]
    assert [(entry.label, entry.step) for entry in timeline_events(killed + again)] == expected


def test_of_many_sources_the_most_read_are_charted_and_all_are_listed(tmp_path):
    for step in (1, 2):
        losses = {f"s{number}": number + step / 2 for number in range(600 if step == 1 else 595, -1, -1)}
        append_record(tmp_path / "metrics.jsonl", {"step": step, "tokens": step, "loss": 1.0, "source_loss": losses})
    call("report", tmp_path).expect(0)
    page = Page(tmp_path / "report.html")
    charted = [label.split()[-1] for name, label in page.attributes if name == "aria-label" and " loss on " in label]
    assert charted == [f"s{number}" for number in range(584, 596)] and page.has("600.5000") and page.has("7.7500")


def test_a_hybrids_layers_are_shaded_in_the_order_of_their_depth(tmp_path):
    norms = {"layers": [1.0, 2.0], "linear_layers": [3.0, 4.0], "mtp_1": [5.0], "embedding": 6.0}
    for step in (1, 2):
        record = {"step": step, "tokens": step, "loss": 1.0}
        append_record(
            tmp_path / "metrics.jsonl", record | {"layer_norms": {"gradient": norms, "weight": norms, "update": norms}}
        )
    model = {"layers": 4, "kinds": {"linear": {"attention": "not_installed"}}, "pattern": ["linear", "default"]}
    (tmp_path / "config.yaml").write_text(json.dumps({"model": model}))
    call("report", tmp_path).expect(0)
    wanted = ["linear_layers.0", "layers.0", "linear_layers.1", "layers.1", "mtp_1.0"]
    assert [text for text in Page(tmp_path / "report.html").texts if text in wanted][:5] == wanted


def test_the_secrets_that_an_earlier_version_saved_are_not_shown(tmp_path):
    event = {"event": "stop", "time": 1e9, "step": 0, "outcome": "error", "cause": "https://hunter2@host is down"}
    (tmp_path / "events.jsonl").write_text(json.dumps(event) + "\n")
    log = {"alert_command": "curl host/hunter2", "mlflow": {"uri": "https://host?PWD=hunter2"}}
    config = {"log": log, "extensions": {"callbacks": {"chat": {"token": "hunter2", "room": "night shift"}}}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    call("report", tmp_path).expect(0)
    assert "hunter2" not in (page := (tmp_path / "report.html").read_text()) and "night shift" in page
