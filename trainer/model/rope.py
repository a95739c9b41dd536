"""Rotary position embedding, in the convention of transformers' Llama: feature i turns with feature i + half."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from longstride.trainer.model.config import ModelConfig

Rotation = tuple[Array, Array]


def rotation(model: ModelConfig, positions: Array) -> Rotation:
    """The cosines and sines for [rows, seq] positions, as [rows, seq, 1, head_dim / 2]."""
    angles = positions[..., None, None].astype(jnp.float32) * _frequencies(model)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Array, by: Rotation) -> Array:
    cos, sin = by
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def _frequencies(model: ModelConfig) -> np.ndarray:
    frequencies = model.rope_theta ** -(np.arange(0, model.head_dim, 2) / model.head_dim)
    if scaling := model.rope_scaling:
        turns = scaling.original_length * frequencies / (2 * np.pi)
        kept = np.clip((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    return np.asarray(frequencies, np.float32)
