import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longstride.data.base.errors import InputError
from longstride.data.base.units import Span
from longstride.data.sampling.recipe import Recipe, continue_recipe
from longstride.data.sampling.reports import plan_report
from support.shards import paper_recipe

AB = {"a": 1, "b": 1}


def rows(recipe, first, last, source=None):
    return [row for step in range(first, last + 1) for row in recipe.rows(step) if source in (None, row.source)]


def resumed(saved, wanted, step, accept=False):
    """As a run does it: the saved recipe has been through a checkpoint."""
    stored = Recipe.from_json(json.loads(json.dumps(saved.to_json(), sort_keys=True)))
    assert stored == saved
    return continue_recipe(stored, wanted, step, accept_changes=accept)


def assert_no_gap_or_repeat(recipe, last_step, source, tokens=10**6):
    read = rows(recipe, 1, last_step, source)
    assert read
    assert read == paper_recipe({source: 1}, batch_size=len(read), tokens=tokens).rows(1)


def test_the_worked_mixture():
    stocks = {"a": 8_000_000, "b": 1_000_000, "c": 1_000_000}
    recipe = paper_recipe({"a": 50, "b": 30, "c": 20}, tokens=stocks, seq_len=100, batch_size=10)
    drawn = recipe.drawn(recipe.steps_for(20_000_000))
    assert [source.tokens for source in drawn.values()] == [10_000_000, 6_000_000, 4_000_000]
    assert [source.epochs for source in drawn.values()] == pytest.approx([1.25, 6, 4], rel=2e-4)


def test_a_source_of_37_rows_gives_each_once_an_epoch():
    read = rows(paper_recipe({"a": 1}, tokens=37 * 10 + 6), 1, 37)
    epochs = [[row.window for row in read[37 * epoch : 37 * (epoch + 1)]] for epoch in range(4)]
    assert all(sorted(windows) == list(range(37)) for windows in epochs)
    assert len(set(map(tuple, epochs))) == 4
    assert [row.epoch for row in read] == [number // 37 for number in range(4 * 37)]


def test_counters_are_exact_past_ten_trillion_tokens():
    recipe = paper_recipe({"a": 2, "b": 1}, tokens=2_500_000_000_001, seq_len=8191, batch_size=3)
    step = recipe.steps_for(10**13)
    assert recipe.tokens_after(step - 1) < 10**13 <= recipe.tokens_after(step) == step * 3 * 8191
    assert {name: drawn.tokens for name, drawn in recipe.drawn(step).items()} == {"a": step * 16382, "b": step * 8191}


def test_a_source_shorter_than_a_row_is_refused_by_name_unless_it_is_never_drawn():
    stocks = {"a": 1000, "stub": 10}
    with pytest.raises(InputError, match="Source stub has 10 tokens, and one row needs 11"):
        paper_recipe({"a": 1, "stub": 1}, tokens=stocks)
    assert paper_recipe({"a": 1, "stub": 0}, tokens=stocks).drawn(5)["stub"] == (0, 0)
    with pytest.raises(InputError, match="Source a has 1,000 tokens"):
        paper_recipe({"a": 1}, tokens=stocks, phases=[{"after": "9 steps", "seq_len": 1000}])


def test_a_phase_with_nothing_to_read_is_refused():
    with pytest.raises(InputError, match="From step 6 on, every source has a weight of 0"):
        paper_recipe({"a": 1}, phases=[{"after": "5 steps", "weights": {"a": 0}}])


@pytest.mark.parametrize("after", ["20 steps", "800 tokens", "761 tokens"])
def test_a_phase_changes_weights_and_adds_a_source_and_each_goes_on_from_its_cursor(after):
    recipe = paper_recipe(AB | {"c": 0}, phases=[{"after": after, "weights": {"a": 5, "c": 2}}])
    assert rows(recipe, 1, 20) == rows(paper_recipe(AB), 1, 20)
    assert Counter(row.source for row in rows(recipe, 21, 40)) == {"a": 50, "b": 10, "c": 20}
    for source in "abc":
        assert_no_gap_or_repeat(recipe, 40, source)


def test_a_ramp_changes_the_batch_size_but_not_the_sequence_of_rows():
    weights = {"a": 0.97, "b": 0.03}
    recipe = paper_recipe(weights, batch_size=8, ramp={"start": 2, "over": "600 tokens"})
    sizes = [recipe.shape(step)[0] for step in range(1, 25)]
    assert sizes == [2] * 10 + [4] * 5 + [6] * 4 + [8] * 5
    assert recipe.shapes() == {(size, 10) for size in (2, 4, 6, 8)}
    assert rows(recipe, 1, 24) == paper_recipe(weights, batch_size=sum(sizes)).rows(1)
    for step in range(25):
        assert recipe.tokens_after(step) == 10 * sum(sizes[:step])
        assert (recipe.steps_for(10 * sum(sizes[:step])), recipe.steps_for(10 * sum(sizes[:step]) + 1)) == (
            step,
            step + 1,
        )


@pytest.mark.parametrize("ramp", [{"start": 3}, {"start": 16}, {"start": 2, "increment": 4}])
def test_a_ramp_must_lead_to_the_batch_size(ramp):
    with pytest.raises(InputError, match=r"data\.ramp"):
        paper_recipe(AB, batch_size=8, ramp={"over": "10 steps", **ramp})


def test_phases_in_steps_and_in_tokens_apply_in_the_order_they_fall():
    phases = [{"after": "400 tokens", "batch_size": 1}, {"after": "2 steps", "batch_size": 8}]
    recipe = paper_recipe(AB, phases=phases)
    assert [recipe.shape(step)[0] for step in range(1, 9)] == [4, 4, 8, 8, 8, 8, 1, 1]


def test_after_a_change_of_length_a_source_is_as_far_through_its_epoch():
    recipe = paper_recipe({"a": 1}, tokens=801, phases=[{"after": "10 steps", "seq_len": 20}])
    assert (recipe.drawn(10)["a"], recipe.drawn(15)["a"]) == ((400, 0.5), (800, 1.0))
    assert {row.start % 20 for row in rows(recipe, 11, 15)} == {0}


def test_a_skip_jumps_over_what_those_steps_would_have_read():
    plain, skipping = paper_recipe({"a": 3, "b": 4}), paper_recipe({"a": 3, "b": 4}, skip=[{"first": 6, "last": 8}])
    assert rows(skipping, 1, 20) == rows(plain, 1, 5) + rows(plain, 9, 23) == rows(plain.skipping(5, 3), 1, 20)
    assert skipping.tokens_after(20) == plain.tokens_after(20)
    assert rows(skipping.skipping(5, 2).skipping(10, 1), 6, 12) == rows(plain, 11, 15) + rows(plain, 17, 18)


def test_a_skip_across_a_phase_leaves_out_all_of_those_rows_and_moves_no_phase():
    plain = paper_recipe(AB | {"c": 0}, phases=[{"after": "7 steps", "weights": {"c": 5}, "batch_size": 8}])
    skipping = plain.skipping(5, 5)
    assert not set(rows(plain, 6, 10)) & set(rows(skipping, 1, 50))
    assert [skipping.shape(step) for step in range(1, 12)] == [plain.shape(step) for step in range(1, 12)]


def test_the_limit_on_epochs_names_the_source_and_the_last_step_within_it():
    recipe = paper_recipe(AB, tokens={"a": 10**6, "b": 201}, max_epochs=2)
    recipe.check_epochs(20)
    with pytest.raises(InputError, match=r"source b would be read for 2\.1 epochs.* is 2; .* up to step 20\."):
        recipe.check_epochs(21)


def test_a_phase_or_skip_declared_for_later_is_taken_on_resume():
    later = {"phases": [{"after": "20 steps", "weights": {"c": 2}}], "skip": [{"first": 21, "last": 22}]}
    wanted = paper_recipe(AB | {"c": 0}, **later)
    assert resumed(paper_recipe(AB), wanted, 20) == wanted
    assert resumed(wanted, wanted, 30) == wanted
    assert resumed(wanted, paper_recipe(AB), 20) == paper_recipe(AB)


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"weights": {"a": 1, "b": 3}}, "weight of b: 1 -> 3"),
        ({"weights": AB | {"c": 1}}, "weight of c: 0 -> 1"),
        ({"weights": {"a": 1}}, "weight of b: 1 -> 0"),
        ({"batch_size": 8}, "batch size: 4 -> 8"),
        ({"seed": 1}, "run.seed: 0 -> 1"),
        ({"seq_len": 20}, "data.seq_len: 10 -> 20"),
        ({"packing": "stream"}, "data.packing: document -> stream"),
        ({"phases": [{"after": "19 steps", "weights": {"a": 2}}]}, "weight of a: 1 -> 2 (from step 20)"),
        ({"skip": [{"first": 20, "last": 25}]}, "steps 20 to 25 are new, which needs --rewind"),
    ],
)
def test_an_undeclared_change_is_refused_with_a_diff_or_accepted_once(change, difference):
    saved, wanted = paper_recipe(AB), paper_recipe(**({"weights": AB} | change))
    with pytest.raises(InputError, match="--accept-changes") as refusal:
        resumed(saved, wanted, 20)
    assert difference in str(refusal.value)
    accepted = resumed(saved, wanted, 20, accept=True)
    assert rows(accepted, 1, 20) == rows(saved, 1, 20)
    assert accepted.phase_at(21).settings == wanted.phase_at(21).settings
    assert resumed(accepted, wanted, 20) == resumed(accepted, wanted, 30) == accepted


def test_an_accepted_change_may_be_written_down_as_a_phase_afterwards():
    accepted = resumed(paper_recipe(AB), paper_recipe({"a": 1, "b": 3}), 20, accept=True)
    declared = paper_recipe(AB, phases=[{"after": "20 steps", "weights": {"b": 3}}])
    assert resumed(accepted, declared, 30) == declared
    assert_no_gap_or_repeat(accepted, 40, "b")


def test_weights_in_the_same_ratio_are_no_change():
    assert rows(resumed(paper_recipe(AB), paper_recipe({"b": 50, "a": 50}), 7), 1, 20) == rows(paper_recipe(AB), 1, 20)


@pytest.mark.parametrize("step", [5, 10, 15])
def test_a_jump_past_a_divergence_outlasts_resuming(step):
    jumped = paper_recipe(AB).skipping(10, 3)
    assert resumed(jumped, paper_recipe(AB), step) == jumped


def test_a_newer_recipe_is_refused_by_its_version():
    with pytest.raises(InputError, match="order_version 2"):
        Recipe.from_json(paper_recipe(AB).to_json() | {"order_version": 2})


phase_lists = st.lists(
    st.fixed_dictionaries(
        {"after": st.integers(0, 30).map("{} steps".format) | st.integers(0, 1500).map("{} tokens".format)},
        optional={
            "weights": st.fixed_dictionaries({"a": st.integers(1, 9), "b": st.integers(0, 9)}),
            "batch_size": st.integers(1, 6),
            "seq_len": st.sampled_from([5, 10]),
        },
    ),
    max_size=5,
)
skip_lists = st.lists(
    st.builds(lambda f, n: {"first": f, "last": f + n}, st.integers(1, 30), st.integers(0, 9)), max_size=3
)


@given(phase_lists, skip_lists, st.integers(0, 35))
def test_resuming_with_the_same_config_changes_nothing(phases, skip, step):
    recipe = paper_recipe(AB, tokens=500, phases=phases, skip=skip)
    assert rows(resumed(recipe, recipe, step), 1, 40) == rows(recipe, 1, 40)


@given(phase_lists, skip_lists, st.integers(0, 499), st.integers(1, 30))
def test_the_closed_forms_agree_with_a_replay(phases, skip, first, length):
    recipe = paper_recipe(AB, tokens=500, phases=phases, skip=skip)
    tokens, readers = Counter(), []
    for step in range(1, 36):
        seq_len = recipe.shape(step)[1]
        for number, row in enumerate(recipe.rows(step)):
            tokens[row.source] += seq_len
            if row.source == "b" and row.start < first + length and first <= row.start + seq_len:
                readers.append((step, number))
    assert {name: drawn.tokens for name, drawn in recipe.drawn(35).items()} == {name: tokens[name] for name in AB}
    assert recipe.tokens_after(35) == tokens.total()
    assert recipe.readers("b", first, first + length, 35) == readers


def staged(saved, wanted, step):
    return continue_recipe(saved, wanted, step, accept_changes=True, new_stage=True)


@pytest.mark.parametrize("after", ["5 steps", "400 tokens"])
def test_a_stage_counts_its_length_and_phases_from_its_start_and_sources_keep_their_cursors(after):
    main = paper_recipe(AB, phases=[{"after": "10 steps", "weights": {"a": 9}}])
    wanted = paper_recipe({"b": 1, "c": 1}, batch_size=8, phases=[{"after": after, "weights": {"c": 0}}])
    stage = staged(main, wanted, 20)
    assert rows(stage, 1, 20) == rows(main, 1, 20)
    assert Counter(row.source for row in rows(stage, 21, 25)) == {"b": 20, "c": 20}
    assert {row.source for row in rows(stage, 26, 30)} == {"b"}
    assert stage.last_step(Span(10, "steps")) == stage.last_step(Span(800, "tokens")) == 30
    assert [resumed(stage, wanted, step) for step in (20, 23, 25, 28)] == [stage] * 4
    third = staged(stage, paper_recipe(AB), 30)
    assert third.stage_start == 30 and (main.to_json()["version"], third.to_json()["version"]) == (1, 2)
    for source in "abc":
        assert_no_gap_or_repeat(third, 40, source)


def test_a_stage_may_not_change_what_it_has_itself_read():
    stage = staged(paper_recipe(AB), paper_recipe({"a": 1}), 20)
    with pytest.raises(InputError, match=r"(?s)weight of b: 0 -> 1 \(from step 21\).*after: 3 steps"):
        resumed(stage, paper_recipe(AB), 23)
    later = resumed(stage, paper_recipe({"a": 1, "b": 0}, phases=[{"after": "3 steps", "weights": {"b": 1}}]), 23)
    assert rows(later, 1, 23) == rows(stage, 1, 23) and rows(later, 24, 24, "b")


@pytest.mark.parametrize("go_on", [resumed, staged])
def test_a_limit_on_epochs_holds_until_another_is_stated(go_on):
    stocks = {"a": 10**6, "b": 201}
    saved = paper_recipe(AB, tokens=stocks, max_epochs=2)
    with pytest.raises(InputError, match="max_epochs is 2"):
        go_on(saved, paper_recipe(AB, tokens=stocks), 10).check_epochs(21)
    go_on(saved, paper_recipe(AB, tokens=stocks, max_epochs=3), 10).check_epochs(21)


@pytest.mark.parametrize(
    ("phases", "seed", "last_step", "expected"),
    [
        ([], 0, 250, 0),
        ([(50, 20)], 0, 75, 0.25),
        ([(100, 20)], 0, 175, 0),
        ([(20, 20), (30, 10)], 0, 90, 0.16),
        ([(20, 20), (30, 40)], 0, 45, 0.256),
        ([], 1, 100, 0.21),
    ],
)
def test_the_plan_gives_the_share_that_a_new_order_reads_twice(phases, seed, last_step, expected):
    """An epoch is 100 steps at a length of 10, and the seed changes after 30."""
    tokens, sizes = 40_001, {"tokens": 40_001, "batch_size": 40}
    recipe = paper_recipe({"a": 1}, **sizes, phases=[{"after": f"{n} steps", "seq_len": s} for n, s in phases])
    recipe = staged(recipe, paper_recipe({"a": 1}, **sizes, seed=seed), 30) if seed else recipe
    unread = set(range(tokens - 1))
    for step in range(1, last_step + 1):
        for row in (row for row in recipe.rows(step) if row.epoch == 0):
            unread.difference_update(range(row.start, row.start + recipe.shape(step)[1]))
    plan = plan_report(recipe, last_step)
    assert plan["sources"]["a"]["read_again"] == pytest.approx(expected)
    assert plan["phases"][0]["sources"]["a"]["read_again"] == 0
    assert len(unread) / tokens == pytest.approx(expected, abs=0.015)
