"""`longstride forecast`, and a sweep's report, on runs whose losses follow a known law."""

import math
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from longstride.tools.sweep.forecast import forecast_mixture
from longstride.tools.sweep.law import Forecaster, Law, Runs
from longstride.tools.sweep.points import best_value, points_of_sweep
from longstride.tools.sweep.trials import Stock, read_sweep
from longstride.trainer.metrics.events import Events
from support.commands import call
from support.sweeps import made_up_sweep, write_ending

LAW = Law(E=1.7, A=400, B=1100, alpha=0.34, beta=0.31)
GRID = [(n, d) for n in (2e7, 6e7, 2e8, 6e8) for d in (1e9, 4e9, 16e9)]
TARGET = ("--parameters", "8B", "--tokens", "200B")
CLEAN = "parameters,tokens,loss\n" + "".join(f"{n:.0f},{d:.0f},{LAW.loss(n, d):.6f}\n" for n, d in GRID)


def forecast(folder, text, *arguments):
    (folder / "runs.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return call("forecast", folder / "runs.csv", *(arguments or TARGET), "--json")


def table(rows, header="parameters,tokens,loss"):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)])


def test_the_law_is_found_in_spite_of_an_outlier(tmp_path):
    report = forecast(tmp_path, CLEAN + "1e8,2e9,9\n1e8,3e9,nan").expect(0).json
    assert report["law"] == pytest.approx(LAW._asdict(), rel=0.05) and report["fit"]["diverged"] == 1
    assert report["loss"] == pytest.approx(LAW.loss(8e9, 2e11), rel=5e-3)


def test_the_best_size_for_a_budget_beats_every_other(tmp_path):
    report = forecast(tmp_path, CLEAN, "--flops", "1e22").expect(0).json
    sizes = np.geomspace(1e8, 1e12, 5000)
    assert report["parameters"] == pytest.approx(sizes[LAW.loss(sizes, 1e22 / 6 / sizes).argmin()], rel=0.01)
    assert 6 * report["parameters"] * report["tokens"] == pytest.approx(1e22)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        "Our runs;;\n\n" + CLEAN.replace(",", ";").title() + ";;\n",
        CLEAN.replace("20000000,", '"20,000,000", ').replace("600000000,", "0.6B,").replace("\n", ",note\n"),
        CLEAN.replace(",", "\t").replace("\n2", "\nparameters\ttokens\tloss\n2"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, saved):
    assert forecast(tmp_path, saved).expect(0).json == forecast(tmp_path, CLEAN).json


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("loss", "ppl"), "no header row has the columns parameters, tokens, loss"),
        (CLEAN.replace(",", ";").replace(".", ","), "line 2: loss is '4,8"),
        (CLEAN.replace(".", ","), "line 2: this row has 4 cells"),
        (CLEAN + "125,1e9,3", "line 14: parameters is '125'"),
        (CLEAN + "1e8,1e9,", "line 14: loss is ''"),
        (CLEAN.encode("utf-16"), "not a CSV file in UTF-8"),
        (CLEAN * 12_000, "at most 4,000,000 bytes"),
        (table([]), "and there are 0"),
        (table((n, d, LAW.loss(n, d)) for n, d in GRID[:7]), "8 pairs of size and length"),
        (table((n, d, LAW.loss(n, d)) for n in (1e8, 2e8) for d in np.geomspace(1e9, 1e11, 6)), "three sizes"),
        (table((n, 20 * n, LAW.loss(n, 20 * n)) for n in np.geomspace(1e7, 1e9, 9)), "cannot be told apart"),
        (table((n, d, 3) for n, d in GRID), "no more than its noise"),
        (table((n, d, LAW.loss(1e17 / n, d)) for n, d in GRID), "falls with more parameters by no more"),
        (table((n, d, LAW.loss(min(n, GRID[0][0] * 1.5), d)) for n, d in GRID), "stops falling after the smallest"),
    ],
    ids=range(14),
)
def test_bad_tables_and_degenerate_runs_get_no_number(tmp_path, text, message):
    result = forecast(tmp_path, text).expect(2)
    assert message in result.err and not result.out


def test_the_back_test_widens_the_interval_where_the_law_bends():
    def bent(parameters, tokens):
        return LAW.loss(parameters, tokens) * (1 - 0.04 * np.maximum(np.log10(parameters * tokens / 1e18), 0))

    sizes, lengths = (axis.ravel() for axis in np.meshgrid(np.geomspace(1e7, 1e9, 8), np.geomspace(3e8, 1e10, 8)))
    forecaster, truth = Forecaster.of(Runs(sizes, lengths, bent(sizes, lengths))), bent(1e10, 1e11)
    low, high = forecaster.interval(1e10, 1e11)
    assert low < truth < high
    assert abs(math.log(forecaster.fit.law.loss(1e10, 1e11) / truth)) > forecaster.fit.noise(1e10, 1e11)


@pytest.mark.slow
def test_the_interval_covers_simulated_targets_and_is_narrow(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/scaling.py"))["coverage"]()
    hits, width = re.match(r"(\d+) of 200 .* is ([\d.]+)%", capsys.readouterr().out).groups()
    assert int(hits) >= 170 and float(width) < 8


SMALL = Law(E=1.2, A=30, B=40, alpha=0.4, beta=0.35)


def best_rate(tokens):
    return 4e-3 * (tokens / 1e5) ** -0.3


@pytest.fixture(scope="module")
def ladder(tmp_path_factory):
    def losses(trial):
        miss = math.log(trial.settings["optimizer.lr"] / best_rate(trial.tokens))
        return None if miss > 2.5 else {"code": SMALL.loss(trial.parameters, trial.tokens) + 0.002 * miss**2}

    folder = tmp_path_factory.mktemp("ladder")
    (folder / "sizes.yaml").write_text("<b>a</b>: {model.dim: 16}\nb: {model.dim: 32}\nc: {model.dim: 64}")
    over = ("--over", "train.length=100K tokens,300K tokens,900K tokens", "--over", "optimizer.lr=1e-3,3e-3,9e-3,1")
    made_up_sweep(folder, losses, "--variants", folder / "sizes.yaml", *over, "data.max_epochs=4").expect(0)
    return folder / "sweep"


def test_a_ladder_gives_the_loss_at_the_best_rate_and_that_rate_and_each_sources_epochs(ladder):
    report = call("forecast", ladder, "--parameters", "1M", "--tokens", "10M", "--json").expect(0).json
    assert report["loss"] == pytest.approx(SMALL.loss(1e6, 1e7), rel=0.005) and report["fit"]["runs"] == 9
    assert report["best_lr"]["value"] == pytest.approx(best_rate(1e7), rel=1e-3) and report["best_batch_size"] is None
    assert report["best_lr"]["exponents"] == pytest.approx({"parameters": 0, "tokens": -0.3}, abs=1e-3)
    prose = report["sources"]["prose"]
    assert prose["epochs"] == pytest.approx(1e7 / 3 / prose["tokens"], rel=0.01)
    shown = call("forecast", ladder, "--parameters", "1M", "--tokens", "10M").expect(0).out
    assert re.search(r"source prose .* OVER its max_epochs of 4", shown) and "as tokens^-0.30" in shown


def test_the_best_batch_needs_a_tried_one_on_each_side(tmp_path):
    def found(batches):
        rows = [(n, d, LAW.loss(n, d) + math.log(b / (d / 1e6) ** 0.5) ** 2 / 1e3, b) for n, d in GRID for b in batches]
        return forecast(tmp_path, table(rows, "parameters,tokens,loss,batch_size")).expect(0).json["best_batch_size"]

    assert found((16, 64, 256))["value"] == pytest.approx(2e5**0.5, rel=1e-3)
    assert found((4, 8)) == {"value": None, "minima": 0, "at_an_edge": 12}


def test_a_decay_in_percent_does_not_hide_the_best_batch(tmp_path):
    def losses(trial):
        return {"code": 2 + math.log(trial.settings["train.batch_size"] / 20) ** 2}

    made_up_sweep(tmp_path, losses, "--over", "train.batch_size=8,16,32", "train.length=102400 tokens").expect(0)
    found = best_value(points_of_sweep(read_sweep(tmp_path / "sweep")), "batch_size", 1e6, 1e7)
    assert found["value"] == pytest.approx(20)


def test_status_says_how_far_a_run_is_from_the_forecast_that_was_recorded(ladder, tmp_path):
    run, keys = tmp_path / "big", ("model.dim=128", "train.length=4000 steps")
    made = call("forecast", ladder, "--for", ladder.parent / "base.yaml", *keys, f"run.dir={run}", "--json").json
    started = {"step": 0, "total_steps": 4000, "total_tokens": 4000 * 8 * 32, "parameters": made["parameters"]}
    Events(run).write("start", **started)
    assert call("status", run, "--json").json["forecast"]["gap"] is None
    write_ending(run, 4000, {"code": made["loss"] * 1.25})
    assert re.search(r"forecast .* at step 4,000: 25.0% above, and outside the interval", call("status", run).out)
    write_ending(run, 4000, {"code": made["loss"]}, conditions="other text")
    assert "not comparable: code: the split differs" in call("status", run).out
    Events(run).write("start", **started | {"total_tokens": 5})
    assert "not comparable: it is for 1,024,000 tokens" in call("status", run).out


def test_trials_that_were_measured_differently_are_not_fitted(tmp_path):
    made_up_sweep(tmp_path, lambda trial: {"code": 2.0}, "--over", "data.seq_len=16,32").expect(0)
    write_ending(tmp_path / "sweep/seq_len-32", 30, {"code": 1.0}, conditions="longer")
    assert "cannot be compared" in call("forecast", tmp_path / "sweep", *TARGET).expect(2).err


def test_the_report_draws_each_key_and_the_fit(ladder):
    assert len(call("report", ladder, "--json").expect(0).json["runs"]) == 36
    page = (ladder / "report.html").read_text()
    assert re.findall("<figcaption>(.*?)<", page) == ["model.dim", "optimizer.lr", "train.length", "Validation loss"]
    assert "27 done, 9 diverged" in page and "The best size for each budget" in page and "<b>" not in page


def mixed_losses(trial):
    shares = {name: source.share for name, source in trial.sources.items()}
    return {name: 1 + (0.05 + share**0.8) ** -0.2 for name, share in shares.items()}


def test_a_mixture_follows_the_sets_that_matter_and_keeps_within_max_epochs(tmp_path):
    def propose(*arguments):
        return call("forecast", tmp_path / "sweep", "--mixture", *arguments, "--json")

    made_up_sweep(tmp_path, mixed_losses, "--mixtures", 5, "data.max_epochs=2").expect(0)
    assert "at least 9 mixtures" in propose("--tokens", "1M").expect(2).err
    made_up_sweep(tmp_path, mixed_losses, "--mixtures", 12, "data.max_epochs=2").expect(0)
    found = propose("--tokens", "100K").expect(0).json["mixture"]
    assert found["weights"] == pytest.approx({"code": 0.5, "prose": 0.5}, abs=0.02) and found["rank_correlation"] > 0.95
    limited = propose("--tokens", "4M", "--set", "prose=3", "--set", "code").expect(0).json
    assert 1.95 < limited["sources"]["prose"]["epochs"] < 2
    target = (tmp_path / "base.yaml", "data.max_epochs=2", "train.length=4M tokens")
    call("data", "plan", *target).expect(2)
    call("data", "plan", *target, *limited["mixture"]["overrides"]).expect(0)
    assert "Raise a limit" in propose("--tokens", "1B").expect(2).err


def test_a_small_sources_weight_is_not_rounded_up_past_its_max_epochs(tmp_path):
    rows = [(share, 1 - share, 1 + (0.05 + share**0.8) ** -0.2) for share in np.linspace(0, 0.5, 12)]
    (path := tmp_path / "runs.csv").write_text(table(rows, "weight.rare,weight.web,loss.rare"))
    sources = {
        "rare": Stock(share=0.5, tokens=32 * 10**7, max_epochs=1),
        "web": Stock(share=0.5, tokens=10**13, max_epochs=None),
    }
    assert 0.5 < forecast_mixture(path, 2 * 10**12, (), sources)["sources"]["rare"]["epochs"] <= 1


def test_mixtures_that_differ_only_by_noise_get_no_proposal(tmp_path):
    rows = [
        (*np.random.default_rng(n).dirichlet([1, 1]), np.random.default_rng(-n % 97).normal(3, 0.01)) for n in range(24)
    ]
    assert (
        "little more than noise"
        in forecast(tmp_path, table(rows, "weight.a,weight.b,loss.c"), "--mixture").expect(2).err
    )
