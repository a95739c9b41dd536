"""Runs the stages of `data prepare` in order: read, screen, match, decide and write. The manifest comes last."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from longstride.data.base import durable
from longstride.data.base.errors import FaultError, InputError
from longstride.data.base.schema import is_url, resolve_location
from longstride.data.corpus.manifest import ShardRecord, mark_unfinished, write_manifest
from longstride.data.corpus.provenance import SPLITS
from longstride.data.formats.listing import MANIFEST_FILE
from longstride.data.prepare import minhash
from longstride.data.prepare.config import PrepareConfig
from longstride.data.prepare.deciding import decide, has_decisions
from longstride.data.prepare.executors import Runner
from longstride.data.prepare.job import Job, read_json
from longstride.data.prepare.parts import cut
from longstride.data.prepare.reading import read_files
from longstride.data.prepare.report import PARAPHRASES, Report, build_report, report_text, warnings_of
from longstride.data.prepare.request import PrepareRequest, gather_request
from longstride.data.prepare.screening import screen_part
from longstride.data.prepare.tables import read_groups
from longstride.data.prepare.tally import Tally
from longstride.data.prepare.workspace import Workspace
from longstride.data.prepare.writing import write_part

log = logging.getLogger(__name__)


def prepare(inputs: Sequence[str | Path], out: str | Path, config: PrepareConfig, *, overwrite: bool = False) -> Report:
    """Writes `out/train` and, if asked, `out/validation`. Resumes the work of an earlier call that was stopped.

    Local workers import the main module, so a script that calls this needs the usual `if __name__ == "__main__":`.
    """
    space = Workspace(_local_folder(str(out)))
    runner = Runner(config.executor)
    request = gather_request(
        [str(given) for given in inputs], config, space.own_paths, is_new=overwrite or not space.is_begun
    )
    try:
        with space.claim(request.plan, overwrite=overwrite), runner:
            if not space.is_finished:
                _run_stages(replace(request, version=space.begun_by), space, runner)
            space.finish()
    except OSError as error:
        raise FaultError(
            f"Preparing {space.out} failed: {error}\nOnce that is put right, the same command resumes."
        ) from error
    report: Report = read_json(space.report_json)
    for warning in warnings_of(report):
        log.warning("%s", warning)
    return report


def _local_folder(out: str) -> Path:
    if is_url(out) or not out.strip():
        raise InputError("--out must be a folder on a file system. A finished corpus can be copied to a store.")
    return Path(resolve_location(out))


def _run_stages(request: PrepareRequest, space: Workspace, runner: Runner) -> None:
    config = request.config
    splits = SPLITS if config.validation.fraction else SPLITS[:1]
    for split in splits:
        if not (space.out / split / MANIFEST_FILE).exists():
            mark_unfinished(space.out / split)
    if sum(file.size for file in request.listing.files) > config.shards.size:
        runner.warm_up()
    job, reading_tasks = _set_out(request, space)
    runner.run("Reading", read_files, job, reading_tasks)
    job = _cut_into_parts(job, reading_tasks)
    runner.run("Screening", screen_part, job, job.parts)
    if config.dedup.near != "off":
        runner.run("Matching", _match_bands, job, _matching_tasks(job))
    if has_decisions(job):
        runner.run("Deciding", decide, job, 1)
    _require_documents(job)
    space.clear_output()
    runner.run("Writing", write_part, job, job.parts)
    _conclude(job, request, space)


def _set_out(request: PrepareRequest, space: Workspace) -> tuple[Job, int]:
    """Leave in the scratch folder what the tasks need. Returns the job and its number of reading tasks."""
    record = request.tokenizer.record
    if content := request.tokenizer.file_content:
        stored = space.scratch / f"tokenizer-{hashlib.sha256(content).hexdigest()}.json"
        durable.write_bytes(stored, content)
        record = replace(record, location=str(stored))
    job = Job(request.config, space.out, space.scratch, record, request.processing_version, request.chat)
    durable.write_json(job.takedown_list, request.takedown)
    if request.benchmarks:
        request.benchmarks.save(job.benchmark_index)
    files = request.listing.files
    sizes = np.array([file.size for file in files], np.int64)
    cuts = cut([sizes], int(sizes.sum()), job.config.shards)
    job.file_list(0).parent.mkdir(exist_ok=True)
    for task, (start, stop) in enumerate(pairwise(cuts)):
        durable.write_json(job.file_list(task), files[start:stop])
    return job, len(cuts) - 1


def _cut_into_parts(job: Job, reading_tasks: int) -> Job:
    """Divides by the documents' own sizes, so that the input's files, encoding and compression make no difference."""
    summaries = [Counter(read_json(job.read_summary(task))) for task in range(reading_tasks)]
    totals = sum(summaries, Counter[str]())
    if not totals["records"]:
        raise InputError("The input holds no documents: its files are empty.")
    fields = job.config.fields
    named = fields.model_dump(exclude={"text", "join"}, exclude_none=True)
    named |= {f"text {name}": name for name in fields.text if isinstance(fields.text, list) and len(fields.text) > 1}
    for fact, name in named.items():
        if not totals[fact]:
            raise InputError(f"fields.{fact.split()[0]} is {name!r}, but no record has a value in that field.")
    groups = (group for task in range(reading_tasks) for group in read_groups(job.read_table(task), ["size"]))
    cuts = cut((group["size"].to_numpy() for group in groups), totals["size"], job.config.shards)
    read_cuts = accumulate((summary["records"] for summary in summaries), initial=0)
    return replace(job, read_cuts=tuple(read_cuts), cuts=tuple(cuts))


def _matching_tasks(job: Job) -> int:
    return min(job.parts, minhash.BANDS)


def _match_bands(job: Job, task: int) -> None:
    minhash.match(job.scratch, range(task, minhash.BANDS, _matching_tasks(job)))


def _require_documents(job: Job) -> None:
    reasons = Counter[str | None]()
    for group in job.screened(["reason"]):
        reasons.update(group["reason"].to_pylist())
        if reasons[None]:
            return
    first = next(job.screened(["file", "line", "reason", "detail"])).to_pylist()[0]
    raise InputError(
        f"No document is left: {', '.join(f'{reason} {count:,}' for reason, count in reasons.most_common())}.\n"
        f"The first is {first['file']}, line {first['line']}: {first['detail'] or first['reason']}"
    )


def _conclude(job: Job, request: PrepareRequest, space: Workspace) -> None:
    tally = Tally()
    shards: dict[str, list[ShardRecord]] = {split: [] for split in SPLITS}
    for summary in (read_json(job.part_summary(part)) for part in range(job.parts)):
        tally.merge(summary["tally"])
        for split, shard in summary["shards"].items():
            shards[split].append(ShardRecord(**shard))
    details = {"processing_version": job.processing_version, "settings": request.settings}
    contamination = {"documents": tally.benchmarks, "action": job.config.contamination.action, "note": PARAPHRASES}
    report = build_report(tally, request.listing.ignored, request.takedown) | details
    report["clusters"] = read_json(job.decision_summary)["clusters"] if has_decisions(job) else None
    report["contamination"] = contamination if request.benchmarks else None
    durable.write_json(space.report_json, report)
    durable.write_bytes(space.report_text, report_text(report).encode())
    chat = {"chat": asdict(job.chat)} if job.chat else {}
    for split in reversed(SPLITS):
        if shards[split]:
            write_manifest(space.out / split, request.tokenizer, shards[split], details | chat)
        else:
            space.remove_split(split)
