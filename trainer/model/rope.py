"""Rotary position embedding (RoPE), in the convention of transformers' Llama: feature i pairs with feature i + half."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from longstride.trainer.config.model import ModelConfig
from longstride.trainer.config.rope import RopeScaling

Rotation = tuple[Array, Array]


def rotation(model: ModelConfig, positions: Array) -> dict[str, Rotation]:
    """The rotations for these positions, by `LayerKind.rope`."""
    rotations = {"global": _rotation(positions, model.rotary_dim, model.rope_theta, model.rope_scaling)}
    if model.local_rope_theta:
        rotations["local"] = _rotation(positions, model.rotary_dim, model.local_rope_theta, None)
    return rotations


def rotate(model: ModelConfig, x: Array, by: Rotation) -> Array:
    """Rotates the first `rope_dim` features of [rows, seq, heads, features]. Interleaved pairs come out as two halves,
    which changes no dot product of a query and a key."""
    if x.shape[-1] > model.rotary_dim:
        turned, rest = jnp.split(x, [model.rotary_dim], axis=-1)
        return jnp.concatenate([rotate(model, turned, by), rest], axis=-1)
    return _turn(x.reshape(*x.shape[:-1], -1, 2).mT.reshape(x.shape) if model.rope_interleaved else x, by)


@jax.custom_vjp
def _turn(x: Array, by: Rotation) -> Array:
    """Written without a concatenation, which is slow on a CPU."""
    halves = x.reshape(*x.shape[:-1], 2, -1)
    return (halves[..., :1, :] * by[0] + halves[..., 1:, :] * by[1]).reshape(x.shape).astype(x.dtype)


def _turn_back(by: Rotation, gradient: Array) -> tuple[Array, None]:
    mirror = np.array([[1], [-1]], np.float32)
    return _turn(gradient, (by[0] * mirror, by[1] * -mirror)), None


_turn.defvjp(lambda x, by: (_turn(x, by), by), _turn_back)


def _rotation(positions: Array, head_dim: int, theta: float, scaling: RopeScaling | None) -> Rotation:
    """The two columns of each pair's rotation matrix, as [rows, seq, 1, 2, head_dim / 2]."""
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    if scaling:
        spared = _spared(scaling, frequencies, theta)
        frequencies = frequencies * (spared + (1 - spared) / scaling.factor)
    angles = positions[..., None, None].astype(jnp.float32) * np.asarray(frequencies, np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if scaling and scaling.kind == "yarn":
        cos, sin = scaling.yarn_length * cos, scaling.yarn_length * sin
    # Without the barrier XLA would work them out again in every layer.
    columns: Rotation = lax.optimization_barrier((jnp.stack([cos, sin], axis=-2), jnp.stack([-sin, cos], axis=-2)))
    return columns


def _spared(scaling: RopeScaling, frequencies: np.ndarray, theta: float) -> np.ndarray:
    """For each frequency, from 1 if it stays as it is to 0 if it is slowed down by the whole factor."""
    if scaling.kind == "linear":
        return np.zeros_like(frequencies)
    if scaling.kind == "llama3":
        turns = scaling.original_length * frequencies / (2 * np.pi)
        share = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    else:  # YaRN's ramp is linear in the pair's number, between the pairs that make `beta_fast` and `beta_slow` turns.
        pairs, betas = len(frequencies), np.array([scaling.beta_fast, scaling.beta_slow])
        fast, slow = pairs * np.log(scaling.original_length / (2 * np.pi * betas)) / np.log(theta)
        fast, slow = (np.floor(fast), np.ceil(slow)) if scaling.truncate else (fast, slow)
        low, high = max(fast, 0), min(slow, 2 * pairs - 1)
        share = 1 - (np.arange(pairs) - low) / (high - low or 0.001)
    return np.asarray(np.clip(share, 0, 1))
