"""Sets the stage for histories, plays them by seed, and tells the story of one that fails."""

import contextlib
import shutil
import time
from collections import Counter

from longstride.data.base.extensions import REGISTERED
from longstride.trainer import loop
from longstride.trainer.callbacks.base import Callback
from longstride.trainer.metrics import events
from support.whole_runs import steps
from support.whole_runs.history import History
from support.whole_runs.host import Host, replace_everywhere
from support.whole_runs.job import Job, Witness
from support.whole_runs.trackers import Trackers


class Player:
    """It replaces, from outside, only what is slow or would differ from one time to the next."""

    def __init__(self, home, corpus, monkeypatch, is_real=False):
        self.home, self.corpus, self.counts = home, corpus, Counter()
        self.host = Host(monkeypatch)
        self.trackers = Trackers(monkeypatch, self.host)
        steps.install(monkeypatch, is_real, lambda *arguments: Job.current.take_step(*arguments))
        monkeypatch.setitem(REGISTERED["callback"], "idle", Callback)
        monkeypatch.setenv("XDG_STATE_HOME", str(home / "now/state"))
        monkeypatch.setattr(loop, "HOOKS", (*loop.HOOKS, Witness))
        replace_everywhere(monkeypatch, events.LISTENERS, [lambda event: Job.current.on_event(event)])

    @contextlib.contextmanager
    def history(self, seed):
        history = History(self, seed)
        history.home.mkdir()
        self.trackers.forget()
        self.host.clock.now = time.time()
        try:
            with contextlib.chdir(history.home):
                yield history
        except Exception as error:
            story = "\n  ".join([f"History {seed}:", *history.story]).replace(f"{history.home}/", "")
            error.add_note(story.replace(f"{self.corpus.home}/", ""))
            raise
        finally:
            shutil.rmtree(history.home)

    def play(self, seed):
        with self.history(seed) as history:
            history.play()
