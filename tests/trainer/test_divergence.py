"""The decisions about a run's health and its rewinds, with no JAX."""

import functools
import math
import random

import pytest

from longstride.trainer.checkpoint.format.lineage import Lineage, Rewind
from longstride.trainer.checkpoint.policy.retention import steps_to_go_back_to
from longstride.trainer.config import Config
from longstride.trainer.config.divergence import DivergenceConfig
from longstride.trainer.config.foreign import as_recorded
from longstride.trainer.run.divergence import DivergedError, Health, LossWatch, check_ending
from longstride.trainer.run.rewinds import DIVERGENCE, SPIKE_REPLAY, rewinds_used, saved_nothing_by

CONFIG = DivergenceConfig()


def watched(losses, new_data_at=1):
    watch = LossWatch.beginning_after(0)
    for step, loss in enumerate(losses, 1):
        yield (watch := watch.after(CONFIG, step, loss, not math.isfinite(loss), step == new_data_at))


@pytest.mark.parametrize(("floor", "noise"), [(2.0, 0.02), (2.0, 0.15), (0.001, 1.0)])
def test_a_healthy_curve_raises_no_alarm_in_5000_steps(floor, noise):
    dice = random.Random(0)
    losses = [9 * 0.98**step + floor * dice.lognormvariate(0, noise) for step in range(5000)]
    for step, watch in enumerate(watched(losses), 1):
        assert not watch.is_blown_up(CONFIG, step) and step - watch.calm < 4 and step - watch.level < 200


@pytest.mark.parametrize(
    "rise",
    [[9.0] * 500, [2 + step / 200 for step in range(1500)], [math.nan] * 30, [9.0, 2.5] * 250],
    ids=["jump", "creep", "nan", "noisy"],
)
def test_a_step_from_before_the_trouble_is_remembered(rise):
    *_, watch = watched(losses := [2.0] * 300 + rise)
    assert watch.is_blown_up(CONFIG, len(losses))
    assert steps_to_go_back_to(range(100, len(losses), 100), watch.sound_steps(len(losses))) & {200, 300}


def test_a_spike_that_passes_and_harder_data_are_forgotten():
    *_, passed = watched([2.0] * 300 + [1e9] * 40 + [2.0] * 200)
    *_, harder = watched([2.0] * 300 + [5.0] * 240, new_data_at=301)
    assert passed.sound_steps(540) == harder.sound_steps(540) == []


@pytest.mark.parametrize(
    ("dtype", "skipped", "is_finite", "is_finished", "is_sound"),
    [
        ("float32", 1, True, True, False),
        ("float32", 1, True, False, True),
        ("float32", 2, True, False, False),
        ("float16", 2, True, True, True),
        ("float16", 1, False, True, False),
        ("float16", 9, True, True, False),
    ],
)
def test_skipped_steps_at_the_end(dtype, skipped, is_finite, is_finished, is_sound):
    watch = LossWatch(30 - skipped, 30 - skipped, is_finite=is_finite)
    check = functools.partial(
        check_ending, Config(model={"compute_dtype": dtype}), Health(skipped), watch, 30, is_finished
    )
    if is_sound:
        assert check() is None
    else:
        with pytest.raises(DivergedError):
            check()


@pytest.mark.parametrize(
    ("reasons", "is_confirming", "used"),
    [("RDRD", False, 2), ("RDR", True, 1), ("RDR", False, 2), ("RRR", True, 2), ("RfD", False, 1), ("", False, 0)],
)
def test_the_replay_of_a_spike_counts_unless_a_skip_takes_its_place(reasons, is_confirming, used):
    names = {"R": SPIKE_REPLAY, "D": DIVERGENCE, "f": "fall-back"}
    assert rewinds_used(Lineage(rewinds=tuple(Rewind(1, names[each]) for each in reasons)), is_confirming) == used


def test_step_0_is_a_choice_only_if_no_checkpoint_has_been_lost():
    story = [{"event": "start", "step": 0}, {"event": "sealed", "step": 15}]
    assert saved_nothing_by(12, story) and not saved_nothing_by(15, story) and not saved_nothing_by(12, [])
    assert saved_nothing_by(12, [{"event": "start", "step": 10}], first=10)


@pytest.mark.parametrize(("active", "learns"), [(1, False), (2, True)])
def test_a_router_that_an_earlier_release_stored_keeps_its_meaning(active, learns):
    stored = {"model": {"experts": {"count": 4, "active": active, "mlp_dim": 8, "normalize": True}}}
    assert as_recorded(stored, "").model.experts.straight_through is learns
    assert Config.model_validate(stored).model.experts.straight_through


@pytest.mark.parametrize("sound", [1, 10, 40])
def test_an_early_blow_up_is_not_taken_for_the_usual_level(sound):
    *_, watch = watched(losses := [4.8] * sound + [300.0] * 4 + [12.0, 7.0] * 40)
    assert watch.is_blown_up(CONFIG, len(losses)) and watch.level == sound


def test_a_lucky_first_batch_is_not_taken_for_the_usual_level():
    *_, watch = watched(([0.5] + [3.0] * 14) * 10)
    assert not watch.is_blown_up(CONFIG, 150)


def test_a_run_may_end_soon_after_a_spike_has_passed():
    *_, watch = watched([2.0] * 7 + [20.0] * 25 + [2.0] * 6)
    assert not watch.is_blown_up(CONFIG, 38)
