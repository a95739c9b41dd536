"""Reads records that already hold token ids, perhaps with padding and a loss mask."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstride.data.corpus.ids import in_vocabulary
from longstride.data.corpus.tokenizer import Tokenizer
from longstride.data.prepare.config import PrepareConfig
from longstride.data.prepare.fields import MASK_FIELDS, lookup
from longstride.data.prepare.records import Bad, Record, too_large
from longstride.data.prepare.tables import Row

_IGNORED_LABEL = -100
_PADDING = 8
PADDED = "The rows look padded, and the padding would be trained on. Add a field attention_mask, with 0 for it."


def token_row(values: list[Any], record: Record, tokenizer: Tokenizer, config: PrepareConfig) -> Row | Bad:
    """Returns the `ids` and `mask` to write, and the decoded `text`, which filters and samples use."""
    if 4 * len(values) > config.input.max_document_size:
        return too_large(config.input)
    ids = _integers(values)
    if ids is None or not in_vocabulary(ids, tokenizer.vocab_size):
        return Bad("bad_tokens", f"these are not all ids of {tokenizer.name}, which has {tokenizer.vocab_size:,}")
    names = [config.fields.mask] if config.fields.mask else [n for n in MASK_FIELDS if isinstance(record.get(n), list)]
    masks = {}
    for name in (*names, *["attention_mask"] * (record.get("attention_mask") is not None)):
        mask = _integers(lookup(record, name))
        if mask is None or len(mask) != len(ids):
            return Bad("bad_tokens", f"the field {name!r} should hold a number for each of the {len(ids):,} tokens")
        if not (np.isin(mask, (0, 1)).all() and name != "labels") and ((mask != ids) & (mask != _IGNORED_LABEL)).any():
            return Bad("bad_tokens", f"the field {name!r} should hold 0 or 1, or else the token itself or -100")
        masks[name] = mask != _IGNORED_LABEL if name == "labels" or ((mask < 0) | (mask > 1)).any() else mask == 1
    real = masks.pop("attention_mask", slice(None))
    ids, scored = ids[real], np.all([np.ones(len(ids), bool), *masks.values()], axis=0)[real]
    spelt = tokenizer.decode(ids[(ids != tokenizer.eos_id) & (ids != tokenizer.bos_id)].tolist())
    return document_row(ids, scored, tokenizer, config) | {"text": spelt}


def document_row(ids: NDArray[Any], scored: NDArray[Any], tokenizer: Tokenizer, config: PrepareConfig) -> Row:
    """Returns the row of a tokenized document, after adding any BOS or EOS that it lacks."""
    if tokenizer.bos_id is not None and ids[:1].tolist() != [tokenizer.bos_id]:
        ids, scored = np.r_[tokenizer.bos_id, ids], np.r_[scored[:1].all(), scored]
    if config.tokenizer.add_eos and tokenizer.eos_id not in ids[tokenizer.bos_id is not None :]:
        ids, scored = np.r_[ids, tokenizer.eos_id], np.r_[scored, scored[-1:].all()]
    return {
        "ids": ids.astype("<i4").tobytes(),
        "mask": None if scored.all() else scored.tobytes(),
        "size": 4 * len(ids),
    }


def doubts_about(rows: Sequence[Row | Bad], lengths: Sequence[int]) -> Iterator[str]:
    """Yields warnings if the first rows look padded or already packed. `lengths` are their lengths in the input."""
    kept = [row for row in rows if not isinstance(row, Bad)]
    grown = [row["size"] // 4 - lengths[0] for row in kept]
    if len(kept) < 2 or len(set(lengths)) > 1 or min(grown) < 0:
        return
    inner = [np.frombuffer(row["ids"], "<i4")[1:-1] for row in kept if row["mask"] is None]
    padded = [ids for ids in inner if len(ids) > _PADDING and 0 in (np.ptp(ids[:_PADDING]), np.ptp(ids[-_PADDING:]))]
    if 4 * len(padded) >= len(kept):
        yield PADDED
    elif max(grown):
        yield (
            "The first rows have one length, as packed blocks do, but get an EOS or BOS as if each were a document. "
            "To keep them as they are, set tokenizer.add_eos=false and tokenizer.add_bos=false."
        )


def _integers(values: Any) -> Any:
    try:
        array = np.array(values)
    except ValueError:
        return None
    whole = array.ndim == 1 and array.dtype.kind in "iubf" and (array.dtype.kind != "f" or (array % 1 == 0).all())
    return array.astype(np.int64) if whole else None
