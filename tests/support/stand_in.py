"""Behaves towards a supervisor as `longstride train` does, but imports no JAX, so that it starts in a moment.

The ranks meet at every step, through files. The checkpoint is a file that holds a step's number.
"""

import json
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

from longstride.data.base import durable
from longstride.data.base.errors import LongstrideError
from longstride.tools.launch import standby
from longstride.trainer.config.loader import load_config
from longstride.trainer.distributed.phase_tracker import PhaseTracker
from longstride.trainer.distributed.rank_info import find_rank_info
from longstride.trainer.metrics.events import Events, append_record
from support import faults


def meet(folder, place, name, wish):
    """Whether any rank wishes to stop."""
    (folder / f"{name}-{place.rank}.tmp").write_text(str(int(wish)))
    (folder / f"{name}-{place.rank}.tmp").rename(folder / f"{name}-{place.rank}")
    paths = [folder / f"{name}-{rank}" for rank in range(place.size)]
    while not all(path.exists() for path in paths):
        time.sleep(0.01)
    return any(path.read_text() == "1" for path in paths)


def train(config, flags, tracker):
    place, run, signals = find_rank_info(os.environ), Path(config.run.dir), []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: signals.append(number))
    meetings = Path(os.readlink("/proc/self/fd/1")).parent / "meetings"  # Beside the log, so new in each attempt.
    meetings.mkdir(exist_ok=True)
    run.mkdir(exist_ok=True)
    events, saved = Events(run if place.rank == 0 else None), run / "saved"
    child = subprocess.Popen(["sleep", "600"]) if "TEST_CHILD" in os.environ else None
    with tracker.phase("join"):
        seen = {"flags": flags, "config": config.model_dump(mode="json"), "env": dict(os.environ)}
        durable.write_json(meetings / f"seen-{place.rank}.json", seen | {"child": child and child.pid})
        meet(meetings, place, "join", False)
    with tracker.phase("restore"):
        step = json.loads(saved.read_text()) if saved.exists() else 0
        for flag in flags:
            if flag.startswith("--rewind="):
                step = int(flag.partition("=")[2])
                events.write("rewound", step=step)
        meet(meetings, place, "restore", False)
    events.write("start", step=step, processes=place.size, devices=place.size)
    tracker.begin(events, step)
    print(f"starting after step {step}")
    stopping = False
    while step < config.train.length.amount and not stopping:
        with tracker.phase("data"):
            time.sleep(0.3 if faults.is_slow(place.rank) else 0.02)
        tracker.note_launch()
        with tracker.phase("step"):
            stopping = meet(meetings, place, step, bool(signals))
        step += 1
        tracker.step_done(step)
        if place.rank == 0:
            append_record(run / "metrics.jsonl", {"step": step})
            if step % 5 == 0 or stopping:
                time.sleep(0.5 * stopping)  # A stop must wait for the save.
                durable.write_json(saved, step)
    outcome = "done" if step >= config.train.length.amount else "preempted"
    events.write("stop", step=step, outcome=outcome)
    return outcome


def main():
    standby.warm_up = lambda config: None
    standby.stand_by()
    faults.install()
    config = load_config(sys.argv[2], [word for word in sys.argv[3:] if not word.startswith("--")])
    tracker, outcome = PhaseTracker(config), "error"
    try:
        outcome = train(config, sys.argv[3:], tracker)
        return 0 if outcome == "done" else 75
    except LongstrideError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except Exception:
        traceback.print_exc()
        return 70
    finally:
        tracker.close(outcome)


if __name__ == "__main__":
    sys.exit(main())
