"""Random sequences of saves to both tiers, restarts, rewinds and harm to the local folder. Each save's array holds a
number of its own, so what a start restores tells which history it is on."""

import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from longstride.trainer.checkpoint.manager import Checkpointer
from longstride.trainer.config.checkpoint import CheckpointConfig


def state(number):
    whole = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "data"), jax.P())
    return {"number": jax.device_put(np.full(3, number, np.int32), whole)}


class LocalHistories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home = Path(tempfile.mkdtemp())
        self.local, self.stale = self.home / "local", self.home / "stale"
        self.config = CheckpointConfig(keep=100, local={"dir": str(self.local)})
        self.job = Checkpointer(self.home / "run", self.config)
        self.job.restore_latest(state(0))
        self.history, self.durable, self.count, self.is_harmed = [], set(), 0, False
        self.save(locally=False)

    @rule(locally=st.sampled_from([True, True, False]))
    def save(self, locally):
        self.count += 1
        self.history.append(self.count)
        (self.job.local if locally else self.job).save(len(self.history), state(self.count), {"number": self.count})
        self.job.join()
        self.durable |= set() if locally else {self.count}
        self.is_harmed = self.is_harmed and not locally
        assert len(list(self.local.glob("*/*/*"))) <= 2 or self.is_harmed

    @rule(back=st.none() | st.none() | st.integers(0, 2))
    def start(self, back):
        self.job.close()
        self.job = Checkpointer(self.home / "run", self.config)
        sealed = [number for number in self.history if number in self.durable]
        if back is None:
            restored = self.job.restore_latest(state(0))
            allowed = self.history[self.history.index(sealed[-1]) :] if self.is_harmed else self.history[-1:]
        else:
            allowed = [sealed[max(len(sealed) - 1 - back, 0)]]
            step = self.history.index(allowed[0]) + 1
            restored = self.job.go_back(range(step, step + 1), state(0), lambda *_: None, "asked")
        number = restored.items["number"]
        assert number in allowed and (np.asarray(restored.tree["number"]) == number).all()
        assert restored.step == self.history.index(number) + 1
        self.history = self.history[: restored.step]

    @precondition(lambda self: self.local.exists())
    @rule(how=st.sampled_from(["flip", "tear", "lose", "remember", "put back"]))
    def harm(self, how):
        if how == "remember":
            shutil.copytree(self.local, self.stale, dirs_exist_ok=True)
            return
        self.is_harmed = True
        for path in (path for path in self.local.rglob("*") if path.is_file()):
            old = path.read_bytes() or b"0"
            path.write_bytes(bytes([old[0] ^ 1]) + old[1:] if how == "flip" else old[: len(old) // 2])
        if how in ("lose", "put back"):
            shutil.rmtree(self.local)
        if how == "put back" and self.stale.exists():
            shutil.copytree(self.stale, self.local)

    def teardown(self):
        self.job.close()
        shutil.rmtree(self.home)


TestLocalHistories = LocalHistories.TestCase
TestLocalHistories.settings = settings(max_examples=20, stateful_step_count=15, deadline=None, derandomize=True)
