"""Parity and leak tests on JAX's default device: `JAX_PLATFORMS=cuda pytest -m gpu`. On a CPU they are a rehearsal."""

import functools

import jax
import numpy as np
import pytest

from longstride.trainer.engine import forward
from longstride.trainer.engine.kernel_checks import TOLERANCE, verify_attention
from longstride.trainer.engine.training_spec import training_spec
from support.models import assert_close, gradients, packed_batch, plain_gradients, random_params, tiny

pytestmark = pytest.mark.gpu
HALF = ("model.dim=128", "model.head_dim=64", "model.mlp_dim=256", "model.compute_dtype=bfloat16")


def documents(*lengths):
    """A batch whose rows hold documents of these lengths."""
    segment_ids = np.int32([np.repeat(np.arange(len(row)) + 1, row) for row in lengths])
    positions = np.int32([np.concatenate([np.arange(length) for length in row]) for row in lengths])
    return packed_batch(*segment_ids.shape)._replace(segment_ids=segment_ids, positions=positions)


BATCHES = {
    "stream": documents([1024], [1024]),
    "packed": documents([300, 1, 2, 721], [1024]),
    "over the cap": documents([300, 724], [16] * 64),
    "odd length": documents([300, 31], [331]),
}


def test_cudnn_is_chosen():
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    plan = training_spec(*tiny(*HALF))
    assert plan.attention == "cudnn", plan.cudnn_obstacle


@pytest.mark.parametrize(
    "override",
    ["model.head_dim=128", "model.compute_dtype=float16", "data.packing=stream", "model.attention=blockwise"],
)
def test_the_kernel_passes_the_start_up_check(override):
    config, mesh = tiny(*HALF, override)
    assert 0 < verify_attention(training_spec(config, mesh)) < TOLERANCE[config.model.compute_dtype]


@pytest.mark.parametrize(
    ("batch", "override", "tolerance"),
    [
        ("stream", "data.packing=stream", 0.05),
        ("packed", "model.remat=attention", 0.05),
        ("over the cap", "model.remat=none", 0.05),
        ("odd length", "model.remat=full", 0.05),
        ("packed", "model.compute_dtype=float32", 1e-4),
    ],
)
def test_loss_and_gradients_are_those_of_a_plain_float32_llama(batch, override, tolerance):
    config, mesh = tiny(*HALF, override)
    params = random_params(config.model)
    wanted = plain_gradients(config.model, params, BATCHES[batch])
    assert_close(gradients(config, mesh, params, BATCHES[batch]), wanted, tolerance)


def test_a_backward_pass_in_chunks_passes_the_start_up_check():
    spec = training_spec(*tiny(*HALF, "xla.deterministic=true"))
    assert 0 < verify_attention(spec) < TOLERANCE["bfloat16"]


def test_changing_one_document_does_not_move_the_others_logits():
    config, mesh = tiny(*HALF)
    logits = jax.jit(functools.partial(forward.logits, config.model, mesh, random_params(config.model)))
    for batch in (BATCHES["packed"], BATCHES["over the cap"]):
        first = batch.segment_ids == 1
        before, after = (np.asarray(logits(batch._replace(tokens=(batch.tokens + n * first) % 203))) for n in (0, 1))
        np.testing.assert_array_equal(after[~first], before[~first])
        assert np.abs(after - before)[first].max() > 0.1
