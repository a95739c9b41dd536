"""Reads what a report shows of a run from its run folder. It writes nothing, so it is safe while a job is running."""

import math
import time
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from longstride.data.base.errors import InputError, MissingPathError
from longstride.data.base.redaction import HIDDEN, redact_values
from longstride.data.base.schema import hide_options
from longstride.data.base.storage import Folder
from longstride.data.sampling.recipe import Recipe
from longstride.tools.launch.status import read_status
from longstride.trainer.checkpoint.format.lineage import Lineage
from longstride.trainer.checkpoint.tiers import read_lineage
from longstride.trainer.config.changes import flatten
from longstride.trainer.config.yaml_text import read_yaml
from longstride.trainer.evaluation.results import read_results
from longstride.trainer.metrics.events import EVENTS_FILE, Record, or_else, read_events, read_records
from longstride.trainer.metrics.fields import is_sound_step
from longstride.trainer.metrics.goodput import Ledger, add_up, count_failures, read_ledger
from longstride.trainer.metrics.step_log import METRICS_FILE
from longstride.trainer.run.folder import CONFIG_FILE
from longstride.trainer.run.recipe import read_recipe

MAX_RUNS = 30
"""Ten colours and three kinds of line can tell this many runs apart."""
_METRICS = ("step", "tokens", "time", "loss", "lr", "grad_norm", "tokens_per_second", "mfu")
_DIAGNOSTICS = (
    "mtp_loss",
    "largest_logit",
    "largest_attention_logit",
    "expert_load_max",
    "worst_row",
    "worst_row_loss",
)
_GROUPS = ("source_loss", "layer_norms", "expert_layers")
Sparse = dict[str, tuple[np.ndarray, np.ndarray]]
"""Metrics that only some steps have: for each name, the indices of those steps' records, and the values."""


@dataclass(frozen=True)
class History:
    name: str
    folder: Path
    lineage: Lineage | None
    metrics: dict[str, np.ndarray]
    """One value a step; NaN where there is none."""
    source_losses: Sparse
    layer_norms: Sparse
    expert_layers: Sparse
    evaluations: list[Record]
    events: list[Record]
    ledger: Ledger
    recipe: Recipe | None
    config: Any

    @property
    def step(self) -> int:
        return int(np.nanmax(self.metrics["step"], initial=0))

    @property
    def tokens(self) -> int:
        return int(np.nanmax(self.metrics["tokens"], initial=0))


def read_histories(runs: Sequence[str]) -> tuple[list[History], list[History]]:
    """Returns the runs that were asked for, and all that are drawn, which also include the parents of branches."""
    folders = list(dict.fromkeys(Path(run).expanduser().absolute() for run in runs))
    if len(folders) > MAX_RUNS:
        raise InputError(f"A report overlays at most {MAX_RUNS} runs, and {len(folders):,} were given.")
    lineages = _with_ancestors(folders)
    histories = {}
    for (folder, lineage), name in zip(lineages.items(), short_names(list(lineages)), strict=True):
        try:
            histories[folder] = _read(folder, name, lineage)
        except OSError as error:
            raise InputError(f"{error.filename or folder} cannot be read: {error.strerror}.") from error
    return [histories[folder] for folder in folders], list(histories.values())


def short_names(folders: Sequence[Path]) -> list[str]:
    """Names each run by the shortest ending of its path that tells all the runs apart."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [str(Path(*folder.parts[-depth:])) for folder in folders]


def columns(records: Iterable[Record], keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Turns records into one array for each key, at eight bytes a value, so that millions of steps fit in memory."""
    values = {key: array("d") for key in keys}
    for record in records:
        for key, column in values.items():
            value = record.get(key)
            column.append(value if isinstance(value, int | float) and abs(value) < 1e300 else math.nan)
    return {key: np.array(column) for key, column in values.items()}


def _with_ancestors(folders: list[Path]) -> dict[Path, Lineage | None]:
    """Adds the parents of branches. A parent is found by its run id, at its old path or beside its branch."""
    lineages, branches = {folder: _lineage(folder) for folder in folders}, list(folders)
    while branches and len(lineages) < MAX_RUNS:
        folder = branches.pop()
        parent = (lineage := lineages[folder]) and lineage.parent
        if not parent or parent["run_id"] in {known.run_id for known in lineages.values() if known}:
            continue
        were = [Path(parent["location"]).parent.parent, Path(parent["given"].rpartition("@")[0] or parent["given"])]
        for place in [*filter(Path.is_absolute, were), *(folder.parent / was.name for was in were)]:
            if (found := _lineage(place)) and found.run_id == parent["run_id"] and (place / METRICS_FILE).exists():
                lineages = {place: found} | lineages
                branches.append(place)
                break
    return lineages


def _lineage(folder: Path) -> Lineage | None:
    return or_else(lambda: read_lineage(Folder(str(folder))) if folder.is_dir() else None, None)


def _read_metrics(path: Path) -> tuple[dict[str, np.ndarray], Sparse, Sparse, Sparse]:
    """Reads metrics.jsonl in one pass, without keeping its records in memory."""
    groups: dict[str, Any] = {key: defaultdict(lambda: (array("i"), array("f"))) for key in _GROUPS}

    def records() -> Iterator[Record]:
        for place, record in enumerate(read_records(path, is_sound_step)):
            for key, group in groups.items():
                for name, value in flatten(record.get(key)):
                    if isinstance(value, float) and math.isfinite(value):
                        group[name][0].append(place)
                        group[name][1].append(value)
            yield record

    dense = columns(records(), (*_METRICS, *_DIAGNOSTICS))
    losses, norms, loads = ({key: (np.array(at), np.array(y)) for key, (at, y) in g.items()} for g in groups.values())
    return dense, losses, norms, loads


def _read_ledger(folder: Path, events: list[Record]) -> Ledger:
    """Takes the failures from `status`, which also counts a crash after which the run was not restarted."""
    ledger = or_else(lambda: read_ledger(folder, events), add_up([], count_failures(events)))
    status = or_else(lambda: read_status(folder, time.time()), None) if events else None
    return replace(ledger, failures=status["ledger"]["failures"]) if status else ledger


def _read_config(path: Path) -> Any:
    """Reads a run's config and hides its secrets, which earlier releases saved in the file."""
    config = redact_values(read_yaml(path))
    match config:
        case {"log": {"alert_command": str()} as section}:
            section["alert_command"] = HIDDEN
    match config:
        case {"extensions": {"callbacks": dict(callbacks)}}:
            callbacks |= {name: hide_options(each) for name, each in callbacks.items() if isinstance(each, dict)}
    return config


def _read(folder: Path, name: str, lineage: Lineage | None) -> History:
    if not folder.is_dir():
        raise MissingPathError(f"{folder}: there is no such run folder.")
    if not ((folder / METRICS_FILE).exists() or (folder / EVENTS_FILE).exists()):
        raise InputError(f"{folder} has no {METRICS_FILE}: it is not a run folder, or its job has not started yet.")
    events = redact_values(read_events(folder))
    return History(
        name,
        folder,
        lineage,
        *_read_metrics(folder / METRICS_FILE),
        or_else(lambda: read_results(folder), []),
        events,
        _read_ledger(folder, events),
        saved[1] if (saved := or_else(lambda: read_recipe(folder), None)) else None,
        or_else(lambda: _read_config(folder / CONFIG_FILE), {}) if (folder / CONFIG_FILE).exists() else {},
    )
