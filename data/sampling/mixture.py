"""The data mixture: decides which source each row comes from, in exact integer arithmetic and with no stored index.

The sources, sorted by name, are the leaves of a balanced binary tree. Of the first n rows that reach a node,
floor(n * share) go left, where share is the left side's part of the node's weight. So a source's count is never further
from its ideal than the tree is deep. This is part of the frozen order.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple


class _Split(NamedTuple):
    left_weight: int
    weight: int
    left: "_Node"
    right: "_Node"


_Node = str | _Split


def shares(weights: Mapping[str, float]) -> dict[str, Fraction]:
    """Normalizes the weights. Each is taken as the exact decimal that was written, not as a binary float."""
    exact = {name: Fraction(repr(weight)) for name, weight in sorted(weights.items()) if weight > 0}
    total = sum(exact.values())
    return {name: weight / total for name, weight in exact.items()}


class Mixture:
    def __init__(self, weights: Mapping[str, float]) -> None:
        parts = shares(weights)
        scale = math.lcm(*(share.denominator for share in parts.values()))
        self._root = _grow([(name, int(share * scale)) for name, share in parts.items()])

    def pick(self, row: int) -> tuple[str, int]:
        """The source of a row, and how many earlier rows came from it."""
        node = self._root
        while not isinstance(node, str):
            went_left, remainder = divmod(row * node.left_weight, node.weight)
            goes_left = remainder + node.left_weight >= node.weight
            node, row = (node.left, went_left) if goes_left else (node.right, row - went_left)
        return node, row

    def counts(self, rows: int) -> dict[str, int]:
        """How many of the first rows come from each source."""
        return _count(self._root, rows)

    def row_of(self, source: str, turn: int) -> int:
        """The inverse of `pick`."""
        row = _climb(self._root, source, turn)
        if row is None:
            raise KeyError(source)
        return row


def _grow(leaves: list[tuple[str, int]]) -> _Node:
    if len(leaves) == 1:
        return leaves[0][0]
    left, right = leaves[: len(leaves) // 2], leaves[len(leaves) // 2 :]
    return _Split(sum(w for _, w in left), sum(w for _, w in leaves), _grow(left), _grow(right))


def _count(node: _Node, rows: int) -> dict[str, int]:
    if isinstance(node, str):
        return {node: rows}
    went_left = rows * node.left_weight // node.weight
    return _count(node.left, went_left) | _count(node.right, rows - went_left)


def _climb(node: _Node, source: str, turn: int) -> int | None:
    if isinstance(node, str):
        return turn if node == source else None
    if (row := _climb(node.left, source, turn)) is not None:
        return ((row + 1) * node.weight - 1) // node.left_weight
    if (row := _climb(node.right, source, turn)) is not None:
        return row * node.weight // (node.weight - node.left_weight)
    return None
