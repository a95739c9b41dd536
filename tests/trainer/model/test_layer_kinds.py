"""Windows, patterns of layers, and the other ways in which families differ from Llama."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longstride.data.base.errors import InputError
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.costs.size import flops_per_token
from longstride.trainer.model.layer_kinds import LayerKind, cycles, layer_kinds
from support.models import assert_close, gradients, packed_batch, random_params, tiny

EVERYTHING = [
    f"model.{setting}"
    for settings in (
        "layers=7 window=3 window_pattern=LLG rope_pattern=RRN local_rope_theta=50 qkv_bias=true qk_norm=whole",
        "norm_position=around zero_centered_norm=true scale_embeddings=true attention_scale=0.2 parts.mlp=geglu",
    )
    for setting in settings.split()
]


def test_patterns_repeat_from_the_first_layer_of_the_whole_model():
    model = ModelConfig(layers=3, window=8, window_pattern="LLG", rope_pattern="RN", local_rope_theta=10)
    assert layer_kinds(model) == [LayerKind(8, "local"), LayerKind(8, None), LayerKind(None, "global")]


@given(st.lists(st.sampled_from([None, 4]), min_size=1, max_size=6), st.integers(0, 5), st.integers(1, 40))
def test_cycles_visit_each_layer_once_as_its_own_kind_in_few_runs(windows, start, count):
    kinds, layers = [LayerKind(window) for window in windows] * 45, range(start, start + count)
    found = cycles(kinds, layers)
    visits = [
        (index + repeat * cycle.period, kinds[run.start])
        for cycle in found
        for repeat in range(cycle.repeats)
        for run in cycle.runs
        for index in run
    ]
    assert visits == [(index, kinds[index]) for index in layers]
    assert sum(len(cycle.runs) for cycle in found) < 2 * len(windows)


def test_flops_count_only_the_scores_within_a_window():
    def flops(**keys):
        return flops_per_token(ModelConfig(**keys), 1000)

    hidden = np.tri(1000, k=-100).sum() / 1000  # For a token, in one layer.
    assert flops() - flops(window=100, window_pattern="LLLG") == pytest.approx(3 * 3 * 4 * 256 * hidden, rel=2e-3)
    assert flops(window=5000) == flops()


@pytest.mark.parametrize("override", ["window_pattern=LG", "local_rope_theta=10", "rope_pattern=RX"])
def test_a_pattern_that_would_mean_nothing_is_refused(override):
    with pytest.raises(InputError, match=override.partition("=")[0]):
        tiny(f"model.{override}")


def plain_loss(batch, params):
    """EVERYTHING, sharing no code with the product. Each layer's mask and rotation are data."""
    distance = np.arange(13)[:, None] - np.arange(13)
    same = (batch.segment_ids[:, :, None] == batch.segment_ids[:, None]) & (distance >= 0)
    is_local = np.arange(7) % 3 < 2

    def norm(x, weight):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * (1 + weight)

    def rope(x, local):
        angles = local * batch.positions[..., None, None] * 50 ** -np.array([0, 0.5])
        turned = (x[..., :2] + 1j * x[..., 2:]) * jnp.exp(1j * angles)
        return jnp.concatenate([turned.real, turned.imag], -1)

    def layer(x, given):
        w, local = given
        a, mlp, h = w["attention"], w["mlp"], norm(x, w["attention_norm"])
        q, k, v = (h @ a[name] + a[f"{name}_bias"] for name in "qkv")
        q, k, v = (y.reshape(6, 13, -1, 4) for y in (norm(q, a["q_norm"]), norm(k, a["k_norm"]), v))
        mask = (same & (~local | (distance < 3)))[:, None]
        mixed = jax.nn.dot_product_attention(rope(q, local), rope(k, local), v, mask=mask, scale=0.2)
        x = x + norm(mixed.reshape(6, 13, -1) @ a["o"], w["attention_post_norm"])
        h = norm(x, w["mlp_norm"])
        return x + norm((jax.nn.gelu(h @ mlp["gate"]) * (h @ mlp["up"])) @ mlp["down"], w["mlp_post_norm"]), None

    x, _ = jax.lax.scan(layer, 4 * params["embedding"][batch.tokens], (params["layers"], is_local))
    logits = jax.nn.log_softmax(norm(x, params["final_norm"]) @ params["head"][:203].T)
    return -jnp.take_along_axis(logits, batch.labels[..., None], -1)[..., 0].mean(where=batch.loss_mask)


@pytest.mark.slow
def test_nested_loops_on_a_mesh_give_the_gradients_of_a_plain_model():
    config, mesh = tiny(*EVERYTHING, "mesh.fsdp=2", "mesh.tensor=2", "model.remat=dots", "model.attention=reference")
    params, batch = random_params(config.model), packed_batch(rows=6)
    wanted = jax.jit(jax.value_and_grad(functools.partial(plain_loss, batch)))(params)
    assert_close(gradients(config, mesh, params, batch), wanted, 3e-4)
