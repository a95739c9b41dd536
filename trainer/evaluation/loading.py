"""Loads a checkpoint's weights as a Flax module."""

from pathlib import Path

import jax

from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.config.loader import Overrides
from longstride.trainer.config.mesh import MeshConfig
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.evaluation.checkpoint import restore_weights
from longstride.trainer.evaluation.request import sampling_config
from longstride.trainer.model.transformer import Transformer
from longstride.trainer.parallel.mesh import build_mesh
from longstride.trainer.parallel.setup import skip_cuda_without_a_driver


def load_model(checkpoint: str | Path, overrides: Overrides = ()) -> Transformer:
    """Returns a `Transformer` on one device, with the verified weights of a run folder, `RUN@STEP` or checkpoint.

    It computes in float32, unless an override such as `model.compute_dtype=bfloat16` says otherwise.
    """
    skip_cuda_without_a_driver()
    stored = locate(checkpoint)
    config = sampling_config(stored, overrides)
    params = restore_weights(stored, config, build_mesh(MeshConfig(), jax.local_devices()[:1]), Peers())
    return Transformer(config.model, params=jax.device_get(params))
