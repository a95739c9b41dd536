"""Multi-token prediction. tests/parity/test_mtp_parity.py has transformers' side."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from longstride.data.batch import Batch
from longstride.trainer.engine.gradients import loss_and_gradients
from longstride.trainer.model.mtp import later_batches
from longstride.trainer.model.transformer import Transformer
from support.models import LATENT, assert_close, assert_engine_follows_definition, packed_batch, random_params, tiny

EXPERTS = "model.experts={count: 4, active: 2, mlp_dim: 8, dense_layers: 1}"
TWO = "model.mtp={depth: 2, weight: 0.7}"


def per_token(batch, *overrides):
    config, mesh = tiny(*overrides)
    run = jax.jit(functools.partial(loss_and_gradients, config, mesh, scale=4.0))
    return jax.device_get(run(random_params(config.model), batch, np.uint32([1, 2])))


def test_no_target_crosses_a_document_or_a_label_that_is_not_scored():
    ids, segment_ids = np.arange(10, 20)[None], np.int32([[1, 1, 1, 1, 2, 3, 3, 3, 3, 3]])
    scored = np.bool_([[1, 1, 1, 0, 0, 1, 0, 1, 1, 1]])
    first, second = later_batches(tiny(TWO)[0].model, Batch(ids, ids + 1, ids, segment_ids, scored))
    assert first.tokens.tolist() == [[11, 12, 13, 0, 0, 16, 17, 18, 19, 0]]
    assert first.labels[first.loss_mask].tolist() == [12, 13, 19, 20]
    assert (second.tokens[second.loss_mask].tolist(), second.labels[second.loss_mask].tolist()) == ([12, 19], [13, 20])


@pytest.mark.slow
def test_the_engine_follows_the_definition():
    split = "mesh={data: 1, fsdp: 2, context: 2, tensor: 2}"
    assert_engine_follows_definition(*tiny(*LATENT, "model.layers=1", "model.mtp={}", split), packed_batch())


@pytest.mark.chaos
def test_two_modules_with_experts_follow_it_in_stages():
    stages = ("mesh={data: 1, fsdp: 1, pipeline: 2, expert: 2}", "train.microbatches=4", "model.remat=full")
    assert_engine_follows_definition(*tiny(TWO, EXPERTS, "model.layers=3", *stages), packed_batch())


@pytest.mark.slow
def test_mtp_loss_is_the_mean_of_what_each_document_has_alone():
    batch = packed_batch(rows=2, seq=12)._replace(segment_ids=np.int32([[1] * 6 + [2] * 6] * 2))
    batch = batch._replace(positions=np.int32([np.arange(12) % 6] * 2), loss_mask=np.bool_([np.arange(12) % 6 < 5] * 2))
    model, alone = tiny(TWO)[0].model, Batch(*(array.reshape(4, 6) for array in batch))
    _, *logits = nnx.jit(Transformer.mtp_logits)(Transformer(model, params=random_params(model)), alone)
    losses = [
        optax.softmax_cross_entropy_with_integer_labels(each[:, : 5 - n], alone.tokens[:, 1 + n :]).mean()
        for n, each in enumerate(logits, 1)
    ]
    assert per_token(batch, TWO)[2].mtp_loss.sum() == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.chaos
def test_dropout_is_the_same_on_any_mesh():
    model = ("model.mtp={}", "model.layers=1", "model.dropout=0.3")
    split = per_token(packed_batch(), *model, "mesh.data=2", "mesh.tensor=2", "train.microbatches=2")
    assert_close(split, per_token(packed_batch(), *model), 3e-5)
