import json
import select
import socket
import subprocess
import sys

import pytest

from longstride.data.corpus.manifest import write_corpus
from longstride.tools.planner.storage import acceptance_target
from longstride.trainer.config.loader import shipped_configs
from support.commands import call
from support.plans import input_named, plan, warnings_about

SEVEN_B = """
model: {layers: 32, dim: 4096, heads: 32, mlp_dim: 11008, vocab_size: 32000, remat: full}
data: {seq_len: 4096, sources: {web: {path: absent, stock: 1T}}}
train: {batch_size: 1024, microbatches: 4, length: 2T tokens}
checkpoint: {every: auto, archive: {path: archive}}
cluster: {gpu: H100, hosts: 16, failures: {count: 4, time: 1 day}}
"""


@pytest.fixture(autouse=True)
def configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "7b.yaml").write_text(SEVEN_B)
    (tmp_path / "bare.yaml").write_text("model:\n")


@pytest.mark.parametrize("name", [*shipped_configs(), "bare.yaml"])
def test_every_shipped_config_and_the_shortest_have_a_plan(name, tmp_path):
    report = plan(name)
    assert min(report["parameters"], report["corpus_bytes"], report["checkpoint_bytes"]) > 0
    assert report["memory"]["fits"]
    assert 0 < report["compute"]["mfu"] <= 0.6
    assert "Checkpoints" in call("plan", name).expect(0).out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["7b.yaml", "bare.yaml"]


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_fits_when_it_is_deterministic(name):
    memory = plan(name, "xla.deterministic=true")["memory"]
    assert memory["fits"] and memory["workspace"] < 10e9


def test_a_plan_does_not_import_jax():
    script = (
        "import sys; from longstride.tools.cli import run; sys.exit(run(['plan', '7b.yaml']) or 'jax' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_days_and_cost_follow_the_mfu():
    report = plan("7b.yaml", "cluster.mfu=0.5", "cluster.price=2")
    assert report["parameters"] == 6_738_415_616  # Llama 2 7B
    assert report["timing"]["training_seconds"] == pytest.approx(report["compute"]["flops"] / (128 * 989e12 * 0.5))
    wall = report["timing"]["training_seconds"] / (1 - report["saving"]["configured"]["waste"])
    assert report["compute"]["days"] == pytest.approx(wall / 86400)
    assert report["compute"]["cost"] == pytest.approx(128 * 2 * wall / 3600)
    assert report["warnings"] == []


@pytest.mark.parametrize("every", ["auto", "1h", "500 steps", "3B tokens"])
def test_a_deadline_gives_the_mfu_that_just_meets_it(every):
    common = ["7b.yaml", "cluster.deadline=30 days", f"checkpoint.every={every}"]
    mfu = plan(*common)["compute"]["mfu_for_deadline"]
    assert not warnings_about(plan(*common, f"cluster.mfu={mfu * 1.001}"), "cluster.deadline")
    assert warnings_about(plan(*common, f"cluster.mfu={mfu * 0.999}"), "cluster.deadline")


def test_a_missed_deadline_is_named_with_a_network_that_would_meet_it():
    slow = plan("500b", "cluster.network=1GB/s")
    assert slow["compute"]["days"] > 76
    [warning] = warnings_about(slow, "misses cluster.deadline")
    assert "cluster.network=400Gb/s" in warning


@pytest.mark.parametrize("rate", ["400 Gb/s", "400Gbps", "400 Gbit/s", "50 GB/s", "50GBps", "null"])
def test_a_network_is_given_in_bits_or_bytes_and_is_400_gigabits_by_default(rate):
    assert input_named(plan("7b.yaml", f"cluster.network={rate}"), "Network, for each GPU")["value"] == 50e9


def test_a_number_of_replicas_that_the_batch_cannot_follow_is_refused():
    assert "Set it to 4 or 2 or 1" in call("plan", "500b", "launch.min_replicas=3").expect(2).err
    assert not warnings_about(plan("500b", "launch.min_replicas=4"), "replicas")
    assert plan("500b", "mesh.data=4", "cluster.hosts=512")["memory"]["fits"]
    assert "mesh.data is only 5" in call("plan", "500b", "launch.min_replicas=6").expect(2).err


def test_a_config_that_is_moved_to_more_hosts_gets_the_first_suggestion():
    moved = ["8b", "cluster.hosts=4"]
    best = plan(*moved, "--suggest", "--confirm=0")["layouts"][0]["overrides"]
    assert warnings_about(plan(*moved), " ".join(best))
    assert " ".join(best) in call("compile", *moved).expect(2).err
    assert not warnings_about(plan(*moved, *best), "layout")


def test_phases_count_with_their_own_length_and_batch():
    one = ["7b.yaml", "train.length=100 steps"]
    short, long = plan(*one), plan(*one, "data.seq_len=16384")
    both = plan(*one, "train.length=200 steps", "data.phases=[{after: 100 steps, seq_len: 16384}]")
    assert both["workload"]["tokens"] == 100 * 1024 * (4096 + 16384)
    assert both["compute"]["flops"] == pytest.approx(short["compute"]["flops"] + long["compute"]["flops"])
    assert both["memory"] == long["memory"]


def test_a_source_is_measured_or_stated_or_taken_as_one_epoch(tmp_path):
    write_corpus(tmp_path / "语料 a", ["x" * 99_999], tokenizer="bytes")
    sources = "{here: {path: 语料 a}, stated: {path: 's3://b/c', dtype: uint32, stock: 1M},"
    sources += " far: {path: 's3://b/d', weight: 2}}"
    report = plan("bare.yaml", f"data.sources={sources}", "train={batch_size: 8, length: 100 steps}", "data.seq_len=10")
    found = {name: input_named(report, f"Source {name}") for name in ("here", "stated", "far")}
    assert {name: (item["value"], item["basis"]) for name, item in found.items()} == {
        "here": (100_000, "measured"),
        "stated": (1_000_000, "assumed"),
        "far": (4_000, "assumed"),
    }
    assert report["corpus_bytes"] == 2 * 100_000 + 4 * 1_000_000 + 2 * 4_000


@pytest.mark.parametrize("key", ["data.sources.web.path", "model.init_from"])
def test_no_store_is_asked_for_the_vocabulary(key, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as store:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{store.getsockname()[1]}")
        said = call("plan", "bare.yaml", f"{key}=s3://bucket/x").expect(0).err
        assert not select.select([store], [], [], 0)[0]
    assert "model.vocab_size is not set" in said and "s3://bucket/x is in a remote store" in said


@pytest.mark.parametrize(
    ("override", "warning"),
    [
        ("mesh.fsdp=1", "Shard the state"),
        ("data.seq_len=131072", "train.microbatches"),
        ("mesh={data: 3, fsdp: 8}", "but the job has 128"),
        ("mesh.tensor=16", "spans hosts"),
        ("train.batch_size=1000", "does not divide"),
        ("cluster.deadline=1 day", "times the devices' peak"),
        ("cluster.mfu=0.7", "MFU of 70.0%"),
        ("cluster.storage.size=3 TB", "cluster.storage.size"),
        ("cluster.storage.archive_size=1 TB", "checkpoint.archive.keep"),
        ("cluster.storage.read=1 GB/s", "reads 1 GB/s, below its target of 4 GB/s"),
        ("cluster.storage.write=100 MB/s", "writes 100 MB/s, below its target of 315 MB/s"),
        ("checkpoint.deadline=1 min", "checkpoint.deadline"),
        ("checkpoint.archive.path=null", "checkpoint.archive.path"),
        ("checkpoint.every=1 step", "training will wait"),
        ("checkpoint.every=3h", "checkpoint.every: auto"),
        ("checkpoint.every=never", "would not end"),
        ("data.max_epochs=1.5", "max_epochs"),
    ],
)
def test_what_does_not_fit_is_named(override, warning):
    assert not plan("7b.yaml")["warnings"]
    assert warnings_about(plan("7b.yaml", override), warning)


def test_failures_scale_with_the_number_of_gpus_unless_a_time_is_given():
    def mtbf(*overrides):
        return plan("7b.yaml", *overrides)["saving"]["times"]["mtbf"]

    assert mtbf() == 6 * 3600
    assert mtbf("cluster.failures.gpus=64") == 3 * 3600
    assert mtbf("cluster.failures=null") == pytest.approx(54 * 86400 / 419 * 16384 / 128)
    assert mtbf("cluster.failures=null", "checkpoint.mean_time_between_failures=2h") == 2 * 3600


def test_retention_settings_change_the_space():
    def ours(*overrides):
        return plan("7b.yaml", "train.length=10000 steps", "checkpoint.every=100 steps", *overrides)["ours"]

    assert ours()["copies"] == 4
    assert ours("checkpoint.keep_every=250")["copies"] == 4 + 10_000 // 250
    assert ours("checkpoint.keep_every=2500 steps", "checkpoint.every=never")["copies"] == 1 + 4
    assert ours("checkpoint.keep_every=1 token")["copies"] == 4 + 10_000
    assert ours("checkpoint.every=never")["copies"] == 1
    assert ours("checkpoint.archive.every=3000 steps")["archive_copies"] == 4
    assert ours("checkpoint.archive={every: 100 steps, keep: 7}")["archive_copies"] == 7


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.length=1 token"],
        ["train.length=9e18 steps", "checkpoint.every=1 token"],
        ["cluster={deadline: 1ms, restart: 0s, save_stall: 0s, price: 0}"],
        ["cluster.failures={count: 9e18, time: 1ms, gpus: 1}", "checkpoint.every=auto"],
        ["cluster={hosts: 9e18, storage: {read: 1 B/s, write: 1 B/s, size: 0 B}}"],
        ["cluster.failures=null", "checkpoint={mean_time_between_failures: 0s, every: 1ms}"],
    ],
)
def test_extreme_inputs_give_finite_figures(overrides):
    report = plan("7b.yaml", *overrides)
    assert report["compute"]["days"] > 0
    assert report["timing"].pop("local_interval") is report["saving"]["times"].pop("local") is None
    assert "null" not in json.dumps([report[key] for key in ("timing", "saving", "ours", "reading")])
    call("plan", "7b.yaml", *overrides).expect(0)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("cluster.gpu=H1000", "cluster.gpu_tflops"),
        ("cluster.storage.read=100 Gb/s", "bytes a second"),
        ("cluster.mfu=40", "cluster.mfu"),
        ("--plot=waste.gif", ".svg"),
        ("--plot=absent/waste.svg", "cannot be written"),
        ("--measured=absent", "no measurements"),
    ],
)
def test_bad_input_is_refused(argument, message):
    assert message in call("plan", "7b.yaml", argument).expect(2).err


def test_a_device_that_is_not_in_the_table_can_be_described():
    report = plan("7b.yaml", "cluster={gpu: MI300X, gpu_tflops: 1307, gpu_memory: 192 GB}")
    assert report["compute"]["device_flops"] == pytest.approx(0.4 * 1307e12)
    assert report["memory"]["available"] == pytest.approx(0.9 * 192e9)


def test_the_plot_marks_the_intervals(tmp_path):
    plan("7b.yaml", "checkpoint.every=1h", "--plot", "waste.svg")
    assert "As configured: 60.0 min" in (tmp_path / "waste.svg").read_text()


@pytest.mark.parametrize(
    ("needed", "target"), [(33.3, 40), (23.3, 25), (20, 25), (95, 100), (96, 125), (0.0011, 0.00125)]
)
def test_targets_are_round_and_leave_a_margin(needed, target):
    assert acceptance_target(needed) == pytest.approx(target)
