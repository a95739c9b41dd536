"""The `log:` section."""

from typing import Literal

from pydantic import Field

from longstride.data.base.schema import Location, Seconds, Secret, Section, StepInterval

REHEARSAL = ("log.tensorboard=false", "log.wandb=null", "log.mlflow=null", "log.alert_command=null")
"""Overrides for a run that only tries a config out, and so must tell nobody."""


class WandbConfig(Section):
    """Sends the metrics to Weights & Biases, which takes its key and its server from the environment."""

    project: str = Field(pattern=r"^[^/\\#?%:]{1,128}$")
    """The project that gets the run."""
    entity: str | None = None
    """The team or user that owns it."""
    group: str | None = None
    """Runs with the same group are shown together."""
    name: str | None = None
    """By default, that of the run folder."""
    mode: Literal["online", "offline"] | None = None
    """`offline` writes to `RUN/wandb`, for `wandb sync`. By default W&B decides, by `WANDB_MODE`."""


class MlflowConfig(Section):
    """Sends the metrics to MLflow."""

    uri: Location | None = None
    """A tracking server, a database or a folder. By default MLflow decides, by `MLFLOW_TRACKING_URI`."""
    experiment: str = Field(default="longstride", min_length=1)
    """The experiment that gets the run."""
    name: str | None = None
    """By default, that of the run folder."""


class LogConfig(Section):
    every: Seconds = 10.0
    """Between two plain progress lines, where there is no terminal for a bar."""
    tensorboard: bool = True
    """Write curves to `RUN/tensorboard`."""
    layer_norms_every: StepInterval = "never"
    """Steps or tokens between records of each layer's gradient, weight and update norms. Each costs about a step."""
    wandb: WandbConfig | None = None
    mlflow: MlflowConfig | None = None
    tracker_wait: Seconds = 30.0
    """How long a job that has sealed its last checkpoint waits for a tracker that is behind."""
    alert_command: Secret | None = Field(default=None, repr=False)
    """A shell command. It gets an event as JSON on stdin when the job diverges, replaces a host, gives up or ends."""
