"""The guides' commands run as they are written, and the reference pages match the code."""

import collections
import json
import operator
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from longstride.data.base import extensions
from longstride.data.base.extensions import Registry
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.config import Config
from longstride.trainer.metrics import sinks
from support import faults
from support.commands import call, child_environment, only_devices
from support.guides import DOCS, follow
from support.hugging_face import read_tensors
from support.kubernetes import kubernetes_cluster
from support.runs import assert_same_run, events, metrics, records, steps
from support.sandbox import slurm_cluster
from support.shards import write_megatron

PAGES = [DOCS.parent / "README.md", DOCS.parent / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("one_device")
def test_from_text_to_a_model_and_on_from_that_model():
    follow("guides/text-to-model.md")
    [first] = records("runs/manual/eval.jsonl")
    assert first["loss"] < 3.5 and "model.embed_tokens.weight" in read_tensors("manual-model")

    shutil.copytree("manual-model", "SmolLM2-135M")  # A Llama that needs no download.
    shutil.copytree("manual-model", "SmolLM2-135M-Instruct")
    Path("SmolLM2-135M-Instruct/chat_template.jinja").write_text(TEMPLATE)
    output = follow("guides/continue-hugging-face.md")
    assert "Not comparable" not in output and "rows start from their pieces" in output
    assert json.loads(Path("chat-model/tokenizer_config.json").read_text())["chat_template"] == TEMPLATE
    assert "assistant: " in json.loads(Path("tuned-model/tokenizer_config.json").read_text())["chat_template"]
    assert records("runs/continued/eval.jsonl")[0]["loss"] < first["loss"]
    assert read_tensors("continued-model").keys() == read_tensors("manual-model").keys()


def test_preparing_a_corpus():
    output = follow("guides/prepare-a-corpus.md")
    shown = re.findall(r"```text\n(.*?)```", (DOCS / "guides/prepare-a-corpus.md").read_text(), re.DOTALL)
    assert shown and all(line in output for block in shown for line in block.splitlines())


@pytest.mark.usefixtures("one_device")
def test_training_on_megatron_shards():
    Path("shards").mkdir()
    for seed, name in enumerate(("web", "code")):
        documents = np.random.default_rng(seed).integers(50256, size=(400, 500))
        documents[:, -1] = 50256
        write_megatron(Path(f"shards/{name}_text_document"), documents.tolist())
    follow("guides/megatron-shards.md")
    assert len(metrics("runs/mixture")) == 2 and len(list(Path("shards").iterdir())) == 4


@pytest.mark.usefixtures("one_device")
def test_a_tokenized_dataset_with_a_loss_mask():
    output = follow("guides/tokenized-datasets.md")
    for shown in re.findall(
        r"```text\n(?:error: )?(.*?)```", (DOCS / "guides/tokenized-datasets.md").read_text(), re.DOTALL
    ):
        assert all(line in output for line in shown.splitlines())


@pytest.mark.usefixtures("one_device")
def test_after_a_crash():
    output = follow("guides/after-a-crash.md")
    assert "Resuming from step 10" in output and "Going back to step 20" in output
    assert [event["step"] for event in events("runs/night", "damaged")] == [20] and len(metrics("runs/night")) == 30


@pytest.mark.slow
@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize(("page", "run"), [("takedown", "runs/web"), ("another-cluster", "new/runs/main")])
def test_a_run_goes_on_after_a_takedown_and_after_a_move(page, run):
    output = follow(f"guides/{page}.md")
    shown = re.findall(r"```text\n(.*?)\n```", (DOCS / f"guides/{page}.md").read_text(), re.DOTALL)
    assert shown and all(text in output for text in shown) and len(metrics(run)) == 30


@pytest.mark.slow
@pytest.mark.usefixtures("one_device")
def test_adding_a_layer(monkeypatch):
    monkeypatch.setattr(extensions, "REGISTERED", collections.defaultdict(dict))
    assert "(1, 3, 257)\n(4, 64)" in follow("guides/add-a-layer.md")
    assert (
        metrics("runs/hybrid")[-1]["loss"] < 3.5
        and "params/conv_layers/attention/filter" in locate("runs/hybrid").arrays
    )


@pytest.mark.slow
@pytest.mark.usefixtures("one_device")
def test_three_stages_and_an_average():
    follow("guides/stages.md")
    assert [metrics(f"runs/{name}")[0]["step"] for name in ("main", "anneal", "long")] == [1, 61, 81]
    assert steps("runs/main") == [20, 40, 59, 60] and locate("models/mean").step == 90


@pytest.mark.chaos
@pytest.mark.usefixtures("one_device")
def test_from_a_corpus_to_a_forecast(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    output = follow("guides/forecast.md")
    [forecast], result = records("runs/target/forecasts.jsonl"), records("runs/target/eval.jsonl")[-1]
    assert forecast["step"] == 0 and result["loss"] == pytest.approx(forecast["loss"], rel=0.1)
    assert "better" in output and "data.sources.prose.weight=" in output and Path("sweeps/ladder/report.html").exists()


@pytest.mark.chaos
def test_stages_that_are_each_killed_end_with_the_same_average(tmp_path):
    with only_devices(1):
        follow("guides/stages.md")
    Path("runs").rename("control")
    parent = []
    for name, killed_after in (("main", 30), ("anneal", 70), ("long", 86)):
        faults.plant(tmp_path / "faults", "kill", phase="step", step=killed_after)
        env = child_environment(TEST_FAULTS=tmp_path / "faults", PYTHONPATH=f"{DOCS.parent}:{DOCS.parent}/tests")
        train = [sys.executable, "-m", "support.faults", "train", f"{name}.yaml"]
        assert [subprocess.run(command, env=env).returncode for command in (train + parent, train)] == [-9, 0]
        assert_same_run(f"runs/{name}", f"control/{name}")
        parent = ["--from", f"runs/{name}", "--new-stage"]
    call("checkpoint", "average", "runs/long@85", "runs/long@90", "--out", "again").expect(0)
    assert locate("again").arrays == locate("models/mean").arrays


def test_planning_a_run():
    output = " ".join(follow("guides/plan-a-run.md").split())
    shown = re.findall(r"^(?:The best:|Time with them|warning:).*", (DOCS / "guides/plan-a-run.md").read_text(), re.M)
    assert len(shown) == 3 and all(" ".join(line.split()) in output for line in shown) and "Passed." in output


@pytest.mark.slow
def test_a_first_slurm_job(tmp_path):
    with slurm_cluster(tmp_path) as slurm:
        follow("guides/first-slurm-job.md", lambda *command: slurm.run(*command, env={"JAX_NUM_CPU_DEVICES": "1"}))
    [start] = events("runs/first", "start")
    assert start["processes"] == 2 and len(metrics("runs/first")) == 20


@pytest.mark.slow
def test_a_first_kubernetes_job(tmp_path):
    (tmp_path / "volume").mkdir()
    with kubernetes_cluster(tmp_path, tmp_path) as cluster:
        cluster.offer_volume("guide", tmp_path / "volume", claim="shared")
        output = follow("guides/first-kubernetes-job.md", cluster.box.run)
    assert re.search(r"```text\n(.*)", (DOCS / "guides/first-kubernetes-job.md").read_text())[1] in output
    [start] = events("volume/runs/first", "start")
    assert start["processes"] == 2 and "Done: step 20 is saved and verified" in output


def test_the_contributors_example_logs_no_step_twice(monkeypatch):
    page = (DOCS / "contributing.md").read_text()
    example = types.ModuleType("longstride.trainer.metrics.loss_csv")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], vars(example))
    monkeypatch.setitem(sys.modules, example.__name__, example)
    listed = dict(re.findall(r'^ +"(\w+)": "(longstride.*)",$', page, re.MULTILINE))
    monkeypatch.setattr(sinks, "SINKS", Registry("sink", listed))
    for resumed, last in ((0, 3), (2, 4)):
        opened = sinks.Sinks(sinks.SinkContext(Config(run={"dir": "."}), resumed, last, 0))
        for step in range(resumed + 1, last + 1):
            opened.each(operator.methodcaller("write", "train", {"step": step, "loss": resumed}))
        opened.each(operator.methodcaller("close"))
    assert Path("loss.csv").read_text().split() == ["1,0", "2,0", "3,2", "4,2"]


def test_the_generated_references_are_current():
    done = subprocess.run([sys.executable, DOCS / "generate", "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_lead_somewhere_and_tables_have_headers(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], (path, anchor)
    for path in re.findall(r"`((?:data|trainer|tools|tests|benchmarks)/[\w/.-]*)`", text):
        assert (DOCS.parent / path).exists(), path
    assert [
        header for header in re.findall(r"^(\|.*)\n\| ?:?-", text, re.MULTILINE) if re.search(r"\| +\|", header)
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_code_span_is_left_open(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    assert not [paragraph for paragraph in prose.split("\n\n") if paragraph.count("`") % 2]
