"""Latent attention, and grouped-query attention's gate, sinks and partial RoPE. tests/parity has transformers' side."""

import pytest

from longstride.data.base.errors import InputError
from longstride.trainer.parallel.fit import fit_problems
from support.models import GATED, LATENT, assert_engine_follows_definition, packed_batch, tiny

SPLIT = ("mesh={data: 1, fsdp: 2, context: 2, tensor: 2}", "model.remat=dots")
STAGES = ("mesh={data: 2, fsdp: 1, pipeline: 2}", "train.microbatches=4", "model.remat=full")


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param((*GATED, *SPLIT), id="gated"),
        pytest.param((*LATENT, "model.latent.q_rank=null", *STAGES), id="latent in stages", marks=pytest.mark.slow),
    ],
)
def test_the_engine_follows_the_definition(overrides):
    """test_mtp.py splits latent attention along the other axes."""
    assert_engine_follows_definition(*tiny(*overrides), packed_batch())


def test_fsdp_must_divide_the_latents():
    config, mesh = tiny(*LATENT, "mesh.fsdp=8")
    assert "model.latent.q_rank (12) is not a multiple of mesh.fsdp" in fit_problems(config, mesh.shape, [(8, 8)])[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("model.rope_dim=3",), "must be even"),
        (("model.rope_dim=6",), "at most head_dim"),
        (("model.parts.attention=latent",), "needs both"),
        ((*LATENT, "model.parts.attention=grouped_query"), "needs both"),
        ((*LATENT, "model.rope_dim=null"), "rope_dim below head_dim"),
        ((*LATENT, "model.kv_heads=2"), "as many kv_heads"),
        ((*LATENT, "model.qk_norm=true"), "neither grouped_query nor"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        tiny(*overrides)
