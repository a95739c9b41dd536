"""The report's timeline of failures and restarts, and its goodput ledger."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from longstride.data.base.units import format_bytes, format_seconds
from longstride.tools.report.charts import Line, Mark, color, line_chart
from longstride.tools.report.curves import reduce_curve
from longstride.tools.report.history import History
from longstride.tools.report.markup import chart, keyed, legend, note, table, tag
from longstride.trainer.metrics.events import Record
from longstride.trainer.metrics.goodput import CATEGORIES

MOST_ROWS = 500
_MOST_MARKS = 150
_BOOKKEEPING = ("ledger", "save", "save_cost", "saved_locally", "alerted")
_TROUBLE = ("attempt_failed", "gave_up", "diverged", "damaged", "save_failed", "archive_failed", "save_overdue")
_HOST_TROUBLE = ("wrong_results", "straggler")
_LABELS = {"sealed": "saved and verified", "attempt_failed": "failed"}
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))


class Kind(NamedTuple):
    color: str
    shape: str


_KINDS = {
    "save": Kind("#009e73", "o"),
    "archive copy": Kind("#56b4e9", "s"),
    "start or restart": Kind("#e69f00", "^"),
    "going back": Kind("#cc79a7", "v"),
    "failure": Kind("#d92b2b", "X"),
}
_KIND_OF_EVENT = {"sealed": "save", "archived": "archive copy", "start": "start or restart", "rewound": "going back"}


class Event(NamedTuple):
    time: float
    step: int
    label: str
    detail: str
    kind: str | None


def timeline_events(events: Sequence[Record]) -> list[Event]:
    """Lists the events to show. A killed job writes nothing, so a start without a stop before it implies a failure."""
    found: list[Event] = []
    step, reached, last_sign, starts, is_running = 0, 0, 0.0, 0, False
    for event in sorted(events, key=_time_of):
        name = str(event["event"])
        if name == "start" and is_running:
            found.append(Event(last_sign, reached, "failed", "the job ended without recording why", "failure"))
        step = event["step"] if isinstance(event.get("step"), int) else step
        if name not in _BOOKKEEPING:
            label = "restart" if name == "start" and starts else _LABELS.get(name, name.replace("_", " "))
            failed = name in (*_TROUBLE, *_HOST_TROUBLE) or (name == "stop" and event.get("outcome") == "error")
            found.append(
                Event(event["time"], step, label, _detail(event), "failure" if failed else _KIND_OF_EVENT.get(name))
            )
        if name in ("start", "stop", "attempt_failed"):
            starts, is_running = starts + (name == "start"), name == "start"
        if name in ("start", "save", "ledger"):
            reached, last_sign = step, _time_of(event)
    return sorted(found, key=lambda entry: entry.time)


def timeline(run: History) -> Iterator[Element]:
    if not (story := timeline_events(run.events)):
        yield note("The run has recorded no events.")
        return
    origin = story[0].time
    span = max(story[-1].time, np.nanmax(run.metrics["time"], initial=origin)) - origin
    unit, size = next(((name, size) for name, size in _UNITS if span >= 3 * size), ("seconds", 1))
    marks, kinds = [], {}
    for name, kind in _KINDS.items():
        if alike := [entry for entry in story if entry.kind == name]:
            shown = alike[:: -(-len(alike) // _MOST_MARKS)]
            marks += [
                Mark((h.time - origin) / size, h.step, *kind, f"Step {h.step:,}: {h.label}. {h.detail}") for h in shown
            ]
            kinds[f"{name} ({len(alike):,}{f', of which {len(shown)} are marked' * (shown != alike)})"] = kind.color
    progress = Line(reduce_curve((run.metrics["time"] - origin) / size, run.metrics["step"]), color(0))
    drawing = line_chart([progress], f"{unit} since {_moment(origin)} UTC", marks=marks, wide=True)
    yield chart("Step reached", drawing, wide=True)
    yield legend(kinds.items())
    if troubles := [entry for entry in story if entry.kind in ("failure", "going back")]:
        yield from _listed(troubles[-MOST_ROWS:], len(troubles))
    yield tag("details", tag("summary", f"All {len(story):,} events"), *_listed(story[-MOST_ROWS:], len(story)))


def time_spent(run: History) -> Iterator[Element]:
    ledger = run.ledger
    if not ledger.wall_seconds:
        yield note("The run has recorded no time.")
        return
    parts = [
        (label, color(place), ledger.seconds[key], ledger.seconds[key] / ledger.wall_seconds)
        for place, (key, label) in enumerate(CATEGORIES.items())
    ]
    bars = (tag("span", title=label, style=f"width:{share:.3%};background:{shade}") for label, shade, _, share in parts)
    yield tag("div", *bars, class_="bar")
    rows = [(keyed(label, shade), format_seconds(seconds), f"{share:.1%}") for label, shade, seconds, share in parts]
    yield table(("Spent on", "Time", "Share"), rows)


def _time_of(event: Record) -> float:
    """A killed job's last ledger entry is written only at the next start, so it is dated by its `until`."""
    return float(event.get("until") or event["time"])


def _listed(shown: Sequence[Event], total: int) -> Iterator[Element]:
    if total > len(shown):
        yield note(f"These are the last {len(shown):,} of {total:,}. The run's events.jsonl has them all.")
    rows = ((_moment(h.time), f"{h.step:,}", h.label, h.detail) for h in shown)
    yield table(("Time (UTC)", "Step", "Event", "Detail"), rows, text_columns=4)


def _detail(event: Record) -> str:
    fields = {key: value for key, value in event.items() if key not in ("event", "time", "step", "noticed")}
    return "; ".join(
        f"{key.replace('_', ' ')}: {_value(key, value)}" for key, value in fields.items() if value is not None
    )


def _value(key: str, value: Any) -> str:
    if isinstance(value, int | float) and abs(value) < 1e300 and key.endswith(("seconds", "bytes")):
        return format_seconds(value) if key.endswith("seconds") else format_bytes(value)
    return (", ".join(map(str, value)) if isinstance(value, list) else str(value))[:1000]


def _moment(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%S")
