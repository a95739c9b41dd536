"""Context and pipeline parallelism. tests/trainer/model/test_mixture.py has the experts' axis."""

import functools

import jax
import numpy as np
import pytest

from longstride.trainer.costs.memory import LayerGroup
from longstride.trainer.engine import forward
from longstride.trainer.engine.gradients import loss_and_gradients
from support.commands import call
from support.models import assert_close, packed_batch, random_params, tiny
from support.runs import Ranks, assert_same_run, metrics, tiny_config, trajectory, wait_until

BATCH, KEY = packed_batch(), np.uint32([1, 2])
DROPOUT = ("model.layers=3", "model.dropout=0.2")
WINDOWS = ("model.layers=5", "model.window=4", "model.window_pattern=LLG", "model.rope_pattern=RN")
GROUPS = (LayerGroup(range(2), frozenset()), LayerGroup(range(2, 3), frozenset({"q", "attended", "up"})))


def everything(config, mesh, remat=None):
    """A step's loss, gradients and values for each token, and evaluation's losses."""

    def run(params):
        trained = loss_and_gradients(config, mesh, params, BATCH, KEY, remat=remat)
        return trained, forward.token_losses(config.model, mesh, params, BATCH)

    return jax.device_get(jax.jit(run)(random_params(config.model)))


@functools.cache
def on_one_device(model):
    return everything(*tiny(*model))


@pytest.mark.parametrize(
    ("model", "overrides", "remat"),
    [
        (DROPOUT, ("mesh.context=2", "mesh.tensor=2", "mesh.fsdp=2"), None),
        (DROPOUT, ("mesh.pipeline=2", "mesh.fsdp=2", "train.microbatches=4", "model.remat=dots"), GROUPS),
        (WINDOWS, ("mesh.pipeline=2", "mesh.context=4"), None),
        pytest.param(DROPOUT, ("mesh.pipeline=4", "model.scan=false"), None, marks=pytest.mark.slow),
    ],
    ids=lambda each: " ".join(each) if each and "mesh" in each[0] else "",
)
def test_the_results_are_one_devices(model, overrides, remat):
    assert_close(everything(*tiny(*model, *overrides), remat), on_one_device(model), 3e-5)


MODEL = ("model.layers=3", "model.heads=4", "model.head_dim=8", "train.length=12 steps", "checkpoint.every=2 steps")
MIXTURE = ("model.experts={count: 8, active: 2, mlp_dim: 16, balance: bias}", "optimizer.kind=muon")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "meshes"),
    [
        ((), ["{context: 4}", "{context: 2, tensor: 2}", "{pipeline: 2, fsdp: 2}"]),
        (MIXTURE[:1], ["{expert: 4}", "{expert: 2, pipeline: 2}"]),
    ],
    ids=["dense", "mixture"],
)
def test_a_run_on_four_devices_follows_one_devices_and_resumes_on_one(tmp_path, model, meshes):
    Ranks(1, "train", tiny_config(tmp_path, "control"), *MODEL, *model, logs=tmp_path).expect(0)
    wanted = np.array(trajectory(tmp_path / "control", ["loss", "grad_norm"]))
    for number, mesh in enumerate(meshes):
        command = ("train", tiny_config(tmp_path, f"run{number}"), *MODEL, *model)
        Ranks(1, *command, f"mesh={mesh}", "--stop-at", 8, logs=tmp_path, devices=4).expect(0)
        Ranks(1, *command, logs=tmp_path).expect(0)
        found = np.array(trajectory(tmp_path / f"run{number}", ["loss", "grad_norm"]))
        print(f"\n{mesh}: {np.abs(found / wanted - 1).max():.1e}")
        assert found == pytest.approx(wanted, rel=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["expert", "context", "pipeline"])
def test_an_axis_across_two_processes_goes_through_a_kill_bit_for_bit(tmp_path, axis):
    settings = (*MODEL, *MIXTURE * (axis == "expert"), f"mesh.{axis}=2", "train.length=1M steps")
    with Ranks(2, "train", tiny_config(tmp_path), *settings, logs=tmp_path) as job:
        wait_until(lambda: len(metrics(tmp_path / "run")) > 8 or not job.running, "some steps")
        assert job.running, job.output
    last = len(metrics(tmp_path / "run")) + 4
    assert (
        "Resuming"
        in Ranks(2, "train", tiny_config(tmp_path), *settings, "--stop-at", last, logs=tmp_path).expect(0).err
    )
    Ranks(2, "train", tiny_config(tmp_path, "control"), *settings, "--stop-at", last, logs=tmp_path).expect(0)
    assert_same_run(tmp_path / "run", tmp_path / "control")


@pytest.mark.slow
def test_check_passes_a_mixture_on_the_new_axes(tmp_path):
    mesh = "mesh={pipeline: 2, expert: 2, context: 2}"
    call("check", tiny_config(tmp_path), *MODEL, MIXTURE[0], mesh, "model.dropout=0").expect(0)
