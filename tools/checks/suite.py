"""Runs all the checks for a config, without touching its run folder, its archive or its data cache."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from longstride.data.base.errors import InputError
from longstride.data.batch import Batch
from longstride.data.pipeline import Loader
from longstride.tools.checks.config import beside_the_run, for_checking, in_folder
from longstride.tools.checks.level import check_level
from longstride.tools.checks.model import check_decoding, check_documents, check_fit, check_future, check_padding
from longstride.tools.checks.resume import check_resume
from longstride.tools.checks.subject import ROWS, Subject
from longstride.tools.checks.verdict import Verdict
from longstride.tools.launch.dispatch import new_scratch_folder
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.run.setup import JobSetup, prepare
from longstride.trainer.state import init_state

log = logging.getLogger(__name__)

_SHORTEST = 4


def run_checks(config: Config, peers: Peers, *, fit_steps: int, scratch: Path | None) -> dict[str, Any]:
    """Call it on every rank. The scratch folder is made within `scratch`, which they must all see."""
    if config.data.seq_len < _SHORTEST:
        raise InputError(
            f"The checks need rows of at least {_SHORTEST} tokens, and data.seq_len is {config.data.seq_len}."
        )
    default = Path(tempfile.gettempdir()) if peers.size == 1 else beside_the_run(config)
    with _scratch_folder(scratch or default, peers) as folder:
        config = in_folder(for_checking(config), folder)
        setup = prepare(config, peers)
        verdicts = _check_model(setup, fit_steps)
        _announce("resume", peers)
        with _only_warnings():
            verdicts["resume"] = check_resume(
                with_overrides(config, ["eval=null"]), setup.schedule.total_steps, folder, peers
            )
    passed = all(verdict.passed is not False for verdict in verdicts.values())
    return {"passed": passed, "checks": {name: verdict._asdict() for name, verdict in verdicts.items()}}


def _check_model(setup: JobSetup, fit_steps: int) -> dict[str, Verdict]:
    """The model's state is freed on return, since the devices may have no room for the resume check's too."""
    config = with_overrides(setup.config, ["model.dropout=0"])
    subject, batch = Subject(config, setup.mesh, init_state(config, setup.mesh)), _first_rows(setup)
    checks: dict[str, Callable[[], Verdict]] = {
        "future": lambda: check_future(subject, batch),
        "documents": lambda: check_documents(subject, batch),
        "padding": lambda: check_padding(subject, batch),
        "decoding": lambda: check_decoding(subject, batch),
        "level": lambda: check_level(config, batch),
        "fit": lambda: check_fit(subject, batch, fit_steps),
    }
    verdicts = {}
    for name, check in checks.items():
        _announce(name, setup.peers)
        verdicts[name] = check()
    return verdicts


def _first_rows(setup: JobSetup) -> Batch:
    config = setup.config
    loader = Loader(
        setup.schedule.recipe,
        setup.catalog,
        config.data,
        vocab_size=config.model.vocab_size,
        rows=lambda batch_size: range(min(batch_size, ROWS)),
        last_step=1,
    )
    with contextlib.closing(loader):
        return Batch(*(array.take(range(ROWS), axis=0, mode="wrap") for array in next(loader).batch))


@contextlib.contextmanager
def _scratch_folder(parent: Path, peers: Peers) -> Iterator[Path]:
    folder = Path(peers.from_leader("make a scratch folder", lambda: str(new_scratch_folder(parent))))
    try:
        yield folder
    finally:
        if peers.is_leader:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _only_warnings() -> Iterator[None]:
    """Hides the trainer's progress messages, which would be about scratch runs."""
    trainer = logging.getLogger("longstride.trainer")
    level = trainer.level
    trainer.setLevel(logging.WARNING)
    try:
        yield
    finally:
        trainer.setLevel(level)


def _announce(name: str, peers: Peers) -> None:
    if peers.is_leader:
        log.info(f"Checking: {name}")
