"""Infers a source's BOS and EOS from its first documents, and checks them against its tokenizer.

If no tokenizer names them, a BOS or EOS is an id that stands at every one of those boundaries and nowhere else.
"""

import logging
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstride.data.base.errors import InputError
from longstride.data.base.files import Files
from longstride.data.corpus.reader import SourceReader
from longstride.data.corpus.source import Source
from longstride.data.corpus.special_tokens import USUAL_BOS, USUAL_EOS
from longstride.data.corpus.tokenizer import Tokenizer
from longstride.data.formats.shard import SAMPLE_TOKENS

log = logging.getLogger(__name__)

_CLOSE_LOOK, _LONGEST_LOOK = 2**16, 2**22
_ENOUGH_DOCUMENTS = 8


def with_separators(source: Source, declared: Tokenizer | None, patience: float) -> Source:
    """Returns the source with its BOS and EOS, and with whether BOS is the only separator between documents."""
    ids, starts = _first_documents(source, SAMPLE_TOKENS, patience)
    if declared or len(set(ids[starts].tolist())) < 2:  # Otherwise the short read has shown that there is no BOS.
        ids, starts = _first_documents(source, _CLOSE_LOOK, patience)
    record, separator = source.tokenizer, source.separator
    if declared and separator:
        _check_separator(source, declared, ids)
    held = record if record and record.identity else None
    eos = separator.id if separator and separator.kind == "eos" else held.eos_id if held else None
    known = {*((held.bos_id, held.eos_id) if held else ()), separator and separator.id}
    openers = ids[starts] if len(starts) else ids[:1]
    if separator and separator.kind == "bos" and (source.boundaries == "separator" or separator.id in openers):
        bos: int | None = separator.id
    elif not source.boundaries:
        bos = held.bos_id if held and held.bos_id != held.eos_id and held.bos_id in ids else None
    elif len(set(openers.tolist())) == 1 and int(openers[0]) in known:
        bos = int(openers[0])
    else:
        bos = None if held else _only_at(ids, starts, 1)
    if eos is None and source.format != "llmc":  # llm.c writes one separator, before each document.
        eos = _only_at(ids, starts - 1, -1)
        if eos is not None and bos is not None:
            log.warning(
                f"Source {source.name}: {eos} ends each of its first documents and is taken as their EOS, so the {bos} "
                "after it is not scored. If it is only text, such as a newline, declare the source's `tokenizer`."
            )
    ended = (ids[starts - 1] == eos).all() if len(starts) else bool(separator and separator.kind == "eos")
    in_text = _in_text(ids, starts, bos, eos) if source.boundaries and bos is not None else ()
    return replace(
        source,
        in_text=tuple(each for each in in_text if not (ended and each == eos)) or None,
        bos_id=bos,
        eos_id=eos,
        ends_at_bos=bool(source.boundaries) and bos is not None and not ended,
        tokenizer=replace(held, bos_id=bos) if held else record,
    )


def _first_documents(source: Source, count: int, patience: float) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Returns at least `count` tokens from the source's start, and where each document after the first begins."""
    with closing(Files(patience=patience)) as files:
        reader = SourceReader(source, files)
        while True:
            ids, starts = np.empty(min(count, source.tokens), source.dtype), np.zeros(min(count, source.tokens), bool)
            reader.fill(0, ids, starts)
            places = np.flatnonzero(starts[1:]) + 1
            if len(places) >= _ENOUGH_DOCUMENTS or count >= min(_LONGEST_LOOK, source.tokens) or not source.boundaries:
                return ids, places
            count *= 4


def _in_text(ids: NDArray[Any], starts: NDArray[np.intp], *special: int | None) -> list[int]:
    """Returns the special ids that also occur inside a document."""
    inside = np.delete(ids, [0, *starts])
    return [each for each in dict.fromkeys(special) if each is not None and each in inside]


def _only_at(ids: NDArray[Any], places: NDArray[np.intp], inwards: int) -> int | None:
    """Returns the id that occurs at all of `places` and nowhere else, provided that its neighbours vary."""
    if len(set(ids.take(places + inwards, mode="clip").tolist())) < 2:
        return None
    found = np.flatnonzero(ids[1:-1] == ids[places[0]]) + 1
    return int(ids[places[0]]) if np.array_equal(found, places[(places > 0) & (places < len(ids) - 1)]) else None


def _check_separator(source: Source, tokenizer: Tokenizer, ids: NDArray[Any]) -> None:
    """Checks the separator against the tokenizer. A usual name passes too: a chat model's EOS may be another token."""
    assert source.separator
    stated, first = source.separator.id, source.separator.kind == "bos"
    own = tokenizer.bos_id if first and tokenizer.bos_id is not None else tokenizer.eos_id
    spelt = tokenizer.token(stated)
    if own in (None, stated) or spelt in USUAL_EOS + (USUAL_BOS if first else ()):
        return
    problem = (
        f"Source {source.name} has {source.separator}, which is {spelt!r} in its tokenizer, {tokenizer.name}. "
        f"That tokenizer's separator is {own}"
    )
    if count := np.count_nonzero(ids == own):
        raise InputError(
            f"{problem}, and occurs {count:,} times in the first {len(ids):,} tokens. Correct the id; or, if it is "
            "meant, name its token in a tokenizer_config.json beside the tokenizer."
        )
    if stated not in (tokenizer.eos_id, tokenizer.bos_id):
        log.warning("%s, though the first %s tokens do not hold it.", problem, f"{len(ids):,}")
