"""Muon, multipliers and frozen weights, against plain NumPy."""

import functools

import jax
import numpy as np
import optax
import pytest

from longstride.trainer.checkpoint.format.device_fingerprints import named_arrays
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.config.loader import load_config
from longstride.trainer.costs.memory import checkpoint_bytes
from longstride.trainer.costs.weight_groups import muon_flops
from longstride.trainer.model.params import flatten, nest
from longstride.trainer.model.slots import stored_axes
from longstride.trainer.optimizer import muon
from longstride.trainer.state import TrainState, abstract_state, apply_gradients, state_shardings
from support.commands import call
from support.models import assert_close, random_params, tiny
from support.runs import Ranks, assert_same_run, metrics, steps, tiny_config, wait_until

LR, DECAY = 0.02, 0.1
MUON = ("optimizer.kind=muon", "optimizer.clip_norm=null", "model.layers=3")
MATRICES = {f"layers/attention/{name}" for name in "qkvo"} | {f"layers/mlp/{name}" for name in ("gate", "up", "down")}
BY_PATTERN = (
    "optimizer.lr_multipliers={embedding: 4, 'layers/mlp/*': 0.5, '*/down': 3}",
    "optimizer.decay_multipliers={head: 0, 'layers/attention/*': 2}",
    "optimizer.frozen=[layers/attention/k, final_norm]",
)
RATES = {"embedding": 4, "layers/mlp/gate": 0.5, "layers/mlp/up": 0.5, "layers/mlp/down": 1.5}
DECAYS = {"head": 0} | {f"layers/attention/{name}": 2 for name in "qkvo"}
FROZEN = {"layers/attention/k", "final_norm"}


def plain_direction(matrix):
    """The iteration acts on each singular value alone, so this needs neither its products nor its transposes."""
    left, values, right = np.linalg.svd(matrix / (np.linalg.norm(matrix) + 1e-8), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return 0.2 * max(matrix.shape) ** 0.5 * (left * values) @ right


def plain_training(params, gradients, by_muon, rates=None, decays=None, frozen=()):
    """In float64, a weight and a matrix at a time."""
    ends = {}
    for path, weight in flatten(params).items():
        weight, first, second = weight.astype(np.float64), 0, 0
        decay = 0 if path.endswith(("norm", "bias", "load")) else DECAY * (decays or {}).get(path, 1)
        for step, gradient in enumerate([] if path in frozen else [flatten(each)[path] for each in gradients], 1):
            if path in by_muon:
                first = 0.95 * first + 0.05 * gradient.astype(np.float64)
                ahead = (0.95 * first + 0.05 * gradient).reshape(-1, *weight.shape[-2:])
                direction = np.reshape([plain_direction(matrix) for matrix in ahead], weight.shape)
            else:
                first, second = 0.9 * first + 0.1 * gradient, 0.95 * second + 0.05 * gradient**2
                direction = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.95**step)) + 1e-8)
            weight = weight - LR * (rates or {}).get(path, 1) * (direction + decay * weight)
        ends[path] = weight
    return nest(ends)


def update_of(config, mesh):
    shardings = state_shardings(config, mesh)
    update = functools.partial(apply_gradients, config, mesh, norm=np.float32(1), lr=np.float32(LR))
    return jax.jit(update, in_shardings=(shardings, shardings.params), out_shardings=shardings)


def assert_trains_as_plain(overrides, by_muon, tolerance=1e-4, **settings):
    config, mesh = tiny(*overrides)
    params, *gradients = (random_params(config.model, seed) for seed in range(4))
    zeros = TrainState(*jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), abstract_state(config, mesh)))
    state = functools.reduce(update_of(config, mesh), gradients, zeros._replace(params=params))
    wanted = plain_training(params, gradients, by_muon, **settings)
    assert_close(optax.tree.sub(jax.device_get(state.params), params), optax.tree.sub(wanted, params), tolerance)


@pytest.mark.parametrize("mesh", ["", "data=2 fsdp=2 tensor=2", "fsdp=3"])
def test_muon_is_the_plain_one_on_any_mesh(mesh):
    """Three layers divide among none of these evenly, and three devices hold copies of 16 features."""
    assert_trains_as_plain([*MUON, *(f"mesh.{axis}" for axis in mesh.split())], MATRICES)


def test_in_bfloat16_it_is_near_the_plain_one():
    overrides = [*MUON, "model.compute_dtype=bfloat16", "optimizer.first_moment_dtype=bfloat16", "mesh.fsdp=2"]
    assert_trains_as_plain(overrides, MATRICES, tolerance=0.1)


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_multipliers_and_frozen_weights(kind):
    overrides = [*MUON, *BY_PATTERN, f"optimizer.kind={kind}", "optimizer.muon.exclude=['*/v']"]
    by_muon = MATRICES - {"layers/attention/v"} if kind == "muon" else ()
    assert_trains_as_plain(overrides, by_muon, rates=RATES, decays=DECAYS, frozen=FROZEN)


@pytest.mark.parametrize("devices", [1, 8])
def test_each_device_orthogonalizes_only_its_share_and_the_plan_counts_that(devices, monkeypatch):
    config, mesh = tiny(
        *MUON, "model.layers=8", *(f"mesh.{axis}=2" for axis in ("data", "fsdp", "tensor") * (devices > 1))
    )
    shapes, state = [], abstract_state(config, mesh)
    monkeypatch.setattr(muon, "orthogonalize", lambda x, **_: shapes.append(x.shape) or x)
    update_of(config, mesh).trace(state, state.params)
    assert sorted(shapes) == sorted((n * 8 // devices, *shape) for n, *shape in [(2, 8, 16), (2, 16, 16), (3, 16, 24)])
    assert muon_flops(config, devices) == sum(5 * count * (2 * 2 * m * m * n + 2 * m**3) for count, m, n in shapes)


@pytest.mark.parametrize("more", [(), ("optimizer.first_moment_dtype=bfloat16", *BY_PATTERN)])
def test_only_adamws_weights_have_a_second_moment_and_frozen_ones_have_none(more):
    config, mesh = tiny(*MUON, *more)
    arrays, trained = (
        named_arrays(abstract_state(config, mesh)),
        set(stored_axes(config.model)) - (FROZEN if more else set()),
    )
    assert {name[3:] for name in arrays if name.startswith("mu/")} == trained
    assert {name[3:] for name in arrays if name.startswith("nu/")} == trained - MATRICES
    assert checkpoint_bytes(config) == sum(x.size * x.dtype.itemsize for name, x in arrays.items() if "/" in name)


def test_the_plan_has_muons_smaller_state_and_its_time():
    adamw, ours, estimated_adamw, estimated = (
        call("plan", "8b", f"optimizer.kind={kind}", f"cluster.mfu={mfu}", "--json").expect(0).json
        for mfu in (0.4, "null")
        for kind in ("adamw", "muon")
    )
    hidden = 32 * (2 * 4096**2 + 2 * 4096 * 1024 + 3 * 4096 * 14336)
    assert adamw["checkpoint_bytes"] - ours["checkpoint_bytes"] == 4 * hidden
    longer = ours["timing"]["step_seconds"] - adamw["timing"]["step_seconds"]
    flops = muon_flops(load_config("8b", ["optimizer.kind=muon"]), 8)
    assert longer > 0 and longer == pytest.approx(flops / adamw["compute"]["device_flops"])
    longer = estimated["timing"]["step_seconds"] - estimated_adamw["timing"]["step_seconds"]
    assert flops / 753e12 < longer < flops / 701e12


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("frozen=[embeding]", "'embeding' matches no weight. They are: embedding, final_norm, head, layers/"),
        ("lr_multipliers={layers: 2}", "'layers' matches no weight"),
        ("frozen=['*']", "leaves no weight to train"),
        ("decay_multipliers={head: -1}", "decay_multipliers.head: this should be greater than or equal to 0"),
        ("options={b1: 0.9}", "options are for a registered optimizer, but the kind is adamw"),
        ("kind=moun", "optimizer.kind: 'moun' is not one of adamw, muon"),
    ],
)
def test_bad_settings_are_refused_before_the_run_folder_is_made(tmp_path, override, message):
    assert message in call("train", tiny_config(tmp_path), f"optimizer.{override}").expect(2).err
    assert not (tmp_path / "run").exists()


def test_a_run_resumes_bit_for_bit_and_its_frozen_weights_stay(tmp_path):
    settings = ["optimizer.kind=muon", "optimizer.frozen=[embedding]", "train.length=4 steps"]
    for name, flags in [("control", []), ("run", ["--stop-at", 2]), ("run", [])]:
        call("train", tiny_config(tmp_path, name), *settings, *flags).expect(0)
    assert_same_run(tmp_path / "run", tmp_path / "control")
    early, late = (locate(f"{tmp_path}/run@{step}").arrays for step in (2, 4))
    assert {name for name in early if name.startswith("params/") and early[name] == late[name]} == {"params/embedding"}


@pytest.mark.chaos
def test_a_killed_job_of_two_processes_resumes_bit_for_bit(tmp_path):
    def job(name):
        settings = ["optimizer.kind=muon", "model.layers=3", "train.length=120 steps", "checkpoint.every=20 steps"]
        return Ranks(2, "train", tiny_config(tmp_path, name), *settings, logs=tmp_path)

    job("control").expect(0)
    with job("run") as ranks:
        wait_until(
            lambda: not ranks.running or (len(metrics(tmp_path / "run")) > 20 and steps(tmp_path / "run")), "a save"
        )
    assert 20 < len(metrics(tmp_path / "run")) < 120
    assert "Resuming from step" in job("run").expect(0).err
    assert_same_run(tmp_path / "run", tmp_path / "control")
