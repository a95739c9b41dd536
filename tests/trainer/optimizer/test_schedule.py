from pathlib import Path

import pytest

from longstride.data.base.errors import InputError
from longstride.data.base.extensions import REGISTERED
from longstride.trainer.config.loader import validate
from longstride.trainer.config.optimizer import OptimizerConfig
from longstride.trainer.optimizer.schedule import learning_rate
from support.commands import call
from support.runs import metrics, tiny_config

EXAMPLE = (Path(__file__).parents[3] / "examples/inverse_sqrt.py").read_text()


def rates(steps, total=110, tokens=lambda step: 1000 * step, **settings):
    config = validate(OptimizerConfig, {"lr": 1, "warmup": "10 steps"} | settings, "test")
    return [
        learning_rate(config, step=step, tokens=tokens(step), total_steps=total, total_tokens=tokens(total))
        for step in steps
    ]


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"schedule": "cosine"}, [0.1, 1, 0.1 + 0.45 * (1 + 0.5**0.5), 0.55, 0.12203, 0.1]),
        ({"schedule": "linear"}, [0.1, 1, 0.775, 0.55, 0.19, 0.1]),
        ({"schedule": "wsd", "decay": "20 steps", "final_lr_ratio": 0}, [0.1, 1, 1, 1, 0.5, 0]),
        ({"schedule": "wsd", "final_lr_ratio": 0}, [0.1, 1, 1, 1, 10 / 22, 0]),
        ({"schedule": "constant"}, [0.1, 1, 1, 1, 1, 1]),
        ({"schedule": "linear", "horizon": "60 steps"}, [0.1, 1, 0.55, 0.1, 0.1, 0.1]),
    ],
)
def test_formulas(settings, wanted):
    assert rates([1, 10, 35, 60, 100, 110], **settings) == pytest.approx(wanted, abs=1e-5)


def test_a_warm_up_in_tokens_makes_the_schedule_follow_tokens():
    found = rates([1, 2, 6, 10], 10, lambda step: step**2, warmup="4 tokens", schedule="linear", final_lr_ratio=0)
    assert found == pytest.approx([0.25, 1, 2 / 3, 0])


def test_one_token_still_counts_after_ten_trillion():
    before, after = rates([10**13, 10**13 + 1], 2 * 10**13, lambda step: step, warmup="1 token", schedule="linear")
    assert 0 < before - after < 1e-13


def test_runs_with_no_warm_up_or_shorter_than_it():
    assert rates([1, 2], total=2, warmup="0 steps", schedule="linear") == pytest.approx([0.55, 0.1])
    assert rates([5], total=5) == [0.5]
    assert rates([10], total=10) == [1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"schedule": "wsd", "decay": "1B tokens"}, "same unit"), ({"decay": "5 steps"}, "the schedule is cosine")],
)
def test_contradictions_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        rates([1], **settings)


@pytest.mark.parametrize("share", [-0.1, float("nan"), float("inf"), None, "1"])
def test_a_registered_schedule_must_return_a_share(monkeypatch, share):
    monkeypatch.setitem(REGISTERED, "schedule", {"odd": lambda point: share})
    with pytest.raises(InputError, match=f"optimizer.schedule: odd returned {share!r} at 20 steps"):
        rates([20], schedule="odd")


@pytest.mark.usefixtures("one_device")
def test_a_registered_schedule_is_planned_trained_and_pinned(tmp_path, monkeypatch):
    def command(*words, text=EXAMPLE, schedule="inverse_sqrt", options="{power: 1}"):
        monkeypatch.setitem(REGISTERED, "schedule", {})
        (module := tmp_path / f"copy{len(list(tmp_path.iterdir()))}.py").write_text(text)
        settings = f"optimizer={{lr: 0.006, warmup: 2 steps, schedule: {schedule}, schedule_options: {options}}}"
        return call(*words, tiny_config(tmp_path), settings, f"extensions.modules=[{module}]")

    planned = command("data", "plan", "--json").expect(0).json["learning_rate"]
    assert {rate["step"]: rate["lr"] for rate in planned}[6] == pytest.approx(0.002)
    assert "unexpected keyword argument 'powr'" in command("plan", options="{powr: 1}").expect(2).err
    for stop in (3, 4):
        command("train", f"--stop-at={stop}").expect(0)
    assert [record["lr"] for record in metrics(tmp_path / "run")] == pytest.approx([0.003, 0.006, 0.004, 0.003])
    edited = EXAMPLE.replace("return", "return 0 if point.now > 20 else")
    assert "the code of schedule inverse_sqrt" in command("train", text=edited).expect(2).err
    without_it = {"text": "", "schedule": "constant", "options": "{}"}
    assert "optimizer.schedule: inverse_sqrt -> constant" in command("train", **without_it).expect(2).err
    command("train", "--stop-at=5", "--accept-changes", **without_it).expect(0)
    assert metrics(tmp_path / "run")[-1]["lr"] == 0.006
