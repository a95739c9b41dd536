import functools

import jax
import numpy as np
import pytest

from longstride.trainer.costs.memory import LayerGroup
from longstride.trainer.engine import forward
from longstride.trainer.engine.gradients import loss_and_gradients
from longstride.trainer.kernels.precision import Precision
from longstride.trainer.model import compute_spec
from longstride.trainer.parallel.sharding import Sharding
from support.models import (
    assert_close,
    gradients,
    packed_batch,
    plain_gradients,
    plain_logits,
    random_params,
    tiny,
)

# 13 positions and 203 ids divide by nothing, and one row has no target.
BATCH = packed_batch()
BATCH.loss_mask[2:4] = False
EXTRAS = ("model.tie_embeddings=true", "model.qk_norm=true", "model.z_loss=0.01", "model.head_dim=6")
EVERY_AXIS = ("mesh.data=2", "mesh.fsdp=2", "mesh.tensor=2")


@functools.cache
def expected(*overrides):
    model = tiny(*overrides)[0].model
    return random_params(model), plain_gradients(model, random_params(model), BATCH)


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("mesh.data=4", "model.scan=false", "model.remat=full"),
        ("mesh.fsdp=4", "train.microbatches=2", "model.loss_chunk=5"),
        ("mesh.tensor=2", "model.attention=reference", "model.remat=attention"),
        (*EVERY_AXIS, "model.remat=dots", "model.loss_chunk=9"),
        ("train.microbatches=4",),  # Of unequal weight, and the second is wholly masked.
    ],
    ids=" ".join,
)
def test_loss_and_gradients_are_those_of_a_plain_llama(overrides):
    params, wanted = expected()
    assert_close(gradients(*tiny(*overrides), params, BATCH), wanted, 2e-5)


def test_tied_embeddings_qk_norm_and_z_loss_on_every_axis():
    params, wanted = expected(*EXTRAS)
    found = gradients(*tiny(*EXTRAS, *EVERY_AXIS), params, BATCH)
    assert_close(found, wanted, 2e-5)
    assert not found[1]["embedding"][203:].any()


def test_layers_that_keep_different_things_with_weights_and_gradients_in_flight():
    """Three layers, so that the next and the last are not the same one."""
    config, mesh = tiny("model.layers=3", "model.remat=dots", "mesh.fsdp=2", "mesh.tensor=2", "train.microbatches=2")
    remat = (LayerGroup(range(1), frozenset({"up"})), LayerGroup(range(1, 3), frozenset({"q", "attended", "gated"})))
    params, wanted = expected("model.layers=3")
    run = jax.jit(functools.partial(loss_and_gradients, config, mesh, remat=remat))
    assert_close(run(params, BATCH, np.uint32([1, 2]))[:2], wanted, 2e-5)


@pytest.mark.parametrize("overrides", [("mesh.fsdp=4",), ("mesh.fsdp=2", "mesh.tensor=2")], ids=" ".join)
def test_the_barriers_and_joined_matmuls_of_a_gpu_change_no_result(monkeypatch, overrides):
    monkeypatch.setattr(compute_spec, "Precision", lambda dtype, on_cpu: Precision(dtype, on_cpu=False))
    params, wanted = expected("model.layers=3")
    assert_close(gradients(*tiny("model.layers=3", "model.remat=dots", *overrides), params, BATCH), wanted, 2e-5)


@pytest.mark.parametrize("overrides", [EVERY_AXIS, ("mesh.fsdp=2", "mesh.pipeline=2")], ids=" ".join)
def test_a_mixed_reduction_gives_the_gradients_to_within_one_rounding(overrides):
    params, wanted = expected("model.layers=3")
    config, mesh = tiny("model.layers=3", "optimizer.reduce_dtype=mixed", "train.microbatches=2", *overrides)
    assert_close(gradients(config, mesh, params, BATCH), wanted, 2**-7)


def test_a_mixed_reduction_keeps_parts_that_are_too_small_for_a_sum_in_bfloat16():
    mesh = tiny("mesh.fsdp=8")[1]
    sharding, parts = Sharding(mesh.devices.shape, True, "mixed"), np.repeat(np.float32([256, *[1 / 4] * 7]), 8)
    scatter = jax.shard_map(sharding.scatter_gradient, mesh=mesh, in_specs=jax.P("fsdp"), out_specs=jax.P("fsdp"))
    assert jax.jit(scatter)(parts).tolist() == [257.75] * 8


def test_weights_are_copied_where_fsdp_does_not_divide_them():
    config, mesh = tiny("mesh.fsdp=3")
    params, batch = random_params(config.model), packed_batch(rows=3)
    assert_close(gradients(config, mesh, params, batch), plain_gradients(config.model, params, batch), 2e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        ("model.compute_dtype=bfloat16",),
        ("model.compute_dtype=bfloat16", "optimizer.reduce_dtype=bfloat16", *EVERY_AXIS, "train.microbatches=2"),
    ],
    ids=" ".join,
)
def test_low_precision_stays_close_and_gives_float32_gradients(overrides):
    params, wanted = expected()
    found = gradients(*tiny(*overrides), params, BATCH)
    assert_close(found, wanted, 0.05)
    assert {array.dtype for array in jax.tree.leaves(found)} == {np.dtype("float32")}
    assert found[0] != wanted[0]


def test_dropout_depends_on_the_key_but_not_on_the_mesh_or_microbatches():
    params, without = expected()
    run = jax.jit(functools.partial(loss_and_gradients, *tiny("model.dropout=0.3")))
    first, second = (run(params, BATCH, np.array(key, np.uint32))[:2] for key in [(1, 2), (1, 3)])
    assert len({float(first[0]), float(second[0]), float(without[0])}) == 3
    sharded = tiny("model.dropout=0.3", *EVERY_AXIS, "train.microbatches=2", "model.remat=full")
    assert_close(gradients(*sharded, params, BATCH), first, 2e-5)


def test_two_targets_at_loss_1_and_eight_at_loss_3_give_2_6():
    """The layers add nothing, and the head gives ids 0 and 1 probabilities of e^-1 and e^-3 after any token."""
    config, mesh = tiny("model.vocab_size=3", "model.layers=1", "train.microbatches=2", "model.norm_eps=1e-12")
    params = jax.tree.map(np.zeros_like, random_params(config.model))
    params["embedding"][:], params["final_norm"][:] = 1, 1
    params["head"][:3, 0] = [-1, -3, np.log(1 - np.exp(-1) - np.exp(-3))]
    batch = packed_batch(rows=2, seq=8, vocab=3)
    batch = batch._replace(labels=np.int32([[0] * 8, [1] * 8]), loss_mask=np.arange(8) < np.array([[2], [8]]))
    run = jax.jit(functools.partial(loss_and_gradients, config, mesh, key=np.uint32([0, 0])))
    assert run(params, batch)[0] == pytest.approx(2.6, abs=1e-5)

    nothing = run(params, batch._replace(loss_mask=np.zeros((2, 8), bool)))
    assert all(not array.any() for array in jax.tree.leaves(nothing[:2]))


def test_logits_and_token_losses_for_evaluation():
    config, mesh = tiny(*EVERY_AXIS, "model.dropout=0.5", "model.z_loss=1", "model.loss_chunk=5")
    params = random_params(config.model)
    both = jax.jit(lambda p, b: [f(config.model, mesh, p, b) for f in (forward.logits, forward.token_losses)])
    wanted = jax.jit(lambda params: plain_logits(config.model, params, BATCH))(params)
    wanted_losses = -np.take_along_axis(np.asarray(jax.nn.log_softmax(wanted)), BATCH.labels[..., None], -1)[..., 0]
    assert_close(both(params, BATCH), [wanted, wanted_losses], 2e-5)


def test_the_logits_are_never_all_in_memory():
    config, mesh = tiny("model.vocab_size=32000", "model.layers=1")
    batch, run = packed_batch(rows=64, seq=128), jax.jit(functools.partial(loss_and_gradients, config, mesh))
    memory = run.lower(random_params(config.model), batch, np.uint32([0, 0])).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 64 * 128 * 32000 * 4 / 4
