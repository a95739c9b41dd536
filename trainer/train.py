"""The entry point of training: joins this process to its job, and runs it. JAX is imported after signals are caught."""

import contextlib
import os

from longstride.data.base.errors import Exit
from longstride.trainer.config import Config
from longstride.trainer.distributed.join import joined
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.distributed.phase_tracker import PhaseTracker
from longstride.trainer.distributed.rank_info import find_rank_info
from longstride.trainer.distributed.stop_requests import StopRequests
from longstride.trainer.parallel.setup import skip_cuda_without_a_driver
from longstride.trainer.run.alerts import Alerts
from longstride.trainer.run.outcome import Outcome, Start, ending_of

__all__ = ["Outcome", "Start", "train"]


def train(config: Config, start: Start | None = None, peers: Peers | None = None) -> Outcome:
    """Starts or resumes the run in `config.run.dir`, like `longstride train` without its allocator and XLA settings.

    Pass `peers` if this process has already joined its job. Python lets only the main thread catch signals, so in any
    other thread SIGTERM and Ctrl-C do not save the run.
    """
    skip_cuda_without_a_driver()
    tracker = PhaseTracker(config)
    alerts = Alerts(config, is_leader=find_rank_info(os.environ).rank == 0)
    with StopRequests(config.run) as stops, alerts, contextlib.ExitStack() as membership:
        try:
            with tracker.phase("join"):
                peers = peers or membership.enter_context(joined(config))
            from longstride.trainer.job import run

            outcome = run(config, start or Start(), peers, tracker, stops)
        except BaseException as error:
            tracker.close(ending_of(error))
            alerts.ended(exit=getattr(error, "exit_code", Exit.CRASH), cause=str(error))
            raise
        tracker.close(outcome.ending)
        alerts.ended(exit=outcome.exit_code, outcome=outcome.ending, step=outcome.step)
    return outcome
