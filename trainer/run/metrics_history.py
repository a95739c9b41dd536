"""Reads the metrics of the steps that a run has not abandoned. Imports no JAX."""

from pathlib import Path

from longstride.data.base.errors import InputError
from longstride.data.base.storage import Folder
from longstride.trainer.checkpoint.tiers import SET_ASIDE_FOLDER, read_lineage
from longstride.trainer.metrics.events import Record, read_records
from longstride.trainer.metrics.fields import is_sound_step
from longstride.trainer.metrics.follower import FILES
from longstride.trainer.metrics.sinks import Group
from longstride.trainer.metrics.step_log import METRICS_FILE


def read_metrics(run: str | Path, kind: Group = "train") -> list[Record]:
    """Returns the lines of a run's metrics.jsonl as dicts, or with `kind="eval"` those of its eval.jsonl.

    Steps that a rewind abandoned are left out, and a branch's lines begin after its parent's. The run may be training.
    """
    run_dir = Path(run).expanduser().absolute()
    if kind not in FILES:
        raise InputError(f"read_metrics: the kind {kind!r} is not one of {', '.join(FILES)}.")
    if not run_dir.is_dir() or (lineage := read_lineage(Folder(str(run_dir)))) is None:
        raise InputError(f"{run} is not a run folder.")
    # A job that ended right after a rewind has left the abandoned steps in the files, for the next job to cut off.
    has_just_rewound = lineage.rewinds and lineage.head == lineage.rewinds[-1].step
    is_uncut = has_just_rewound and not abandoned_metrics_file(run_dir, lineage.generation).exists()
    records = read_records(run_dir / FILES[kind], is_sound_step)
    return [record for record in records if not is_uncut or record["step"] <= lineage.head]


def abandoned_metrics_file(run_dir: Path, generation: int) -> Path:
    """Where the first job of a generation moves the metrics of the steps that the rewind abandoned."""
    return run_dir / SET_ASIDE_FOLDER / f"generation-{generation - 1}-{METRICS_FILE}"
