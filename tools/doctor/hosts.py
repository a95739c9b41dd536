"""Checks the hosts' software versions and clocks."""

import platform
import time
from importlib import metadata

from longstride.tools.doctor.findings import Finding, verdict, who
from longstride.tools.doctor.survey import Record, survey
from longstride.trainer.distributed.peers import Peers

MAX_CLOCK_OFFSET = 2.0
_CLOCK_ROUNDS = 5
_SHOWN_PACKAGES = ("longstride", "jax", "jaxlib", "orbax-checkpoint", "grain")


def report_versions(peers: Peers) -> Finding:
    """List this rank's versions. All ranks have the same, or they could not have joined the job."""
    versions = {"Python": platform.python_version()} | {name: metadata.version(name) for name in _SHOWN_PACKAGES}
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return Finding("versions", "ok", listed + (f", on all {peers.size:,} ranks" if peers.size > 1 else ""), versions)


def check_clocks(peers: Peers) -> Finding:
    """Rank 0 reads its clock between two readings of ours, which bounds the offset whatever the network's delay."""
    if peers.size == 1:
        return Finding("clocks", "skipped", "There is one process.")
    lows, highs = [], []
    for _ in range(_CLOCK_ROUNDS):
        before = time.time()
        leaders = peers.decide("reading the clock", lambda: None, lambda _: time.time())
        lows.append(before - leaders)
        highs.append(time.time() - leaders)
    return survey(peers, "comparing clocks", lambda: {"least": max(lows), "most": min(highs)}, judge_clocks)


def judge_clocks(records: list[Record]) -> Finding:
    """Each record bounds how far that rank's clock is ahead of rank 0's."""
    failures = [
        f"{who(record)} has a clock {offset:,.1f} s {direction} rank 0's. Is NTP running there?"
        for record in records
        for offset, direction in ((record["least"], "ahead of"), (-record["most"], "behind"))
        if offset > MAX_CLOCK_OFFSET
    ]
    bound = max(max(abs(record["least"]), abs(record["most"])) for record in records[1:])
    return verdict("clocks", f"All are within {bound:,.3f} s of rank 0's.", failures=failures, offset_bound=bound)
