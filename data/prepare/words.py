"""Splits text into words and hashes their n-grams, in any script and with no language-specific model."""

import unicodedata

import numpy as np
import regex
import xxhash
from datatrove.utils.word_tokenizers import WordTokenizer
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

# Thai and Lao, Burmese, Khmer, kana and Han, which put no space between words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_WORD = regex.compile(rf"[^\W{_UNSPACED}]+|\w")
_LONG_WORD = regex.compile(rf"[^\W{_UNSPACED}]+|[{_UNSPACED}]{{1,2}}")
_CHARACTER = regex.compile(f"[{_UNSPACED}]")
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def split_words(text: str) -> list[str]:
    """Returns normalized words, without case or punctuation. In a script without spaces, each character is a word."""
    return list(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def unspaced_share(words: list[str]) -> float:
    """The share of these words that are single characters of a script without spaces."""
    return len(_CHARACTER.findall("".join(words))) / max(len(words), 1)


def hash_words(words: list[str]) -> Hashes:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, words), np.uint64, len(words))


def lengthen(ngrams: Hashes, words: Hashes) -> Hashes:
    """From the hashes of a text's n-grams to those of its (n + 1)-grams."""
    return (ngrams[:-1] ^ (ngrams[:-1] >> np.uint64(29))) * _ODD_MULTIPLIER + words[len(words) - len(ngrams) + 1 :]


def hash_ngrams(words: Hashes, length: int) -> Hashes:
    """Hashes each n-gram. A text shorter than `length` has one n-gram, which is the whole text."""
    ngrams = words
    for _ in range(min(length, len(words)) - 1):
        ngrams = lengthen(ngrams, words)
    return ngrams


class AnyScript(WordTokenizer):  # type: ignore[misc]
    """Words for datatrove's filters, whose thresholds assume real words: about two characters in Chinese."""

    def word_tokenize(self, text: str) -> list[str]:
        return list(_LONG_WORD.findall(text))

    def sent_tokenize(self, text: str) -> list[str]:
        return [text]

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        return [(0, len(text))]
