"""What must hold when a job has ended: its exit code is earned, promised steps are there, and the records are true."""

import contextlib
import io
import json

from longstride.data.base.errors import InputError
from longstride.tools.commands.data_trace import trace
from longstride.tools.launch.status import read_status
from support.runs import metrics, records
from support.whole_runs.configs import beginning_of, settings_of
from support.whole_runs.corpus import SEPARATOR
from support.whole_runs.job import KILLED
from support.whole_runs.steps import validation_loss

_SLACK = 2
"""Checkpoints beyond `keep` that a sound run may hold, for a replay or for fear of a divergence."""


def check_exit(job):
    run, plan, config = job.run, job.plan, job.config
    if job.code == 0:
        last = (run.tip.recipe.stage_start if run.tip.recipe else 0) + config.train.length.amount
        is_done = job.ending == "done"
        assert is_done == (run.tip.number >= last), f"it is {job.ending} at step {run.tip.number} of {last}"
        assert is_done or plan.stop_file_at or run.tip.number >= plan.flags["stop_at"], "it stopped unasked"
        assert not (is_done and run.tip.symptom == run.tip.disease == "NaN"), "exit 0 for a run that ends on NaN"
        patience = config.divergence.patience
        has_blown_up = all(step.symptom and step.disease for step in run.line[-patience - 1 :])
        assert run.tip.is_masked or not (is_done and has_blown_up), "exit 0 for a run that has blown up"
        archive = config.checkpoint.archive.path
        assert not archive or run.tip in run.kept(archive), "the last step is not in the archive"
    if job.code in (0, 75):
        assert job.code == 0 or plan.signal_at or config.run.time_limit, "exit 75 with no signal"
        assert run.tip in run.kept(), f"the last step, {run.tip.number}, is not sealed"
        assert not any(step.is_wrong for step in run.line), "wrong results are sealed"
    elif job.code != KILLED:
        assert job.code in _earned_failures(job), f"exit {job.code} has no cause"


def _earned_failures(job):
    run, flags = job.run, job.plan.flags
    if job.heard["wrong"] or job.heard["save_failed"]:
        yield 70
    if job.has_seen_symptoms or (job.has_begun and any(step.symptom for step in run.line)):
        yield 1
    settings = settings_of(job.config)
    if not flags.get("accept_changes") and any(step.settings != settings for step in run.line[max(run.base, 1) :]):
        yield from (1, 2)
    if run.beginning != beginning_of(job.config) and not job.has_begun:
        yield 2
    if run.lacks_its_pieces(job.config) and (not run.kept() or job.config.checkpoint.every == "never"):
        yield 1
    if run.is_orphan and (job.rewind == 0 or not run.has_own_start):
        yield from (1, 2)


def check_kept(job):
    run, kept = job.run, job.run.kept()
    for step in run.line[run.lost_before : kept[-1].number if kept else 0]:
        assert not step.is_milestone or step in kept, f"milestone {step.number} was never saved"
    if job.code == 0 and job.heard["sealed"] and not any(step.symptom for step in run.line[-6:]):
        spare = [step.number for step in kept if not (step.is_milestone or step.is_pinned)]
        replay = job.config.divergence.replay_every
        assert replay or len(spare) <= job.config.checkpoint.keep + _SLACK, f"pruning has stopped: {spare}"


def check_records(job):
    run, has_finished = job.run, job.code in (0, 75)
    if run.logged_after is None or run.has_stale_records:
        return
    found = metrics(run.folder)
    true = [step.record for step in run.line[run.logged_after + 1 :]]
    saved = max((step.number for step in run.kept()), default=0)
    assert len(found) >= saved - run.logged_after, f"metrics.jsonl ends before step {saved}"
    assert len(found) <= len(true), f"metrics.jsonl goes on after step {run.tip.number}"
    for line, record in zip(found, true, strict=False):
        said = {key: line[key] for key in record} | {"lr": round(line["lr"], 12)}
        assert said == record | {"lr": round(record["lr"], 12)}, f"metrics.jsonl has {said}, not {record}"

    evaluated = [(line["step"], line["loss"]) for line in records(run.folder / "eval.jsonl")]
    true = [(step.number, validation_loss(step.weights)) for step in run.line]
    assert evaluated == sorted(set(evaluated) & set(true)), f"eval.jsonl has {evaluated}"
    assert job.ending != "done" or not job.config.eval.sets or evaluated[-1:] == true[-1:], "no last evaluation"

    status = read_status(run.folder, job.history.host.clock.time())
    said = status | {
        "failures": status["ledger"]["failures"],
        "verified": (status["last_verified"] or {}).get("step", 0),
    }
    true = {"failures": run.failures, "verified": saved}
    true |= {"step": found[-1]["step"], "loss": found[-1]["loss"]} if found else {}
    true |= {"state": job.ending} if has_finished else {}
    assert {key: said[key] for key in true} == true, f"status says { ({key: said[key] for key in true}) }, not {true}"
    is_broken = job.heard["start"] and not job.heard["stop"]
    assert not is_broken or status["state"] == "down", f"status says {status['state']} of a job that was killed"


def check_trackers(job):
    if job.code in (0, 75) and not job.plan.tracker_is_down:
        logged = job.run.line[job.run.logged_after + 1 :]
        for name, shown in job.history.trackers.losses(job.config, job.run.lineage()["run_id"]):
            untrue = [step.number for step in logged if step.record["loss"] not in (None, shown.get(step.number))]
            assert not untrue, f"{name} lacks the true loss of steps {untrue}"


def check_trace(run, letter):
    """A row that starts with a separator has read the last token of some document, which does not show."""
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            trace(str(run.folder), document=letter, until=run.tip.number, as_json=True)
    except InputError as error:
        raise AssertionError(f"data trace says: {error}") from error
    said = set(json.loads(printed.getvalue())["steps"])
    true = {step.number for step in run.line[1:] if ord(letter) in step.windows}
    unclear = {step.number for step in run.line[1:] if SEPARATOR in step.windows[:, 0]}
    assert true <= said <= true | unclear, f"data trace says that steps {said} read {letter}, not {true}"
