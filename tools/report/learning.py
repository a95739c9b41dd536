"""The report's charts of training loss, validation loss and task scores, with all runs overlaid."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from xml.etree.ElementTree import Element

import numpy as np

from longstride.tools.report.charts import Mark, color, line_chart
from longstride.tools.report.curves import MOST_POINTS, Curve, reduce_curve, smooth_curve
from longstride.tools.report.history import History, columns
from longstride.tools.report.markup import Content, chart, chart_grid, note, table, tag
from longstride.tools.report.runs import FEW, run_key, run_legend, run_line
from longstride.tools.report.spikes import find_spikes
from longstride.trainer.evaluation.results import FIGURES, TASK_FIGURES, differences, shown, shown_figures, tasks_of
from longstride.trainer.metrics.events import Record

_BESIDE_THE_LOSS = {
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "mtp_loss": "Loss of multi-token prediction",
    "largest_logit": "Largest logit",
    "largest_attention_logit": "Largest logit in attention",
    "expert_load_max": "Busiest expert, over the mean load",
    "tokens_per_second": "Throughput, tokens a second",
    "mfu": "Model FLOPs utilization",
}
_LOGARITHMIC = ("loss", "grad_norm")
MOST_CHARTS = 12
"""At most this many sources, validation sets and tasks get a chart. A table lists them all."""
_RECENT = 20


def training(runs: Sequence[History], axis: str) -> Iterator[Element]:
    reduce = reduce_curve if len(runs) <= FEW else smooth_curve

    def draw(key: str, title: str, marks: Sequence[Mark] = (), *, wide: bool = False) -> Element:
        lines = [run_line(place, run, reduce(run.metrics[axis], run.metrics[key])) for place, run in enumerate(runs)]
        return chart(title, line_chart(lines, axis, marks=marks, wide=wide, log=key in _LOGARITHMIC), wide=wide)

    def draw_source(name: str) -> Element:
        lines = []
        for place, run in enumerate(runs):
            if name in run.source_losses:
                at, losses = run.source_losses[name]
                lines.append(run_line(place, run, reduce(run.metrics[axis][at], losses)))
        return chart(f"Training loss on {name}", line_chart(lines, axis, log=True))

    yield from run_legend(runs)
    known = {
        key: title
        for key, title in _BESIDE_THE_LOSS.items()
        if any(np.isfinite(run.metrics[key]).any() for run in runs)
    }
    marks = [mark for place, run in enumerate(runs) for mark in _marks(place, run, axis)]
    steps_read = Counter[str]()
    for run in runs:
        steps_read.update({name: len(at) for name, (at, _) in run.source_losses.items()})
    sources = sorted(name for name, _ in steps_read.most_common(MOST_CHARTS))
    yield chart_grid(
        draw("loss", "Training loss", marks, wide=True),
        *(draw(key, title) for key, title in known.items()),
        *map(draw_source, sources if len(sources) > 1 else ()),
    )
    if len(steps_read) > MOST_CHARTS:
        yield note(f"Of {len(steps_read):,} sources, the {MOST_CHARTS} that most steps read have a chart.")
        yield _source_losses(runs, sorted(steps_read))
    if marks:
        yield note("A diamond marks the first step of a branch. A triangle marks a loss spike, and links to its data.")
    if len(runs) > FEW:
        yield note("A line is the mean over a stretch of steps. Point at a run, or click its name, to fade the others.")
    elif any(len(run.metrics["loss"]) > MOST_POINTS for run in runs):
        yield note("A line is the mean over a stretch of steps, and its band reaches their lowest and highest value.")
    for run in runs:
        if missing := int(np.isnan(run.metrics["loss"]).sum()):
            yield note(f"{run.name}: the loss was not finite in {missing:,} of the steps.", warning=True)


def validation(runs: Sequence[History], axis: str) -> Iterator[Element]:
    if not any(run.evaluations for run in runs):
        yield note("Nothing has been evaluated. To get validation losses, name held-out text in eval.sets.")
        return
    for warning in not_comparable(runs):
        yield note(warning, warning=True)
    yield from run_legend(runs)
    for draw, key in ((_sets, "sets"), (_tasks, "tasks")):
        names = dict.fromkeys(name for run in runs for record in run.evaluations for name in record.get(key) or ())
        yield from draw(runs, list(names), axis) if names else ()


def _sets(runs: Sequence[History], names: Sequence[str], axis: str) -> Iterator[Element]:
    charts = []
    for name in [*names[:MOST_CHARTS], None] if len(names) > 1 else [*names]:
        lines = [run_line(place, run, curve) for place, run in enumerate(runs) for curve in _curves(run, name, axis)]
        title = "Overall loss" if name is None else f"Loss on {name}"
        charts.append(chart(title, line_chart(lines, axis, log=True)))
    yield chart_grid(*charts)
    if len(names) > MOST_CHARTS:
        yield note(f"Of {len(names):,} sets, the first {MOST_CHARTS} have a chart.")
    yield table(
        ("Run", "Set", "Step", *FIGURES),
        (
            (run_key(place, run), name, shown(latest.get("step"), ","), *shown_figures(result))
            for place, run in enumerate(runs)
            for latest in run.evaluations[-1:]
            for name, result in [*latest["sets"].items(), *[("overall", latest)] * (len(latest["sets"]) > 1)]
        ),
        text_columns=2,
    )


def _tasks(runs: Sequence[History], names: Sequence[str], axis: str) -> Iterator[Element]:
    def draw(name: str) -> Element:
        lines = []
        for place, run in enumerate(runs):
            scores = (record | tasks_of(record)[name] for record in run.evaluations if name in tasks_of(record))
            for _, comparable in groupby(scores, lambda score: score.get("content")):
                found = columns(comparable, (axis, "accuracy"))
                lines.append(run_line(place, run, reduce_curve(found[axis], 100 * found["accuracy"])))
        return chart(f"Accuracy on {name}, in percent", line_chart(lines, axis))

    yield chart_grid(*map(draw, names[:MOST_CHARTS]))
    rows: Iterator[Sequence[Content]] = (
        (run_key(place, run), name, shown(latest.get("step"), ","), *shown_figures(result, TASK_FIGURES))
        for place, run in enumerate(runs)
        for latest in run.evaluations[-1:]
        for name, result in tasks_of(latest).items()
    )
    yield table(("Run", "Task", "Step", *TASK_FIGURES), rows, text_columns=2)


def not_comparable(runs: Sequence[History]) -> list[str]:
    """Warns wherever a run changed how it evaluates, or two runs' latest results were measured differently."""
    evaluated = [run for run in runs if run.evaluations]
    within = [
        f"Not comparable: {run.name} before and from step {later.get('step')}. {reason}."
        for run in evaluated
        for earlier, later in pairwise(run.evaluations)
        for reason in differences(earlier, later)
    ]
    return within + [
        f"Not comparable: {first.name} and {second.name}. {reason}."
        for place, second in enumerate(evaluated)
        for first in evaluated[:place]
        for reason in differences(first.evaluations[-1], second.evaluations[-1])
    ]


def _source_losses(runs: Sequence[History], names: Sequence[str]) -> Element:
    def recent(run: History, name: str) -> str:
        return f"{run.source_losses[name][1][-_RECENT:].mean():.4f}" if name in run.source_losses else ""

    heading: list[Content] = ["Source", *(run_key(*each) for each in enumerate(runs))]
    rows = ((name, *(recent(run, name) for run in runs)) for name in names)
    return tag("details", tag("summary", f"Each source's loss over its last {_RECENT} steps"), table(heading, rows))


def _curves(run: History, name: str | None, axis: str) -> Iterator[Curve]:
    """Yields the loss curve of one set, or the overall one, in pieces that end where results stop being comparable."""
    stretches: list[list[Record]] = []
    for record in run.evaluations:
        if name is not None:
            if name not in record["sets"]:
                continue
            record = record | record["sets"][name] | {"sets": {name: record["sets"][name]}}
        if not stretches or differences(stretches[-1][-1], record):
            stretches.append([])
        stretches[-1].append(record)
    for stretch in stretches:
        found = columns(stretch, (axis, "loss"))
        yield reduce_curve(found[axis], found["loss"])


def _marks(place: int, run: History, axis: str) -> Iterator[Mark]:
    x, steps, losses, classes = run.metrics[axis], run.metrics["step"], run.metrics["loss"], f"run run-{place}"
    if run.lineage and run.lineage.parent and len(x):
        yield Mark(x[0], losses[0], color(place), "D", f"{run.name} begins at step {steps[0]:,.0f}", classes=classes)
    for spike in find_spikes(losses):
        height = spike.peak if np.isfinite(spike.peak) else spike.usual
        tooltip = f"{run.name}: a spike at step {steps[spike.at]:,.0f}"
        yield Mark(x[spike.at], height, color(place), "v", tooltip, f"#spike-{place}-{spike.at}", classes)
