"""Padding: positions that nothing sees and that are not scored."""

import numpy as np
from numpy.typing import ArrayLike

from longstride.data.batch import Batch


def padded_after(batch: Batch, lengths: ArrayLike) -> Batch:
    """The batch with all but the first `lengths` positions of each row turned into padding."""
    valid = np.arange(batch.tokens.shape[1]) < np.reshape(lengths, (-1, 1))
    return Batch(*(array * valid for array in batch))
