"""Which host keeps which piece of a local step, and how missing pieces travel. Pure functions.

Devices are numbered by their place in the mesh. Piece `n` is device `n`'s part of the state, and no two pieces overlap.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

Keepers = tuple[tuple[int, ...], ...]
"""For each copy, and for each piece, the device whose host keeps it. The first copy is the piece's own device's."""


class Transfer(NamedTuple):
    piece: int
    source: int
    target: int


def choose_keepers(hosts: Sequence[int], copies: int) -> Keepers:
    """`hosts` has each device's host. Copies lie as far apart as they can, since neighbours share racks and power."""
    ring = sorted(range(len(hosts)), key=lambda device: hosts[device])
    places, copies = {device: place for place, device in enumerate(ring)}, min(copies, len(set(hosts)))
    shifts = [copy * len(ring) // copies for copy in range(copies)]
    return tuple(tuple(ring[(places[piece] + shift) % len(ring)] for piece in range(len(ring))) for shift in shifts)


def plan_transfers(keepers: Keepers, ranks: Sequence[int], held: Sequence[Collection[int]]) -> list[list[Transfer]]:
    """Rounds that give every keeper its pieces. In one round a device sends at most once, and receives at most once.

    `ranks` has each device's rank, and `held` the pieces that each rank has. Every piece must be among them.
    """
    holders = {piece: rank for rank, pieces in enumerate(held) for piece in pieces}
    devices, rounds = defaultdict(list), defaultdict(list)
    for device, rank in enumerate(ranks):
        devices[rank].append(device)
    sends_from, receives_from = Counter[int](), Counter[int]()
    for piece, target in (pair for copy in keepers for pair in enumerate(copy)):
        if piece not in held[ranks[target]]:
            source = min(devices[holders[piece]], key=lambda device: sends_from[device])
            turn = max(sends_from[source], receives_from[target])
            sends_from[source] = receives_from[target] = turn + 1
            rounds[turn].append(Transfer(piece, source, target))
    return [rounds[turn] for turn in sorted(rounds)]
