"""Loss by source, and the norms of each layer, in real runs."""

import jax
import numpy as np
import pytest

from longstride.trainer.metrics.breakdown import by_source
from longstride.trainer.run.diagnostics import make_diagnostics
from longstride.trainer.run.recipe import read_recipe
from longstride.trainer.state import init_state
from longstride.trainer.step import make_step
from support.commands import call
from support.models import packed_batch, plain_gradients, tiny
from support.runs import Ranks, assert_same_run, metrics, tiny_config

SHORT = ("train.length=6 steps", "data.phases=[{after: 4 steps, weights: {prose: 0}}]")
SPLIT = ("mesh.fsdp=2", "mesh.tensor=2", "train.microbatches=2")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A plain run, and the same with the norms turned on at a resume."""
    folder = tmp_path_factory.mktemp("diagnostics")
    call("train", tiny_config(folder, "plain"), *SHORT, *SPLIT).expect(0)
    call("train", tiny_config(folder, "seen"), *SHORT, *SPLIT, "--stop-at", 1).expect(0)
    call("train", tiny_config(folder, "seen"), *SHORT, *SPLIT, "log.layer_norms_every=512 tokens").expect(0)
    return folder / "plain", folder / "seen"


def assert_adds_up(line):
    assert sum(line["source_targets"].values()) == line["step_targets"]
    total = sum(loss * line["source_targets"][name] for name, loss in line["source_loss"].items())
    assert total / line["step_targets"] == pytest.approx(line["loss"], rel=1e-6)


@pytest.mark.slow
def test_the_sources_losses_add_up_to_the_loss(runs):
    lines, (_, recipe) = metrics(runs[0]), read_recipe(runs[0])
    assert [list(line["source_loss"]) for line in lines] == [["code", "prose"]] * 4 + [["code"]] * 2
    for line in lines:
        assert_adds_up(line)
        assert recipe.phase_at(line["step"]).sources(line["step"]) == [row.source for row in recipe.rows(line["step"])]


def test_rows_are_summed_by_source_and_the_worst_is_that_which_adds_most():
    found = by_source(["web", "code", "web", "chat", "code"], [10.0, 40.0, 20.0, 0.0, 9.0], [10, 10, 10, 0, 1])
    assert found["source_loss"] == {"code": 49 / 11, "web": 1.5} and found["source_targets"] == {"code": 11, "web": 20}
    assert (found["worst_row"], found["worst_row_loss"]) == (1, 4.0)
    assert by_source(["web"], [0.0], [0])["source_loss"] == {}


def test_the_norms_come_at_their_interval_and_change_no_bit_of_the_run(runs):
    assert_same_run(*runs)
    lines = [line for line in metrics(runs[1]) if "layer_norms" in line]
    assert [line["step"] for line in lines] == [2, 4, 6]
    for line in lines:
        gradient = np.hstack(list(line["layer_norms"]["gradient"].values()))
        assert np.linalg.norm(gradient) == pytest.approx(line["grad_norm"], rel=1e-5)


def test_the_norms_are_those_of_each_layers_gradient_weights_and_update():
    (config, mesh), batch = tiny(), packed_batch()
    state, rest = init_state(config, mesh), (batch, np.float32(0.01), np.zeros(1, np.int32))
    found = make_diagnostics(config, mesh)(state, *rest)
    before = jax.tree.map(np.array, state.params)
    update = jax.tree.map(np.subtract, make_step(config, mesh)(state, *rest)[0].params, before)
    trees = {"gradient": plain_gradients(config.model, before, batch)[1], "weight": before, "update": update}
    for kind, tree in trees.items():
        layers = [np.hstack([array[n].ravel() for array in jax.tree.leaves(tree["layers"])]) for n in range(2)]
        np.testing.assert_allclose(found[kind].pop("layers"), np.linalg.norm(layers, axis=1), rtol=1e-4)
        outside = {name: np.linalg.norm(tree[name]) for name in ("embedding", "final_norm", "head")}
        assert {name: float(norm) for name, norm in found[kind].items()} == pytest.approx(outside, rel=1e-4)


def test_a_time_is_no_interval_for_the_norms(tmp_path):
    assert "not a time" in call("train", tiny_config(tmp_path), "log.layer_norms_every=5 min").expect(2).err


@pytest.mark.slow
def test_two_processes_report_the_same_sources_and_norms(runs, tmp_path):
    arguments = ("train", tiny_config(tmp_path), *SHORT, "log.layer_norms_every=2 steps")
    Ranks(2, *arguments, logs=tmp_path).expect(0)
    for line, wanted in zip(metrics(tmp_path / "run"), metrics(runs[1]), strict=True):
        assert_adds_up(line)
        assert line["source_loss"] == pytest.approx(wanted["source_loss"], rel=1e-4)
        for kind, norms in wanted.get("layer_norms", {}).items():
            assert line["layer_norms"][kind]["layers"] == pytest.approx(norms["layers"], rel=1e-3)
