"""Converts a SentencePiece model, a tiktoken file or a vocab.json to a tokenizer.json, the one form used elsewhere.

A SentencePiece model is refused if the conversion encodes a test text differently. A unigram model may still cut a run
like `****` into the same pieces in another order, and a letter with partly composed accents is composed fully.
"""

import base64
import json
import logging
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from longstride.data.base.errors import InputError, import_extra
from longstride.data.corpus.special_tokens import USUAL_BOS, USUAL_EOS, named_token

log = logging.getLogger(__name__)

TIKTOKEN_NAMES = ("r50k_base", "p50k_base", "cl100k_base", "o200k_base")
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
_ENDINGS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _ENDINGS + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN_PATTERN = _LLAMA3.replace("{1,3}", "")
_GPT4 = _LLAMA3.replace(r"|\s*[\r\n]+", r"|\s+\z|\s*[\r\n]+")
_GPT4O = f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?|" + (
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_END = "<|endoftext|>"
_KNOWN_RANKS: dict[int, tuple[str, dict[int, str], int]] = {
    50_256: (_GPT2, {50_256: _END}, 50_257),
    50_280: (_GPT2, {50_256: _END}, 50_281),
    100_256: (_GPT4, {100_257: _END}, 100_277),
    128_000: (_LLAMA3, {128_000: "<|begin_of_text|>", 128_001: "<|end_of_text|>"}, 128_256),
    151_643: (QWEN_PATTERN, {151_643: _END}, 151_644),
    199_998: (_GPT4O, {199_999: _END}, 200_019),
}
"""The split pattern, special tokens and vocabulary size of OpenAI's, Llama 3's and Qwen's tiktoken files, by their
number of ranks. Any other file gets `<|endoftext|>` as its last id, and `pat_str` or GPT-4's pattern."""
_PROBE = " It's 1234.5 km,  naïve\tＡ ﬁn…\n\n    if x == [0]:\r\n中文のテスト, привет 🙂 Tie\u0302\u0301ng "
_MERGING_CLASSES = {"GPT2": _GPT2, "Roberta": _GPT2, "Bart": _GPT2, "GPTNeoX": _GPT2, "Qwen2": QWEN_PATTERN}
"""How transformers' tokenizer classes split text, which a vocab.json and its merges.txt do not say."""
_APART = "\U0010ffff"  # A noncharacter, which no normalizer changes or joins to another.


def as_tokenizer_json(content: bytes, location: str, settings: Mapping[str, Any], *, may_guess: bool = True) -> bytes:
    """Converts a tiktoken file or a SentencePiece model. Any other content is returned unchanged."""
    if re.match(rb"[\w+/]+=* \d+\r?\n", content):
        try:
            ranks = {
                base64.b64decode(token): int(rank) for token, rank in map(bytes.split, content.strip().splitlines())
            }
        except ValueError as error:
            raise InputError(
                f"{location}: each line of a tiktoken file has a token in base64, and its rank."
            ) from error
        if not isinstance(pattern := settings.get("pat_str"), str) and len(ranks) not in _KNOWN_RANKS:
            problem = f"{location} does not say how text is split before merging"
            advice = "give it as pat_str in a tokenizer_config.json beside the file"
            if not may_guess:
                raise InputError(f"{problem}. Find the pattern in the model's own code, and {advice}.")
            log.warning(f"{problem}, so GPT-4's pattern is used. To use another, {advice}.")
        return from_ranks(ranks, location, pattern if isinstance(pattern, str) else None)
    is_protobuf = content[:1] == b"\n" and content[2:3] == b"\n" and b"\x15" in content[:64]
    return _from_sentencepiece(content, location) if is_protobuf else content


def byte_spellings() -> list[str]:
    """In byte-level BPE a printable byte is spelt as itself, and the others from U+0100 on."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    return [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]


def from_ranks(ranks: Mapping[bytes, int], location: str, pattern: str | None = None) -> bytes:
    tokenizers, spellings, end = import_extra("tokenizers", "hf"), byte_spellings(), max(ranks.values()) + 1
    usual, special, size = _KNOWN_RANKS.get(len(ranks), (_GPT4, {end: _END}, end + 1))
    vocabulary = {token.decode("latin-1").translate(spellings): rank for token, rank in ranks.items()}
    special = {i: special.get(i, f"<|reserved_{i}|>") for i in sorted(set(range(size)) - set(ranks.values()))}
    model = tokenizers.models.BPE(
        vocabulary | {token: i for i, token in special.items()}, _merges(vocabulary), ignore_merges=True
    )
    # In the regular expressions of tokenizers, `{1,3}+` repeats instead of being possessive, and `$` ends a line.
    backend = _byte_level(model, (pattern or usual).replace("{1,3}+", "{1,3}").replace("+$", r"+\z"))
    backend.add_special_tokens(list(special.values()))
    return str(backend.to_str()).encode()


def from_merges(vocab: bytes, merges: bytes, location: str, settings: Mapping[str, Any]) -> bytes:
    """Byte-level BPE as GPT-2 saved it, in a vocab.json and a merges.txt."""
    tokenizers, stated = import_extra("tokenizers", "hf"), settings.get("tokenizer_class") or "GPT2"
    try:
        ids, lines = json.loads(vocab), merges.decode("utf-8-sig").splitlines()
        pairs = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
        model = tokenizers.models.BPE(ids, pairs)
    except Exception as error:  # The library raises a bare Exception.
        raise InputError(f"{location} and its merges.txt are not a BPE vocabulary and its merges: {error}") from error
    pattern = _MERGING_CLASSES.get(re.sub("Tokenizer(Fast)?$", "", str(stated)))
    if pattern is None or byte_spellings()[32] not in ids or any(token.endswith("</w>") for token in ids):
        raise InputError(
            f"{location} is not byte-level BPE of a known kind ({', '.join(_MERGING_CLASSES)}), so how it splits text "
            "is not known. Save it as a tokenizer.json, with transformers' save_pretrained."
        )
    backend = _byte_level(model, pattern)
    if pattern == QWEN_PATTERN:
        backend.normalizer = tokenizers.normalizers.NFC()
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(settings.get("add_prefix_space") is True)
    named = [named_token(settings, f"{role}_token") for role in ("bos", "eos", "unk", "pad")]
    made = set(map("".join, pairs))  # Qwen's <s> is an ordinary token.
    backend.add_special_tokens([t for t in (*named, *USUAL_EOS, *USUAL_BOS) if t in ids and t not in made])
    return str(backend.to_str()).encode()


def with_added_tokens(content: bytes, location: str, settings: Mapping[str, Any], listed: Mapping[str, Any]) -> bytes:
    """A tokenizer.json with the tokens that only its tokenizer_config.json or its added_tokens.json lists."""
    tokenizers, flags = import_extra("tokenizers", "hf"), ("special", "normalized", "lstrip", "rstrip", "single_word")
    try:
        backend = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        added = {int(i): {"content": token, "special": True} for token, i in listed.items()}
        added |= {int(i): token for i, token in (settings.get("added_tokens_decoder") or {}).items()}
        known = set(backend.get_vocab(with_added_tokens=True).values())
        new = {i: added[i] for i in sorted(added.keys() - known)}
        backend.add_tokens(
            [tokenizers.AddedToken(t["content"], **{f: t[f] for f in flags if f in t}) for t in new.values()]
        )
    except Exception as error:  # The library raises a bare Exception.
        raise InputError(f"{location} cannot be read as a tokenizer, with its added tokens: {error}") from error
    for i, token in new.items():
        if (found := backend.token_to_id(token["content"])) != i:
            raise InputError(f"{token['content']!r} is listed as the added token {i}, but {location} makes it {found}.")
    return str(backend.to_str()).encode() if new else content


def _byte_level(model: Any, pattern: str) -> Any:
    tokenizers = import_extra("tokenizers", "hf")
    backend, steps = tokenizers.Tokenizer(model), tokenizers.pre_tokenizers
    backend.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(pattern), "isolated"), steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _from_sentencepiece(content: bytes, location: str) -> bytes:
    tokenizers, library = import_extra("tokenizers", "hf"), import_extra("sentencepiece", "hf")
    try:
        original = library.SentencePieceProcessor(model_proto=content)
    except RuntimeError as error:
        raise InputError(f"{location} cannot be read as a SentencePiece model: {error}") from error
    proto = import_extra("sentencepiece.sentencepiece_model_pb2", "hf").ModelProto.FromString(content)
    pieces, kinds, spec = proto.pieces, proto.SentencePiece, proto.normalizer_spec
    whole = sorted((piece.piece for piece in pieces if piece.type == kinds.USER_DEFINED), key=len, reverse=True)
    scores = {piece.piece: piece.score for piece in pieces if piece.type in (kinds.NORMAL, kinds.USER_DEFINED)}
    fallback = {"byte_fallback": proto.trainer_spec.byte_fallback}
    if proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        never = -1e6  # Text that spells a control token is not that token.
        scored = [(piece.piece, scores.get(piece.piece, never)) for piece in pieces]
        model = tokenizers.models.Unigram(scored, original.unk_id(), **fallback)
    else:
        ids, merges = {p.piece: i for i, p in enumerate(pieces)}, _merges({p: -score for p, score in scores.items()})
        unknown = {"unk_token": pieces[original.unk_id()].piece, "fuse_unk": True}
        model = tokenizers.models.BPE(ids, merges, ignore_merges=bool(whole), **unknown, **fallback)

    backend, change, regex = tokenizers.Tokenizer(model), tokenizers.normalizers, tokenizers.Regex
    steps = _character_rules(spec.precompiled_charsmap, original) if spec.precompiled_charsmap else []
    steps += [change.Replace(regex(r"\A +| +\z|(?<= ) +"), "")] * spec.remove_extra_whitespaces
    steps += [change.Prepend(SPACE_MARK)] * spec.add_dummy_prefix
    backend.normalizer = change.Sequence([*steps, change.Replace(" ", SPACE_MARK)])
    cuts = ["|".join(map(re.escape, whole))] * bool(whole)
    if not any(
        SPACE_MARK in piece.lstrip(SPACE_MARK) for piece in scores
    ):  # Word by word is then the same, and faster.
        cuts.append(f"{SPACE_MARK}+[^{SPACE_MARK}]*")
    split = tokenizers.pre_tokenizers
    backend.pre_tokenizer = split.Sequence([split.Split(regex(cut), "isolated") for cut in cuts])
    undo = tokenizers.decoders
    backend.decoder = undo.Sequence(
        [undo.Replace(SPACE_MARK, " "), undo.ByteFallback(), undo.Fuse(), undo.Strip(" ", int(spec.add_dummy_prefix))]
    )
    backend.add_special_tokens([piece.piece for piece in pieces if piece.type in (kinds.UNKNOWN, kinds.CONTROL)])
    if backend.encode(_PROBE).ids != original.encode(_PROBE):
        raise InputError(
            f"{location} has SentencePiece settings that a tokenizer.json cannot express. Give one instead."
        )
    return str(backend.to_str()).encode()


def _character_rules(table: bytes, original: Any) -> list[Any]:
    """SentencePiece's normalizer, which replaces the longest match in its table.

    `Precompiled` replaces a letter and all of its accents by the shortest match, and so drops accents. Here it gets one
    character at a time, and NFC then joins what the table's longer rules would: a bare letter and its accents.
    """
    tokenizers = import_extra("tokenizers", "hf")
    change, regex = tokenizers.normalizers, tokenizers.Regex
    joints = r"(?<=[\s\S])(?=[\p{M}\u200c\u200d\uff9e\uff9f\u0e33\u0eb3])|(?<=\r)(?=\n)"
    steps = [change.Replace(regex(joints), _APART), change.Precompiled(table)]
    if original.normalize("e\u0301") == original.normalize("\xe9"):
        spelt = {c: unicodedata.normalize("NFD", c) for c in map(chr, range(0xC0, 0x3100))}
        whole = [c for c, parts in spelt.items() if len(parts) > 1 and unicodedata.is_normalized("NFC", c)]
        accents = "".join(sorted({accent for c in whole for accent in spelt[c][1:]}))
        steps += [change.Replace(regex(f"{_APART}(?<![{''.join(whole)}].)(?=[{accents}])"), ""), change.NFC()]
    return [*steps, change.Replace(_APART, "")]


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Derives BPE merges. tiktoken and SentencePiece merge by the result's rank, so each split of a token is one."""
    cuts = ((token[:at], token[at:]) for token in sorted(ranks, key=ranks.__getitem__) for at in range(1, len(token)))
    return [(left, right) for left, right in cuts if left in ranks and right in ranks]
