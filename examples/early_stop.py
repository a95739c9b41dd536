"""A callback that logs a metric, and stops the run once the validation loss has ceased to fall."""

import math

from longstride.trainer.extensions import Callback, register


class EarlyStop(Callback):
    def __init__(self, context, patience=3, min_gain=0.0):
        super().__init__(context)
        self.patience, self.min_gain = patience, min_gain
        self.best, self.since_best = None, 0

    def after_evaluation(self, record):
        loss = math.inf if record["loss"] is None else record["loss"]
        if loss < (self.best or math.inf) - self.min_gain:
            self.best, self.since_best = loss, 0
        else:
            self.since_best += 1
        self.context.log_metric("evaluations_since_best", self.since_best)
        if self.since_best >= self.patience:
            self.context.stop(f"the validation loss has not fallen in {self.since_best} evaluations")

    def state(self):
        return [self.best, self.since_best]

    def restore(self, state):
        self.best, self.since_best = state


register("callback", "early_stop", EarlyStop)
