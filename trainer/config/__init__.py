"""The whole config of a run. Its sections are in the modules beside this one, and `data:` is in `data/config.py`."""

from pathlib import PurePath
from typing import Self

from pydantic import Field, field_validator, model_validator

from longstride.data.base.schema import (
    ByEffect,
    Count,
    LocalPath,
    MayChange,
    Positive,
    RunLength,
    Seconds,
    Section,
    Size,
)
from longstride.data.base.units import Span
from longstride.data.config import DataConfig
from longstride.trainer.config.checkpoint import CheckpointConfig
from longstride.trainer.config.cluster import ClusterConfig
from longstride.trainer.config.divergence import DivergenceConfig
from longstride.trainer.config.evaluation import EvalConfig
from longstride.trainer.config.extensions import ExtensionsConfig
from longstride.trainer.config.launch import LaunchConfig
from longstride.trainer.config.log import LogConfig
from longstride.trainer.config.mesh import MeshConfig, XlaConfig
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.config.optimizer import OptimizerConfig


class RunConfig(Section):
    dir: MayChange[LocalPath] = "runs/default"
    """The run folder, on a file system that all hosts share. A config file's default is `runs/<the file's name>`."""
    seed: Count = Field(default=0, lt=2**32)
    """The seed of the initial weights and of dropout, and of the data order unless `data.seed` is set."""
    time_limit: MayChange[Seconds | None] = None
    """The job saves and exits 75 once it has run for this long. Each `train` or `launch` has the whole time
    again, but the supervisor's restarts count towards one limit."""


class TrainConfig(Section):
    batch_size: ByEffect[Size] = 8
    """The global batch size: the sequences in one step, over all devices and microbatches."""
    microbatches: MayChange[Positive] = 1
    """Gradient accumulation: a step is split into this many microbatches, to save memory or fill a pipeline."""
    length: ByEffect[RunLength] = Span(100, "steps")
    """How long the run or the stage trains, in steps, tokens or `tokens per parameter`, up to 2^31 - 1 steps. The last
    form counts all parameters, including the embedding, the output layer and inactive experts."""
    max_skipped_steps: MayChange[Positive] = 25
    """A step whose gradient is not finite skips its update. This many such steps in a row are a divergence."""

    @field_validator("length")
    @classmethod
    def _trains_at_all(cls, length: Span) -> Span:
        if length.amount == 0:
            raise ValueError("a run must be longer than zero")
        return length

    @model_validator(mode="after")
    def _microbatches_divide(self) -> Self:
        if self.batch_size % self.microbatches:
            raise ValueError(f"batch_size ({self.batch_size}) is not a multiple of microbatches ({self.microbatches})")
        return self


class Config(Section):
    run: RunConfig = Field(default_factory=RunConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    mesh: MayChange[MeshConfig] = Field(default_factory=MeshConfig)
    xla: MayChange[XlaConfig] = Field(default_factory=XlaConfig)
    checkpoint: MayChange[CheckpointConfig] = Field(default_factory=CheckpointConfig)
    eval: MayChange[EvalConfig] = Field(default_factory=EvalConfig)
    log: MayChange[LogConfig] = Field(default_factory=LogConfig)
    launch: MayChange[LaunchConfig] = Field(default_factory=LaunchConfig)
    divergence: MayChange[DivergenceConfig] = Field(default_factory=DivergenceConfig)
    cluster: MayChange[ClusterConfig] = Field(default_factory=ClusterConfig)
    extensions: MayChange[ExtensionsConfig] = Field(default_factory=ExtensionsConfig)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        archive = self.checkpoint.archive.path
        if archive is not None and PurePath(archive).is_relative_to(self.run.dir):
            raise ValueError("checkpoint.archive.path is inside run.dir, so the two would be lost together")
        if self.divergence.rewind and self.checkpoint.keep < 2:
            raise ValueError("divergence.rewind needs checkpoint.keep of 2 or more: the newest step may have diverged")
        if self.divergence.replay_every and self.checkpoint.keep < 2:
            raise ValueError("divergence.replay_every needs checkpoint.keep of 2 or more: the newest step may be wrong")
        return self
