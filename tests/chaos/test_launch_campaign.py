"""24 mixed faults on 2, 3 and 4 processes. Each run must end bit-identical to its control, with no help.

With `-s` it prints how long each fault took to notice and to recover from. Those times are reported, never asserted.
"""

import random
import time

import pytest

from support import faults
from support.commands import call
from support.launching import real_job
from support.runs import assert_same_run

pytestmark = pytest.mark.chaos
PLACES = {
    "kill": ["step", "save", "write"],
    "stop": ["step", "save"],
    "hang": ["step", "data"],
    "term": ["step", "save"],
    "kill_and_corrupt": ["step"],
    "wipe_cache": ["step"],
}
STEPS_APART = 20
MESHES = {2: ["mesh.fsdp=2"], 3: ["mesh.data=3"], 4: ["mesh.data=2", "mesh.fsdp=2"]}
PATIENCE = ["launch.heartbeat_timeout=5s", "launch.deadlines.step=15s", "launch.deadlines.data=15s"]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("processes", "rounds"), [(2, 2), (3, 1), (4, 1)])
def test_campaign(tmp_path, processes, rounds):
    draw, actions = random.Random(processes), list(PLACES) * rounds
    draw.shuffle(actions)
    steps = STEPS_APART * (len(actions) + 1)
    settings = [f"--processes={processes}", f"train.length={steps} steps", "train.batch_size=12", *MESHES[processes]]

    with real_job(tmp_path / "control") as control, real_job(tmp_path / "job") as job:
        control.faults.mkdir()
        control.launch(*settings, "checkpoint.every=never").expect(0)
        for number, action in enumerate(actions, 1):
            step = number * STEPS_APART + draw.randrange(5)
            job.plant(action, rank=draw.randrange(processes), phase=draw.choice(PLACES[action]), step=step)
        started = time.time()
        job.start(*settings, *PATIENCE, "checkpoint.every=5 steps", f"data.cache.dir={job.folder}/cache")
        job.process.wait()
        assert job.process.returncode == 0, job.output(job.process)
        elapsed = time.time() - started

    struck = [fault for fault in faults.fired(job.faults) if fault["action"] != "corrupt"]
    assert [fault["action"] for fault in struck] == actions
    assert len(job.events("damaged")) >= rounds
    assert "nothing to wipe" not in job.output(job.process)
    assert_same_run(job.run, control.run)

    ledger = call("status", job.run, "--json").expect(0).json["ledger"]
    assert ledger["useful_steps"] == steps and ledger["recomputed_steps"] > 0 and ledger["failures"] >= 4 * rounds
    first, last = job.events("ledger")[0]["since"], job.events("ledger")[-1]["until"]
    assert sum(ledger["seconds"].values()) == pytest.approx(last - first, abs=0.1) and last - first < elapsed
    report(job, control, struck, processes)


def report(job, control, struck, processes):
    cold = faults.first_steps(control.faults)[0] - control.events("launch")[0]["time"]
    print(f"\n{processes} processes. A cold start to the first step took {cold:.1f} s.")
    print(
        f"{'fault':18}{'in':7}{'rank':>5}{'noticed after':>15}{'next step after':>17}{'  less notice and cold start'}"
    )
    for fault in struck:
        line = f"{fault['action']:18}{fault['phase']:7}{fault['rank']:5}"
        if fault["action"] == "wipe_cache":
            print(f"{line}     no restart")
            continue
        ends = [event.get("noticed") or event["time"] for event in job.events("attempt_failed", "stop")]
        noticed = min(end for end in ends if end > fault["time"]) - fault["time"]
        recovered = min(at for at in faults.first_steps(job.faults) if at > fault["time"]) - fault["time"]
        print(f"{line}{noticed:13.2f} s{recovered:15.1f} s{recovered - noticed - cold:+12.1f} s")
