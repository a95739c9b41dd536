"""The batch that one training step reads."""

from typing import Any, NamedTuple


class Batch(NamedTuple):
    """Five arrays of shape [rows, seq]: NumPy's on the host, JAX's on the devices."""

    tokens: Any
    """int32: the token ids that the model reads."""
    labels: Any
    """int32: the next token at each position."""
    positions: Any
    """int32: the position of each token, from 0."""
    segment_ids: Any
    """int32: each token's document in the row, from 1. Attention stays within one. 0 marks padding."""
    loss_mask: Any
    """bool: whether the label counts in the loss."""
