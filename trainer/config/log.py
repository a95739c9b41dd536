"""The `log:` section: progress lines, trackers and alerts."""

from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import unquote, urlparse

from pydantic import AfterValidator, Field

from longstride.data.base.schema import Seconds, Secret, SecretUrl, Section, StepInterval, resolve_location

REHEARSAL = ("log.tensorboard=false", "log.wandb=null", "log.mlflow=null", "log.alert_command=null")
"""Overrides that turn off trackers and alerts, for a run that only tries a config out."""


def _tracking_uri(uri: str) -> str:
    """Reads the URI as MLflow would, and makes any relative path absolute."""
    parts = urlparse(uri)
    if parts.scheme == "file" and parts.netloc in ("", "localhost"):
        return Path(resolve_location(unquote(parts.path))).as_uri()
    driver, _, file = uri.partition(":///")
    if driver.partition("+")[0] == "sqlite" and file and not file.startswith(("/", ":memory:", "file:")):
        return f"{driver}:///{Path.cwd()}/{file}"
    return uri if parts.scheme or uri in ("databricks", "databricks-uc", "uc") else resolve_location(uri or "mlruns")


class WandbConfig(Section):
    """Sends the metrics to Weights & Biases, which takes its key and its server from the environment."""

    project: str = Field(pattern=r"^[^/\\#?%:]{1,128}$")
    """The W&B project of the run."""
    entity: str | None = None
    """The W&B team or user that owns the project."""
    group: str | None = None
    """W&B shows runs with the same group together."""
    name: str | None = None
    """The run's name in W&B. The default is the run folder's name."""
    mode: Literal["online", "offline"] | None = None
    """`offline` writes a folder for each job under `RUN/wandb`, and `wandb sync` uploads them to one run. If unset, W&B
    decides by `WANDB_MODE`."""


class MlflowConfig(Section):
    """Sends the metrics to MLflow."""

    uri: Annotated[SecretUrl, AfterValidator(_tracking_uri)] | None = Field(default=None, repr=False)
    """A server, a database or a folder, as `mlflow.set_tracking_uri` takes it. A store whose driver is not installed is
    refused at the start. If unset, MLflow decides by `MLFLOW_TRACKING_URI`."""
    experiment: str = Field(default="longstride", min_length=1)
    """The MLflow experiment of the run."""
    name: str | None = None
    """The run's name in MLflow. The default is the run folder's name."""


class LogConfig(Section):
    every: Seconds = 10.0
    """The time between progress lines, when there is no terminal for a progress bar."""
    tensorboard: bool = True
    """Writes the metrics for TensorBoard, to `RUN/tensorboard`."""
    layer_norms_every: StepInterval = "never"
    """How often to log each layer's gradient, weight and update norms, in steps or tokens. Each time costs a step."""
    wandb: WandbConfig | None = None
    mlflow: MlflowConfig | None = None
    tracker_wait: Seconds = 30.0
    """How long a job waits at its end for W&B or MLflow to catch up. The next start sends the rest."""
    alert_command: Secret | None = Field(default=None, repr=False)
    """A shell command that is run for each alert, with the event as JSON on stdin. It has one minute, and its failure
    is only a warning. Its output is logged, with any part of the command that could be a secret hidden."""
    alert_every: Seconds = 3600.0
    """An alert that can repeat, such as a loss spike or a restart, is sent at most once in this time."""
