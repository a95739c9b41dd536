"""A new part needs a class and a line in the registry, and nothing about it is then left out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longstride.data.base.errors import InputError
from longstride.tools.hf.architecture import to_settings, why_not_exportable
from longstride.tools.hf.tensors import tensor_groups
from longstride.trainer.costs.size import flops_per_token
from longstride.trainer.engine import forward
from longstride.trainer.model import parts
from longstride.trainer.model.part import Part
from longstride.trainer.model.parts.swiglu import SwiGlu
from longstride.trainer.model.slots import stored_shapes
from longstride.trainer.model.weight import Weight
from longstride.trainer.state import init_state
from support.models import assert_close, gradients, packed_batch, tiny


class TwoBranches(Part):
    def weights(self):
        m = self.model
        return {
            "in": Weight({"branches": 2, "dim": m.dim, "mlp": m.mlp_dim}, std=m.init_std),
            "out": Weight({"mlp": m.mlp_dim, "dim": m.dim}, "down_proj.weight", self.output_std),
        }

    def apply(self, block, x):
        return block.project(jnp.sin(jnp.einsum("td,bdm->btm", x, block.weight("in"))).prod(axis=0), "out")


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setitem(parts.PARTS["mlp"].built_in, "toy", "sys:toy_part")
    monkeypatch.setattr("sys.toy_part", TwoBranches, raising=False)
    return functools.partial(tiny, "model.parts.mlp=toy", "model.attention=reference")


def test_it_gets_its_gradients_on_any_mesh_with_none_written_by_hand(toy):
    config, mesh = toy()
    params, batch = jax.device_get(init_state(config, mesh).params), packed_batch()

    def mean_loss(params):
        logits = jax.nn.log_softmax(forward.logits(config.model, mesh, params, batch))
        return -jnp.take_along_axis(logits, batch.labels[..., None], -1)[..., 0].mean(where=batch.loss_mask)

    found = gradients(*toy("mesh.fsdp=2", "mesh.tensor=2"), params, batch)
    assert_close(found, jax.jit(jax.value_and_grad(mean_loss))(params), 2e-5)


def test_a_weight_with_three_axes_is_stored_and_counts_flops(toy):
    model = toy()[0].model
    assert stored_shapes(model)["params/layers/mlp/in"] == (2, 2, 16, 24)
    assert flops_per_token(model, 8) == flops_per_token(tiny()[0].model, 8)


def test_an_export_refuses_a_weight_with_no_name_and_parts_with_no_family(toy):
    with pytest.raises(InputError, match="params/layers/mlp/in has no name in transformers"):
        tensor_groups(toy()[0].model, "llama")
    with pytest.raises(InputError, match=r"exports to has model\.parts\.mlp=toy"):
        to_settings(toy()[0].model, max_length=8, dtype="float32")


def test_an_export_refuses_a_part_that_claims_a_family_whose_weights_are_others(toy, monkeypatch):
    monkeypatch.setattr(TwoBranches, "hf_families", lambda _: ("llama",))
    monkeypatch.setattr(TwoBranches, "weights", lambda _: {"bias": Weight({"norm": 16}, "bias")})
    with pytest.raises(InputError, match=r"exports to has model\.layers\.0\.mlp\.bias as it is here"):
        to_settings(toy()[0].model, max_length=8, dtype="float32")


def test_it_is_known_before_training_that_mup_cannot_be_folded_into_a_registered_part(monkeypatch):
    class OwnSwiGlu(SwiGlu):
        def hf_families(self):
            return ("llama",)

    monkeypatch.setitem(parts.PARTS["mlp"].registered(), "own", OwnSwiGlu)
    assert why_not_exportable(tiny("model.parts.mlp=own")[0].model) is None
    wider = tiny("model.parts.mlp=own", "model.base.dim=8", "model.base.layers=2")[0].model
    assert "cannot be folded into own" in why_not_exportable(wider)


def test_an_unknown_part_is_refused_by_name():
    with pytest.raises(InputError, match=r"model\.parts\.norm: 'layer' is not one of rms_norm"):
        stored_shapes(tiny("model.parts.norm=layer")[0].model)


def test_a_dimension_that_two_mesh_axes_split_has_no_copies_along_either(monkeypatch):
    from longstride.trainer.engine.training_spec import training_spec
    from longstride.trainer.parallel.axes import MESH_AXES, MeshAxis

    monkeypatch.setitem(MESH_AXES, "data", MeshAxis(splits_batch=True, splits=("mlp",)))
    config, mesh = tiny("mesh.data=2", "mesh.fsdp=2", "mesh.tensor=2")
    sharding = training_spec(config, mesh).sharding
    spec = sharding.spec(("mlp",))
    add = jax.shard_map(
        lambda x: sharding.sum_copies(x, spec), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    assert spec == jax.P(("data", "tensor"))
    np.testing.assert_array_equal(add(np.arange(4.0)), 2 * np.arange(4.0))
