"""Finds checkpoints from what a user types. It only reads, so it is safe beside a live job. Imports no JAX."""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from longstride.data.base.errors import FaultError, InputError, LongstrideError, MissingPathError
from longstride.data.base.schema import resolve_location
from longstride.data.base.storage import Folder
from longstride.trainer.checkpoint import tiers
from longstride.trainer.checkpoint.format.lineage import Lineage
from longstride.trainer.checkpoint.format.records import DamageError
from longstride.trainer.checkpoint.format.stored import StoredStep, is_step, read_step
from longstride.trainer.checkpoint.policy.retention import resume_order
from longstride.trainer.checkpoint.tiers import (
    ANY_STEP,
    CHECKPOINTS_FOLDER,
    Archive,
    Listed,
    Tier,
    WorkingStore,
    read_lineage,
)
from longstride.trainer.config.checkpoint import CheckpointConfig
from longstride.trainer.config.foreign import Place
from longstride.trainer.config.loader import validate_stored
from longstride.trainer.metrics.events import warn_once

log = logging.getLogger(__name__)
_AT_STEP = re.compile(r"(.+)@([0-9]{1,18})", re.DOTALL)


def locate(checkpoint: str | Path, options: Mapping[str, str | bool] | None = None) -> StoredStep:
    """Finds a verified checkpoint from a run folder (its newest), `RUN@STEP`, or a step's own path or URL."""
    with _reaching(checkpoint):
        folder, step = _folder(checkpoint, options), None
        if (match := _AT_STEP.fullmatch(str(checkpoint))) and not folder.names():
            folder, step = _folder(match[1]), int(match[2])
        stored = read_step(folder) if step is None and is_step(folder) else _in_run(folder, step)
    if stored.seal is None:
        raise DamageError(
            f"{stored.location} has no seal, so it is not known to be good: it is half copied, or its job has not "
            "read it back yet. In a run folder, the next start verifies and seals it."
        )
    return stored


def list_checkpoints(
    run: str | Path, *, archive: bool = True, among: range = ANY_STEP, newest: bool = False
) -> list[Listed]:
    """The steps of a run's current lineage in all tiers, oldest first. RUN may also be its folder in the archive.

    With `newest`, a tier is read only as far as its newest step that is verified or damaged.
    """

    def take(tier: Tier, lineage: Lineage) -> list[Listed]:
        steps = tier.steps(lineage, among)
        return list(itertools.islice((s for s in steps if s.verified or s.problem), 1) if newest else steps)

    with _reaching(run):
        folder = _folder(run)
        lineage = read_lineage(folder)
        if lineage is None:
            found = take(Archive(folder), _only_run_in(folder))
        elif folder.location.rstrip("/").endswith(f"/{lineage.run_id}") and CHECKPOINTS_FOLDER not in folder.names():
            found = take(Archive(Folder(folder.location.rstrip("/").rpartition("/")[0])), lineage)
        elif not folder.is_local:
            raise InputError(f"{folder} is a copy of a run folder. Name a step in it: {folder}/checkpoints/STEP")
        else:
            named = _trusted_archive(folder, lineage) if archive else {}
            config = validate_stored(CheckpointConfig, {"archive": named}, f"the lineage of {folder}")
            wanted = [tier for tier in tiers.open_tiers(folder.path, config) if archive or not tier.is_slow]
            found = [listed for tier in wanted for listed in _in_tier(tier, lineage, take)]
    return sorted(found, key=lambda listed: listed.step)


def copies_of(stored: StoredStep) -> list[Folder]:
    """The step's own folder, and if that is in a run folder, its copies in the other tiers that can be reached."""
    home = Folder(stored.location.rstrip("/").rsplit("/", 2)[0])
    in_a_run = stored.folder == home / CHECKPOINTS_FOLDER / stored.step and home.is_local and read_lineage(home)
    found = list_checkpoints(home.location, among=range(stored.step, stored.step + 1)) if in_a_run else []
    return list(dict.fromkeys([stored.folder, *(listed.folder for listed in found if listed.verified)]))


def archive_named(run: Folder, lineage: Lineage) -> Place | None:
    return Place(lineage.archive["path"], lineage.archive["options"], run.location) if lineage.archive else None


def _trusted_archive(run: Folder, lineage: Lineage) -> dict[str, Any]:
    """The run's archive, if it may be contacted. For one on a file system, the run must only not have moved."""
    if (place := archive_named(run, lineage)) is None:
        return {}
    if place.is_trusted or (not place.is_remote and os.path.realpath(lineage.run_dir) == os.path.realpath(run.path)):
        return {"path": place.location, "options": place.options}
    warn_once(place.refusal(f"The lineage of {run}", f"name {place.location}/{lineage.run_id} in place of RUN"))
    return {}


def _in_run(run: Folder, step: int | None) -> StoredStep:
    # The archive may be slow or out of reach, so it is asked only if the run folder has no answer.
    among = ANY_STEP if step is None else range(step, step + 1)
    for with_archive in (False, True):
        chosen = resume_order(list_checkpoints(run.location, archive=with_archive, among=among, newest=step is None))
        if chosen and chosen[0].stored is None:
            raise DamageError(chosen[0].problem)
        if chosen and chosen[0].stored is not None:
            return chosen[0].stored
    held = ", ".join(map(str, sorted({listed.step for listed in list_checkpoints(run.location) if listed.verified})))
    wanted = "verified checkpoint" if step is None else f"step {step}"
    raise InputError(f"{run} has no {wanted}." + (f" Its verified steps are: {held}." if held else ""))


def _in_tier(tier: Tier, lineage: Lineage, take: Callable[[Tier, Lineage], list[Listed]]) -> list[Listed]:
    try:
        theirs = tier.read_lineage(lineage.run_id)
        is_newer = theirs is not None and theirs.run_dir == lineage.run_dir and lineage.precedes(theirs)
        return take(tier, theirs if theirs and is_newer else lineage)
    except Exception as error:
        if isinstance(tier, WorkingStore):
            raise
        log.warning("The %s %s cannot be listed, so its steps are left out: %s", tier.title, tier.root, error)
        return []


def _only_run_in(folder: Folder) -> Lineage:
    runs = Archive(folder).runs()
    if len(runs) == 1:
        return runs[0]
    if runs:
        choices = "".join(f"\n  {folder / lineage.run_id}  (from {lineage.run_dir})" for lineage in runs)
        raise InputError(f"{folder} is an archive of several runs. Name one:{choices}")
    if folder.names() or (folder.is_local and folder.path.exists()):
        raise InputError(f"{folder} is not a Longstride run, archive or checkpoint.")
    raise MissingPathError(f"{folder}: there is no such run or checkpoint.")


def _folder(location: str | Path, options: Mapping[str, str | bool] | None = None) -> Folder:
    try:
        return Folder(resolve_location(str(location)), options or {})
    except ValueError as error:
        raise InputError(f"That cannot name a checkpoint: {error}.") from None


@contextlib.contextmanager
def _reaching(location: str | Path) -> Iterator[None]:
    try:
        yield
    except LongstrideError:
        raise
    except Exception as error:  # Each store has its own exceptions.
        raise FaultError(f"{location} cannot be read: {type(error).__name__}: {error}") from error
