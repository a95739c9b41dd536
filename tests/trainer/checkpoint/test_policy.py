"""What to keep, when to save and which steps are the run's own: no storage and no JAX."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longstride.data.base.errors import InputError
from longstride.data.base.units import Span
from longstride.trainer.checkpoint.format.lineage import Lineage, Rewind, reconcile
from longstride.trainer.checkpoint.policy.cadence import FailureHistory, SaveClock, crosses, wasted_share, young_daly
from longstride.trainer.checkpoint.policy.retention import steps_to_prune
from longstride.trainer.config.checkpoint import CheckpointConfig


def test_pruning_spares_the_newest_the_multiples_and_the_held():
    assert steps_to_prune(range(10, 101, 10), keep=3, keep_every=40, held=[20]) == [10, 30, 50, 60, 70]


@given(st.sets(st.integers(1, 50), min_size=1), st.integers(1, 5))
def test_the_newest_always_stay(verified, keep):
    assert verified - set(steps_to_prune(verified, keep=keep)) == set(sorted(verified)[-keep:])


def test_a_cadence_in_tokens_fires_on_crossing_a_multiple():
    fired = [n for n in range(1, 11) if crosses(Span(1000, "tokens"), (n - 1, 300 * (n - 1)), (n, 300 * n))]
    assert fired == [4, 7, 10]
    assert not any(crosses(every, (0, 0), (10**9, 10**9)) for every in ("never", "auto", Span(1, "seconds")))


@pytest.mark.parametrize(("cost", "minutes", "percent"), [(600, 51, 33), (60, 18, 10)])
def test_young_and_daly(cost, minutes, percent):
    mtbf = 54 * 86400 / 419
    interval = young_daly(cost, mtbf)
    assert (round(interval / 60), round(100 * wasted_share(interval, cost, mtbf))) == (minutes, percent)


def test_auto_follows_the_measured_cost_and_is_never_shorter_than_a_save():
    clock = SaveClock(CheckpointConfig(every="auto", mean_time_between_failures="10000s"), FailureHistory())
    for _ in range(5):
        clock.step_done(1.0)
    clock.save_started(blocked_seconds=1.5)
    clock.step_done(1.5)
    assert clock.save_finished(save_seconds=30) == 2.0
    assert clock.interval == pytest.approx(young_daly(2.0, 10_006.5))
    assert not clock.due
    clock.passed(250)
    assert clock.due
    clock.save_started(blocked_seconds=0.01)
    clock.save_finished(save_seconds=500)
    assert clock.interval == 500


def test_failures_are_starts_that_did_not_stop_well():
    story = [("start", 0, {}), ("save", 100, {}), ("start", 150, {}), ("stop", 200, {"outcome": "preempted"})]
    story += [("start", 900, {}), ("save_cost", 950, {"lost_seconds": 3, "save_seconds": 7})]
    seen = FailureHistory.from_events([{"event": kind, "time": time, **rest} for kind, time, rest in story], {})
    assert seen == FailureHistory(running_seconds=200, failures=2, save_cost=3, save_seconds=7)
    assert seen.interval(assumed_mtbf=1000) == young_daly(3, 400)


def test_going_back_abandons_later_steps_of_all_earlier_generations():
    lineage = Lineage().rewound(Rewind(20, "", skip=5)).rewound(Rewind(10, "", skip=7)).rewound(Rewind(15, ""))
    held = [(generation, step) for generation in range(5) for step in (10, 15, 20) if lineage.holds(generation, step)]
    assert held == [(0, 10), (1, 10), (2, 10), (2, 15), (3, 10), (3, 15), (3, 20)]
    assert [rewind.skip for rewind in lineage.skips_since(0)] == [7]
    assert lineage.skips_since(2) == []
    assert (lineage.data_between(5, 12), lineage.data_between(10, 12)) == (7 + 7, 2)


def test_a_fall_back_starts_a_generation_but_undoes_no_jump_in_the_data():
    lineage = Lineage().rewound(Rewind(20, "divergence", skip=5)).changed_by("a", head=30)
    assert lineage.resumed_at(30) == lineage
    fallen = lineage.resumed_at(10)
    assert (fallen.generation, fallen.holds(0, 20), fallen.holds(0, 10)) == (2, False, True)
    assert fallen.skips_since(0) == fallen.chosen_rewinds() == list(lineage.rewinds)


def test_the_same_rewind_in_two_starts_gives_two_generations():
    one, other = ((past := Lineage()).rewound(Rewind(10, "test")), past.rewound(Rewind(10, "test")))
    assert one.generation_name(1) != other.generation_name(1)
    assert past.leads_to(one, 10) and not one.leads_to(other, 20)


def test_a_record_is_replaced_only_by_one_that_has_grown_from_it():
    past = Lineage(run_dir="here").changed_by("a")
    ours, theirs = past.changed_by("b"), past.changed_by("c")
    assert reconcile(ours, past, "here", "") == reconcile(past, ours, "here", "") == ours
    for local, archived, run_dir in [(ours, theirs, "here"), (past, theirs, "elsewhere")]:
        with pytest.raises(InputError, match="belongs to another copy"):
            reconcile(local, archived, run_dir, "")
