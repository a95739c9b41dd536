"""What `eval` and `sample` take from a checkpoint, which may be anyone's."""

import jax.numpy as jnp
import pytest

from longstride.data.base.errors import InputError
from longstride.trainer.checkpoint.save import write_checkpoint
from longstride.trainer.evaluation.request import evaluation_config, sampling_config


def checkpoint(folder, **config):
    items = {"config": {"model": {}, **config}, "origin": {"max_length": 64}}
    return write_checkpoint(folder / "model", {"params/x": jnp.zeros(1)}, items)


@pytest.mark.parametrize("source", [{"path": "http://127.0.0.1:1/set"}, {"path": "/set", "tokenizer": "owner/name"}])
def test_a_stored_set_makes_it_contact_nothing_and_write_nowhere(tmp_path, source):
    stored = checkpoint(tmp_path, eval={"sets": {"a": source}}, data={"cache": {"dir": str(tmp_path / "theirs")}})
    with pytest.raises(InputError, match="is not contacted"):
        evaluation_config(stored, [], [])
    assert "theirs" not in evaluation_config(stored, ["a=builtin:code"], []).model_dump_json()


def test_a_rope_scaling_that_an_override_turns_on_needs_the_models_own_length(tmp_path):
    stored, yarn = checkpoint(tmp_path), ["model.rope_scaling={kind: yarn, factor: 2}"]
    with pytest.raises(InputError, match="original_length=64"):
        evaluation_config(stored, ["a=builtin:code"], yarn)
    with pytest.raises(InputError, match="original_length=64"):
        sampling_config(stored, yarn)
    assert sampling_config(stored, [*yarn, "model.rope_scaling.original_length=64"]).model.rope_scaling.factor == 2
