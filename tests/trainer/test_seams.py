"""What happens to someone who adds an optimizer, a config key, a metrics sink or a callback."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pydantic import create_model

from longstride.data.base.extensions import Registry
from longstride.data.base.schema import MayChange, OnResume, Section
from longstride.data.config import DataConfig
from longstride.tools.doctor.checkpoints import filled_state
from longstride.trainer import loop, state
from longstride.trainer.callbacks.base import Callback
from longstride.trainer.checkpoint.format.device_fingerprints import named_arrays
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.config import Config, changes
from longstride.trainer.costs.memory import checkpoint_bytes
from longstride.trainer.metrics import sinks
from support.commands import call
from support.models import tiny
from support.runs import assert_same_run, metrics, tiny_config

heard = []


class Lion:
    """Its state shares no name with AdamW's, and holds a statistic that has not the shape of its weight."""

    def init(self, params):
        sizes = jax.tree.map(lambda weight: jnp.zeros(()), params)
        return {"lion": optax.scale_by_lion().init(params), "sizes": sizes}

    def update(self, gradients, state, params, lr):
        signs, lion = optax.scale_by_lion().update(gradients, state["lion"])
        return optax.tree.scale(-lr, signs), {"lion": lion, "sizes": jax.tree.map(optax.tree.norm, gradients)}


class Listener(sinks.Sink):
    def write(self, group, record):
        heard.append((group, record["step"]))

    def sync(self):
        heard.append("sync")

    def close(self):
        heard.append("close")


class Unreachable(sinks.Sink):
    def write(self, group, record):
        raise ConnectionError("the tracker is down")


class Watcher(Callback):
    def before_save(self, step):
        heard.append(("save", step))

    def finish(self):
        heard.append("finish")


@pytest.mark.usefixtures("one_device")
def test_another_optimizer_trains_resumes_and_is_compared(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "make_optimizer", lambda *_: Lion())
    for name, arguments in [("control", []), ("run", ["--stop-at", 2]), ("run", [])]:
        call("train", tiny_config(tmp_path, name), "train.length=4 steps", *arguments).expect(0)
    assert_same_run(tmp_path / "run", tmp_path / "control")
    stored = {name.partition("/")[0] for name in locate(tmp_path / "run").arrays}
    assert stored == {"params", "lion", "sizes", "step", "key", "loss_scale", "steps_at_scale"}
    parts = call("compare", tmp_path / "run@2", tmp_path / "run@4", "--json").expect(1).json["parts"]
    assert {"lion", "sizes"} <= {part["name"] for part in parts if not part["identical"]}


def test_another_optimizers_state_is_sharded_like_the_weights_and_filled_for_the_doctor(monkeypatch):
    monkeypatch.setattr(state, "make_optimizer", lambda *_: Lion())
    filled = filled_state(*tiny("mesh.data=2", "mesh.fsdp=2", "mesh.tensor=2"))
    moment, weight = filled.optimizer["lion"].mu["head"], filled.params["head"]
    assert moment.sharding == weight.sharding and not weight.sharding.is_fully_replicated and np.any(moment)
    assert filled.optimizer["sizes"]["head"].sharding.is_fully_replicated


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_state_keeps_its_stored_names_and_the_plan_knows_its_size(dtype):
    config, mesh = tiny(f"optimizer.first_moment_dtype={dtype}")
    arrays = named_arrays(state.abstract_state(config, mesh))
    assert {name for name in arrays if "/" not in name} == {"step", "key", "updates", "loss_scale", "steps_at_scale"}
    assert {"params/head", "mu/head", "nu/head"} <= set(arrays)
    assert checkpoint_bytes(config) == sum(x.size * x.dtype.itemsize for name, x in arrays.items() if "/" in name)


def test_a_new_key_or_section_may_not_change_on_resume_unless_it_says_so(monkeypatch):
    section = create_model("Experts", __base__=Section, count=(int, 8), kernel=(MayChange[str], "plain"))
    data = create_model("Data", __base__=DataConfig, reverse=(bool, False))
    wider = create_model("Wider", __base__=Config, experts=(section, section()), data=(data, data()))
    monkeypatch.setattr(changes, "Config", wider)
    changed = wider(experts={"count": 4, "kernel": "fused"}, data={"reverse": True, "prefetch": 1}, log={"every": 1})
    found = {change.key: change.alters_trajectory for change in changes.changes(wider(), changed)}
    assert found == {"experts.count": True, "data.reverse": True} | dict.fromkeys(
        ["experts.kernel", "data.prefetch", "log.every"], False
    )
    assert changes.on_resume("data.sources.web.weight") is OnResume.BY_EFFECT


def test_a_sink_and_a_callback_are_one_line_each_and_a_broken_sink_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(sinks, "SINKS", Registry("sink", {"down": Unreachable, **sinks.SINKS.built_in, "up": Listener}))
    monkeypatch.setattr(loop, "HOOKS", (*loop.HOOKS, Watcher))
    heard.clear()
    evaluation = "eval={max_tokens: 256, sets: {code: {path: 'builtin:code-validation'}}}"
    result = call("train", tiny_config(tmp_path), "train.length=2 steps", evaluation).expect(0)
    assert heard == [("train", 1), ("train", 2), ("eval", 2), "sync", ("save", 2), "finish", "close"]
    assert result.err.count("the tracker is down") == 1 and len(metrics(tmp_path / "run")) == 2
