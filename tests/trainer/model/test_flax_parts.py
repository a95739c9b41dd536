"""Plain Flax modules as parts, hybrids of several kinds of layer, and a head and a loss of one's own."""

import itertools
import json
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from longstride.data.base import extensions
from longstride.tools.checks.model import check_decoding
from longstride.tools.checks.subject import Subject
from longstride.trainer.api import Transformer, load_model
from longstride.trainer.costs.size import flops_per_token
from longstride.trainer.costs.weight_groups import trained_weights
from longstride.trainer.engine import forward
from longstride.trainer.evaluation.generation import generate, open_decoder
from longstride.trainer.extensions import InputError, Part, Weight, register
from longstride.trainer.run import self_check
from longstride.trainer.state import init_state
from longstride.trainer.step import make_step, place_requests, trace_step
from support.commands import call, longstride
from support.models import assert_close, assert_engine_follows_definition, packed_batch, random_params, tiny
from support.runs import assert_same_run, tiny_config

EXAMPLE = str(Path(__file__).parents[3] / "examples/recurrent_layer.py")
BATCH = packed_batch()
HYBRID = ("model.kinds={recurrent: {attention: recurrence}}", "model.pattern=[recurrent, recurrent, default]")


class LayerNorm(nnx.Module):
    def __init__(self, config, *, rngs):
        self.norm = nnx.LayerNorm(config.dim, rngs=rngs)

    def __call__(self, x):
        return self.norm(x)


class SparseMlp(nnx.Module):
    """It has a list of modules, a scalar parameter, a constant and a loss of its own."""

    def __init__(self, config, *, rngs):
        self.linears = nnx.List([nnx.Linear(config.dim, 5, rngs=rngs), nnx.Linear(5, config.dim, rngs=rngs)])
        self.gain, self.slopes = nnx.Param(jnp.float32(1)), nnx.Variable(jnp.arange(5))

    def __call__(self, x):
        hidden = jnp.tanh(self.linears[0](x) * self.slopes[...])
        return self.gain[...] * self.linears[1](hidden), 0.1 * jnp.square(hidden).sum(axis=-1)


class CappedHead(nnx.Module):
    def __init__(self, config, *, rngs, cap):
        self.linear, self.cap = nnx.Linear(config.dim, config.dim, rngs=rngs), cap

    def __call__(self, x, table):
        return self.cap * jnp.tanh(self.linear(x / jnp.linalg.norm(x, axis=-1, keepdims=True)) @ table.T / self.cap)


def squared_error(config):
    return lambda logits, labels: jnp.square(jax.nn.softmax(logits) - jax.nn.one_hot(labels, config.vocab_size)).sum(1)


class RunningSum(Part):
    """A part that mixes tokens and does not say so."""

    def weights(self):
        return {"out": Weight({"dim": self.model.dim, "width": self.model.dim}, std=0.2)}

    def apply(self, block, x):
        rows = x.reshape(*block.context.segment_ids.shape, -1)
        return block.project(rows.cumsum(axis=1).reshape(x.shape), "out")


@pytest.fixture(autouse=True)
def _registered():
    extensions.REGISTERED.clear()
    runpy.run_path(EXAMPLE)
    for kind, name, value in [
        ("norm", "layer_norm", LayerNorm),
        ("mlp", "sparse", SparseMlp),
        ("attention", "tokenwise", LayerNorm),
        ("head", "capped", CappedHead),
        ("loss", "squared", squared_error),
        *((kind, "running_sum", RunningSum) for kind in ("attention", "mlp")),
    ]:
        register(kind, name, value)
    yield
    extensions.REGISTERED.clear()
    sys.modules.pop(EXAMPLE, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        # Two repeats and a part of a third. Each device has one row, so one along `context` gets a row of padding.
        (*HYBRID, "model.layers=7", "mesh.fsdp=4", "mesh.context=2", "train.microbatches=2"),
        ("model.parts={norm: layer_norm, mlp: sparse}", "mesh.fsdp=2", "mesh.tensor=2", "model.remat=dots"),
        (
            "model.parts.head=capped",
            "model.options.capped.cap=2",
            "model.loss=squared",
            "model.z_loss=0.01",
            "mesh.fsdp=2",
            "model.loss_chunk=9",
        ),
        pytest.param(("model.parts.attention=recurrence", "mesh.pipeline=2", "mesh.context=2"), marks=pytest.mark.slow),
        pytest.param((*HYBRID, "model.layers=4", "model.scan=false", "mesh.fsdp=2"), marks=pytest.mark.slow),
        pytest.param(
            (
                "model.experts={count: 4, active: 2, mlp_dim: 6}",
                "model.kinds={plain: {mlp: swiglu}}",
                "model.pattern=[plain, default]",
                "model.layers=4",
                "mesh.expert=2",
            ),
            marks=pytest.mark.slow,
        ),
    ],
    ids=[
        "a hybrid",
        "tokenwise modules",
        "a head and a loss",
        "a pipeline",
        "unrolled",
        "experts in every other layer",
    ],
)
def test_the_engine_gives_the_loss_and_gradients_of_nnx_grad(overrides):
    assert_engine_follows_definition(*tiny(*overrides), BATCH)


@pytest.mark.parametrize("name", ["recurrence", "running_sum"])
def test_a_part_that_mixes_tokens_gets_whole_rows_along_context_and_samples_as_its_full_pass(name):
    config, mesh = tiny(f"model.parts.attention={name}", "mesh.context=2")
    params = random_params(config.model)
    model, run = Transformer(config.model, params=params), nnx.jit(Transformer.__call__)
    found = jax.jit(forward.logits, static_argnums=(0, 1))(config.model, mesh, params, BATCH)
    assert_close(found, run(model, BATCH.tokens, BATCH.segment_ids), 2e-5)
    text = [5, 6, *itertools.islice(generate(open_decoder(config.model, mesh, params, 13), [5, 6], 0, 0), 11)]
    assert run(model, np.int32([text]))[0, 1:-1].argmax(axis=-1).tolist() == text[2:]


def test_check_finds_an_mlp_that_mixes_tokens_without_saying_so(monkeypatch):
    config, mesh = tiny("model.parts.mlp=running_sum", "model.layers=1")
    subject = Subject(config, mesh, init_state(config, mesh))
    verdict = check_decoding(subject, BATCH)
    assert verdict.passed is False and "mixes_tokens = True" in verdict.detail
    monkeypatch.setattr(RunningSum, "mixes_tokens", True)
    assert check_decoding(subject, BATCH).passed


class Counting(Part):
    """Counts the tokens that it sees, for each of its features. As an MLP it has a slice of them along `tensor`."""

    axis = "norm"

    def weights(self):
        return {"seen": Weight({self.axis: 4}, trained=False)}

    def apply(self, block, x):
        block.count("seen", jnp.full_like(block.weight("seen"), (block.context.segment_ids > 0).sum()))
        return x

    def next_state(self, state, counts, frozen):
        return {"seen": state["seen"] + counts["seen"]}


def test_a_parts_state_gets_each_token_of_the_global_batch_once():
    register("norm", "counting", Counting)
    register("mlp", "counting_slices", type("CountingSlices", (Counting,), {"axis": "mlp"}))
    config, mesh = tiny(
        "model.parts={norm: counting, mlp: counting_slices}", "model.layers=1", "mesh.fsdp=2", "mesh.tensor=2"
    )
    state, _ = make_step(config, mesh)(init_state(config, mesh), BATCH, np.float32(1e-3), place_requests(mesh, 0))
    counted = state.params["final_norm"], state.params["layers"]["mlp_norm"], state.params["layers"]["mlp"]
    assert np.concatenate(counted, axis=None).tolist() == [BATCH.tokens.size] * 12


def test_the_check_at_start_up_has_every_kind_of_a_long_pattern():
    config, mesh = tiny(HYBRID[0], f"model.pattern=[{'default, ' * 6}recurrent]", "model.layers=7")
    assert self_check._small(config, mesh).model.pattern == ("default", "recurrent")


def test_a_modules_weights_are_sharded_counted_decayed_and_initialized_as_it_says():
    config, mesh = tiny("model.parts={attention: recurrence, norm: layer_norm}", "mesh.fsdp=2", "optimizer.kind=muon")
    params, trained = init_state(config, mesh).params, trained_weights(config)
    gate = params["layers"]["attention"]["gate"]
    assert gate["kernel"].sharding.shard_shape(gate["kernel"].shape) == (2, 8, 16)
    assert not np.asarray(gate["bias"]).any() and not np.array_equal(*np.asarray(gate["kernel"]))
    jax.tree.map(np.testing.assert_array_equal, params, init_state(config, tiny()[1]).params)
    assert [
        (trained[f"layers/attention/gate/{n}"].decay > 0, trained[f"layers/attention/gate/{n}"].by_muon) for n in gate
    ] == [(False, False), (True, True)]
    assert flops_per_token(config.model, 8) == 6 * (2 * (3 * 16 * 16 + 3 * 16 * 24) + 203 * 16)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("model.parts.attention=recurrence", "mesh.tensor=2"), "The attention recurrence mixes tokens.*mesh.tensor=2"),
        (("model.loss=squared", "mesh.tensor=2"), "The loss squared needs the whole vocabulary"),
        (("model.parts.attention=recurrence", "model.options.recurrence.size=2"), "unexpected keyword argument 'size'"),
        (("model.kinds={a: {mlp: absent}}", "model.pattern=[a]"), "model.kinds.a.mlp: 'absent' is not one of"),
        (("model.parts.attention=tokenwise",), r"The attention tokenwise is called as module\(x, segment_ids\)"),
        (("model.pattern=[recurent]",), "pattern has 'recurent'"),
        (
            (*HYBRID, "model.experts={count: 2, active: 1, mlp_dim: 4, dense_layers: 1}"),
            "must give experts.dense_layers",
        ),
        ((HYBRID[0],), "gives it to none of the 2 layers"),
    ],
)
def test_what_cannot_work_is_refused_by_name(overrides, message):
    with pytest.raises(InputError, match=message):
        trace_step(*tiny(*overrides), (8, 16))


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (lambda dim, rngs: nnx.BatchNorm(dim, rngs=rngs), "changes its own variables"),
        (lambda dim, rngs: nnx.Dropout(0.1, rngs=rngs), "Use model.dropout"),
        (
            lambda dim, rngs: nnx.MultiHeadAttention(
                2, dim, dropout_rate=0.1, deterministic=False, decode=False, rngs=rngs
            ),
            "draws random",
        ),
        (lambda dim, rngs: nnx.Linear(dim, 3, rngs=rngs), "must return an array of its input's shape"),
    ],
)
def test_a_module_that_would_be_silently_wrong_is_refused(inner, message):
    class Wrong(LayerNorm):
        def __init__(self, config, *, rngs):
            self.norm = inner(config.dim, rngs)

    register("mlp", "wrong", Wrong)
    with pytest.raises(InputError, match=f"The mlp wrong .*{message}"):
        Transformer(tiny("model.parts.mlp=wrong")[0].model, rngs=nnx.Rngs(0))(BATCH.tokens)


@pytest.mark.slow
@pytest.mark.usefixtures("one_device")
def test_a_hybrid_is_planned_resumes_bit_for_bit_and_samples_what_its_loaded_model_predicts(tmp_path):
    own = [HYBRID[0], "model.pattern=[recurrent, default]", "model.layers=2", "train.length=4 steps"]
    for name, flags in [("control", []), ("run", ["--stop-at", 2]), ("run", [])]:
        call("train", tiny_config(tmp_path, name), *own, *flags).expect(0)
    assert_same_run(tmp_path / "run", tmp_path / "control")
    sampled = call("sample", tmp_path / "run", "--prompt=def", "--tokens=6", "--temperature=0", "--json").expect(0).json
    model, text = load_model(tmp_path / "run"), sampled["prompt_ids"] + sampled["ids"]
    assert nnx.jit(Transformer.__call__)(model, np.int32([text]))[0, -7:-1].argmax(axis=-1).tolist() == sampled["ids"]
    layouts = call("plan", "1b", *own[:2], "--suggest", "--confirm=0", "--json").expect(0).json["layouts"]
    assert len(layouts) > 1 and all("mesh.tensor=1" in layout["overrides"] for layout in layouts)
    assert "model.kinds.recurrent" in call("export", tmp_path / "run", "--out", tmp_path / "out").expect(2).err


@pytest.mark.slow
def test_a_hybrid_passes_a_drill_with_its_rows_split_between_two_processes(tmp_path):
    own = [f"extensions.modules={json.dumps([EXAMPLE])}", *HYBRID, "model.layers=3", "mesh.context=2"]
    assert longstride("drill", tiny_config(tmp_path), *own, "--processes=2", "--json").expect(0).json["passed"]


@pytest.mark.gpu_compile
def test_a_hybrid_compiles_for_gpus_with_the_flops_that_a_plan_counts():
    own = ["1b", f"extensions.modules={json.dumps([EXAMPLE])}", *HYBRID, "model.layers=6", "model.remat=none"]
    own += ["model.scan=true", "data.seq_len=512"]
    compiled, planned = (longstride(command, *own, "--json").expect(0).json for command in ("compile", "plan"))
    a_step = planned["compute"]["flops"] / planned["workload"]["steps"] / compiled["devices"]
    assert sum(compiled["flops"].values()) == pytest.approx(a_step, rel=0.02)
