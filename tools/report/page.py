"""Assembles a report as one HTML page that needs no other file, no network and no script."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.data.base.redaction import redact
from longstride.data.base.units import format_count, format_seconds
from longstride.tools.report.experts import expert_loads
from longstride.tools.report.history import History
from longstride.tools.report.layers import layer_norms
from longstride.tools.report.learning import training, validation
from longstride.tools.report.markup import Content, note, table, tag
from longstride.tools.report.mixture import mixture
from longstride.tools.report.runs import FEW, fading_rules, run_key
from longstride.tools.report.spikes import spikes
from longstride.tools.report.timeline import time_spent, timeline
from longstride.trainer.config.changes import flatten
from longstride.trainer.evaluation.results import shown
from longstride.trainer.metrics.events import Record

REPORT_FILE = "report.html"
_HEAD_BYTES = 256
_GENERATOR = "Longstride report"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_RECENT_STEPS = 20
_MOST_VARIED = 3


def render(runs: Sequence[History], axis: str) -> bytes:
    """`axis` is `step` or `tokens`."""
    no_norms = note("No norms have been recorded. To record them, set log.layer_norms_every.")
    sections: dict[str, Iterable[Element]] = {
        "Training": training(runs, axis),
        "Validation": validation(runs, axis),
        "Spikes": list(_for_each(runs, spikes, fold=False)) or [note("The loss has no spike.")],
        "Layers": list(_for_each(runs, lambda _, run: layer_norms(run, axis))) or [no_norms],
        "Experts": list(_for_each(runs, lambda _, run: expert_loads(run, axis))),
        "Data mixture": _for_each(runs, lambda _, run: mixture(run, axis)),
        "Timeline": _for_each(runs, lambda _, run: timeline(run)),
        "Where the time went": _for_each(runs, lambda _, run: time_spent(run)),
        "Config": _configs(runs),
    }
    if not sections["Experts"]:
        del sections["Experts"]
    title = ", ".join(run.name for run in runs) if len(runs) <= FEW else f"{runs[0].name} and {len(runs) - 1} more runs"
    return page(title, _overview(runs), sections, fading_rules(len(runs)))


def page(title: str, overview: Iterable[Element], sections: Mapping[str, Iterable[Element]], style: str = "") -> bytes:
    anchors = {heading: heading.lower().replace(" ", "-") for heading in sections}
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="generator", content=_GENERATOR),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("link", rel="icon", href="data:,"),
        tag("title", title),
        tag("style", resources.files(__package__).joinpath("page.css").read_text(), style),
    )
    body = tag(
        "body",
        tag("h1", title),
        tag("nav", *(tag("a", heading, href=f"#{anchor}") for heading, anchor in anchors.items())),
        *overview,
        *(tag("section", tag("h2", heading), *parts, id=anchors[heading]) for heading, parts in sections.items()),
    )
    text = ElementTree.tostring(tag("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"<!doctype html>\n{text}\n".encode(errors="replace")


def write_page(place: Path, page: bytes) -> Path:
    """Writes the page to a file, or into a folder. An earlier report is replaced, but no other file is."""
    path = place.expanduser()
    try:
        path = path / REPORT_FILE if path.is_dir() else path
        if path.exists() and not _is_replaceable(path):
            raise InputError(f"{path} is there, and is not a report. Name another file with --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        durable.write_bytes(path, page)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name another file with --out.") from error
    return path


def headline(run: History) -> Record:
    """A run's main figures. Its loss is the mean of its last steps."""
    rates = run.metrics["tokens_per_second"]
    return {
        "name": run.name,
        "step": run.step,
        "tokens": run.tokens,
        "loss": float(run.metrics["loss"][-_RECENT_STEPS:].mean()) if run.step else None,
        "validation_loss": run.evaluations[-1].get("loss") if run.evaluations else None,
        "tokens_per_second": float(np.nanmedian(rates)) if np.isfinite(rates).any() else None,
        "wall_seconds": run.ledger.wall_seconds,
        "goodput": run.ledger.goodput if run.ledger.wall_seconds else None,
        "failures": run.ledger.failures,
    }


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_HEAD_BYTES)
    return not start or f'content="{_GENERATOR}"'.encode() in start


def _overview(runs: Sequence[History]) -> Iterator[Element]:
    """Yields the table of runs. It has a column for each config key in which they differ, if there are few."""
    varied = {key: each for key, each in _config_values(runs).items() if len(set(each)) > 1 and key != "run.dir"}
    varied = varied if len(varied) <= _MOST_VARIED else {}

    def row(place: int, run: History) -> list[Content]:
        figures = headline(run)
        return [
            run_key(place, run),
            *(each[place] for each in varied.values()),
            f"{figures['step']:,}",
            format_count(figures["tokens"]),
            shown(figures["loss"], ".4f"),
            shown(figures["validation_loss"], ".4f"),
            shown(figures["tokens_per_second"], ",.0f"),
            format_seconds(figures["wall_seconds"]),
            shown(figures["goodput"], ".1%"),
            f"{figures['failures']:,}",
        ]

    recent = f"Loss, last {_RECENT_STEPS} steps"
    columns = ("Step", "Tokens", recent, "Validation loss", "Tokens/s", "Wall time", "Goodput", "Failures")
    yield table(("Run", *varied, *columns), (row(*each) for each in enumerate(runs)), text_columns=1 + len(varied))
    by_id = {run.lineage.run_id: (run.name, run.lineage) for run in runs if run.lineage}
    for run in runs:
        if parent := run.lineage and run.lineage.parent:
            name, lineage = by_id.get(parent["run_id"], (f"{redact(parent['given'])}, which is not drawn", None))
            abandoned = lineage is not None and not lineage.holds(parent["generation"], parent["step"])
            since = " That run has since gone back to before it." * abandoned
            yield note(f"{run.name} goes on from step {parent['step']:,} of {name}.{since}", warning=abandoned)


def _for_each(
    runs: Sequence[History], show: Callable[[int, History], Iterable[Element]], *, fold: bool = True
) -> Iterator[Element]:
    for place, run in enumerate(runs):
        parts = list(show(place, run))
        if len(runs) == 1 or not parts:
            yield from parts
        elif fold and len(runs) > FEW:
            yield tag("details", tag("summary", run_key(place, run)), *parts)
        else:
            yield from (tag("h3", run_key(place, run)), *parts)


def _config_values(runs: Sequence[History]) -> dict[str, list[str]]:
    configs = [dict(flatten(run.config)) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config)
    return {key: ["" if config.get(key) is None else str(config[key]) for config in configs] for key in keys}


def _configs(runs: Sequence[History]) -> Iterator[Element]:
    """Yields a table of the keys in which the runs differ, and a collapsed table of the other keys."""
    values = _config_values(runs)
    if differing := [(key, *each) for key, each in values.items() if len(set(each)) > 1]:
        rows: list[Sequence[Content]] = [("Key", *(run_key(*each) for each in enumerate(runs))), *differing]
        if len(runs) > max(len(differing), FEW):
            rows = list(zip(("Run", *rows[0][1:]), *differing, strict=True))
        yield table(rows[0], rows[1:], text_columns=len(rows[0]))
    shared = table(
        ("Key", "Value"), [(key, each[0]) for key, each in values.items() if len(set(each)) == 1], text_columns=2
    )
    yield tag("details", tag("summary", "The other keys" if differing else "All keys"), shared)
