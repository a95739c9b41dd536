"""The one stage that sees the whole corpus. From hashes alone, it decides on duplicates and the validation split."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.data.prepare import minhash, split
from longstride.data.prepare.fields import parse_time
from longstride.data.prepare.job import Job
from longstride.data.prepare.split import Mask
from longstride.data.prepare.tables import Row

OUTCOMES = ("train", "validation", "takedown", "exact_duplicate", "near_duplicate", "copy_in_train", "screened_out")
TRAIN, VALIDATION, TAKEDOWN, EXACT_DUPLICATE, NEAR_DUPLICATE, COPY_IN_TRAIN, SCREENED_OUT = range(len(OUTCOMES))
DECISION = np.dtype([("outcome", "u1"), ("cluster", ">u8")])
"""A cluster is named by the start of the SHA-256 of its first document."""

Numbers = NDArray[np.int64]
_HASH = np.dtype("S16")


def has_decisions(job: Job) -> bool:
    config = job.config
    return bool(
        config.dedup.exact or config.dedup.near != "off" or config.validation.fraction or config.filters.takedown
    )


def decide(job: Job, _: int) -> None:
    config = job.config
    hashes = _gather(job, ["sha256"], _HASH, lambda row: bytes.fromhex((row["sha256"] or "")[:32]))
    outcomes = _gather(job, ["reason"], np.uint8, _outcome_so_far)
    any_passed = (outcomes == TRAIN).any()
    # Taking a document down takes its content down, under any other id too.
    outcomes[np.isin(hashes, hashes[outcomes == TAKEDOWN])] = TAKEDOWN
    candidates = outcomes == TRAIN
    if any_passed and not candidates.any():
        raise InputError("No document is left: all that pass the filters are copies of one that is taken down.")
    clusters = first_copies(hashes, candidates)
    if config.dedup.exact:
        outcomes[clusters != np.arange(len(clusters))] = EXACT_DUPLICATE
    if config.dedup.near != "off":
        # Documents that agree in a band are paired in a chain, so one that is taken down must stay a link in it.
        pairs = minhash.read_pairs(job.scratch, job.cuts)
        if config.dedup.near == "remove":
            # Bands are loose, so that few copies cross the split. To be removed, a document must be close overall.
            among = pairs[candidates[pairs].all(axis=1)]
            close = among[minhash.similarities(job.scratch, job.cuts, among) >= config.dedup.similarity]
            outcomes[(join(clusters, close) != clusters) & (outcomes == TRAIN)] = NEAR_DUPLICATE
        clusters = join(clusters, pairs)
    names = hashes.view(">u8")[::2][clusters]
    sizes = np.bincount(clusters[outcomes == TRAIN], minlength=1)
    summary = {
        "clusters": {
            "count": int((sizes > 1).sum()),
            "documents": int(sizes[sizes > 1].sum()),
            "largest": int(sizes.max()),
        }
    }
    if config.validation.fraction and (outcomes == TRAIN).any():
        _split(job, outcomes, names.astype(np.uint64))
    job.decision_summary.parent.mkdir(exist_ok=True)
    for part in range(job.parts):
        here = slice(*job.cuts[part : part + 2])
        np.save(job.decisions(part), np.rec.fromarrays([outcomes[here], names[here]], dtype=DECISION))
        durable.sync(job.decisions(part))
    durable.write_json(job.decision_summary, summary)


def first_copies(hashes: NDArray[np.bytes_], candidates: Mask) -> Numbers:
    """For each candidate, the number of the first candidate with its hash. Any other document gets its own."""
    numbers = np.flatnonzero(candidates)
    _, first, same_as = np.unique(hashes[numbers], return_index=True, return_inverse=True)
    copies = np.arange(len(hashes))
    copies[numbers] = numbers[first[same_as]]
    return copies


def join(clusters: Numbers, pairs: minhash.Pairs) -> Numbers:
    """Merge the clusters that pairs of documents link. A cluster goes by the number of its first document."""
    if not len(pairs):
        return clusters
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    linked, ends = np.unique(clusters[pairs].ravel(), return_inverse=True)
    graph = coo_array((np.ones(len(pairs), bool), (ends[::2], ends[1::2])), shape=(len(linked), len(linked)))
    _, components = connected_components(graph, directed=False)
    _, first = np.unique(components, return_index=True)
    merged = np.arange(len(clusters))
    merged[linked] = linked[first[components]]
    return merged[clusters]


def _split(job: Job, outcomes: NDArray[np.uint8], clusters: NDArray[np.uint64]) -> None:
    config = job.config.validation
    kept = np.flatnonzero(outcomes == TRAIN)
    if config.by == "time":
        times = _gather(job, ["collected", "reason", "file", "line"], np.int64, _microseconds)
        held_out = split.hold_out_latest(times[kept], config.fraction)
    elif config.by == "source":
        sources = _gather(job, ["source"], np.uint64, lambda row: xxhash.xxh3_64_intdigest(row["source"]))
        held_out = split.hold_out_groups(sources[kept], config.fraction, config.seed)
    else:
        held_out = split.hold_out_groups(clusters[kept], config.fraction, config.seed)
    if not held_out.any():
        raise InputError(
            f"The {len(kept):,} documents cannot be split by {config.by}: they all have the same {config.by}.\n"
            "Add more, choose another --split-by, or leave --validation out."
        )
    outcomes[kept[held_out]] = VALIDATION
    outcomes[kept[split.crossing(clusters[kept], held_out)]] = COPY_IN_TRAIN
    if not (outcomes == VALIDATION).any():
        raise InputError(f"Split by {config.by}, every held-out document has a copy in training. Split by cluster.")


def _gather(job: Job, columns: list[str], dtype: Any, value: Callable[[Row], Any]) -> NDArray[Any]:
    rows = (row for group in job.screened(columns) for row in group.to_pylist())
    return np.fromiter(map(value, rows), dtype, job.cuts[-1])


def _outcome_so_far(row: Row) -> int:
    return {None: TRAIN, "takedown": TAKEDOWN}.get(row["reason"], SCREENED_OUT)


def _microseconds(row: Row) -> int:
    if row["reason"]:
        return 0
    moment = parse_time(row["collected"] or "")
    if moment is None:
        problem = f"{row['collected'][:80]!r} is not a time" if row["collected"] else "this document has no time"
        raise InputError(
            f"{row['file']}, line {row['line']}: {problem}, so it cannot be split by time. Write times like "
            "2024-03-31 or 2024-03-31T12:00:00Z; fields.collected names their field, and defaults.collected fills gaps."
        )
    return round(moment.timestamp() * 1e6)
