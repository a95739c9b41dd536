"""The `launch:` section: how long each phase may take, and how the supervisor reacts. No key changes the training."""

from typing import Annotated, Literal

from pydantic import Field

from longstride.data.base.schema import Positive, Seconds, Section

Limit = Annotated[Seconds, Field(gt=0)]


class Deadlines(Section):
    """The longest that a process may stay in each phase before it counts as stuck."""

    start: Limit = 1800.0
    """The deadline for start-up work that has no other deadline, such as imports and listing the shards."""
    join: Limit = 600.0
    """How long the processes wait for each other to start."""
    restore: Limit = 3600.0
    """The deadline for restoring a checkpoint."""
    compile: Limit = 3600.0
    """The deadline for one compilation."""
    data: Limit = 600.0
    """The deadline for reading one batch."""
    step: Limit = 600.0
    """The deadline for one step. On GPUs the first three steps after a compilation get `start` if that is longer, since
    NCCL may be starting."""
    save: Limit = 1800.0
    """How long a save may hold training up, including the wait for the one before."""
    evaluate: Limit = 3600.0
    """The deadline for one evaluation."""
    finish: Limit = 4 * 3600.0
    """The deadline for the last save and its copy to the archive."""


class LaunchConfig(Section):
    devices_per_process: Positive | None = None
    """The GPUs for each process, which fails if it finds another number. By default `launch` gives each one GPU."""
    deadlines: Deadlines = Deadlines()
    heartbeat_timeout: Limit = 30.0
    """A host that is silent, or a process that is suspended, for this long counts as dead."""
    hang_timeout: Limit | Literal["never"] = 10.0
    """A job counts as hung if no rank advances for this long plus five times its slowest recent step. If you change
    `deadlines.step` or `deadlines.data`, that deadline applies to its phase instead."""
    standby: bool = True
    """Keep an idle process ready for each rank, on the spares too, so that a restart need not wait for imports."""
    replace_stragglers: bool = False
    """When a host stays slow, save and restart with a hot spare in its place."""
    max_failures: Positive = 8
    """The supervisor gives up after this many attempts in a row that made no progress."""
    backoff: Seconds = 1.0
    """The wait after the second attempt in a row with no progress. It then doubles, up to five minutes."""
    host_failures: Positive = 2
    """A host that is blamed for this many failures within a day is replaced."""
    min_replicas: Positive | None = None
    """Makes the job elastic: with no spare left, `mesh.data` may shrink to this size until hosts return. To shrink
    before a first attempt has counted the GPUs, `mesh.data` and `mesh.fsdp` must be numbers."""
    host_probation: Limit | Literal["never"] = 300.0
    """A job that is short of hosts tries a failed host again after this long. A host that has returned is dropped at
    its first failure, and then waits four times as long."""
    warning: Limit | None = None
    """How long before Slurm's time limit the job saves and requeues: by default ten minutes, or a quarter of the limit
    if that is less. On Kubernetes it is the pods' grace period, by default twice `checkpoint.deadline`."""
    metrics_port: Annotated[Positive, Field(le=65535)] | None = None
    """The supervisor serves the run's metrics for Prometheus on this port."""
    metrics_address: str = "127.0.0.1"
    """The address for `metrics_port`. With `0.0.0.0`, anyone who can reach the host can read the metrics."""
