"""The `divergence:` section: what counts as a loss spike, what a job does about one, and how often it replays steps."""

from pydantic import Field

from longstride.data.base.schema import Count, Positive, Section


class DivergenceConfig(Section):
    rewind: bool = False
    """After a divergence, the job goes back to a checkpoint by itself and skips the data that it read since. This needs
    `checkpoint.keep` of 2 or more."""
    spike: float = Field(default=1.5, gt=1)
    """A loss above this multiple of the running mean of about 50 steps is a loss spike. Warnings and alerts compare
    with the best running mean so far, and also need a rise of 0.5."""
    patience: Positive = 20
    """After this many loss spikes or non-finite losses in a row, a job with `rewind` goes back. Without `rewind`, it
    raises the alert `blown_up` and goes on."""
    skip_more: Count = 0
    """How many more steps of data an automatic rewind skips, after the step at which it saw the divergence."""
    max_rewinds: Positive = 5
    """How often the whole run may rewind by itself. The next divergence exits 1. Replaying a spike and then
    skipping its data count as one rewind."""
    replay_every: Count = 0
    """Checks for silent data corruption (SDC) by running each Nth step, and a job's last, three times. A divergence is
    then also replayed before its data is skipped. 0 is off. GPUs need `xla.deterministic`."""
