"""What a layer is told about the batch, and what it returns beside its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model import rope
from longstride.trainer.model.kv_cache import KeyValueCache
from longstride.trainer.model.random import Key
from longstride.trainer.model.recurrent_cache import RecurrentCache
from longstride.trainer.parallel.sharding import Sharding


class Context(NamedTuple):
    segment_ids: Array
    """[rows, seq], for this device's part of each row. 0 is padding."""
    row_segment_ids: Array
    """The segment ids of the whole rows. They are longer than `segment_ids` only under `mesh.context`."""
    rotation: Mapping[str, rope.Rotation]
    """RoPE's angles, by `LayerKind.rope`."""
    dropout_keys: Key | None = None
    """In training, a random key for each of this device's tokens."""
    cache: KeyValueCache | None = None
    """The KV cache, in sampling."""
    recurrent: RecurrentCache | None = None
    """The recurrent parts' states, in sampling."""
    extra_scales: Array | None = None
    """Only in training: the factor for a layer's counts, and the factor for its extra losses."""

    @classmethod
    def of(cls, model: ModelConfig, segment_ids: Array, positions: Array) -> Self:
        """The context for whole rows."""
        return cls(segment_ids, segment_ids, rope.rotation(model, positions))

    @property
    def has_whole_rows(self) -> bool:
        return self.segment_ids.shape == self.row_segment_ids.shape

    def with_whole_rows(self, sharding: Sharding) -> Self:
        """The context for the rows that `Sharding.trade_for_rows` gives this device."""
        segment_ids, rotation = jax.tree.map(sharding.trade_for_rows, (self.segment_ids, self.rotation))
        return self._replace(segment_ids=segment_ids, row_segment_ids=segment_ids, rotation=rotation)


@dataclass
class Extras:
    """Collects what the parts of a layer produce beside their results."""

    losses: list[Array] = field(default_factory=list)
    """Auxiliary losses, each summed over tokens. A step adds their total, over the number of tokens, to the main
    loss."""
    counts: dict[str, Array] = field(default_factory=dict)
    """What `Block.count` was given, by the path of the state that each count will update."""
    largest_logits: list[Array] = field(default_factory=list)
    """For QK-clip: each head's largest logit, in each call of attention."""

    @property
    def loss(self) -> Array:
        return sum(self.losses, jnp.float32(0))
