import functools

import jax.numpy as jnp
import numpy as np
import pytest

from longstride.data.base.errors import CheckFailedError, InputError
from longstride.trainer.config.experts import ExpertsConfig
from longstride.trainer.config.loader import load_config
from longstride.trainer.costs.size import active_parameter_count, flops_per_token, parameter_count
from longstride.trainer.kernels.grouped import Loop
from longstride.trainer.kernels.precision import Precision
from longstride.trainer.metrics.expert_load import CollapseWatch, ExpertLoad, describe
from longstride.trainer.model import router
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.run import self_check
from longstride.trainer.state import init_state
from longstride.trainer.step import make_step, place_requests
from support.commands import call
from support.models import assert_close, gradients, packed_batch, plain_gradients, random_params, tiny
from support.runs import assert_same_run, metrics, records, tiny_config

BATCH = packed_batch(seq=21)
BATCH.segment_ids[1, 5:] = BATCH.loss_mask[1, 5:] = 0
SOFTMAX = "model.experts={count: 8, active: 2, mlp_dim: 6, balance_weight: 0.3, z_loss: 0.01, normalize: false}"
SIGMOID = "model.experts={count: 8, active: 3, mlp_dim: 6, score: sigmoid, shared: 2, dense_layers: 1, z_loss: 0.1}"
EVERY_OPTION = (
    "model.experts={count: 12, active: 3, mlp_dim: 6, score: sigmoid, groups: 4, active_groups: 2, scale: 2.5, "
    "biases: true, shared: 1, shared_mlp_dim: 10, gate_shared: true}"
)
TIGHT = ("model.remat=dots", "model.experts.exchange_capacity=0.5")


@functools.cache
def expected(*overrides):
    """The random bias crowds a few experts."""
    model = tiny(*overrides)[0].model
    return random_params(model), plain_gradients(model, random_params(model), BATCH)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ((SOFTMAX,), ()),
        (("model.experts={count: 8, active: 1, mlp_dim: 6}",), ()),
        ((SOFTMAX,), ("mesh.expert=4", "train.microbatches=2", "model.remat=full")),
        pytest.param(
            (SIGMOID, "model.layers=4"),
            ("mesh.expert=2", "mesh.pipeline=2", "mesh.tensor=2", *TIGHT),
            marks=pytest.mark.slow,
        ),
        ((EVERY_OPTION,), ("mesh.expert=2", "mesh.fsdp=2", "mesh.tensor=2", *TIGHT)),
        pytest.param(
            (EVERY_OPTION,),
            ("mesh.expert=2", "mesh.tensor=2", "model.experts.dispatch=all_to_all", *TIGHT),
            marks=pytest.mark.slow,
        ),
        pytest.param((SIGMOID, "model.layers=4"), ("model.scan=false", "mesh.fsdp=2"), marks=pytest.mark.slow),
        pytest.param((SOFTMAX,), ("mesh.expert=2", "mesh.context=2", *TIGHT), marks=pytest.mark.slow),
    ],
    ids=lambda each: "" if "count" in "".join(each) else " ".join(each),
)
def test_loss_gradients_and_counts_are_those_of_a_plain_mixture(model, overrides):
    params, wanted = expected(*model)
    config, mesh = tiny(*model, *overrides)
    found = gradients(config, mesh, params, BATCH)
    counts, late = found[1]["layers"]["mlp"]["load"], found[1]["layers"]["mlp"]["bias"].copy()
    found[1]["layers"]["mlp"]["bias"] = 0 * late
    assert_close(found, wanted, 3e-5)
    assert (counts.sum(axis=1) == config.model.experts.active * (BATCH.segment_ids > 0).sum()).all()
    assert counts.max() > 2 * counts.mean()  # So some have several tiles.
    assert late.any() == (config.mesh.expert > 1) and (late <= counts).all()


@pytest.mark.slow
@pytest.mark.parametrize("dispatch", ["all_gather", "all_to_all"])
def test_the_grouped_matmuls_of_a_gpu_give_the_same_on_a_mesh(monkeypatch, dispatch):
    monkeypatch.setattr(ComputeSpec, "grouped_kernel", Loop(Precision("float32", on_cpu=False)))
    overrides = "mesh.expert=2", "mesh.tensor=2", f"model.experts.dispatch={dispatch}", *TIGHT
    test_loss_gradients_and_counts_are_those_of_a_plain_mixture((EVERY_OPTION,), overrides)


@pytest.mark.slow
def test_start_up_checks_a_mixture_on_its_mesh():
    assert self_check.verify_gradients(*tiny(SOFTMAX, "model.attention=reference", "mesh.expert=2")) < 1e-4


def test_large_counts_do_not_hide_a_wrong_gradient_from_the_start_up_check(monkeypatch):
    def made_up(config, *_, **__):
        return None, {"layers": {"mlp": {"load": jnp.float32(1e4), "up": jnp.float32(config.train.microbatches / 9)}}}

    monkeypatch.setattr(self_check, "loss_and_gradients", made_up)
    monkeypatch.setattr(self_check, "init_params", lambda *_: {})
    with pytest.raises(CheckFailedError, match=r"off by 100\.0% in the gradient of layers/mlp/up"):
        self_check.verify_gradients(*tiny(SOFTMAX))


def test_a_layer_whose_experts_stay_idle_is_reported_once_until_it_recovers():
    def load(*idle):
        return ExpertLoad(np.array([7, 2]), np.array([4, 1.23456]), np.zeros(2), np.array(idle), np.zeros(2))

    watch = CollapseWatch(ExpertsConfig(count=16, active=4, mlp_dim=8))
    steps = [(6, 12)] * 99 + [(6, 5)] + [(12, 6)] * 200 + [(0, 6)] + [(6, 6)] * 100
    found = {step: layers for step, idle in enumerate(steps, 1) if (layers := watch.newly_collapsed(load(*idle)))}
    assert found == {100: [7], 200: [2], 401: [7]}
    assert describe(load(6, 0), 20)["expert_layers"] == {"load_max": {"2": 1.235, "7": 4}, "idle": {"2": 0, "7": 6}}


@pytest.mark.slow
def test_a_collapsed_router_is_alerted_and_drawn(tmp_path):
    """With no weights to tell tokens apart, it sends them all to the first expert."""
    mixture = (
        "model.experts={count: 4, active: 1, mlp_dim: 8}",
        "model.init_std=1e-30",
        "optimizer.frozen=[layers/mlp/router]",
    )
    alert = f"log.alert_command=cat >> {tmp_path}/alerts"
    call("train", tiny_config(tmp_path), *mixture, "train.length=100 steps", "checkpoint.every=never", alert).expect(0)
    (collapse,) = (each for each in records(tmp_path / "alerts") if each["event"] == "router_collapsed")
    layers = metrics(tmp_path / "run")[-1]["expert_layers"]
    assert collapse["urgent"] and collapse["step"] == 100 and [*map(str, collapse["layers"])] == list(layers["idle"])
    assert set(layers["idle"].values()) == {3} and set(layers["load_max"].values()) == {4}
    call("report", tmp_path / "run").expect(0)
    page = (tmp_path / "run/report.html").read_text()
    assert "under a tenth of the mean load" in page and "By step 100 the router had collapsed" in page


def test_the_bias_moves_towards_an_even_load_and_the_load_is_stored():
    config = ExpertsConfig(count=4, active=1, mlp_dim=8, balance="bias", bias_rate=0.5)
    counted = {"load": jnp.array([[6.0, 2, 0, 0], [0, 0, 0, 0]]), "bias": jnp.array([[2.0, 0, 0, 0], [0, 0, 0, 0]])}
    state, load = router.rebalance(config, {"bias": jnp.ones((2, 4))}, counted), router.expert_load((3, 4), counted)
    assert state["bias"].tolist() == [[0.5, 1, 1.5, 1.5], [1, 1, 1, 1]]
    assert state["load"].tolist() == [[3, 1, 0, 0], [1, 1, 1, 1]]
    assert [each.tolist() for each in load] == [[3, 4], [3, 1], [0, 1], [2, 0], [0.25, 0]]


@pytest.mark.slow
@pytest.mark.parametrize(("frozen", "moves"), [("[]", True), ("[layers/mlp/router]", False)])
def test_a_frozen_router_keeps_its_bias_too(frozen, moves):
    config, mesh = tiny("model.experts={count: 4, active: 2, mlp_dim: 6, balance: bias}", f"optimizer.frozen={frozen}")
    state, _ = make_step(config, mesh)(init_state(config, mesh), BATCH, np.float32(1e-3), place_requests(mesh, 0))
    assert np.asarray(state.params["layers"]["mlp"]["bias"]).any() == moves


@pytest.mark.slow
def test_a_resumed_run_has_the_same_bits_and_its_balancing_state(tmp_path):
    mixture = "model.experts={count: 4, active: 2, mlp_dim: 16, balance: bias}", "train.length=12 steps"
    call("train", tiny_config(tmp_path, "control"), *mixture, "mesh.expert=2").expect(0)
    call("train", tiny_config(tmp_path), *mixture, "mesh.expert=2", "--stop-at", 5).expect(0)
    call("train", tiny_config(tmp_path), *mixture, "mesh.expert=2").expect(0)
    assert_same_run(tmp_path / "run", tmp_path / "control")
    assert all(line["expert_load_min"] < 1 < line["expert_load_max"] <= 2 for line in metrics(tmp_path / "run"))


def test_sizes_follow_the_active_experts():
    model = load_config("30b-a3b").model
    assert parameter_count(model) == 30_532_122_624  # Qwen3-30B-A3B's own count, without the balancing state.
    assert active_parameter_count(model) == pytest.approx(3.35e9, rel=0.01)
    more = load_config("30b-a3b", ["model.experts.count=256"]).model
    assert flops_per_token(more, 4096) - flops_per_token(model, 4096) == 6 * model.layers * model.dim * 128


@pytest.mark.parametrize(
    ("experts", "message"),
    [
        ("{count: 4, active: 5, mlp_dim: 8}", r"active \(5\) is above count \(4\)"),
        ("{count: 4, active: 1, mlp_dim: 8, dense_layers: 2}", "leaves none of the 2 layers"),
        ("{count: 4, active: 1, mlp_dim: 8, groups: 3}", "does not make 3 equal groups"),
        ("{count: 4, active: 1, mlp_dim: 8, active_groups: 2}", r"active_groups \(2\) is above groups"),
        ("{count: 4, active: 3, mlp_dim: 8, groups: 2}", "above the 2 experts in active_groups"),
        ("{count: 4, active: 1, mlp_dim: 8, gate_shared: true}", "Set shared too"),
        ("{count: 4, active: 1}", "mlp_dim"),
    ],
)
def test_impossible_mixtures_are_refused(experts, message):
    with pytest.raises(InputError, match=message):
        tiny(f"model.experts={experts}")


@pytest.mark.slow
def test_bfloat16_and_fp8_stay_close():
    """With every expert active, so that rounding cannot change a choice."""
    model = "model.experts={count: 2, active: 2, mlp_dim: 8, shared: 1}"
    params, wanted = expected(model)
    loss, found = gradients(*tiny(model, "model.compute_dtype=bfloat16", "model.fp8=true"), params, BATCH)
    assert loss == pytest.approx(wanted[0], rel=0.01) and loss != wanted[0]
    for name in ("router", "gate", "down", "shared_up"):
        ours, theirs = (each["layers"]["mlp"][name] for each in (found, wanted[1]))
        assert np.linalg.norm(ours - theirs) < 0.3 * np.linalg.norm(theirs)
