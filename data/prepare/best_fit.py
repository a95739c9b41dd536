"""Best-fit decreasing packing: orders documents so that none that fits in a row is split between two rows."""

from bisect import bisect_left, insort

import numpy as np
from numpy.typing import NDArray


def best_fit(lengths: NDArray[np.int64], row_length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The documents' new order, and the padding after each one in that order.

    A longer document fills whole rows wherever it starts, so only the rest of it needs a place.
    """
    rests = lengths % row_length
    bins: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for document in np.argsort(-rests, kind="stable").tolist():
        rest = int(rests[document])
        if rest and (place := bisect_left(rooms, (rest, 0))) < len(rooms):
            room, number = rooms.pop(place)
        else:
            room, number = row_length, len(bins)
            bins.append([])
        bins[number].append(document)
        if 0 < rest < room:
            insort(rooms, (room - rest, number))
    for documents in bins:  # The longest goes first, so that it is split as few times as possible.
        documents.sort(key=lambda document: -lengths[document])
    padding = np.zeros(len(lengths), np.int64)
    ends = np.cumsum([len(documents) for documents in bins]) - 1
    for room, number in rooms:
        padding[ends[number]] = room
    return np.concatenate(bins), padding
