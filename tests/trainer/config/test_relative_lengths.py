"""Lengths in tokens per parameter and in percent, and the seed of the data."""

import pytest

from longstride.data.base.errors import InputError
from longstride.data.base.units import Span
from longstride.data.sampling.identity import SourceIdentity
from longstride.data.sampling.recipe import recipe_from_stocks
from longstride.trainer.config.loader import load_config, with_overrides
from longstride.trainer.costs.size import parameter_count
from longstride.trainer.run.recipe import open_run_data
from longstride.trainer.run.schedule import TrainingSchedule
from longstride.trainer.run.vocabulary import load_run_config

WSD = ["optimizer.schedule=wsd", "optimizer.warmup=1.5%", "optimizer.decay=20 percent"]


def test_they_follow_the_model_with_the_vocabulary_of_its_corpus(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text("data: {sources: {code: {path: 'builtin:code'}}}\ntrain: {length: 20 tokens per parameter}")
    config = load_run_config(file, WSD)
    assert config.model.vocab_size < 1000
    assert config.train.length == Span(tokens := 20 * parameter_count(config.model), "tokens")
    assert (config.optimizer.warmup.amount, config.optimizer.decay) == (
        -(-tokens * 3 // 200),
        Span(tokens // 5, "tokens"),
    )


def test_a_percentage_is_of_the_horizon_and_in_its_unit():
    assert load_run_config("smoke", WSD).optimizer.warmup == Span(3, "steps")
    assert load_run_config("smoke", [*WSD, "optimizer.horizon=1M tokens"]).optimizer.warmup == Span(15_000, "tokens")


def test_a_percentage_takes_the_unit_of_the_rest_of_the_schedule():
    ramp = "data.phases=[{after: 100 steps, batch_size: 32, weights: {code: 0}}]"
    in_steps = load_run_config("smoke", [*WSD, ramp, "optimizer.warmup=5 steps", "train.length=1,024,000 tokens"])
    assert in_steps.optimizer.decay == Span((100 + 200) // 5, "steps")
    in_tokens = load_run_config("smoke", [*WSD, ramp, "optimizer.warmup=5K tokens", "train.length=300 steps"])
    assert in_tokens.optimizer.decay == Span(1_024_000 // 5, "tokens")


def test_they_are_written_as_they_were_given():
    config = load_config("smoke", [*WSD, "train.length=0.25 tokens/param"])
    assert (str(config.train.length), str(config.optimizer.warmup)) == ("0.25 tokens per parameter", "1.5%")
    assert with_overrides(config, []) == config


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer.warmup=101%"], "more than the whole"),
        (["train.length=50%"], "needs a unit"),
        (["train.length=0 tokens per parameter"], "longer than zero"),
        (["optimizer.warmup=1 token per parameter"], "needs a unit"),
        (
            [*WSD, "optimizer.decay=1K tokens", "optimizer.horizon=9 steps"],
            "horizon is in steps but decay is in tokens",
        ),
    ],
)
def test_what_has_no_meaning_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config("smoke", overrides)


def test_the_data_follows_its_own_seed_or_else_the_runs(tmp_path):
    def rows(*overrides):
        return open_run_data(load_config("smoke", [f"run.dir={tmp_path}", *overrides])).recipe.rows(1)

    assert rows("run.seed=1", "data.seed=0") == rows() != rows("data.seed=1") == rows("run.seed=1")


def test_a_run_grows_freely_if_its_horizon_is_its_old_length():
    def schedule(*overrides):
        config = load_run_config("smoke", [*WSD, *overrides])
        stocks = dict.fromkeys(config.data.sources, SourceIdentity(10**9))
        return TrainingSchedule(config, recipe_from_stocks(config.data, stocks, seed=0, batch_size=8))

    saved = schedule("train.length=60 steps")
    longer = schedule("train.length=70 steps", "optimizer.horizon=60 steps")
    assert longer.continuing(saved, 60, accept_changes=False)[1] == []
    assert all(longer.lr(step) == saved.lr(step) for step in range(1, 61))
    with pytest.raises(InputError, match="horizon: None -> 59 steps"):
        schedule("train.length=70 steps", "optimizer.horizon=59 steps").continuing(saved, 60, accept_changes=False)
