"""Decides how far a run may go back, and whether a rewind has already been made. Pure functions."""

from collections.abc import Mapping, Sequence

from longstride.data.base.durable import json_bytes
from longstride.data.base.schema import OnResume
from longstride.trainer.checkpoint.format.lineage import Lineage
from longstride.trainer.checkpoint.format.records import sha256
from longstride.trainer.config import Config
from longstride.trainer.config.changes import flatten, on_resume
from longstride.trainer.metrics.events import Record

ASKED, DIVERGENCE, SPIKE_REPLAY, WRONG_RESULTS = "--rewind", "divergence", "replay of a spike", "wrong results"


def request_of(config: Config, code: Mapping[str, str]) -> str:
    """A hash of the config keys and the code that decide the steps after a `--rewind`."""
    keys = flatten(config.model_dump(mode="json"))
    deciding = sorted((key, str(value)) for key, value in keys if on_resume(key) is not OnResume.FREE)
    return sha256(json_bytes([deciding, sorted(code.items())]))[:16]


def is_repeated(lineage: Lineage, step: int, request: str, events: Sequence[Record]) -> bool:
    """Whether this `--rewind` was already carried out, and is given again only because a script restarts the job with
    the same command. It counts as a new request after a divergence, or after a start without the flag."""
    asked = [rewind for rewind in lineage.rewinds if rewind.reason == ASKED]
    if not asked or (asked[-1].step, asked[-1].request) != (step, request):
        return False
    for event in reversed(events):
        if event["event"] == "rewound" and event.get("reason") == ASKED:
            break
        if event.get("outcome") == "diverged" or (event["event"] == "start" and event.get("without_rewind")):
            return False
    return True


def rewinds_used(lineage: Lineage, is_confirming: bool) -> int:
    """How many of `divergence.max_rewinds` are used up. The replay of a loss spike and the skip of its data that
    follows count as one. `is_confirming` says that such a skip is about to be made."""
    reasons = [rewind.reason for rewind in lineage.chosen_rewinds()]
    following = [*reasons[1:], DIVERGENCE if is_confirming else ""]
    pairs = zip(reasons, following, strict=False)
    return sum(reason == DIVERGENCE or (reason == SPIKE_REPLAY and then != DIVERGENCE) for reason, then in pairs)


def unheeded_mismatch(lineage: Lineage, events: Sequence[Record]) -> Record | None:
    """A `wrong_results` event that the run has not gone back from. The lineage decides, as events can be lost."""
    for event in reversed(events):
        if event["event"] == "wrong_results" and event.get("history") == lineage.chosen_history:
            return {"trusted": event["trusted"], "cause": event["cause"]}
    return None


def saved_nothing_by(step: int, events: Sequence[Record], first: int = 0) -> bool:
    """Whether the run never saved between steps `first` and `step`. If it lost such a save, the user must decide."""
    anew = [place for place, event in enumerate(events) if event["event"] == "rewound" and event.get("step") == 0]
    since = events[anew[-1] :] if anew else events  # Earlier saves were abandoned, not lost.
    starts, sealed = (
        [event.get("step") or 0 for event in since if event["event"] == kind] for kind in ("start", "sealed")
    )
    return step == 0 or (bool(anew or starts[:1] == [first]) and all(saved > step for saved in sealed))


def steps_before(diverged: int, lineage: Lineage, has_saved: bool) -> range:
    """The steps to which a run may go back when it began to diverge at step `diverged`.

    A step's loss is computed with the weights of the step before, so that step is suspect too, unless the run began
    there or last went back to it. Step 0 is a choice only while the run has no checkpoint and no parent.
    """
    last = [rewind for rewind in lineage.chosen_rewinds()[-1:] if rewind.reason != WRONG_RESULTS]
    trusted = [rewind.step for rewind in last if rewind.step < diverged]
    newest = max([diverged - 2, *trusted, lineage.parent["step"] if lineage.parent else 0])
    return range(1 if lineage.ever_sealed or has_saved or lineage.parent else 0, newest + 1)
