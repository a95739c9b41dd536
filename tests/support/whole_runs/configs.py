"""A history's configs, which it keeps as overrides of one tiny run."""

import contextlib
import functools
import operator
from typing import NamedTuple

from longstride.data.base.errors import InputError
from longstride.data.base.extensions import import_extensions
from longstride.trainer.config import Config
from longstride.trainer.config.loader import apply_overrides, validate
from longstride.trainer.parallel.fit import fit_problems

WARMUP = 3
BEGINNING = ("model.init_from", "model.init_std", "optimizer.initial_loss_scale")
"""The keys that make step 0."""
_FIXED = {
    "model": {"layers": 2, "dim": 8, "heads": 2, "mlp_dim": 8, "vocab_size": 257, "compute_dtype": "float32"}
    | {"dropout": 0.1, "experts": {"count": 2, "active": 2, "mlp_dim": 4}},
    "data": {"prefetch": 0},
    "train": {"batch_size": 4},
    "optimizer": {"schedule": "constant", "warmup": f"{WARMUP} steps"},
    "log": {"tensorboard": False},
}


class Place(NamedTuple):
    """What a job must have to use a local step."""

    mesh: dict
    pieces: str
    run_dir: str


def load(values):
    return _load(*(f"{key}={value}" for key, value in sorted(values.items())))


def if_valid(values):
    with contextlib.suppress(InputError):
        config = load(values)
        devices = config.mesh.least_devices
        return None if devices > 2 or fit_problems(config, config.mesh.sizes(devices), [(4, 8)]) else config


def data_of(config):
    return tuple(config.data.sources), config.data.seq_len


def settings_of(config):
    """All that the histories vary of what alters a run."""
    return data_of(config), config.optimizer.lr


def beginning_of(config):
    return operator.attrgetter(*BEGINNING)(config)


def place_of(config):
    return Place(config.mesh.sizes(config.mesh.least_devices), config.checkpoint.local.dir, config.run.dir)


@functools.lru_cache(maxsize=16)
def _load(*overrides):
    config = validate(Config, apply_overrides(_FIXED, overrides), "the history's config")
    import_extensions(config.extensions.modules)
    return config
