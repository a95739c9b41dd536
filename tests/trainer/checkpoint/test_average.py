"""`longstride checkpoint average`."""

import jax.numpy as jnp
import numpy as np
import pytest

from longstride.trainer.checkpoint.format import pieces
from longstride.trainer.checkpoint.format.pieces import PieceReader
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.checkpoint.save import write_checkpoint
from support.commands import call
from support.runs import tiny_config


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("averaged")
    call("train", tiny_config(folder)).expect(0)
    return folder / "run"


def test_it_is_the_weighted_mean_and_serves_as_weights(run, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1024)
    out, steps = tmp_path / "mean", [f"{run}@{step}" for step in (30, 10, 20)]
    assert call("checkpoint", "average", *steps, "--weights=4,1,3", "--out", out, "--json").expect(0).json["step"] == 30
    mean, *readers = (PieceReader(locate(each)) for each in (out, *steps))
    assert set(mean.stored.arrays) == {name for name in readers[0].stored.arrays if name.startswith("params/")}
    for name in mean.stored.arrays:
        wanted = np.average([reader.read(name) for reader in readers], axis=0, weights=[4, 1, 3])
        np.testing.assert_allclose(mean.read(name), wanted, rtol=1e-6, atol=1e-9)
    assert [path.name for path in tmp_path.iterdir()] == ["mean"]
    call("checkpoint", "verify", out).expect(0)
    assert call("eval", out, "--set=code=builtin:code-validation", "eval.max_tokens=512", "--json").json["loss"] < 5
    assert call("sample", out, "--prompt=def", "--tokens=2", "--json").expect(0).json["text"]
    call("train", tiny_config(tmp_path), f"model.init_from={out}", "train.length=1 steps").expect(0)
    assert "no training state" in call("train", tiny_config(tmp_path, "other"), "--from", out).expect(2).err


@pytest.mark.parametrize("weights", ["1", "1,x", "0,0", "2,-1", "nan,1", "inf,1"])
def test_bad_weights_are_refused(run, tmp_path, weights):
    said = call("checkpoint", "average", run, run, f"--weights={weights}", "--out", tmp_path / "mean").expect(2).err
    assert "--weights takes 2 numbers" in said


def test_another_model_a_taken_folder_and_a_wrong_value_are_refused(run, tmp_path, monkeypatch):
    call("train", tiny_config(tmp_path), "model.mlp_dim=32", "train.length=1 steps").expect(0)
    average = ("checkpoint", "average", run)
    assert "are different models" in call(*average, tmp_path / "run", "--out", tmp_path / "mean").expect(2).err
    assert "is not empty" in call(*average, "--out", tmp_path / "run").expect(2).err
    read = PieceReader.read
    monkeypatch.setattr(PieceReader, "read", lambda *given: read(*given) * 2)
    assert "has fingerprint" in call(*average, "--out", tmp_path / "mean").err
    assert not (tmp_path / "mean").exists()


@pytest.mark.parametrize(("change", "code"), [({"rope_theta": 5e5}, 2), ({"window": 4}, 2), ({"remat": "full"}, 0)])
def test_weights_of_one_shape_must_also_compute_one_function(run, tmp_path, change, code):
    stored = locate(run)
    weights = {
        name: jnp.asarray(PieceReader(stored).read(name)) for name in stored.arrays if name.startswith("params/")
    }
    config = stored.item("config") | {"model": stored.item("config")["model"] | change}
    write_checkpoint(tmp_path / "other", weights, {"config": config, "tokenizer": stored.item("tokenizer")})
    said = call("checkpoint", "average", run, tmp_path / "other", "--out", tmp_path / "mean").expect(code).err
    assert (f"model.{next(iter(change))}" in said) == bool(code) != (tmp_path / "mean").exists()
