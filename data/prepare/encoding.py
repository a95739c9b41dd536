"""Tokenizes texts, and adds only the requested BOS and EOS. The tokenizer's own padding and truncation are off."""

import functools
import json
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstride.data.base.errors import InputError
from longstride.data.corpus.tokenizer import HuggingFaceTokenizer, Tokenizer, TokenizerRecord, load_tokenizer
from longstride.data.prepare.config import TokenizerConfig

log = logging.getLogger(__name__)

Ids = NDArray[Any]


def choose_tokenizer(config: TokenizerConfig, first_id: int | None = None) -> Tokenizer:
    """Loads the tokenizer, with `bos_id` set only if BOS is to be added. `first_id` is the input's first token id."""
    tokenizer = load_tokenizer(config.name)
    is_usual = tokenizer.wants_bos or (first_id is not None and first_id == tokenizer.bos_id)
    if "add_bos" not in config.model_fields_set and is_usual:
        log.info("Each document starts with BOS, as this model's do. To leave it out: tokenizer.add_bos=false")
        config = config.model_copy(update={"add_bos": True})
    if config.eos:
        tokenizer.eos_id = _token_id(tokenizer, config.eos)
    if config.bos:
        tokenizer.bos_id = _token_id(tokenizer, config.bos)
    elif not config.add_bos:
        tokenizer.bos_id = None
    elif not isinstance(tokenizer, HuggingFaceTokenizer):
        tokenizer.bos_id, tokenizer.vocab_size = tokenizer.vocab_size, tokenizer.vocab_size + 1
    if tokenizer.eos_id is None:
        raise InputError(f"{config.name} does not say which token ends a document. Name it with tokenizer.eos=TOKEN.")
    if config.add_bos and tokenizer.bos_id is None:
        raise InputError(f"{config.name} does not say which token starts a document. Name it with tokenizer.bos=TOKEN.")
    return tokenizer


def _token_id(tokenizer: Tokenizer, token: str) -> int:
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise InputError("The separators of `bytes` are fixed. Leave tokenizer.eos and tokenizer.bos out.")
    found = tokenizer.backend.token_to_id(token)
    if found is None:
        special = [added.content for added in tokenizer.backend.get_added_tokens_decoder().values() if added.special]
        raise InputError(f"{tokenizer.name} has no token {token!r}. Its special tokens: {', '.join(special[:20])}.")
    return int(found)


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._before = np.array([] if tokenizer.bos_id is None else [tokenizer.bos_id], np.int32)
        self._after = np.array([tokenizer.eos_id], np.int32)
        self.tokenizer = tokenizer
        self._plain = PlainText(tokenizer) if isinstance(tokenizer, HuggingFaceTokenizer) else None

    def encode(self, texts: Sequence[str], loss: Counter[str]) -> list[Ids]:
        """Encodes each text with its separators. Counts in `loss` the characters that the tokenizer loses."""
        bodies = self._plain.encode(texts) if self._plain and texts else [self.tokenizer.encode(text) for text in texts]
        loss.update(self._plain.loss(texts, bodies) if self._plain else {}, characters=sum(map(len, texts)))
        return [np.concatenate((self._before, body, self._after)) for body in bodies]


@functools.lru_cache(maxsize=1)
def encoder_of(record: TokenizerRecord) -> Encoder:
    """A worker loads the tokenizer once for all its tasks."""
    return Encoder(record.load())


class PlainText:
    """Encodes text so that a literal such as `<|endoftext|>` becomes ordinary tokens, never the special token."""

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        self._name, self._backend = tokenizer.name, tokenizer.backend
        self._backend.encode_special_tokens = True
        self._token_of = functools.cache(tokenizer.token)
        layout = json.loads(self._backend.to_str())
        model, by_byte = layout["model"], "ByteLevel" in json.dumps(layout["pre_tokenizer"])
        self._byte_lengths = tokenizer.byte_lengths() if by_byte and not layout["normalizer"] else None
        if model.get("dropout"):
            self._backend.model.dropout = None
        self._unknown = model.get("unk_id", self._backend.token_to_id(model.get("unk_token") or ""))
        special = {i for i, added in self._backend.get_added_tokens_decoder().items() if added.special}
        self._reserved = np.zeros(tokenizer.vocab_size, bool)
        self._reserved[list(special - {self._unknown})] = True
        self._reserved[[i for i in (tokenizer.eos_id, tokenizer.bos_id) if i is not None]] = True

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # The library raises a bare Exception.
            raise InputError(f"{self._name} cannot encode this corpus: {error}.") from error
        bodies = [np.array(encoding.ids, np.int32) for encoding in encodings]
        # `encode_special_tokens` is not enough where the model's own vocabulary holds the token, as SentencePiece's do.
        if self._reserved[np.concatenate(bodies)].any():
            return [self._spell_out(ids) if self._reserved[ids].any() else ids for ids in bodies]
        return bodies

    def loss(self, texts: Sequence[str], bodies: Sequence[Ids]) -> Counter[str]:
        """Counts the characters that decoding does not give back, ignoring their order."""
        loss = Counter[str]()
        for text, ids in zip(texts, bodies, strict=True):
            if self._byte_lengths is not None and self._byte_lengths[ids].sum() == len(text.encode()):
                continue
            known = ids[ids != self._unknown] if self._unknown is not None else ids
            decoded = self._backend.decode(known.tolist(), skip_special_tokens=False)
            lost = 0 if decoded == text else (Counter(text) - Counter(decoded)).total()
            loss.update(lost_characters=lost, documents=lost > 0, unknown_tokens=len(ids) - len(known))
        return loss

    def as_text(self, token_id: int) -> list[int]:
        """Returns the id, or the ids of its letters if it is a special token that the model matched in plain text."""
        return self._letters(token_id) if self._reserved[token_id] else [token_id]

    def _spell_out(self, ids: Ids) -> Ids:
        return np.array([i for one in ids.tolist() for i in self.as_text(one)])

    def _letters(self, reserved: int) -> list[int]:
        token = self._token_of(reserved)
        letters = [piece.id for letter in token for piece in self._backend.model.tokenize(letter)]
        if reserved == self._unknown or self._reserved[letters].any():
            raise InputError(
                f"{self._name} needs its token {token!r} for ordinary text, so it cannot also separate documents. "
                "Name another with tokenizer.eos or tokenizer.bos."
            )
        return letters
