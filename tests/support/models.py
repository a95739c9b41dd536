"""Tiny models and packed batches."""

import jax
import numpy as np

from longstride.data.batch import Batch
from longstride.trainer.config import Config
from longstride.trainer.config_loader import with_overrides
from longstride.trainer.devices.mesh import build_mesh

TINY = Config.model_validate(
    {"model": {"layers": 2, "dim": 16, "heads": 4, "kv_heads": 2, "mlp_dim": 24, "vocab_size": 203}}
)


def tiny(*overrides):
    """The config, and a mesh that has one device unless the overrides say otherwise."""
    defaults = ["model.compute_dtype=float32", "model.scan=true", "model.init_std=0.2", "mesh.data=1", "mesh.fsdp=1"]
    config = with_overrides(TINY, [*defaults, *overrides])
    return config, build_mesh(config.mesh, jax.devices()[: config.mesh.data * config.mesh.fsdp * config.mesh.tensor])


def packed_batch(rows=8, seq=13, vocab=203, seed=0):
    """Documents of random lengths, and a mask that leaves each row another number of targets."""
    random = np.random.default_rng(seed)
    tokens = random.integers(vocab, size=(rows, seq + 1), dtype=np.int32)
    starts = random.random((rows, seq)) < 0.2
    starts[:, 0] = True
    index = np.arange(seq, dtype=np.int32)
    return Batch(
        tokens=tokens[:, :-1],
        labels=tokens[:, 1:],
        positions=index - np.maximum.accumulate(np.where(starts, index, 0), axis=1),
        segment_ids=np.cumsum(starts, axis=1, dtype=np.int32),
        loss_mask=random.random((rows, seq)) < np.linspace(0.2, 1, rows)[:, None],
    )
