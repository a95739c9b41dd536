"""The check that stopping and restoring changes nothing. It runs the real `train`, in a scratch folder."""

from pathlib import Path

from longstride.data.base.errors import FaultError
from longstride.tools.checks.config import in_folder
from longstride.tools.checks.verdict import Verdict
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.config import Config
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.metrics.events import read_events, read_records
from longstride.trainer.metrics.step_log import METRICS_FILE
from longstride.trainer.run.divergence import DivergedError
from longstride.trainer.train import Start, train

STEPS = 4
_SAME_IN_EACH_STEP = ("step", "batch_hash", "lr", "loss", "grad_norm")


def check_resume(config: Config, total_steps: int, scratch: Path, peers: Peers) -> Verdict:
    """Take the run's first steps twice, once with a stop in the middle, and compare every bit of the two."""
    last = min(STEPS, total_steps)
    if (stop := last // 2) == 0:
        return Verdict(None, "a run of one step is never resumed")
    unbroken, resumed = scratch / "unbroken", scratch / "resumed"
    for run_dir, stop_at in ((unbroken, last), (resumed, stop), (resumed, last)):
        try:
            outcome = train(in_folder(config, run_dir), Start(stop_at=stop_at), peers)
        except DivergedError as error:
            return Verdict(False, str(error).partition("\n")[0])
        if outcome.ending == "preempted":
            raise FaultError("The check was stopped by a signal before it had a result.")
    if difference := peers.from_leader("compare the two runs", lambda: _first_difference(unbroken, resumed, stop)):
        return Verdict(False, f"after a stop at step {stop}, {difference}")
    return Verdict(True, f"stopped at step {stop} and restored, the run reached step {last} with identical bits")


def _first_difference(unbroken: Path, resumed: Path, stop: int) -> str | None:
    if not any(event["event"] == "restored" and event["step"] == stop for event in read_events(resumed)):
        return "the run did not restore its checkpoint"
    wanted, found = (list(read_records(run / METRICS_FILE)) for run in (unbroken, resumed))
    if len(wanted) != len(found):
        return f"the run recorded {len(found)} steps, not {len(wanted)}"
    for expected, record in zip(wanted, found, strict=True):
        for key in _SAME_IN_EACH_STEP:
            if record[key] != expected[key]:
                return f"step {expected['step']} had the {key} {record[key]}, not {expected[key]}"
    first, second = (_contents(locate(run)) for run in (unbroken, resumed))
    if differing := [name for name in first if first[name] != second.get(name)]:
        return f"the checkpoints differ in {differing[0]}" + f" and {len(differing) - 1} more" * (len(differing) > 1)
    return None


def _contents(stored: StoredStep) -> dict[str, object]:
    """Returns the fingerprints and checksums of a checkpoint, except the config's, which names the run folder."""
    return {**stored.arrays, **{name: digest for name, digest in stored.item_hashes.items() if name != "config"}}
