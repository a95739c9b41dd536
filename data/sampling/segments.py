"""Estimates how often a batch will have a row with more than `model.max_documents` documents, by sampling rows."""

import contextlib
import math
import random
import time
from typing import Any

import numpy as np

from longstride.data.config import DataConfig
from longstride.data.corpus.catalog import Catalog
from longstride.data.corpus.reader import RowReader
from longstride.data.packing import pack
from longstride.data.sampling.mixture import shares
from longstride.data.sampling.phase import Phase
from longstride.data.sampling.recipe import Recipe

SAMPLE_ROWS, SAMPLE_TOKENS, SAMPLE_SECONDS = 2**14, 2**25, 5.0
RARE = 0.01
"""`data plan` suggests a cap that at most this share of steps would exceed."""

Sample = dict[tuple[str, int], list[int]]
"""For each source and sequence length, the segments in each row that was read."""


def segment_report(
    recipe: Recipe, catalog: Catalog, config: DataConfig, last_step: int, cap: int
) -> dict[str, Any] | None:
    """Returns the estimate, or None without document masking. Rows too rare to be sampled are missed."""
    start, stretches = recipe.stage_start, recipe.stretches(last_step)
    phases = [(phase, last) for phase, last in stretches if last > start and phase.settings.packing.mask_attention]
    if not phases:
        return None
    with contextlib.closing(RowReader(catalog.sources, config, None)) as reader:
        sample = _sample(reader, catalog, [phase for phase, _ in phases])

    def steps_over(cap: int) -> list[float]:
        rows_over = {key: float(np.mean(np.array(counts) > cap)) for key, counts in sample.items()}
        return [_chance_in_a_batch(phase, rows_over) for phase, _ in phases]

    def share_of_run(cap: int) -> float:
        lengths = [last - max(phase.first_step - 1, start) for phase, last in phases]
        return float(np.dot(steps_over(cap), lengths)) / (last_step - start)

    enough = cap
    while share_of_run(enough) > RARE:
        enough = 1 << enough.bit_length()
    return {
        "cap": cap,
        "share_of_steps": share_of_run(cap),
        "enough": enough,
        "rows_sampled": sum(map(len, sample.values())),
        "most_in_a_row": max(map(max, sample.values()), default=0),
        "phases": [
            {"first_step": phase.first_step, "last_step": last, "share_of_steps": share}
            for (phase, last), share in zip(phases, steps_over(cap), strict=True)
        ],
    }


def _chance_in_a_batch(phase: Phase, rows_over: dict[tuple[str, int], float]) -> float:
    """A source with a share of 2.3 rows gives a batch two rows, or three in three batches out of ten."""
    settings, chances = phase.settings, []
    for name, share in shares(settings.weights).items():
        rows, one_more = divmod(float(share * settings.batch_size), 1)
        over = rows_over.get((name, settings.seq_len), 0.0)
        chances.append((1 - over) ** rows * (1 - one_more * over))
    return 1 - math.prod(chances)


def _sample(reader: RowReader, catalog: Catalog, phases: list[Phase]) -> Sample:
    """Samples equally from each source, since even a small one can put a row in every batch. The sources take turns, so
    that a slow store shrinks every sample alike."""
    parts = {
        (name, phase.settings.seq_len): phase for phase in phases for name in phase.windows.keys() & catalog.sources
    }
    windows = {}
    for (name, seq_len), phase in parts.items():
        rows = max(min(SAMPLE_ROWS, SAMPLE_TOKENS // seq_len) // len(parts), 1)
        windows[name, seq_len] = random.Random(0).sample(range(phase.windows[name]), min(rows, phase.windows[name]))
    sample: Sample = {key: [] for key in parts}
    deadline = time.monotonic() + SAMPLE_SECONDS
    for first in range(0, max(map(len, windows.values()), default=0), 32):
        for (name, seq_len), phase in parts.items():
            if places := [(name, window * seq_len) for window in windows[name, seq_len][first : first + 32]]:
                batch = pack(reader.read(places, seq_len + 1, boundaries=True), phase.settings.packing)
                sample[name, seq_len] += batch.segment_ids.max(axis=1).tolist()
        if time.monotonic() > deadline:
            break
    return sample
