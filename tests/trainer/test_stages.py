"""Branches, stages and milestones, in whole runs in this process."""

import shutil

import jax.numpy as jnp
import pytest
import yaml

from longstride.data.base.errors import InputError
from longstride.trainer import step_queue
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.checkpoint.save import write_checkpoint
from longstride.trainer.config.checkpoint import CheckpointConfig
from longstride.trainer.config.loader import load_config
from longstride.trainer.run.branch import warn_of_initial_weights
from longstride.trainer.run.recipe import open_run_data
from longstride.trainer.run.schedule import TrainingSchedule
from longstride.trainer.run.stage import check_stage
from support.commands import call
from support.runs import events, metrics, steps, tiny_config, trajectory

STAGE = (
    "train.length=2560 tokens",
    "optimizer={lr: 1e-3, warmup: 2 steps, schedule: linear, final_lr_ratio: 0}",
    "data.sources.code.weight=0",
    "data.phases=[{after: 4 steps, weights: {code: 1}}]",
    "checkpoint.every=4 steps",
)


@pytest.fixture(scope="module", autouse=True)
def _one_compilation():
    """These jobs differ only in what the host decides, so they can share a step."""
    made, compile_step = [], step_queue.compile_step

    def shared(*arguments, **named):
        made[:] = made or [compile_step(*arguments, **named)]
        return made[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step_queue, "compile_step", shared)
        yield


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    call("train", tiny_config(folder), "--stop-at", 10).expect(0)
    return folder / "run"


@pytest.fixture(scope="module")
def stage(tmp_path_factory, parent):
    folder = tmp_path_factory.mktemp("stage")
    call("train", tiny_config(folder), *STAGE, "--from", parent, "--new-stage").expect(0)
    return folder / "run"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(tmp_path):
    config = tiny_config(tmp_path)
    return lambda *arguments, code=0: call("train", config, *arguments).expect(code)


def test_a_stage_has_its_own_length_and_schedule_while_steps_and_moments_go_on(stage):
    assert trajectory(stage, ["step", "tokens"]) == [(step, step * 256) for step in range(11, 21)]
    rates = [5e-4, 1e-3, *(1e-3 * left / 8 for left in reversed(range(8)))]
    assert [line["lr"] for line in metrics(stage)] == pytest.approx(rates)
    status = call("status", stage, "--json").json
    assert (status["stage_start"], status["step"], status["total_steps"], status["state"]) == (10, 20, 20, "done")
    assert "began after step 10" in call("status", stage).out


def test_the_diff_of_a_branch_is_complete(stage):
    [changed] = events(stage, "config_changed")
    keys = {change.partition(":")[0] for change in changed["changes"]}
    assert keys >= {"train.length", "optimizer.warmup", "data.sources.code.weight", "data.phases.0.after"}
    assert keys >= {"checkpoint.every", "the learning rate of step 11"} and "run.dir" not in keys


def test_a_plan_shows_the_stage_before_it_begins_as_it_does_afterwards(parent, stage, tmp_path):
    ahead = ("data", "plan", tiny_config(tmp_path), *STAGE, "--from", parent, "--new-stage")
    plan = call(*ahead, "--json").expect(0).json
    assert plan == call("data", "plan", stage / "config.yaml", "--json").expect(0).json
    assert [(phase["last_step"], len(phase["sources"])) for phase in plan["phases"]] == [(10, 2), (14, 1), (20, 2)]
    assert [(at["step"], at["lr"]) for at in plan["learning_rate"]] == trajectory(stage, ["step", "lr"])
    assert "The stage is steps 11 to 20" in call(*ahead).out and not (tmp_path / "run").exists()
    assert call("data", "show", stage / "config.yaml", "--step", 12, "--json").json["rows"][0]["source"] == "prose"


def test_a_stage_survives_a_resume_a_rewind_a_requeue_and_the_loss_of_both_folders(train, run, parent, stage, tmp_path):
    parent = shutil.copytree(parent, tmp_path / "parent")
    config = (*STAGE, f"checkpoint.archive.path={tmp_path / 'archive'}")
    begin = (*config, "--from", parent, "--new-stage")
    train(*begin, "--stop-at", 11)
    assert "begun with --new-stage" in train(*config, "--from", parent, code=2).err
    assert "Beginning a new stage" in train(*config, "--rewind", 0, "--stop-at", 13).err
    shutil.rmtree(parent)
    assert "no such run" in train(*config, "--rewind", 0, code=2).err and steps(run) == [10, 12, 13]
    train(*begin, "--rewind", 12, "--stop-at", 15)
    train(*config, "--stop-at", 17)
    assert trajectory(run) == trajectory(stage)[:7]
    shutil.rmtree(run)
    assert "Resuming from step 17" in train(*begin).err
    assert trajectory(run) == trajectory(stage)[7:]
    assert call("compare", run, stage, "--json").json["identical"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train.length=10 steps",), "add --new-stage"),
        (("train.length=2560 tokens",), "ends at step 10"),
        (("--new-stage", "--stop-at=10"), "Step numbers go on"),
    ],
)
def test_a_branch_that_would_train_nothing_is_refused_and_leaves_no_run(train, run, parent, arguments, message):
    error = train("--from", parent, *arguments, code=2).err
    assert "would train nothing" in error and message in error and not run.exists()


def test_a_stage_needs_a_parent_and_a_plain_branch_says_that_its_warm_up_is_over(train, parent, tmp_path):
    assert "--new-stage needs --from" in train("--new-stage", code=2).err
    plan = call("data", "plan", tiny_config(tmp_path), "optimizer.warmup=3 steps", "--from", parent).expect(0)
    assert "warmup is over by step 10" in plan.err


CHANGING = (
    "data.ramp={start: 4, over: 2 steps}",
    "data.phases=[{after: 3 steps, weights: {code: 0}, seq_len: 64, batch_size: 16}]",
)
GOING_ON = ("data.sources.code.weight=0", "data.seq_len=64", "train.batch_size=16")


def undone(tmp_path, stage, parent=CHANGING, step=5):
    """The keys for which a stage is refused, after a parent with these overrides."""
    before, after = (load_config(tiny_config(tmp_path), overrides) for overrides in (parent, stage))
    try:
        check_stage(TrainingSchedule(before, open_run_data(before).recipe), after, step)
    except InputError as error:
        return [line.split()[0] for line in str(error).splitlines()[1:-1]]
    return []


def test_a_stage_may_not_undo_or_repeat_its_parents_changes_unasked(tmp_path):
    settings = ["data.sources.code.weight", "data.seq_len", "train.batch_size"]
    assert undone(tmp_path, CHANGING) == ["data.ramp", "data.phases", *settings]
    assert undone(tmp_path, ()) == undone(tmp_path, (), step=3) == settings
    assert undone(tmp_path, ("data.phases=[{after: 2 steps, weights: {prose: 5}}]", *GOING_ON[1:])) == settings[:1]
    assert undone(tmp_path, GOING_ON) == undone(tmp_path, (), step=2) == undone(tmp_path, (), CHANGING[:1], 1) == []
    assert undone(tmp_path, (*GOING_ON, "data.sources.code.weight=5")) == []
    assert undone(tmp_path, ("data.phases=[{after: 0 steps, weights: {code: 2}}]", *GOING_ON[1:])) == []


def test_a_source_that_an_accepted_change_dropped_comes_back_only_when_asked(train, run, parent, tmp_path):
    main = (f"run.dir={tmp_path / 'main'}", "data.sources.code.weight=0")
    train(*main, "--from", parent, "--stop-at", 11)
    stage = ("--from", tmp_path / "main", "--new-stage", "--stop-at", 12)
    assert "data.sources.code.weight is 2, as when the parent began" in train(*stage, code=2).err and not run.exists()
    train(*stage, "--accept-changes")
    assert metrics(run)[-1]["source_targets"]["code"]


def test_no_run_validates_on_what_its_weights_were_trained_on(parent, run, tmp_path):
    config = tiny_config(tmp_path)
    values = yaml.safe_load(config.read_text())
    del values["data"]["sources"]["code"]
    config.write_text(yaml.safe_dump(values))
    leaking = ("train", config, "eval={sets: {v: {path: 'builtin:code'}}}")
    for start in (("--from", parent, "--new-stage"), ("--from", parent), (f"model.init_from={parent}",)):
        assert "v is not held out" in call(*leaking, *start).expect(2).err
        shutil.rmtree(run, ignore_errors=True)
    call("train", config, "--from", parent, "--new-stage", "--stop-at", 11).expect(0)
    assert "v is not held out" in call(*leaking).expect(2).err


def test_a_stage_that_renames_a_source_is_refused_and_a_plan_shows_what_it_would_repeat(parent, tmp_path):
    config = tiny_config(tmp_path)
    config.write_text(config.read_text().replace("prose:", "text:"))
    stage = (config, "--from", parent, "--new-stage")
    assert "has read as prose" in call("train", *stage).expect(2).err
    assert "of the text of text is read twice" in call("data", "plan", *stage).expect(0).out


def test_initial_weights_meet_another_model_setting_only_if_the_config_states_it(parent, tmp_path, caplog):
    def begin(*overrides):
        config = load_config(tiny_config(tmp_path), overrides)
        warn_of_initial_weights(weights, TrainingSchedule(config, open_run_data(config).recipe))

    model = locate(parent).item("config")["model"]
    weights = write_checkpoint(
        tmp_path / "model", {"x": jnp.zeros(1)}, {"config": {"model": model | {"rope_theta": 77}}}, 0
    )
    with pytest.raises(InputError, match=r"trained with model\.rope_theta: 77"):
        begin()
    begin("model.rope_theta=99")
    assert "another model.rope_theta: 77" in caplog.text


def test_initial_weights_warn_of_the_sources_that_are_read_again(train, parent):
    sources = "data.sources={renamed: {path: 'builtin:code'}, fresh: {path: 'builtin:prose-validation'}}"
    warnings = train(f"model.init_from={parent}", sources, "--stop-at", 1).err
    assert "of source renamed, and this run will repeat" in warnings and "source fresh" not in warnings


@pytest.mark.parametrize(
    ("every", "kept"), [("4", [4, 8, 11]), ("1000 tokens", [4, 8, 11]), ("3 steps", [3, 6, 9, 11])]
)
def test_milestones_are_saved_and_kept_whatever_the_cadence(train, run, every, kept):
    config = ("checkpoint={every: 1h, keep: 1}", f"checkpoint.keep_every={every}")
    train(*config, "--stop-at", 5)
    train(*config, "--stop-at", 11)
    assert steps(run) == kept
    assert load_config(run / "config.yaml").checkpoint.keep_every == CheckpointConfig(keep_every=every).keep_every


def test_a_milestone_is_no_difference_between_two_runs(train, run, parent):
    train("checkpoint.keep_every=2500 tokens", "--stop-at", 10)
    assert "milestone" in locate(run).item_hashes and call("compare", run, parent, "--json").json["identical"]


@pytest.mark.parametrize("value", ["1h", "-5", "2.5 steps", "[1]"])
def test_a_milestone_must_be_in_steps_or_tokens(train, value):
    assert "checkpoint.keep_every" in train(f"checkpoint.keep_every={value}", code=2).err
