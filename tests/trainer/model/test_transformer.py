"""The module that defines the model: as a researcher calls it, and as the standard that the engine is held to."""

import jax
import numpy as np
import pytest
from flax import nnx

from longstride.data.base.errors import InputError
from longstride.trainer.api import Transformer
from longstride.trainer.costs.size import parameter_count
from support.models import (
    assert_close,
    assert_engine_follows_definition,
    defined_gradients,
    packed_batch,
    plain_gradients,
    plain_logits,
    random_params,
    tiny,
)

BATCH = packed_batch()
MIXTURE = "model.experts={count: 4, active: 2, mlp_dim: 6, dense_layers: 1, balance_weight: 0.3, z_loss: 0.1}"
FAMILY = ("model.norm_position=around", "model.window=4", "model.window_pattern=LG", "model.tie_embeddings=true")


def test_its_logits_and_gradients_are_those_of_a_plain_llama():
    model = tiny("model.z_loss=0.01")[0].model
    params = random_params(model)
    logits = nnx.jit(Transformer.__call__)(Transformer(model, params=params), BATCH.tokens, BATCH.segment_ids)
    assert_close(logits, plain_logits(model, params, BATCH), 2e-5)
    assert_close(defined_gradients(model, params, BATCH), plain_gradients(model, params, BATCH)[1], 2e-5)


def test_new_weights_follow_the_seed_carry_their_axes_and_train_in_bfloat16():
    config = tiny("model.compute_dtype=bfloat16", "model.vocab_size=256")[0].model
    model, same, other = (Transformer(config, rngs=nnx.Rngs(seed)) for seed in (0, 0, 1))
    weights = [np.asarray(each.layers[1].attention.q[...]) for each in (model, same, other)]
    assert np.array_equal(*weights[:2]) and not np.array_equal(*weights[1:])
    assert model.layers[1].mlp.down.logical_axes == ("mlp", "dim")
    assert sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param))) == parameter_count(config)

    @nnx.jit
    def step(model):
        loss, gradients = nnx.value_and_grad(Transformer.loss)(model, BATCH)
        nnx.update(model, jax.tree.map(lambda x, d_x: x - 0.1 * d_x, nnx.state(model, nnx.Param), gradients))
        return loss

    assert step(model) > step(model) > step(model)


@pytest.mark.parametrize(
    ("tokens", "message"), [([1, 2], r"takes \[rows, seq\]"), ([[0.5]], "integer"), ([[1, 203]], "vocab_size is 203")]
)
def test_ids_that_it_cannot_take_are_refused(tokens, message):
    config = tiny()[0].model
    with pytest.raises(InputError, match=message):
        Transformer(config, params=random_params(config))(tokens)


@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        (FAMILY, ("mesh.data=2", "mesh.fsdp=2", "mesh.tensor=2", "train.microbatches=2")),
        pytest.param(FAMILY, ("mesh.pipeline=2", "mesh.context=2"), marks=pytest.mark.slow),
        pytest.param((MIXTURE,), ("mesh.expert=2", "mesh.pipeline=2", "mesh.tensor=2"), marks=pytest.mark.slow),
        ((MIXTURE,), ("mesh.expert=2", "model.remat=full")),
    ],
    ids=lambda each: " ".join(each) if "mesh" in each[0] else "",
)
def test_the_engine_gives_the_loss_and_gradients_of_nnx_grad(model, mesh):
    assert_engine_follows_definition(*tiny("model.layers=3", *model, *mesh), BATCH)
