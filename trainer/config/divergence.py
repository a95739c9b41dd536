"""The `divergence:` section."""

from pydantic import Field

from longstride.data.base.schema import Count, Positive, Section


class DivergenceConfig(Section):
    rewind: bool = False
    """After a divergence, go back to a checkpoint and skip the data since. Needs `checkpoint.keep` of 2 or more."""
    spike: float = Field(default=1.5, gt=1)
    """A loss above this multiple of its running mean, over about 50 steps, is a spike. Also without `rewind`."""
    patience: Positive = 20
    """This many spiking or non-finite losses in a row are a divergence."""
    skip_more: Count = 0
    """Steps of data to skip beyond those that were trained on."""
    max_rewinds: Positive = 5
    """In the whole run, replays of a spike included. One more divergence stops the job."""
    replay_every: Count = 0
    """Run every step whose number is a multiple of this three times, to catch a device that computes wrongly, and
    replay a divergence before skipping its data. 0 is off. GPUs need `xla.deterministic`."""
