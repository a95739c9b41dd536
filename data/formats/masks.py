"""Loss masks beside token files: datatrove's `.ds.loss`, OLMo's `label_mask`, and our own `.bin.loss`."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from longstride.data.base.errors import InputError
from longstride.data.formats import npy
from longstride.data.formats.shard import Candidate, Layout, Mask, sample_hash, sample_spans

SUFFIX = ".loss"
MASK_WORDS = ("label_mask", "labels_mask", "loss_mask")
NAMED_AS_MASK = re.compile(r"(labels?|loss)_mask(?![a-z])")
_TOKENS = re.compile(r"input_ids|token_ids|tokens")


def mask_names(shard: str) -> Iterator[str]:
    """Yields the file names that a shard's loss mask may have."""
    (folder, base), (stem, suffix) = posixpath.split(shard), posixpath.splitext(shard)
    yield shard + SUFFIX
    for word in MASK_WORDS:
        yield from sorted({_TOKENS.sub(word, shard), posixpath.join(folder, _TOKENS.sub(word, base))} - {shard})
        yield from (f"{stem}{gap}{word}{suffix}" for gap in "_.-")


def probe_mask(shard: Candidate, layout: Layout, name: str) -> Mask:
    file = replace(shard, name=name)
    start = npy.read_header(file)[-1] if file.head.startswith(np.lib.format.MAGIC_PREFIX) else 0
    tokens = (shard.size - layout.offset) // np.dtype(layout.dtype).itemsize
    width, spare = divmod(file.size - start, tokens)
    if spare or width not in (1, 2, 4, 8):
        raise InputError(
            f"{file.where} has {file.size - start:,} bytes, but a loss mask has an entry for each of the {tokens:,} "
            f"{layout.dtype} tokens of {shard.where}. Is the copy complete, and the width right?"
        )
    spans = sample_spans(file.store, name, Layout(f"u{width}", layout.tokens, start))
    if any(span.max() > 1 for span in spans.values()):
        raise InputError(f"{file.where} is named as the loss mask of {shard.where}, but holds more than 0 and 1.")
    return Mask(name, start, width, sample_hash(spans))
