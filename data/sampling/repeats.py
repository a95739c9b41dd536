"""Estimates how much text is read twice in one epoch, because the order changed in mid-epoch.

Another sequence length, seed or source name gives an independent order. So if earlier orders have covered a share of
the source, the same share of what the new order reads is a repeat.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from longstride.data.sampling.recipe import Recipe


def read_again(recipe: Recipe, last_step: int) -> Iterator[dict[str, float]]:
    """For each of the recipe's stretches, the share of each source's text that it reads again, as expected by chance.

    An epoch misses as much of the text as it reads again.
    """
    texts: dict[object, str] = {}
    text_of = {name: texts.setdefault(stock.shards or name, name) for name, stock in recipe.stocks.items()}
    passed: dict[str, dict[tuple[str, int, int], list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for phase, last in recipe.stretches(last_step):
        before, after, shares = phase.epochs_after(phase.first_step - 1), phase.epochs_after(last), {}
        for name in phase.windows:
            span = float(before.get(name, 0)), float(after.get(name, 0))
            orders, order = passed[text_of[name]], (name, phase.settings.seq_len, phase.settings.seed)
            shares[name] = _overlap(span, [spans for other, spans in orders.items() if other != order])
            spans = orders[order]
            spans.append((spans.pop()[0], span[1]) if spans and spans[-1][1] == span[0] else span)
        yield shares


def _overlap(span: tuple[float, float], others: list[list[tuple[float, float]]]) -> float:
    """Spans are in epochs. Between two epochs in which some span starts or ends, all epochs are alike."""
    ends = [math.floor(end) for spans in ([span], *others) for each in spans for end in each]
    marks = sorted({mark for end in ends for mark in (end, end + 1) if span[0] - 1 < mark <= span[1] + 1})
    total = 0.0
    for epoch, following in itertools.pairwise(marks):
        untouched = math.prod(1 - sum(_within(each, epoch) for each in spans) for spans in others)
        total += (following - epoch) * _within(span, epoch) * (1 - untouched)
    return total


def _within(span: tuple[float, float], epoch: int) -> float:
    return max(min(span[1], epoch + 1) - max(span[0], epoch), 0)
