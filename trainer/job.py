"""`train`: makes this process one of a job's, and runs its part. JAX is imported only once signals are caught."""

import contextlib

from longstride.trainer.cluster.activity import Activity
from longstride.trainer.cluster.join import joined
from longstride.trainer.cluster.peers import Peers
from longstride.trainer.cluster.stops import Stops
from longstride.trainer.config import Config
from longstride.trainer.outcome import Outcome, Start, ending_of

__all__ = ["Outcome", "Start", "train"]


def train(config: Config, start: Start | None = None, peers: Peers | None = None) -> Outcome:
    """Start or resume the run in `config.run.dir`. Pass `peers` if this process has already joined its job."""
    activity = Activity(config)
    with Stops(config.run) as stops, contextlib.ExitStack() as membership:
        try:
            with activity.phase("join"):
                peers = peers or membership.enter_context(joined(config))
            from longstride.trainer.run import run

            outcome = run(config, start or Start(), peers, activity, stops)
        except BaseException as error:
            activity.close(ending_of(error))
            raise
        activity.close(outcome.ending)
    return outcome
