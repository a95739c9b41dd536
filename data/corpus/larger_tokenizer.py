"""Supports vocabulary extension: a tokenizer that keeps every id of an earlier one and adds tokens after them."""

from longstride.data.corpus.tokenizer import (
    HuggingFaceTokenizer,
    Tokenizer,
    TokenizerRecord,
    bytes_vocabulary,
    canonical_identity,
    identity_of,
)


def extends(larger: Tokenizer | None, record: TokenizerRecord) -> bool:
    if not (isinstance(larger, HuggingFaceTokenizer) and record.identity and record.vocab_size):
        return False
    kept = {token: each for token, each in larger.vocabulary.items() if each < record.vocab_size}
    is_same = canonical_identity(identity_of(kept)) == canonical_identity(record.identity)
    return is_same and record.vocab_size < larger.vocab_size


def replaced_pieces(old: Tokenizer, new: Tokenizer, first: int) -> dict[int, list[int]]:
    """For each token of `new` from id `first` on, the ids below `first` in which `old` spells it."""
    assert isinstance(new, HuggingFaceTokenizer)
    letters = bytes_vocabulary(with_bos=False)

    def pieces(token: str, token_id: int) -> list[int]:
        if token_id in new.added_tokens:
            return list(old.encode(token).tolist())
        # The model's own tokens are spelt in its alphabet, and may be only a part of a character.
        if isinstance(old, HuggingFaceTokenizer):
            return [piece.id for piece in old.backend.model.tokenize(token)]
        return [letters[letter] for letter in token if letter in letters]

    found = {each: pieces(token, each) for token, each in new.vocabulary.items() if each >= first}
    return {each: [piece for piece in ids if piece < first] for each, ids in found.items()}
