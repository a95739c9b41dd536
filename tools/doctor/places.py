"""Checks that the run folder, the archive and the caches are shared, writable and large enough."""

import contextlib
import math
import os
import shutil
import uuid
from functools import partial
from pathlib import Path

from longstride.data.base.errors import FaultError, InputError
from longstride.data.base.storage import Folder, nearest_existing
from longstride.data.base.units import format_bytes
from longstride.tools.doctor.findings import Finding, verdict, who
from longstride.tools.doctor.scratch import PREFIX, others_in, scratch_folder
from longstride.tools.doctor.survey import Record, survey
from longstride.tools.planner.plan import Plan
from longstride.trainer.checkpoint.tiers import WorkingStore, archive_of
from longstride.trainer.checkpoint.tiers.local.folder import folder_on
from longstride.trainer.config import Config
from longstride.trainer.distributed.join import check_shared_folder
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.distributed.rank_info import host_name

TEST_SAVES = 2


def check_run_folder(peers: Peers, run_dir: Path, doctor_id: str, cleanup: contextlib.ExitStack) -> Finding:
    """Rank 0 makes the scratch folder, which lasts as long as `cleanup`. All ranks must see it and write in it."""
    scratch = Path(
        peers.from_leader("making a folder", lambda: str(cleanup.enter_context(scratch_folder(run_dir, doctor_id))))
    )
    try:
        check_shared_folder(peers, scratch)
        peers.folder = scratch  # For the catalog, and other large messages.
        cleanup.callback(setattr, peers, "folder", None)
    except FaultError as error:
        return Finding(
            "run folder", "failed", f"{run_dir} is not shared.\n{str(error).replace(str(scratch), str(run_dir))}"
        )
    except InputError as error:
        return Finding("run folder", "failed", str(error).replace(str(scratch), str(run_dir)))
    summary = f"{run_dir} is writable" + (" and shared by all ranks." if peers.size > 1 else ".")
    return survey(
        peers,
        "writing to the run folder",
        lambda: _write_and_read(Folder(str(scratch)), peers.rank),
        lambda _: verdict("run folder", summary, failures=[], warnings=others_in(run_dir, doctor_id)),
    )


def check_archive(peers: Peers, config: Config, doctor_id: str) -> Finding:
    if (archive := archive_of(config.checkpoint)) is None:
        return Finding("archive", "skipped", "checkpoint.archive.path is not set.")
    root, run_dir = archive.root, Path(config.run.dir)
    probes = root / f"{PREFIX}{doctor_id}"
    with contextlib.ExitStack() as cleanup:

        def write() -> Record:
            if root.is_local:
                cleanup.enter_context(scratch_folder(root.path, doctor_id))
            try:
                record = _write_and_read(probes, peers.rank)
            except Exception as error:  # Each store has its own exceptions.
                raise FaultError(f"{root} cannot be written: {type(error).__name__}: {error}") from error
            if not root.is_local:
                cleanup.callback(probes.remove, record["file"])
            return record

        def judge(records: list[Record]) -> Finding:
            seen = set(probes.names())
            failures = [f"{who(r)} wrote a file that rank 0 does not see." for r in records if r["file"] not in seen]
            warnings = []
            if root.is_local and _nested(root.path, run_dir):
                failures.append(f"It is not separate from {run_dir}: one is inside the other.")
            elif root.is_local and nearest_existing(root.path).stat().st_dev == nearest_existing(run_dir).stat().st_dev:
                warnings.append("It is on the run folder's file system, so one fault can take both.")
            return verdict("archive", f"{root} is writable.", failures=failures, warnings=warnings)

        return survey(peers, "writing to the archive", write, judge)


def check_space(peers: Peers, config: Config, plan: Plan, doctor_id: str) -> Finding:
    run_dir, cache, archive = Path(config.run.dir), config.data.cache, archive_of(config.checkpoint)

    def measure() -> Record:
        record: Record = {"cache": None, "leftovers": []}
        if cache.dir:
            folder = Path(cache.dir)
            record = {"cache": _room_for_cache(folder, _cache_needed(plan)), "leftovers": others_in(folder, doctor_id)}
        if local := config.checkpoint.local.dir:
            folder = nearest_existing(folder_on(host_name(os.environ), local))
            record["local"] = _free(folder) if os.access(folder, os.W_OK | os.X_OK) else 0
        if peers.is_leader:
            record |= {
                "free": _free(run_dir),
                "saved": len(WorkingStore(run_dir).all_steps()),
                "archive": _free(archive.root.path) if archive and archive.root.is_local else None,
            }
        return record

    return survey(peers, "measuring free space", measure, partial(judge_space, plan))


def judge_space(plan: Plan, records: list[Record]) -> Finding:
    """Checkpoints that the run already has count towards the room that it needs."""
    ours, leader, cache_needed = plan.ours, records[0], _cache_needed(plan)
    room = leader["free"] + leader["saved"] * ours.checkpoint_bytes
    hosts = {record["host"]: record for record in records}.values()
    failures, warnings = [], [f"{who(record)}: {leftover}" for record in hosts for leftover in record["leftovers"]]
    if room < ours.kept:
        failures.append(
            f"{ours.copies:,} checkpoints need {format_bytes(ours.kept)}. Lower checkpoint.keep, or make room."
        )
    elif room < ours.with_headroom:
        warnings.append(
            f"The checkpoints fit, but with little to spare: {format_bytes(ours.with_headroom)} is advised."
        )
    if leader["archive"] is not None and leader["archive"] < ours.archive:
        warnings.append(
            f"The archive has {format_bytes(leader['archive'])} free, and will need {format_bytes(ours.archive)}."
        )
    failures += [
        f"{who(record)} has room for {format_bytes(record['cache'])} of cache, and needs {format_bytes(cache_needed)}."
        for record in hosts
        if record["cache"] is not None and record["cache"] < cache_needed
    ]
    failures += [
        f"{who(record)} can write {format_bytes(record['local'])} to checkpoint.local.dir, and needs "
        f"{format_bytes(plan.local_bytes_per_host)}."
        for record in hosts
        if record.get("local", math.inf) < plan.local_bytes_per_host
    ]
    return verdict(
        "free space",
        f"The run folder has {format_bytes(leader['free'])} free; its checkpoints need {format_bytes(ours.kept)}.",
        failures=failures,
        warnings=warnings,
        free_bytes=leader["free"],
        needed_bytes=ours.kept,
    )


def _write_and_read(folder: Folder, rank: int) -> Record:
    name, content = f"rank-{rank}", uuid.uuid4().bytes
    folder.write(name, content)
    if folder.read(name) != content:
        raise FaultError(f"{folder / name} does not read back as it was written.")
    return {"file": name}


def _cache_needed(plan: Plan) -> float:
    return min(plan.reading.cache_per_host, plan.workload.bytes_read / plan.machine.hosts)


def _room_for_cache(folder: Path, needed: float) -> int:
    """The free space, plus what the cache holds. Listing a cache is slow, so that is done only if space is short."""
    free = _free(folder)
    if free >= needed:
        return free
    return free + sum(os.path.getsize(os.path.join(root, name)) for root, _, names in os.walk(folder) for name in names)


def _free(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def _nested(one: Path, other: Path) -> bool:
    one, other = one.resolve(), other.resolve()
    return one.is_relative_to(other) or other.is_relative_to(one)
