"""The lists of events and metrics, from which the reference is made, hold exactly what the source writes."""

import ast
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from longstride.trainer.callbacks.base import CallbackContext, FinishedStep
from longstride.trainer.callbacks.metrics_writer import MetricsWriter
from longstride.trainer.callbacks.requests import Hook
from longstride.trainer.config.loader import load_config
from longstride.trainer.distributed.gauges import Readings
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.metrics.event_kinds import EVENTS
from longstride.trainer.metrics.events import Events
from longstride.trainer.metrics.expert_load import ExpertLoad
from longstride.trainer.run.setup import prepare
from longstride.trainer.state import init_state
from longstride.trainer.step import StepMetrics
from support.runs import metrics, records, tiny_config

ROOT = Path(__file__).parents[3]


def written_events():
    """The name and the keywords of each call of `events.write`, direct or through `partial`."""
    texts = (path.read_text() for top in ("trainer", "tools") for path in (ROOT / top).rglob("*.py"))
    for call in (node for text in texts if "vents" in text for node in ast.walk(ast.parse(text))):
        if isinstance(call, ast.Call):
            function, *arguments = call.args if ast.unparse(call.func).endswith("partial") else [call.func, *call.args]
            if re.search(r"(events|Events\(.*\))\.write$", ast.unparse(function)):
                yield ast.literal_eval(arguments[0]), {keyword.arg for keyword in call.keywords}


def test_the_listed_events_are_those_that_the_source_writes():
    written = {}
    for name, keywords in written_events():
        written.setdefault(name, set()).update(keywords)
    assert written.keys() == EVENTS.keys()
    for name, keywords in written.items():
        listed = set(EVENTS[name].fields.split())
        assert keywords - {None} <= listed if None in keywords else keywords == listed, name  # None stands for `**`.


@pytest.mark.usefixtures("one_device")
def test_the_listed_metrics_are_those_of_a_step_and_an_evaluation_with_everything_on(tmp_path):
    (task := tmp_path / "task.jsonl").write_text(json.dumps({"context": "Ice", "choices": ["a", "b"], "answer": 1}))
    evaluated = {
        "max_tokens": 64,
        "sets": {"set": {"path": "builtin:code-validation"}},
        "tasks": {"task": {"path": task}},
    }
    setup = prepare(config := load_config(tiny_config(tmp_path), {"eval": evaluated}), Peers())
    (run := tmp_path / "run").mkdir(exist_ok=True)
    context, rows = CallbackContext(setup.schedule, 9, 10, 0, Events(None)), np.ones(config.train.batch_size)
    measured = dict.fromkeys(StepMetrics._fields, 0) | {
        "batch_hash": np.zeros(2),
        "row_losses": rows,
        "row_targets": rows,
        "expert_load": ExpertLoad(*np.ones((5, 1))),
        "layer_norms": {"weight": {"layers": rows}},
    }
    for group in ("train", "eval"):
        context.requests.hook = Hook("callback", group, 10)
        context.log_metric("number", 1)
    writer = MetricsWriter(context)
    writer.after_step(FinishedStep(10, StepMetrics(**measured), 1, 1.0, 0.0, 0, Readings()))
    writer.after_evaluation(setup.evaluator.run(init_state(config, setup.mesh).params, 10, 1))
    writer.close()
    [step], [evaluation] = metrics(run), records(run / "eval.jsonl")
    listed = runpy.run_path(ROOT / "docs/generate/metric_fields.py")
    assert step.keys() == listed["STEP_FIELDS"].keys() and evaluation.keys() == listed["EVAL_FIELDS"].keys()
    assert evaluation["sets"]["set"].keys() == listed["SET_FIELDS"].keys()
    assert evaluation["tasks"]["task"].keys() == listed["TASK_FIELDS"].keys()
