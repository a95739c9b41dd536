"""The trainer's public names. They keep working in every later release."""

from longstride.trainer.checkpoint.checkpointer import Checkpointer
from longstride.trainer.checkpoint.config import CheckpointConfig
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.checkpoint.restore import restore_tree
from longstride.trainer.cluster.peers import Peers
from longstride.trainer.config_loader import load_config
from longstride.trainer.job import train
from longstride.trainer.outcome import Start

__all__ = ["CheckpointConfig", "Checkpointer", "Peers", "Start", "load_config", "locate", "restore_tree", "train"]
