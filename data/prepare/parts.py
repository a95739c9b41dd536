"""Divides files or documents into parts of equal size. The division never depends on the number of workers."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from longstride.data.prepare.config import ShardsConfig


def cut(sizes: Iterable[NDArray[np.int64]], total: int, config: ShardsConfig) -> list[int]:
    """Returns each part's first item, then the number of items. `sizes` come in batches, and add up to `total`."""
    # A power of two, so that the usual numbers of workers all finish together.
    count = min(1 << (max(total - 1, 0) // config.size).bit_length(), config.max_count)
    targets = np.array([total * part // count for part in range(1, count)], np.int64)
    cuts, items, passed = {0}, 0, 0
    for batch in sizes:
        ends = passed + np.cumsum(batch)
        reached = int(ends[-1]) if len(ends) else passed
        here = targets[(targets > passed) & (targets <= reached)]
        cuts.update((items + 1 + np.searchsorted(ends, here)).tolist())
        items, passed = items + len(batch), reached
    return sorted(cuts | {items})
