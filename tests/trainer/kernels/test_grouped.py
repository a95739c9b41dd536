"""The experts' kernels. Those for GPUs run in Pallas's interpreter, which also plays their threads and barriers."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longstride.data.base.errors import CheckFailedError, InputError
from longstride.trainer.engine.kernel_checks import verify_grouped
from longstride.trainer.engine.training_spec import training_spec
from longstride.trainer.kernels import grouped
from longstride.trainer.kernels.expert_tiles import obstacle
from longstride.trainer.kernels.precision import Precision
from support.experts import ROUTINGS, assert_layer_follows_definition
from support.models import tiny

WIDE = ("model.dim=192", "model.experts={count: 4, active: 2, mlp_dim: 128}", "model.compute_dtype=bfloat16")
needs_the_interpreter = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="it lacks instructions before 0.12")


@contextlib.contextmanager
def interpreted(generation, axis, races=False):
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call, params

    from longstride.trainer.kernels.grouped_mosaic import Mosaic

    with params.force_gpu_interpret_mode(params.InterpretGPUParams(detect_races=races)):
        yield Mosaic(generation, cores=1, axis=axis, waves=2)
    assert not (races and interpret_pallas_call.get_races().races_found)


def test_the_loop_gives_the_plain_layer_however_the_tokens_fall():
    assert_layer_follows_definition(grouped.Loop(Precision("float32", on_cpu=False)), "float32", ROUTINGS, 1e-5)


@needs_the_interpreter
@pytest.mark.slow
@pytest.mark.parametrize(("generation", "axis"), [(9, 0), (10, 1)])
def test_the_gpus_kernels_give_the_plain_layer_however_the_tokens_fall(generation, axis):
    """The interpreter fills memory that was never written with NaN, so an unused tile would show."""
    with interpreted(generation, axis) as kernel:
        assert_layer_follows_definition(kernel, "bfloat16", ROUTINGS, 0.01)


@needs_the_interpreter
@pytest.mark.parametrize("generation", [9, pytest.param(10, marks=pytest.mark.slow)])
def test_a_weights_gradient_is_exact_in_float32_with_no_race_between_threads(generation):
    x, d_y = np.random.default_rng(0).standard_normal((2, 640, 128)).astype(jnp.bfloat16)
    with interpreted(generation, 0, races=True) as kernel:
        found = np.asarray(kernel.grouped_outer(x, d_y, grouped.Tiles.of(jnp.array([384, 128, 100]), 128, 5)))
    wanted = [np.float32(x[rows]).T @ np.float32(d_y[rows]) for rows in np.split(np.arange(640), [384, 512])]
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_start_up_refuses_a_kernel_that_rounds_a_weights_gradient(monkeypatch):
    spec = training_spec(*tiny(*WIDE))
    assert verify_grouped(spec) < 1e-5

    def rounding(*given, real=grouped.Loop.backward):
        d_x, d_stacks = real(*given)
        return d_x, [jax.lax.reduce_precision(each, 8, 7) for each in d_stacks]

    monkeypatch.setattr(grouped.Loop, "backward", rounding)
    with pytest.raises(CheckFailedError, match=r"(?s)gradient of the weights.*model\.experts\.kernel=loop"):
        verify_grouped(spec)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (("bfloat16", 2048, 768, 8), "Hopper or Blackwell"),
        (("float32", 2048, 768, 9), "bfloat16 or float16"),
        (("bfloat16", 2048, 96, 10), "2048 by 96"),
        (("bfloat16", 2048, 64, 9), "2048 by 64"),
    ],
)
def test_the_kernel_says_why_it_cannot_run(given, cause):
    assert cause in obstacle(*given) and obstacle("float16", 2880, 2880, 10) is None


def test_a_kernel_that_was_asked_for_is_not_replaced():
    with pytest.raises(InputError, match="kernel is grouped, but it needs a Hopper"):
        training_spec(*tiny(*WIDE, "model.experts.kernel=grouped"))
