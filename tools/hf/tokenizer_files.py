"""Reads an imported model's tokenizer, and writes tokenizer files that encode text as training did."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from longstride.data.base.errors import InputError, import_extra
from longstride.data.corpus.conversion import QWEN_PATTERN
from longstride.data.corpus.special_tokens import listed_ids, named_token
from longstride.data.corpus.tokenizer import (
    ADD_BOS_KEY,
    SETTINGS_FILE,
    TOKENIZER_FILE,
    TOKENIZER_FILES,
    HuggingFaceTokenizer,
    Tokenizer,
    bytes_vocabulary,
    read_tokenizer,
    templated,
)
from longstride.tools.hf.source import ModelFiles
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.evaluation.stored_tokenizer import trained_tokenizer

log = logging.getLogger(__name__)


def model_tokenizer(files: ModelFiles, vocab_size: int, config: Mapping[str, Any]) -> HuggingFaceTokenizer | None:
    """Reads the tokenizer of a Hugging Face model, whose config.json is `config`."""
    if (path := next(filter(None, map(files.find, TOKENIZER_FILES)), None)) is None:
        log.warning(f"{files.name} has no {TOKENIZER_FILE}, so the checkpoint will hold no tokenizer.")
        return None
    tokenizer = read_tokenizer(files.name, path, files.find, of_a_model=True)
    settings, start = tokenizer.settings, tokenizer.template_start
    stated = {role: listed_ids(config.get(f"{role}_token_id")) for role in ("bos", "eos")}
    if tokenizer.eos_id is None:
        tokenizer.eos_id = next((each for each in stated["eos"] if each < tokenizer.vocab_size), None)
    elif (own := named_token(settings, "eos_token")) not in (None, chosen := tokenizer.token(tokenizer.eos_id)):
        log.info(f"Documents will end with the model's EOS, {chosen}, though its {SETTINGS_FILE} names {own}.")
    if start is not None:
        tokenizer.bos_id = start
    elif "bos_token" not in settings and config.get("bos_token_id", 0) is None:
        tokenizer.bos_id = None
    elif "bos_token" not in settings and tokenizer.bos_id is None:
        tokenizer.bos_id = next((each for each in stated["bos"] if each in tokenizer.added_tokens), None)
    # A bare SentencePiece model has no template, and Llama's class adds BOS unless it is told not to.
    adds_bos = settings.get("add_bos_token", start is not None or path.suffix == ".model")
    tokenizer.wants_bos = bool(adds_bos) and tokenizer.bos_id is not None
    if beyond := [token for each, token in tokenizer.added_tokens.items() if each >= vocab_size]:
        tokenizer.backend.add_special_tokens(beyond)  # The model cannot read them, so no text may become one.
        tokenizer.file_content = tokenizer.backend.to_str().encode()
    if (needed := tokenizer.needed_vocab_size) > vocab_size:
        raise InputError(
            f"{path} needs a vocabulary of {needed:,}, but the model has only {vocab_size:,}. Is it this model's?"
        )
    return tokenizer


def choose_tokenizer(
    stored: StoredStep, named: str | None, vocab_size: int, bos: bool | None = None
) -> Tokenizer | None:
    """Returns the tokenizer for an export: the checkpoint's own, or the one that the user names."""
    if (tokenizer := trained_tokenizer(stored, named, bos)) is None:
        log.warning(f"{stored.location} holds no tokenizer, so the export has none. To add one: --tokenizer")
    elif named and (needed := tokenizer.needed_vocab_size) > vocab_size:
        raise InputError(f"{named} has {needed:,} tokens, but the model has only {vocab_size:,}.")
    elif bos is None and tokenizer.template_start is not None and not tokenizer.wants_bos:
        log.info("Training saw no BOS, so the export adds none. To add it: --bos")
    return tokenizer


def splits_like_qwen(tokenizer: Tokenizer | None) -> bool:
    """Whether transformers' Qwen2Tokenizer, which keeps only its vocabulary and merges, gives the same ids."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer is None
    layout = json.loads(tokenizer.backend.to_str())
    match (layout["pre_tokenizer"] or {}).get("pretokenizers"):
        case [
            {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ] if pattern == QWEN_PATTERN:
            model = layout["model"]
            options = ("byte_fallback", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
            return layout["normalizer"] == {"type": "NFC"} and "merges" in model and not any(map(model.get, options))
    return False


def tokenizer_files(tokenizer: Tokenizer, max_length: int, kept: Mapping[str, Any] = {}) -> dict[str, bytes]:
    """The files that transformers' AutoTokenizer loads. `kept` has further keys of tokenizer_config.json."""
    content = tokenizer.file_content or _bytes_tokenizer(tokenizer.vocab_size > 257 or tokenizer.bos_id == 257)
    special = {"eos_token": tokenizer.eos_id, "bos_token": tokenizer.bos_id}
    names = {role: None if token_id is None else tokenizer.token(token_id) for role, token_id in special.items()}
    settings = {
        # This class takes tokenizer.json as it is. A model's own class would rebuild parts of it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": max_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **dict.fromkeys(("pad_token", "unk_token")),  # Left out, a model's own class would add tokens for them.
        **names,
        **kept,
        **dict.fromkeys(("add_bos_token", ADD_BOS_KEY), tokenizer.wants_bos),
    }
    start = [(names["bos_token"], tokenizer.bos_id)] * tokenizer.wants_bos
    return {TOKENIZER_FILE: _starting_with(start, content), SETTINGS_FILE: json.dumps(settings, indent=2).encode()}


def _starting_with(start: list[tuple[str | None, int | None]], content: bytes) -> bytes:
    """Edits a tokenizer.json, if needed, to add only the token in `start`, with no truncation, padding or dropout."""
    tokenizers = import_extra("tokenizers", "hf")
    backend = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
    before = backend.to_str()
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    encoded = templated(backend)
    if encoded.ids[:-1] != [token_id for _, token_id in start] or encoded.special_tokens_mask[-1]:
        bos = ["BOS"] * len(start)
        tokens = [{"id": "BOS", "ids": [token_id], "tokens": [token]} for token, token_id in start]
        backend.post_processor = tokenizers.processors.TemplateProcessing([*bos, "$A"], [*bos, "$A", "$B:1"], tokens)
    return content if backend.to_str() == before else str(backend.to_str()).encode()


def _bytes_tokenizer(has_bos: bool) -> bytes:
    """Byte-level BPE with no merges."""
    tokenizers, vocabulary = import_extra("tokenizers", "hf"), list(bytes_vocabulary(has_bos).items())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(vocabulary[:256]), []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([token for token, _ in vocabulary[256:]])
    return str(backend.to_str()).encode()
