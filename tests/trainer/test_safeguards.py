"""What a run keeps, how it ends and what it holds fixed, in whole runs in this process."""

import errno
import math
import os
import shutil
import signal

import pytest

from longstride.trainer import step_queue
from longstride.trainer.checkpoint.format.pieces import PieceReader
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.checkpoint.save import Save
from longstride.trainer.config.loader import dump_config, load_config
from longstride.trainer.replay.spot_checks import SpotChecks
from support.commands import call, only_devices
from support.runs import events, metrics, snapshot, steps, tiny_config, trajectory

SHORT = ("train.length=12 steps", "checkpoint={every: 2 steps, keep: 2}", "optimizer.schedule=constant")


@pytest.fixture(scope="module", autouse=True)
def _one_compilation():
    """Jobs that differ only in what the host decides share a step."""
    made, compile_step = {}, step_queue.compile_step

    def shared(config, *arguments, **named):
        optimizer = config.optimizer.kind, config.optimizer.frozen
        key = (str(config.model.architecture()), optimizer, bool(config.divergence.replay_every), arguments)
        return made.get(key) or made.setdefault(key, compile_step(config, *arguments, **named))

    with pytest.MonkeyPatch.context() as patch, only_devices(1):
        patch.setattr(step_queue, "compile_step", shared)
        yield


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    folder = tmp_path_factory.mktemp("control")
    call("train", tiny_config(folder), *SHORT, "checkpoint.keep=9").expect(0)
    return folder / "run"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(tmp_path):
    config = tiny_config(tmp_path)
    return lambda *arguments, code=0: call("train", config, *SHORT, *arguments).expect(code)


@pytest.fixture
def at_step(monkeypatch):
    """`at_step(n, action)`: once, just before step n is launched. The action may return a new state."""
    actions, launch = {}, step_queue.StepQueue.launch

    def launching(self, step, state, *rest, **named):
        return launch(self, step, actions.pop(step, lambda _: None)(state) or state, *rest, **named)

    monkeypatch.setattr(step_queue.StepQueue, "launch", launching)
    return actions.__setitem__


@pytest.fixture
def wrong_at(monkeypatch):
    """The next replay of each of these steps finds a mismatch."""
    wrong, check = set(), SpotChecks._check

    def checking(self, step, suspects, evidence):
        is_wrong = step in wrong and "repeated" in evidence
        wrong.difference_update([step] * is_wrong)
        check(self, step, [{0}] if is_wrong else suspects, evidence)

    monkeypatch.setattr(SpotChecks, "_check", checking)
    return wrong.add


def scaled(factor):
    return lambda state: state._replace(params=state.params | {"final_norm": state.params["final_norm"] * factor})


@pytest.mark.parametrize(("before", "after"), [("3 steps", "0"), ("768 tokens", "100")])
def test_milestones_stay_in_both_tiers_whatever_the_config_says_later(train, run, tmp_path, before, after):
    tiers = ("checkpoint.keep=1", f"checkpoint.archive={{path: '{tmp_path}/archive', every: 1 steps, keep: 1}}")
    train(*tiers, f"checkpoint.keep_every={before}", "--stop-at=7")
    train(*tiers, f"checkpoint.keep_every={after}", "--stop-at=8")
    assert steps(run) == steps(run, "archive") == [3, 6, 8]


def test_no_later_step_is_saved_in_any_tier_while_a_milestone_is_missing(train, run, control, tmp_path, monkeypatch):
    settings = ("checkpoint={every: never, keep_every: 5}", f"checkpoint.local={{dir: '{tmp_path}/m', every: 1 steps}}")

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Save, "_commit", full)
        assert "Step 5 is a milestone" in train(*settings, code=70).err
    assert "Resuming from step 4" in train(*settings, "--stop-at=6").err
    assert steps(run) == [5, 6] and trajectory(run) == trajectory(control)[:6]


@pytest.mark.parametrize(("factor", "at", "symptom"), [(1e30, 5, "gradient was not finite"), (-300.0, 5, "times its")])
def test_a_run_that_ends_in_trouble_exits_1_and_keeps_a_sound_step(train, run, tmp_path, at_step, factor, at, symptom):
    settings = ("divergence.patience=4", f"checkpoint.archive={{path: '{tmp_path}/archive', every: 1 steps, keep: 1}}")
    at_step(at + 1, scaled(factor))
    assert symptom in train(*settings, code=1).err and steps(run) == [4, 10, 12] and 4 in steps(run, "archive")
    assert symptom in train(*settings, code=1).err
    assert call("status", run, "--json").json["state"] == "diverged"
    train(*settings, "--rewind=4", "--stop-at=5")


def test_the_last_step_alone_can_spoil_a_run_and_is_skipped_with_rewinds_on(train, run, at_step):
    at_step(12, scaled(1e30))
    assert "in steps 12 to 12" in train(code=1).err
    train("divergence.rewind=true")
    assert [(event["step"], event["skip"]) for event in events(run, "rewound")] == [(10, 2)]


def test_pruning_goes_on_after_a_spike(train, run, at_step):
    at_step(4, scaled(-300.0))
    at_step(8, scaled(-1 / 300))
    train()
    assert metrics(run)[5]["loss"] > 20 and steps(run) == [10, 12]


def test_a_rewind_that_a_script_repeats_is_carried_out_once(train, run):
    def starts():
        return [event["step"] for event in events(run, "start")]

    train("--stop-at=4")
    train("--rewind=2", "run.time_limit=1ms", code=75)
    train("--rewind=2", "--stop-at=9")
    assert starts() == [0, 2, 4] and len(events(run, "rewound")) == 1
    train("--rewind=8", "--stop-at=9")
    train("--rewind=8", "--stop-at=9", "optimizer.lr=1e-4", "--accept-changes")
    train("--stop-at=9", "optimizer.lr=1e-4")
    train("--rewind=8", "--stop-at=9", "optimizer.lr=1e-4", "--accept-changes")
    assert starts()[3:] == [8, 8, 9, 8]


@pytest.mark.parametrize("ending", ["length", "--stop-at", "signal"])
def test_a_job_that_replays_checks_its_last_step(train, run, at_step, wrong_at, ending):
    if ending == "signal":
        at_step(7, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    wrong_at(last := 12 if ending == "length" else 9)
    said = train("divergence.replay_every=7", *["--stop-at=9"] * (ending == "--stop-at"), code=70).err
    assert f"step {last} came out differently" in said and steps(run)[-1] == 6


def test_a_mismatch_goes_back_no_further_than_where_replays_began(train, run, control, tmp_path, wrong_at):
    parent = shutil.copytree(control, tmp_path / "parent")
    train("--from", f"{parent}@6", "--stop-at=7")
    shutil.rmtree(parent)
    wrong_at(10)
    train("divergence.replay_every=5", code=70)
    assert steps(run) == [7]
    train("divergence.replay_every=5")
    assert trajectory(run) == trajectory(control)[6:]


def test_a_run_goes_back_to_the_weights_that_it_began_from(train, run, control, tmp_path, wrong_at):
    source = shutil.copytree(control, tmp_path / "source")
    (source / "checkpoints/12").rename(tmp_path / "12")
    settings = (f"model.init_from={source}", "divergence.replay_every=100", "checkpoint.every=never")
    wrong_at(3)
    train(*settings, "--stop-at=3", code=70)
    (tmp_path / "12").rename(source / "checkpoints/12")  # It has trained on.
    assert "checkpoints/10." in train(*settings, "--stop-at=2").err
    assert call("replay", run, "--steps=1:2", "--json").expect(0).json["identical"]
    for change in ("model.init_from=null", f"model.init_from={source}/checkpoints/8", "model.init_std=1"):
        assert "as it did before" in train(*settings, change, "--rewind=0", code=2).err and steps(run) == [2]
    assert "did not begin from" in train(f"model.init_from={source}/checkpoints/8", code=2).err
    train(f"model.init_from={source.rename(tmp_path / 'moved')}", "model.init_std=1", "--stop-at=3")
    assert locate(run).item("beginning")["init_std"] == 0.02


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("optimizer.kind=muon", "optimizer.kind=adamw"),
        pytest.param("optimizer.frozen=[head]", "optimizer.frozen=[]", marks=pytest.mark.slow),
    ],
)
def test_a_stage_may_change_the_optimizer_and_keeps_its_state_only_if_it_has_all(tmp_path, control, first, second):
    for name, parent, change, count in (("a", control, first, 13), ("b", tmp_path / "a", second, 1)):
        stage = ("train.length=1 steps", change, "--from", parent, "--new-stage")
        said = call("train", tiny_config(tmp_path, name), *stage).expect(0).err
        assert PieceReader(locate(tmp_path / name)).read("updates") == count
        assert ("the optimizer's state" in said) == (count == 1) and math.isfinite(metrics(tmp_path / name)[0]["loss"])
    assert locate(f"{tmp_path}/b@13").arrays["params/head"] == locate(tmp_path / "a").arrays["params/head"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("optimizer.frozen=[embedding]", "optimizer.frozen: [] -> ['embedding']"),
        ("optimizer.kind=muon", "optimizer.kind: adamw -> muon"),
    ],
)
def test_a_resume_with_another_optimizer_state_is_refused_by_its_key(train, run, control, change, named):
    shutil.copytree(control, run)
    said = train(change, "--accept-changes", code=2).err
    assert named in said and "--new-stage" in said and "mu/" not in said


@pytest.mark.parametrize("kind", ["yarn", "llama3"])
def test_weights_are_not_stretched_from_a_length_that_they_never_had(train, run, control, tmp_path, kind):
    scaling = f"model.rope_scaling={{kind: {kind}, factor: 2}}"
    assert "original_length=32" in train(scaling, "--from", control, "--new-stage", code=2).err and not run.exists()
    handed_on = tmp_path / "launched.yaml"
    handed_on.write_text(dump_config(load_config(tiny_config(tmp_path), [scaling, f"model.init_from={control}"])))
    assert "original_length=32" in call("train", handed_on).expect(2).err


def test_a_local_step_is_not_given_up_because_a_job_was_started_wrongly(train, run, tmp_path, at_step):
    settings = ("checkpoint.every=1h", f"checkpoint.local={{dir: '{tmp_path}/memory', every: 2 steps}}")
    at_step(6, lambda _: 1 / 0)
    train(*settings, code=70)
    before = snapshot(tmp_path / "memory"), snapshot(run / "local-steps")
    with only_devices(2):
        assert "another mesh" in train(*settings, code=1).err
    assert "is not set" in train(*settings, "checkpoint.local=null", code=1).err
    assert "saved with dir" in train(*settings, f"checkpoint.local.dir={tmp_path}/other", code=1).err
    assert (
        "saved with run folder" in train(*settings, f"run.dir={shutil.copytree(run, tmp_path / 'moved')}", code=1).err
    )
    assert (snapshot(tmp_path / "memory"), snapshot(run / "local-steps")) == before
    assert "Resuming from step 4" in train(*settings, "--stop-at=5").err


def test_a_spike_that_is_replayed_from_before_an_accepted_change_blames_no_host(train, run, at_step):
    train("--stop-at=4")
    at_step(5, scaled(1e30))
    settings = ("divergence={rewind: true, patience: 1, replay_every: 100}", "optimizer.lr=1e-4", "--accept-changes")
    train(*settings, "--stop-at=6")
    assert [(event["step"], event["reason"]) for event in events(run, "rewound")] == [(2, "replay of a spike")]
