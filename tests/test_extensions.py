"""The examples run as a user would run them. Only an installed package or the user's own config causes an import."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import nnx

from longstride.data.base import extensions
from longstride.trainer.api import Transformer, load_config, load_model
from longstride.trainer.callbacks.base import CallbackContext
from longstride.trainer.callbacks.registered import RegisteredCallbacks
from longstride.trainer.checkpoint.format.device_fingerprints import named_arrays
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.costs.memory import checkpoint_bytes
from longstride.trainer.extensions import Callback, Format, InputError, register
from longstride.trainer.metrics.events import Events
from longstride.trainer.model.params import flatten, nest
from longstride.trainer.model.slots import MLP
from longstride.trainer.optimizer.choice import make_optimizer
from longstride.trainer.run.schedule import TrainingSchedule
from longstride.trainer.state import abstract_state
from support.commands import call, child_environment, longstride
from support.models import assert_close, random_params, tiny
from support.runs import assert_same_run, records, tiny_config

EXAMPLES = Path(__file__).parents[1] / "examples"
WITHOUT_JAX = [path for path in sorted(EXAMPLES.glob("*.py")) if "from flax" not in path.read_text()]
ALL = f"extensions.modules={json.dumps([str(path) for path in WITHOUT_JAX])}"
OWN = [
    ALL,
    "model.parts.mlp=relu_squared",
    "optimizer.kind=lion",
    "optimizer.options={b2: 0.98}",
    "extensions.callbacks={best_step: {smoothing: 0.5}}",
    "train.length=6 steps",
    "checkpoint.every=2 steps",
    "eval={every: 2 steps, max_tokens: 256, sets: {code: {path: 'builtin:code-validation'}}}",
]


@pytest.fixture(autouse=True)
def _nothing_is_registered():
    """Before and after, since other tests read the messages that list the known names."""

    def forget():
        extensions.REGISTERED.clear()
        extensions._import_installed.cache_clear()
        for name in [name for name in sys.modules if name.endswith(".py") and "/" in name]:
            del sys.modules[name]

    forget()
    yield
    forget()


def write_toks(path, tokens):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"TOKS" + len(tokens).to_bytes(8, "little") + np.asarray(tokens, "<u2").tobytes())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """With a part, an optimizer, a callback and a shard format of the user's own: unbroken, and stopped at step 4."""
    folder = tmp_path_factory.mktemp("extended")
    write_toks(folder / "shards/a.toks", np.arange(9000) * 7 % 257)
    settings = [*OWN, f"data.sources={{own: {{path: {folder}/shards, eos_id: 256}}}}"]
    for name, flags in [("control", []), ("run", ["--stop-at", 4]), ("run", [])]:
        call("train", tiny_config(folder, name), *settings, *flags).expect(0)
    return folder


@pytest.mark.slow
def test_a_run_of_extensions_resumes_bit_for_bit_with_its_callbacks_state(runs):
    assert_same_run(runs / "run", runs / "control")
    ours, control = (json.loads((runs / name / "best.json").read_text()) for name in ("run", "control"))
    assert ours == control and ours["evaluations"] == 3
    smoothed, *later = (record["loss"] for record in records(runs / "run/metrics.jsonl"))
    for loss in later:
        smoothed = (smoothed + loss) / 2
    assert ours["smoothed_loss"] == pytest.approx(smoothed)
    arrays = locate(runs / "run").arrays
    assert "optax/0/mu/layers/mlp/up" in arrays and "params/layers/mlp/gate" not in arrays


def test_neither_a_checkpoint_nor_its_run_folder_causes_an_import(runs, tmp_path):
    run = runs / "control"
    assert "lion.py" in (run / "config.yaml").read_text() and "lion.py" in str(locate(run).item("config"))
    for command in (["status", run], ["checkpoint", "verify", run], ["compare", run, run]):
        call(*command).expect(0)
    call("report", run, "--out", tmp_path / "report.html").expect(0)
    for command in (["eval", run], ["export", run, "--out", tmp_path / "out"]):
        assert "list its module in extensions.modules" in call(*command).expect(2).err
    call("data", "trace", run, "--step", 1).expect(2)
    call("train", tiny_config(tmp_path), f"model.init_from={run}").expect(2)
    call("train", tiny_config(tmp_path), "--from", run).expect(2)
    assert not any(extensions.REGISTERED.values())
    assert call("eval", run, ALL, "--json").expect(0).json["loss"] == pytest.approx(
        records(run / "eval.jsonl")[-1]["loss"]
    )


def test_a_callback_gets_each_evaluation_once_whether_or_not_it_was_saved_or_logged(runs, tmp_path):
    config = load_config(tiny_config(tmp_path), OWN)
    record = next(record for record in records(runs / "run/eval.jsonl") if record["step"] == 4)
    before = locate(f"{runs}/run@4").item("callbacks")

    def resumed(saved, evaluates):
        context = CallbackContext(TrainingSchedule(config, None), 4, 6, 0, Events(None), saved=copy.deepcopy(saved))
        callbacks = RegisteredCallbacks(context)
        if evaluates:
            callbacks.after_evaluation(record)
        callbacks.before_save(4)
        return context.saved

    after = resumed(before, evaluates=True)
    assert [saved["states"]["best_step"]["evaluations"] for saved in (before, after)] == [1, 2]
    assert resumed(after, evaluates=True) == after
    shutil.copytree(runs / "run", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    assert resumed(before, evaluates=False) == resumed(after, evaluates=False) == after


@pytest.mark.parametrize("state", [float("inf"), {1: 2}, (1, 2), np.float32(1)], ids=repr)
def test_a_state_that_json_would_change_is_refused_by_name(tmp_path, state):
    register("callback", "odd", type("Odd", (Callback,), {"state": lambda _: state}))
    schedule = TrainingSchedule(load_config(tiny_config(tmp_path), ["extensions.callbacks={odd: {}}"]), None)
    with pytest.raises(InputError, match="The state of the callback odd would not come back from JSON"):
        RegisteredCallbacks(CallbackContext(schedule, 0, 1, 0, Events(None))).before_save(1)


def test_an_optimizer_gets_its_options_and_the_decay_and_the_plan_knows_its_state(tmp_path):
    load_config(tiny_config(tmp_path), [ALL])
    config, mesh = tiny("optimizer.kind=lion", "optimizer.options={b1: 0.5}", "mesh.fsdp=2")
    params, *gradients = (random_params(config.model, seed) for seed in range(3))
    decays = nest({path: not path.endswith("norm") for path in flatten(params)})
    ours, theirs = make_optimizer(config, mesh), optax.lion(0.01, 0.5, weight_decay=0.1, mask=decays)
    state, their_state = ours.init(params), theirs.init(params)
    for gradient in gradients:
        found, state = ours.update(gradient, state, params, lr=0.01)
        wanted, their_state = theirs.update(gradient, their_state, params)
    assert_close(found, wanted, 1e-6)
    arrays = named_arrays(abstract_state(config, mesh))
    assert arrays["optax/0/mu/head"].sharding == arrays["params/head"].sharding
    assert checkpoint_bytes(config) == sum(x.size * x.dtype.itemsize for name, x in arrays.items() if "/" in name)


def test_options_are_read_as_numbers_booleans_and_text(tmp_path):
    options = "model.options={relu_squared: {power: 3}}", "optimizer.options={a: 3e-4, b: true, c: no, d: 1.0}"
    config = load_config(tiny_config(tmp_path), [*OWN, *options])
    assert MLP.part(config.model).power == 3 and hash(config.model) == hash(config.model.model_copy(deep=True))
    assert repr(config.optimizer.options) == "{'a': 0.0003, 'b': True, 'c': 'no', 'd': 1.0}"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("extensions.modules=[no_such_module]", "no_such_module cannot be imported: No module named"),
        ("extensions.modules=[absent.py]", "absent.py cannot be imported: [Errno 2]"),
        ("extensions.modules=[examples/lion]", "neither the name of a module nor the path of a .py file"),
        ("extensions.callbacks={best: {}}", "extensions.callbacks: 'best' is not one of best_step"),
        ("extensions.callbacks.best_step.smooth=1", "unexpected keyword argument 'smooth'"),
        ("optimizer.options.beta=1", "optimizer.kind: the options of lion do not fit"),
        ("optimizer.options.b1=[1]", "an option is a number, true, false or a text"),
        ("model.options.relu_squared.powr=1", "unexpected keyword argument 'powr'"),
        ("model.options.relu.power=1", "options has 'relu', but the model has nothing of that name"),
    ],
)
def test_mistakes_are_named_before_the_run_folder_is_made(tmp_path, override, message):
    assert message in call("train", tiny_config(tmp_path), *OWN, override).expect(2).err
    assert not (tmp_path / "run").exists()


def test_a_name_is_registered_once_and_never_over_one_of_ours():
    register("optimizer", "sgd", optax.sgd)
    register("optimizer", "sgd", optax.sgd)
    for kind, name in [("optimizer", "sgd"), ("optimizer", "muon"), ("mlp", "swiglu"), ("format", "numpy")]:
        with pytest.raises(InputError, match=f"already a {kind} named '{name}'"):
            register(kind, name, Format(name, ".x", print))
    with pytest.raises(InputError, match="the kind 'optimiser' is not one of"):
        register("optimiser", "sgd", optax.sgd)


def test_an_installed_package_needs_no_line_in_a_config_and_plan_still_imports_no_jax(tmp_path):
    info = tmp_path / "mine-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    names = [path.stem for path in WITHOUT_JAX if shutil.copy(path, tmp_path)]
    (info / "entry_points.txt").write_text("[longstride.extensions]\n" + "".join(f"{n} = {n}\n" for n in names))
    write_toks(tmp_path / "shards/a.toks", np.arange(999) % 257)
    write_toks(tmp_path / "short/a.toks", np.arange(999) % 257)
    (tmp_path / "short/a.toks").write_bytes((tmp_path / "short/a.toks").read_bytes()[:-2])
    script = """
import sys
from longstride.tools.cli import run
assert run(["plan", "135m", "model.parts.mlp=relu_squared", "optimizer.kind=muon"]) == 0 and "jax" not in sys.modules
assert run(["data", "inspect", "shards", "--eos-id", "256"]) == 0 and run(["data", "inspect", "short"]) == 2
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=child_environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "toks, uint16" in done.stdout and "its header counts 999 tokens" in done.stderr


@pytest.mark.slow
def test_the_example_model_passes_check_on_a_mesh_and_is_refused_by_export(tmp_path):
    own = tiny_config(tmp_path), ALL, "model.parts.layer=parallel", "mesh.tensor=2"
    call("check", *own).expect(0)
    call("train", *own, "train.length=2 steps").expect(0)
    assert "params/layers/layer/up" in locate(tmp_path / "run").arrays
    sampled = call("sample", tmp_path / "run", ALL, "--prompt=a", "--tokens=3", "--temperature=0", "--json").json
    logits = nnx.jit(Transformer.__call__)(load_model(tmp_path / "run"), np.int32([[97, *sampled["ids"]]]))
    assert len(sampled["ids"]) == 3 and logits[0, :-1].argmax(axis=-1).tolist() == sampled["ids"]
    assert "parts.layer" in call("export", tmp_path / "run", "--out", tmp_path / "out").expect(2).err


@pytest.mark.chaos
def test_the_example_model_passes_a_drill_on_two_processes(tmp_path):
    own = tiny_config(tmp_path), ALL, "model.parts.layer=parallel"
    assert longstride("drill", *own, "--processes=2", "--json").expect(0).json["passed"]


OPTIMIZER = """
from longstride.trainer.extensions import register
from my_settings.rates import FACTOR

def mine(rate):
    import optax
    return optax.sgd(rate * FACTOR)

register("optimizer", "mine", mine)
"""


@pytest.mark.usefixtures("one_device")
def test_code_that_decides_the_run_may_move_but_not_change(tmp_path, monkeypatch):
    def train(name, *arguments, text=OPTIMIZER, factor=1):
        extensions.REGISTERED.clear()
        (tmp_path / "my_settings/rates.py").write_text(f"FACTOR = {factor}\n")
        (tmp_path / name).write_text(text)
        settings = ("optimizer.kind=mine", f"extensions.modules=[{tmp_path / name}]", "--stop-at=1")
        return call("train", tiny_config(tmp_path), *settings, *arguments)

    (tmp_path / "my_settings").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    train("first.py").expect(0)
    train("moved.py", text=OPTIMIZER.replace("\n", "\r\n")).expect(0)
    assert "the code of optimizer mine" in train("helper.py", factor=9).expect(2).err
    edited = OPTIMIZER.replace("rate * ", "1000 * rate * ")
    assert "the code of optimizer mine" in train("edited.py", text=edited).expect(2).err
    assert "the code of optimizer mine" in train("accepted.py", "--accept-changes", text=edited).expect(0).err
