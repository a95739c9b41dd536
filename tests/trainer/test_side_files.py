"""Files that hold no training state never stop `train`, `status` or `report`, whatever is in them."""

import json
import random
import shutil

import pytest

from longstride.trainer.checkpoint.policy.cadence import FailureHistory
from longstride.trainer.metrics.events import append_record, warn_once
from support.commands import call
from support.evaluated import EVALUATING, evaluated_run  # noqa: F401
from support.runs import metrics, trajectory

SIDE_FILES = [
    "events.jsonl",
    "metrics.jsonl",
    "eval.jsonl",
    "activity.json",
    "doctor.json",
    "recipe.json",
    "config.yaml",
]
RUBBISH = [b"", b"\x00\xff" * 50, b"[]\n", b'{"event": 3, "step": "x", "save_seconds": []}\n', b"[" * 100_000 + b"\n"]
ODD_VALUES = [
    None,
    "text",
    "\ud800",
    -1,
    0,
    3,
    0.5,
    10**18,
    10**400,
    1e308,
    1e-320,
    float("nan"),
    True,
    [],
    {},
    {"a": []},
]
OPEN_STRETCH = {"version": 1, "since": 1, "until": 2, "from_step": 0, "step": 1, "seconds": {"step": 1}}


@pytest.fixture
def run(evaluated_run, tmp_path):  # noqa: F811
    run = shutil.copytree(evaluated_run, tmp_path / "run")
    (run / "activity.json").write_text(json.dumps(OPEN_STRETCH | {"alive": 2, "phase": "step"}))
    (run / "doctor.json").write_text(json.dumps({"save_seconds": 3, "save_stall_seconds": 1}))
    warn_once.cache_clear()
    return run


def train(evaluated_run, run, *more):  # noqa: F811
    return call("train", evaluated_run.with_suffix(".yaml"), *EVALUATING, f"run.dir={run}", *more)


def spoil(value, dice):
    """Change or rename one entry, at any depth."""
    key = dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and dice.random() < 0.85:
        spoil(value[key], dice)
    elif isinstance(value, dict) and dice.random() < 0.25:
        value[f"{key}x"] = value.pop(key)
    else:
        value[key] = json.loads(json.dumps(dice.choice(ODD_VALUES)))


def spoil_records(run, dice):
    for name in SIDE_FILES[:-1]:
        text = (run / name).read_text()
        records = [json.loads(part) for part in (text.splitlines() if name.endswith("l") else [text])]
        for record in records:
            if dice.random() < 0.7:
                spoil(record, dice)
        (run / name).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.chaos) for seed in range(4, 60))])
def test_odd_fields_stop_nothing(run, seed):
    whole, dice = {name: (run / name).read_bytes() for name in SIDE_FILES}, random.Random(seed)
    for _ in range(15):
        for name, content in whole.items():
            (run / name).write_bytes(content)
        spoil_records(run, dice)
        call("status", run).expect(0)
        assert call("status", run, "--json").expect(0).json["last_verified"]["step"] == 12
        assert FailureHistory.of_run(run).interval(3600) >= 0
    call("report", run, "--json").expect(0)


@pytest.mark.parametrize("content", RUBBISH, ids=range(len(RUBBISH)))
def test_rubbish_stops_nothing_and_is_named(run, content):
    for name in SIDE_FILES:
        (run / name).write_bytes(content)
    warnings = call("status", run).expect(0).err + call("report", run).expect(0).err
    named = {name for name in SIDE_FILES if str(run / name) in warnings}
    assert named >= {"activity.json", "recipe.json", *SIDE_FILES[:3] * bool(content)}


def test_training_goes_on_as_it_would_have(evaluated_run, run):  # noqa: F811
    shutil.rmtree(run / "checkpoints/12")
    (run / "doctor.json").write_bytes(b"")
    (run / "activity.json").write_text(json.dumps(OPEN_STRETCH | {"version": 3}))
    (run / "eval.jsonl").write_text('{"version": 3, "step": 5}\n')
    (run / "events.jsonl").write_text((run / "events.jsonl").read_text().replace("lost_seconds", "most_seconds"))
    for name in ("recipe.json", "config.yaml", "lineage.json"):
        (run / name).write_bytes(RUBBISH[1])
    warnings = train(evaluated_run, run).expect(0).err
    assert all(str(run / name) in warnings for name in ("doctor.json", "activity.json", "eval.jsonl", "events.jsonl"))
    assert trajectory(run) == trajectory(evaluated_run)


@pytest.mark.parametrize("left", ["metrics.jsonl", "events.jsonl", "lineage-copy.json"])
def test_any_sign_of_progress_forbids_a_start_from_zero(evaluated_run, run, left):  # noqa: F811
    for path in run.iterdir():
        if path.name not in (left, "config.yaml"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = metrics(run)
    assert "does not start such a run from zero" in train(evaluated_run, run).expect(1).err
    assert metrics(run) == before

    shutil.copytree(evaluated_run / "checkpoints/12", run / "checkpoints/12")
    assert "Resuming from step 12" in train(evaluated_run, run).expect(0).err


def test_a_rewind_to_zero_is_the_way_to_begin_again(evaluated_run, run):  # noqa: F811
    shutil.rmtree(run / "checkpoints")
    for path in run.glob("lineage*"):
        path.unlink()
    train(evaluated_run, run, "--rewind=0", "--stop-at=2").expect(0)
    assert trajectory(run) == trajectory(evaluated_run)[:2]


@pytest.mark.parametrize("damage", [{"windows": {}}, {"first_step": 0}, {"first_row": 10**400}])
def test_a_recipe_whose_phases_make_no_sense_is_passed_over(run, damage):
    saved = json.loads((run / "recipe.json").read_text())
    saved["recipe"]["phases"][0] |= damage
    (run / "recipe.json").write_text(json.dumps(saved))
    assert "damaged at phases" in call("report", run).expect(0).err


def test_a_number_too_large_for_a_float_stops_no_report(run):
    append_record(run / "events.jsonl", {"event": "restored", "time": 1, "seconds": 10**400})
    append_record(run / "eval.jsonl", {"step": 12, "sets": {"a": {"perplexity": 10**400}}})
    call("report", run).expect(0)
    assert "n/a" in (run / "report.html").read_text()
