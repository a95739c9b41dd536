import jax.numpy as jnp
import numpy as np
import pytest

from longstride.trainer.checkpoint.save import write_checkpoint
from support.commands import call
from support.states import flip_array_data

WEIGHTS = np.linspace(1, 2, 4096, dtype=np.float32).reshape(64, 64)


@pytest.fixture
def compare(tmp_path):
    def write(name, params=WEIGHTS, mu=WEIGHTS, key=1, batch=5, lr=0.1, folder="here"):
        tree = {
            "params": {"w": jnp.asarray(params)},
            "mu": {"w": jnp.asarray(mu, jnp.bfloat16)},
            "key": jnp.uint32(key),
        }
        items = {"iterator": {"next": batch}, "config": {"run": {"dir": folder}, "optimizer": {"lr": lr}}}
        return write_checkpoint(tmp_path / name, tree, items).location

    first = write("a")

    def compare(*flags, **changes):
        return call("compare", first, tmp_path / "b" if (tmp_path / "b").exists() else write("b", **changes), *flags)

    return compare


def differing(result):
    return [part["name"] for part in result.json["parts"] if not part["identical"]]


def test_paths_are_shown_but_make_no_difference(compare):
    result = compare("--json", folder="there").expect(0)
    assert result.json["identical"] and [change["key"] for change in result.json["incidental"]] == ["run.dir"]


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"mu": -WEIGHTS}, "first moment"),
        ({"key": 2}, "random key"),
        ({"batch": 6}, "data position"),
        ({"lr": 0.2}, "config"),
        ({"params": WEIGHTS[:32]}, "weights"),
    ],
)
def test_the_parts_are_told_apart(compare, change, part):
    assert differing(compare("--json", **change).expect(1)) == [part]
    assert "The checkpoints are different." in compare().expect(1).out


def test_a_key_that_an_older_checkpoint_lacks_has_its_default(tmp_path):
    for name, model in {"older": {}, "same": {"z_loss": 0.0}, "other": {"z_loss": 0.1}}.items():
        write_checkpoint(tmp_path / name, {"key": jnp.uint32(1)}, {"config": {"model": model}})
    assert call("compare", tmp_path / "older", tmp_path / "same", "--json").expect(0).json["identical"]
    assert differing(call("compare", tmp_path / "older", tmp_path / "other", "--json").expect(1)) == ["config"]


def test_errors_are_counted_and_measured_against_the_tolerances(compare, monkeypatch):
    monkeypatch.setattr("longstride.trainer.checkpoint.compare._TILE", 1000)
    moved = WEIGHTS.copy()
    moved[0, 0], moved[63, 63] = 1.25, 2.125
    [found] = compare("--json", params=moved).expect(1).json["parts"][0]["arrays"]
    assert (found["differing"], found["max_absolute"], found["max_relative"]) == (2, 0.25, 0.2)
    assert compare("--json", "--atol", 0.2).expect(1).json["parts"][0]["arrays"][0]["beyond_tolerance"] == 1
    result = compare("--json", "--rtol", 0.21).expect(0)
    assert result.json["within_tolerance"] and not result.json["identical"]


def test_no_tolerance_covers_a_random_key(compare):
    assert differing(compare("--json", "--atol", 10, key=2).expect(1)) == ["random key"]


def test_damage_is_not_taken_for_a_difference(compare, tmp_path):
    compare().expect(0)
    flip_array_data(tmp_path / "b")
    assert "has fingerprint" in compare("--json", "--atol", 1e30).expect(1).json["damage"]


def test_what_is_not_a_checkpoint_is_bad_input(tmp_path):
    assert "not a Longstride run" in call("compare", tmp_path, tmp_path).expect(2).err
    assert "no such run" in call("checkpoint", "verify", tmp_path / "absent@3").expect(2).err
