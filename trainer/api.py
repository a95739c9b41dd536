"""The trainer's public names. They keep working in every later release."""

from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.checkpoint.manager import Checkpointer
from longstride.trainer.checkpoint.restore import restore_tree
from longstride.trainer.config.checkpoint import CheckpointConfig
from longstride.trainer.config.loader import load_config
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.evaluation.checkpoint import evaluate
from longstride.trainer.evaluation.loading import load_model
from longstride.trainer.model.transformer import Transformer
from longstride.trainer.run.metrics_history import read_metrics
from longstride.trainer.run.outcome import Start
from longstride.trainer.train import train

__all__ = [
    "CheckpointConfig",
    "Checkpointer",
    "Peers",
    "Start",
    "Transformer",
    "evaluate",
    "load_config",
    "load_model",
    "locate",
    "read_metrics",
    "restore_tree",
    "train",
]
