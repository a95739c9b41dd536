"""What someone does in a notebook: configs from dicts, training more than once, and reading the results."""

import dataclasses
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from longstride.data.base.extensions import REGISTERED
from longstride.tools.api import export
from longstride.trainer.api import Start, evaluate, load_config, read_metrics, train
from longstride.trainer.extensions import InputError, register
from support.commands import call
from support.runs import TINY, metrics, tiny_config, trajectory


def test_a_dict_means_what_a_file_means(tmp_path):
    from_file = load_config(tiny_config(tmp_path))
    assert load_config(TINY | {"run.dir": tmp_path / "run"}) == from_file
    assert load_config({"extends": tmp_path / "run.yaml"}) == from_file
    typed = ["optimizer.lr=0.5", "model.layers=2", "data.sources.prose=null", "optimizer.frozen=[head]"]
    nested = {"optimizer": {"lr": np.float32(0.5), "frozen": ("head",)}, "data": {"sources": {"prose": None}}}
    assert load_config(TINY, nested | {"model.layers": np.int64(2)}) == load_config(TINY, typed)


def test_a_nested_dict_is_merged_and_a_dotted_key_replaces():
    web = {"web": {"path": "builtin:prose"}}
    assert set(load_config(TINY, {"data": {"sources": web}}).data.sources) == {"code", "prose", "web"}
    assert set(load_config(TINY, {"data.sources": web}).data.sources) == {"web"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"optimizer": {"lrr": 1}}, "unknown key optimizer.lrr. Did you mean optimizer.lr?"),
        ({"model.layers": True}, "model.layers: "),
        ({"train.length": 100}, "train.length: "),
        ({"model": {"dim": np.zeros(2)}}, "model.dim is of the type ndarray"),
        ({"model..dim": 1}, "'model..dim' is not a config key"),
        ({"optimizer.schedule": "cosin"}, "optimizer.schedule: 'cosin' is not one of cosine, linear, wsd, constant"),
    ],
)
def test_mistakes_in_a_dict_are_named(values, message):
    for arguments in ([values], ["smoke", values]):
        with pytest.raises(InputError) as refusal:
            load_config(*arguments)
        assert message in str(refusal.value)


def test_a_notebook_may_define_its_schedule_again_but_not_take_another_modules_name(monkeypatch):
    monkeypatch.setitem(REGISTERED, "schedule", {})
    for share in (1, 0.5):
        exec(f"register('schedule', 'flat', lambda point: {share})", {"__name__": "__main__", "register": register})
    assert load_config({"optimizer.schedule": "flat"}).optimizer.find_schedule()(None) == 0.5
    with pytest.raises(InputError, match="already a schedule named 'flat'"):
        register("schedule", "flat", lambda point: 1)


@pytest.mark.usefixtures("one_device")
def test_train_returns_its_last_metrics_each_time_and_in_any_thread(tmp_path):
    run = tmp_path / "run"
    config = load_config(TINY, {"run.dir": run, "train.length": "4 steps"})
    assert train(config, Start(stop_at=2)).metrics == metrics(run)[-1]
    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(train, config).result()
    assert (done.ending, done.metrics["step"], done.metrics, done.evaluation) == ("done", 4, metrics(run)[-1], None)
    assert dataclasses.asdict(train(config)) == dataclasses.asdict(done)

    result = evaluate(f"{run}@2", {"eval.max_tokens": 256}, sets={"code": "builtin:code-validation"})
    printed = call("eval", f"{run}@2", "eval.max_tokens=256", "--set=code=builtin:code-validation", "--json").expect(0)
    assert result | {"not_comparable": [], "seconds": 0} == printed.json | {"seconds": 0} and result["step"] == 2
    with pytest.raises(InputError, match="the dtype 'int8' is not one of float32"):
        export(run, tmp_path / "model", dtype="int8")


@pytest.mark.usefixtures("one_device")
def test_the_metrics_that_are_read_leave_out_abandoned_steps(tmp_path, monkeypatch):
    run = tmp_path / "run"
    config = load_config(TINY, {"run.dir": run, "train.length": "6 steps", "checkpoint.every": "2 steps"})
    train(config)
    before = trajectory(run)
    assert read_metrics(run) == metrics(run) and read_metrics(run, "eval") == []
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("longstride.trainer.job.describe_run", lambda *_: 1 / 0)  # It ends once it has gone back.
        train(config, Start(rewind=4))
    assert trajectory(run) == before and read_metrics(run) == metrics(run)[:4]
    train(config, Start(stop_at=5))
    shutil.rmtree(run / "set-aside")
    assert [record["step"] for record in read_metrics(run)] == [1, 2, 3, 4, 5]
    with pytest.raises(InputError, match="is not a run folder"):
        read_metrics(tmp_path)
