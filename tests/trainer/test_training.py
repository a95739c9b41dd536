"""Whole runs, in this process, on two of its simulated devices unless a test says otherwise."""

import math
import os
import shutil
import signal

import numpy as np
import pytest

from longstride.data.corpus.manifest import write_corpus
from longstride.trainer import step_queue
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.config.loader import load_config
from support.commands import call, only_devices
from support.runs import assert_same_run, events, metrics, records, snapshot, steps, tiny_config, trajectory

pytestmark = pytest.mark.usefixtures("one_compilation")


@pytest.fixture(scope="module")
def one_compilation():
    """Jobs in one process would each trace the step anew; those whose configs differ only in run.dir share it."""
    made, compile_step = {}, step_queue.compile_step

    def shared(config, mesh, shape, **named):
        key = (config.model_dump_json(exclude={"run": {"dir"}}), mesh, shape)
        return made.get(key) or made.setdefault(key, compile_step(config, mesh, shape, **named))

    with pytest.MonkeyPatch.context() as patch, only_devices(2):
        patch.setattr(step_queue, "compile_step", shared)
        yield


@pytest.fixture(scope="module")
def control(tmp_path_factory, one_compilation):
    folder = tmp_path_factory.mktemp("control")
    call("train", tiny_config(folder), "log.tensorboard=true").expect(0)
    return folder / "run"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(tmp_path):
    config = tiny_config(tmp_path)
    return lambda *arguments, code=0: call("train", config, *arguments).expect(code)


@pytest.fixture
def at_step(monkeypatch):
    """`at_step(n, action)`: once, just before step n is launched. The action may return a new state."""
    actions, launch = {}, step_queue.StepQueue.launch

    def launching(self, step, state, *rest):
        return launch(self, step, actions.pop(step, lambda _: None)(state) or state, *rest)

    monkeypatch.setattr(step_queue.StepQueue, "launch", launching)
    return actions.__setitem__


def test_a_run_leaves_its_config_metrics_and_checkpoints(control):
    lines = metrics(control)
    assert [(line["step"], line["tokens"]) for line in lines] == [(n, n * 8 * 32) for n in range(1, 31)]
    assert lines[-1]["targets"] == sum(line["step_targets"] for line in lines) < lines[-1]["tokens"]
    assert lines[-1]["loss"] < lines[0]["loss"] - 1 and all(line["step_seconds"] > 0 for line in lines)
    assert all(0 < line["slowest_rank_seconds"] < 60 and line["device_memory_bytes"] is None for line in lines)
    assert not events(control, "loss_spike")
    assert len({line["batch_hash"] for line in lines}) == 30
    assert steps(control) == [10, 20, 30]
    assert load_config(control / "config.yaml").model.dropout == 0.1
    [board] = (control / "tensorboard").iterdir()
    assert board.read_bytes().count(b"train/loss\x15") == 30


def test_three_starts_equal_one(train, run, control):
    train("--stop-at", 10, "data.prefetch=64")
    train("--stop-at", 20, "data.prefetch=0")
    train()
    assert_same_run(run, control)
    before = snapshot(run / "checkpoints")
    train()
    assert snapshot(run / "checkpoints") == before and trajectory(run) == trajectory(control)


def test_a_run_falls_back_and_logs_no_step_twice(train, run, control):
    train("--stop-at", 25)
    (run / "checkpoints/25/items/iterator.json").write_text("{}")
    output = train().err
    assert "Step 25 in the run folder is damaged" in output
    assert "error: " not in output  # The supervisor would take that for a crash, and hide it.
    assert_same_run(run, control)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_saves_a_fixed_number_of_steps_later(train, run, control, at_step, number):
    at_step(4, lambda _: os.kill(os.getpid(), number))
    train(code=75)
    assert steps(run) == [7] and trajectory(run) == trajectory(control)[:7]


def test_a_time_limit_exits_75_and_a_stop_file_0(train, run, control, at_step, monkeypatch):
    monkeypatch.setattr("longstride.trainer.distributed.stop_requests._LOOK_EVERY", 0)
    train("run.time_limit=1ms", code=75)
    at_step(12, lambda _: (run / "STOP").touch())
    train()
    assert "Remove it" in train().err and steps(run) == [3, 10, 15]
    (run / "STOP").unlink()
    train()
    assert_same_run(run, control)


@pytest.mark.parametrize(
    ("every", "saved"), [("never", [9]), ("1000 tokens", [4, 8, 9]), ("1ms", None), ("auto", None)]
)
def test_cadences(train, run, every, saved):
    run.mkdir()
    (run / "doctor.json").write_text('{"save_stall_seconds": 1e-12, "save_seconds": 0}')
    train("--stop-at", 9, f"checkpoint.every={every}", "checkpoint.keep=9")
    assert steps(run) == saved if saved else len(steps(run)) > 1


@pytest.mark.parametrize(
    ("change", "diff"),
    [
        ("optimizer.lr=1e-3", "optimizer.lr: 0.003 -> 0.001"),
        ("run.seed=1", "seed"),
        ("data.sources.code.weight=9", "weight"),
        ("train.length=60 steps", "the learning rate of step 10"),
    ],
)
def test_a_change_of_course_must_be_asked_for(train, run, control, change, diff):
    train("--stop-at", 10)
    before = snapshot(run)
    refusal = train(change, code=2).err
    assert diff in refusal and "--accept-changes" in refusal
    assert all(snapshot(run)[name] == before[name] for name in before if name not in ("events.jsonl", ".claim"))
    train(change, "--accept-changes", "--stop-at", 12)
    train(change, "--stop-at", 14)
    assert trajectory(run)[:10] == trajectory(control)[:10] and trajectory(run)[10:] != trajectory(control)[10:14]
    assert len(events(run, "config_changed")) == 1


def test_a_changed_shape_is_refused_by_name_even_if_asked_for(train):
    train("--stop-at", 1)
    assert "params/layers/mlp/down" in train("model.mlp_dim=96", "--accept-changes", code=2).err


def test_the_mesh_and_microbatching_may_change_freely(train, run, control):
    train("--stop-at", 10)
    with only_devices(8):
        train("mesh={data: 2, fsdp: 2, tensor: 2}", "train.microbatches=2", "--stop-at", 12)
    assert trajectory(run, ["batch_hash", "lr"]) == trajectory(control, ["batch_hash", "lr"])[:12]


def test_the_rate_follows_its_formula_through_resumes_and_a_longer_plateau(train, run):
    schedule = ("optimizer.schedule=wsd", "optimizer.decay=10 steps", "optimizer.final_lr_ratio=0")
    train(*schedule, "--stop-at", 3)
    train(*schedule, "--stop-at", 12)
    train(*schedule, "train.length=40 steps", "--stop-at", 35)
    train(*schedule, "train.length=40 steps")
    expected = [3e-3 * min(n / 5, 1, (40 - n) / 10) for n in range(1, 41)]
    assert [line["lr"] for line in metrics(run)] == pytest.approx(expected)


def test_rewinding_starts_a_generation(train, run, control):
    train()
    train("--rewind", 10, "--stop-at", 25)
    assert steps(run) == [10, 20, 25] and locate(run).generation == 1
    assert [line["step"] for line in records(run / "set-aside/generation-0-metrics.jsonl")] == list(range(11, 31))
    assert "no good checkpoint of step 30" in train("--rewind", 30, code=2).err
    train()
    assert_same_run(run, control)


def test_a_branch_takes_all_state_and_leaves_its_parent_alone(train, run, control, tmp_path):
    parent = shutil.copytree(control, tmp_path / "parent")
    before = snapshot(parent)
    train("--from", f"{parent}@10", "--stop-at", 15)
    assert snapshot(parent) == before and locate(run).lineage.parent["step"] == 10
    assert "already holds a run" in train("--from", f"{parent}@20", code=2).err
    shutil.rmtree(parent)
    train("--from", f"{parent}@10")
    assert trajectory(run) == trajectory(control)[10:]
    call("compare", run, control).expect(0)


def test_a_run_recovers_from_s3_alone_and_no_credential_is_written(train, run, control, s3):
    archive = (f"checkpoint.archive.path={s3.new_bucket()}", f"checkpoint.archive.options.endpoint_url={s3.endpoint}")
    output = train(*archive, "--stop-at", 20).err
    shutil.rmtree(run)
    output += train(*archive).err
    assert trajectory(run) == trajectory(control)[20:] and steps(run, "archive") == [20, 30]
    call("compare", run, control).expect(0)
    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    assert secret not in output and not any(secret.encode() in content for content in snapshot(run).values())


def test_evaluation_does_not_disturb_training_and_none_is_lost_or_doubled(train, run, control, at_step):
    evaluation = "eval={every: 10 steps, max_tokens: 512, sets: {code: {path: 'builtin:code-validation'}}}"
    at_step(17, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    train(evaluation, code=75)
    train(evaluation, "--stop-at", 20)
    train(evaluation)
    assert [line["step"] for line in records(run / "eval.jsonl")] == [10, 20, 30]
    assert_same_run(run, control)


def scaled(factor):
    return lambda state: state._replace(params=state.params | {"final_norm": state.params["final_norm"] * factor})


def test_files_ask_for_a_save_and_a_trace_and_the_run_goes_on_unchanged(train, run, control, at_step, monkeypatch):
    monkeypatch.setattr("longstride.trainer.distributed.stop_requests._LOOK_EVERY", 0)
    at_step(3, lambda _: (run / "SAVE").touch())
    at_step(14, lambda _: (run / "TRACE").touch())
    assert train("checkpoint.keep=9").err.count("Wrote a profiler trace") == 1
    assert steps(run) == [6, 10, 20, 30] and list((run / "trace").rglob("*.xplane.pb"))
    assert not (run / "SAVE").exists() and not (run / "TRACE").exists()
    assert_same_run(run, control)


def test_a_loss_spike_is_told_once_and_so_is_a_loss_that_stays_high(train, run, at_step):
    at_step(12, scaled(-20.0))
    train("--stop-at", 20, "divergence.patience=5", f"log.alert_command=cat >> {run}/alerts")
    spike, blown_up, _ = records(run / "alerts")
    assert (spike["event"], spike["step"], spike["loss"]) == ("loss_spike", 12, metrics(run)[11]["loss"])
    assert spike["loss"] > 1.5 * spike["usual"] and (blown_up["event"], blown_up["urgent"]) == ("blown_up", True)


def test_a_run_of_non_finite_gradients_stops_the_job(train, run, at_step):
    at_step(13, scaled(math.inf))
    output = train("train.max_skipped_steps=3", f"log.alert_command=cat >> {run}/alerts", code=1).err
    diverged, ended = records(run / "alerts")
    assert (diverged["event"], diverged["first"], ended["event"], ended["exit"]) == ("diverged", 13, "ended", 1)
    assert "Step 13: the gradient is not finite" in output and "diverged: in steps 13 to 15" in output
    assert steps(run) == [10] and [line["loss"] for line in metrics(run)[12:]] == [None] * 3


@pytest.mark.parametrize("factor", [-20.0, math.inf])
def test_a_divergence_is_undone_and_a_replay_agrees(train, run, control, at_step, factor):
    rewinding = ("divergence={rewind: true, patience: 4}", "checkpoint={every: 5 steps, keep: 2}")
    at_step(14, scaled(factor))
    train(*rewinding, "--stop-at", 20, "checkpoint.keep_every=10")
    [rewound] = events(run, "rewound")
    assert (rewound["step"], rewound["skip"]) == (10, 7)
    assert trajectory(run, ["batch_hash"])[10:] == trajectory(control, ["batch_hash"])[17:27]
    first = trajectory(run)
    for step in (15, 20):
        shutil.rmtree(run / f"checkpoints/{step}")
    train(*rewinding, "--stop-at", 20)
    assert trajectory(run) == first


def test_a_divergence_right_after_going_back_returns_to_the_same_step(train, run, at_step):
    at_step(12, lambda state: (at_step(11, scaled(math.nan)), scaled(math.nan)(state))[1])
    train("divergence={rewind: true, patience: 2}", "--stop-at", 18)
    assert [(event["step"], event["skip"]) for event in events(run, "rewound")] == [(10, 3), (10, 2)]


def test_a_divergence_before_any_checkpoint_starts_again_but_only_so_often(train, run, at_step):
    at_step(3, lambda state: (at_step(2, scaled(math.nan)), scaled(math.nan)(state))[1])
    assert "gone back 1 times" in train("divergence={rewind: true, patience: 2, max_rewinds: 1}", code=1).err
    assert [(event["step"], event["skip"]) for event in events(run, "rewound")] == [(0, 4)]


def corpus_of(folder, tokens):
    write_corpus(folder, np.split(tokens, 40), tokenizer="bytes")
    return f"data.sources={{only: {{path: '{folder}'}}}}"


def test_a_bad_token_stops_the_run_before_its_update_with_the_progress_saved(train, run, tmp_path):
    sources = corpus_of(tmp_path / "corpus", np.arange(6400, dtype=np.uint16) % 256)
    [shard] = (tmp_path / "corpus").glob("*.bin")
    shown = call("data", "show", tmp_path / "run.yaml", sources, "--step", 16, "--json").expect(0).json
    offset = shown["rows"][0]["offset"] + 5
    with shard.open("r+b") as file:
        file.seek(2 * offset)
        file.write((300).to_bytes(2, "little"))
    (tmp_path / "corpus/manifest.json").unlink()
    message = train(sources, code=2).err
    assert shard.name in message and f"offset {offset:,}" in message
    assert steps(run) == [10, 15] and len(metrics(run)) == 15


def test_a_corpus_that_is_gone_is_a_fault_until_it_is_named_again(train, run, tmp_path):
    sources = corpus_of(tmp_path / "corpus", np.arange(6400, dtype=np.uint16) % 256)
    train(sources, "--stop-at", 2)
    shutil.move(tmp_path / "corpus", tmp_path / "moved")
    assert "Is a mount missing?" in train(sources, code=70).err
    call("checkpoint", "verify", run).expect(0)
    train(sources.replace("/corpus'", "/moved'"), "--stop-at", 3)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("optimizer.lrr=1", "Did you mean optimizer.lr?"),
        ("data.sources.code.path=nowhere", "nowhere"),
        ("model.vocab_size=100", "model.vocab_size"),
        ("train.batch_size=3", "train.batch_size"),
        ("data.max_epochs=0.0001", "max_epochs"),
        ("--from=nowhere", "no such run"),
        ("run.dir=/proc/run", "cannot be written"),
        ("run.dir=s3://bucket/run", "must be a folder on a file system"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(train, run, mistake, cause):
    result = train(mistake, code=2)
    assert cause in result.err and result.err.count("error:") == 1 and not run.exists()


def test_a_strangers_files_are_not_overwritten(train, run):
    run.mkdir()
    (run / "metrics.jsonl").write_text("mine")
    assert "would overwrite its metrics.jsonl" in train(code=2).err
    assert snapshot(run) == {"metrics.jsonl": b"mine"}
