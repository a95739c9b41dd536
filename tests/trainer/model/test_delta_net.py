"""Hybrids of the Gated DeltaNet and attention. tests/parity compares them with transformers."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from longstride.data.base.errors import InputError
from longstride.trainer.config.loader import load_config
from longstride.trainer.costs.memory import LayerGroup, StepMemory
from longstride.trainer.engine import forward
from longstride.trainer.engine.gradients import loss_and_gradients
from longstride.trainer.evaluation.generation import open_decoder
from longstride.trainer.model.slots import stored_weights
from longstride.trainer.model.transformer import Transformer
from longstride.trainer.parallel.fit import fit_problems
from support.delta_nets import DELTA_NET
from support.models import assert_close, assert_engine_follows_definition, packed_batch, random_params, tiny

BATCH = packed_batch()
SHORT = (*DELTA_NET, "model.pattern=[linear, default]")


@functools.cache
def defined():
    model = tiny(*SHORT)[0].model
    params = random_params(model)
    return params, functools.partial(nnx.jit(Transformer.__call__), Transformer(model, params=params))


def test_a_packed_row_gives_each_document_the_logits_that_it_has_alone():
    logits = defined()[1]
    packed = np.asarray(logits(BATCH.tokens, BATCH.segment_ids))
    assert BATCH.segment_ids[:, -1].max() > 2
    for number in (2, 3):
        own, starts = BATCH.segment_ids == number, np.argmax(BATCH.segment_ids == number, axis=1)
        moved = np.array([np.roll(row, -start) for row, start in zip(BATCH.tokens, starts, strict=True)])
        alone = np.asarray(logits(moved, np.ones_like(moved)))
        assert_close(packed[own], alone[np.arange(13) < own.sum(axis=1, keepdims=True)], 1e-5)


def test_sampling_with_the_recurrent_state_gives_the_logits_of_a_full_pass():
    """Along `tensor`, each odd number of tokens is read with one of padding, which must leave the state alone."""
    (params, logits), (config, mesh) = defined(), tiny(*SHORT, "mesh.tensor=2", "mesh.context=2")
    decoder, text = open_decoder(config.model, mesh, params, 13), BATCH.tokens[0]
    found = [decoder.read(each) for each in np.split(text, [2, 3, 5, 6, 7, 9, 11, 12])]
    assert type(decoder).__name__ == "_Cached"
    wanted = np.asarray(logits(BATCH.tokens, np.ones_like(BATCH.tokens)))[0, [1, 2, 4, 5, 6, 8, 10, 11, 12]]
    assert_close(np.array(found), wanted, 2e-5)


@pytest.mark.slow
def test_the_engine_gives_the_gradients_of_the_definition_with_heads_split_along_tensor_and_context():
    overrides = ("model.layers=1", "model.pattern=[linear]", "mesh.context=2", "mesh.tensor=2", "model.remat=attention")
    assert_engine_follows_definition(*tiny(*DELTA_NET, *overrides), packed_batch(rows=1, seq=70))


def everything(config, mesh, remat=None):
    """A step's loss and gradients, and evaluation's losses."""

    def run(params):
        trained = loss_and_gradients(config, mesh, params, BATCH, np.uint32([1, 2]), remat=remat)[:2]
        return trained, forward.token_losses(config.model, mesh, params, BATCH)

    return jax.device_get(jax.jit(run)(random_params(config.model)))


@functools.cache
def token_by_token(model):
    return everything(*tiny(*model, "model.attention=reference"))


# Two blocks and two thirds of a third; and a dense layer, then blocks in which a stack comes twice.
DENSE = (*DELTA_NET, "model.layers=8", "model.dropout=0.2", "model.norm_position=after", "model.rope_pattern=RN")
DENSE += ("model.kinds.linear.norm_position=before",)
MIXTURE = (*DELTA_NET, "model.layers=7", "model.pattern=[default, linear, default]")
MIXTURE += ("model.experts={count: 4, active: 2, mlp_dim: 6, dense_layers: 1}",)
SLOW, CHAOS = pytest.mark.slow, pytest.mark.chaos
GROUPS = LayerGroup(range(4), frozenset()), LayerGroup(range(4, 8), frozenset({"z", "delta_result", "delta_states"}))


@pytest.mark.parametrize(
    ("model", "overrides", "remat"),
    [
        pytest.param(
            DENSE, ("mesh.pipeline=2", "mesh.fsdp=2", "train.microbatches=4", "model.remat=dots"), GROUPS, marks=SLOW
        ),
        pytest.param(
            MIXTURE, ("mesh.pipeline=2", "mesh.expert=2", "mesh.context=2", "model.remat=full"), None, marks=CHAOS
        ),
        pytest.param(DENSE, ("mesh.pipeline=4", "mesh.tensor=2"), None, marks=CHAOS),
        pytest.param(DENSE, ("mesh.data=2", "mesh.fsdp=2", "model.scan=false"), None, marks=CHAOS),
    ],
    ids=["pipeline and fsdp", "pipeline, expert and context", "more stages than blocks", "unrolled"],
)
def test_a_hybrid_on_a_mesh_gives_the_results_of_the_recurrence_on_one_device(model, overrides, remat):
    assert_close(everything(*tiny(*model, *overrides), remat), token_by_token(model), 5e-5)


def test_a_kind_has_its_own_place_for_the_norms():
    model = tiny(*SHORT, "model.norm_position=after", "model.kinds.linear.norm_position=before")[0].model
    assert {path for path in stored_weights(model) if path.endswith("_norm")} == {
        *("linear_layers/attention_norm", "linear_layers/mlp_norm", "final_norm"),
        *("layers/attention_post_norm", "layers/mlp_post_norm"),
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (DELTA_NET[:1], "Set both, or neither"),
        ((*DELTA_NET, "model.delta_net=null"), "Set both, or neither"),
        ((*DELTA_NET, "model.delta_net.value_heads=6"), r"value_heads \(6\) is not a multiple of key_heads \(4\)"),
        (("model.kinds={a: {layer: b, norm_position: after}}", "model.pattern=[a]"), "its layer is all one part"),
    ],
)
def test_keys_that_do_not_fit_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        tiny(*overrides)


def test_a_plan_counts_a_pipelines_turns_in_blocks_and_keeps_the_rules_result_first():
    config = load_config("80b-a3b", ["model.layers=46", "mesh={pipeline: 4, fsdp: 32}"])
    step = StepMemory(config, config.mesh.sizes(128), (2048, 4096))
    assert (step.turns, step.stage_layers) == (4 * (12 + 3), 4 * 3)
    least = step.estimate((LayerGroup(range(46), frozenset()),), None).total
    first, last = step.remat(least + 10e9)
    assert len(first.layers) % 4 == 0 and last.keeps == {"delta_states", "delta_result"}


def test_a_mesh_must_divide_the_key_heads():
    config, mesh = tiny(*DELTA_NET, "model.delta_net.key_heads=2", "mesh.context=2", "mesh.tensor=2")
    problem = fit_problems(config, mesh.shape, [(8, 13)])[0]
    assert "model.delta_net.key_heads (2) is not a multiple of mesh.tensor x mesh.context" in problem
