"""The reference of metrics, from metric_fields.py and the Prometheus exporter's own help texts."""

from collections import defaultdict

import metric_fields
from markdown import table

from longstride.tools.launch.prometheus import _samples
from longstride.trainer.metrics.goodput import CATEGORIES
from longstride.trainer.metrics.sinks import NOT_CURVES
from longstride.trainer.run.alerts import ALERTS


def fields(meanings):
    return table(("Field", "Meaning"), [(f"`{name}`", meaning) for name, meaning in meanings.items()])


def prometheus():
    """What the exporter yields for a made-up run that has a value for everything."""
    checkpoints = {f"last_{tier}": {"step": 1, "age_seconds": 1} for tier in ("local", "verified", "archived")}
    ledger = {"seconds": dict.fromkeys(CATEGORIES, 1), "failures": 1}
    report = defaultdict(lambda: 1, checkpoints, ledger=ledger, alerts=dict.fromkeys(ALERTS, 1), stragglers=["HOST"])
    meanings, values = {}, defaultdict(lambda: defaultdict(dict))
    for name, meaning, labels, _ in _samples(report):
        meanings[name] = meaning
        for label, value in labels.items():
            values[name][label][value] = None

    def labels_of(name):
        return "; ".join(
            f"`{label}`" + ("" if label in ("host", "event", "urgent") else f": {', '.join(taken)}")
            for label, taken in values[name].items()
        )

    rows = [(f"`longstride_{name}`", meaning, labels_of(name)) for name, meaning in meanings.items()]
    return table(("Metric", "Meaning", "Labels"), rows)


def render() -> str:
    return f"""# Metrics

A run writes one JSON object for each step to `RUN/metrics.jsonl`, and one for each evaluation to `RUN/eval.jsonl`. A
number that is not finite is written as `null`. A resumed job first removes the lines of the steps that it will repeat.

[Trackers](../guides/tracking.md) get each number as a curve with a name like `train/source_loss/web`, except for
{", ".join(f"`{name}`" for name in NOT_CURVES)}. They get a loss that is not finite as NaN.

## metrics.jsonl

{fields(metric_fields.STEP_FIELDS)}
## eval.jsonl

{fields(metric_fields.EVAL_FIELDS)}
### Under `sets.NAME`

{fields(metric_fields.SET_FIELDS)}
### Under `tasks.NAME`

{fields(metric_fields.TASK_FIELDS)}
## Prometheus

[The monitoring guide](../guides/monitoring.md) shows how to export these. Each also has the label `run`, which is the
run folder's path. Names that end in `_total` are counters, and the others are gauges.

{prometheus()}"""
