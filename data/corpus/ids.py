"""Checks token ids on the host, because a device looks up an id outside the embedding without any error."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstride.data.base.errors import InputError


def in_vocabulary(ids: NDArray[Any], vocab_size: int) -> bool:
    return not ids.size or (int(ids.max()) < vocab_size and (ids.dtype.kind == "u" or int(ids.min()) >= 0))


def check_ids(ids: NDArray[Any], vocab_size: int, location: str, offset: int) -> None:
    """Raises if an id is outside the vocabulary. The error names the file at `location` and the id's offset in it."""
    if not in_vocabulary(ids, vocab_size):
        place = int(np.argmax((ids < 0) | (ids >= vocab_size)))
        raise InputError(
            f"{location}: token {int(ids[place]):,} at offset {offset + place:,} is outside model.vocab_size "
            f"({vocab_size:,}).\nWas this shard written with another tokenizer? See: longstride data inspect {location}"
        )
