from dataclasses import replace

import jax
import numpy as np
import pytest

from longstride.data.base.errors import CheckFailedError, InputError
from longstride.trainer.engine import kernel_checks, layer_loop
from longstride.trainer.engine.training_spec import training_spec
from longstride.trainer.kernels import fp8
from longstride.trainer.kernels.precision import Precision
from longstride.trainer.run.self_check import verify_gradients
from support.commands import call
from support.models import assert_close, gradients, packed_batch, plain_gradients, random_params, tiny
from support.runs import tiny_config

quantize = jax.jit(fp8.quantize, static_argnums=1)


def rounded(x, dtype):
    values, scale = quantize(x, dtype)
    return np.asarray(values, np.float32) * scale


@pytest.mark.parametrize(("dtype", "precision"), [(fp8.FORWARD, 2**-4), (fp8.BACKWARD, 2**-3)])
def test_any_magnitude_is_held_and_a_value_rounds_the_same_beside_larger_ones(dtype, precision):
    for magnitude in (1e-12, 1.0, 448.0, 1e30):
        x = np.float32(magnitude * np.linspace(-1, -0.1, 50))
        np.testing.assert_allclose(rounded(x, dtype), x, rtol=precision)
        np.testing.assert_array_equal(rounded(np.append(x[1:], 77 * x[0]), dtype)[:-1], rounded(x, dtype)[1:])
    assert not rounded(np.zeros(50, np.float32), dtype).any()
    for bad in (np.inf, np.nan):  # So the step is skipped, and does not go on with a clipped value.
        assert np.isnan(rounded(np.append(x[1:], np.float32(bad)), dtype)).all()


@pytest.mark.slow
def test_gradients_are_near_the_wide_ones_and_the_same_on_any_mesh():
    config, mesh = tiny("model.fp8=true")
    params, batch = random_params(config.model), packed_batch()
    found, wide = gradients(config, mesh, params, batch), plain_gradients(config.model, params, batch)
    errors = jax.tree.leaves(jax.tree.map(lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), found[1], wide[1]))
    assert 0.01 < min(errors) < max(errors) < 0.5  # Sums of 16 terms average little of the rounding away.
    sharded = tiny("model.fp8=true", "mesh.fsdp=2", "train.microbatches=2", "model.remat=attention")
    assert_close(gradients(*sharded, params, batch), found, 0.02)


def test_start_up_refuses_products_that_are_wrong_or_not_in_fp8(monkeypatch):
    spec = training_spec(*tiny("model.fp8=true"))
    assert kernel_checks.verify_fp8(spec) < 1e-5
    with pytest.raises(CheckFailedError, match="only 0 of 3 fp8 matmuls"):
        kernel_checks.verify_fp8(replace(spec, precision=Precision("float32", on_cpu=False)))
    right = Precision.sum_of_outer
    monkeypatch.setattr(Precision, "sum_of_outer", lambda *arguments: 1.1 * right(*arguments))
    with pytest.raises(CheckFailedError, match="An fp8 matmul or its operand is off"):
        kernel_checks.verify_fp8(spec)


def test_start_up_passes_sound_loops_in_fp8():
    """fp8's rounding moves the worst gradient by about 0.2, and the check refuses at 0.3."""
    config, _ = tiny("model.fp8=true", "model.compute_dtype=bfloat16", "model.head_dim=64")
    assert 0.01 < verify_gradients(config, tiny()[1]) < 0.25


def test_start_up_refuses_a_loop_that_loses_a_microbatch(monkeypatch):
    monkeypatch.setattr(layer_loop.LayerLoop, "_add", lambda _, *arguments: layer_loop.write(*arguments))
    with pytest.raises(CheckFailedError, match=r"backward pass is off by .* layers/"):
        verify_gradients(*tiny("model.attention=reference"))


def test_float16_is_refused():
    with pytest.raises(InputError, match="Use bfloat16"):
        tiny("model.fp8=true", "model.compute_dtype=float16")


@pytest.mark.usefixtures("one_device")
def test_it_is_switched_on_at_a_resume_only_if_that_is_asked_for(tmp_path):
    config = tiny_config(tmp_path)
    call("train", config, "--stop-at", 2).expect(0)
    assert "model.fp8: False -> True" in call("train", config, "model.fp8=true").expect(2).err
    assert (
        "Resuming from step 2"
        in call("train", config, "model.fp8=true", "--accept-changes", "--stop-at", 3).expect(0).err
    )
