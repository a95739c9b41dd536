"""Builds and reads evaluation results, and decides whether two of them can be compared. Imports no JAX."""

import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from longstride.data.base.errors import InputError
from longstride.trainer.metrics.events import Record, read_records
from longstride.trainer.metrics.fields import is_newer, is_sound
from longstride.trainer.metrics.step_log import EVAL_FILE

VERSION = 1
CONDITIONS = ("tokenizer", "split", "packing", "mask")
"""What each set's result records about how it was measured. Losses compare only where all of these are equal."""
FIGURES = {
    "Loss": ("loss", ".4f"),
    "Perplexity": ("perplexity", ",.5g"),
    "Bits per byte": ("bits_per_byte", ".4f"),
    "Targets": ("targets", ","),
}
"""The columns of a table of results: each one's key, and its format."""
TASK_FIGURES = {
    "Accuracy": ("accuracy", ".1%"),
    "Normalized accuracy": ("normalized_accuracy", ".1%"),
    "Bits per byte": ("bits_per_byte", ".4f"),
    "Examples": ("examples", ","),
}
_LARGEST_EXPONENT = 700


class Totals(NamedTuple):
    nats: float
    targets: int
    text_bytes: int | None
    """The UTF-8 bytes that the scored targets stand for. It is None if the tokenizer is not known."""


def figures(totals: Totals) -> Record:
    loss = totals.nats / totals.targets if totals.targets else math.nan
    return {
        "loss": loss,
        "perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss),
        "bits_per_byte": totals.nats / math.log(2) / totals.text_bytes if totals.text_bytes else None,
        "targets": totals.targets,
        "bytes": totals.text_bytes,
    }


def build_record(step: int, tokens: int, totals: Mapping[str, Totals], conditions: Mapping[str, Record]) -> Record:
    """Builds a line of eval.jsonl. The overall figures weigh every target equally, so a larger set counts more."""
    sizes = [part.text_bytes for part in totals.values() if part.text_bytes is not None]
    overall = Totals(
        math.fsum(part.nats for part in totals.values()),
        sum(part.targets for part in totals.values()),
        sum(sizes) if len(sizes) == len(totals) else None,
    )
    sets = {name: figures(part) | conditions[name] for name, part in totals.items()}
    return {"version": VERSION, "step": step, "tokens": tokens, **figures(overall), "sets": sets}


def summary(record: Record) -> str:
    each = ", ".join(f"{name} {result['loss']:.4f}" for name, result in record["sets"].items())
    losses = [f"loss {record['loss']:.4f} ({each})"] if each else []
    return ", ".join([*losses, *(f"{name} {task['accuracy']:.1%}" for name, task in tasks_of(record).items())])


def tasks_of(record: Record) -> dict[str, Record]:
    return record.get("tasks") or {}


def shown_figures(result: Record, columns: Mapping[str, tuple[str, str]] = FIGURES) -> list[str]:
    return [shown(result.get(key), style) for key, style in columns.values()]


def shown(value: Any, style: str) -> str:
    return format(value, style) if isinstance(value, int | float) and abs(value) <= sys.float_info.max else "n/a"


def differences(earlier: Record, later: Record) -> list[str]:
    """Why the losses of two records cannot be compared. Empty if they can."""
    old, new = earlier["sets"], later["sets"]
    reasons = [
        f"{name}: the {condition} differs ({_change(old[name].get(condition), new[name].get(condition))})"
        for name in new
        if name in old
        for condition in CONDITIONS
        if old[name].get(condition) != new[name].get(condition)
    ]
    if old.keys() != new.keys():
        reasons.append(f"overall: the sets differ ({_change(sorted(old), sorted(new))})")
    return reasons + [
        f"{name}: the task's examples, their tokens or eval.seq_len differ"
        for name, task in tasks_of(later).items()
        if tasks_of(earlier).get(name, task).get("content") != task.get("content")
    ]


def read_results(path: Path) -> list[Record]:
    """The records in a run folder's `eval.jsonl`, or in a file such as the saved output of `eval --json`."""
    path = path / EVAL_FILE if path.is_dir() else path
    results = []
    for record in read_records(path, _is_result):
        if (version := record.get("version") or VERSION) > VERSION:
            raise InputError(f"{path} has results of version {version}, and this Longstride reads up to {VERSION}.")
        results.append(record)
    return results


def _is_result(record: Record) -> bool:
    sets, tasks = record.get("sets"), tasks_of(record)
    parts = [record, *sets.values(), *tasks.values()] if isinstance(sets, dict) and isinstance(tasks, dict) else [None]
    return all(isinstance(part, dict) and is_sound(part) for part in parts) or (is_sound(record) and is_newer(record))


def _change(old: Any, new: Any) -> str:
    if isinstance(old, dict) and isinstance(new, dict):
        changed = [key for key in old | new if old.get(key) != new.get(key)]
        return "; ".join(f"{key} {_change(old.get(key), new.get(key))}" for key in changed)
    return f"{json.dumps(old, ensure_ascii=False)}, then {json.dumps(new, ensure_ascii=False)}"
