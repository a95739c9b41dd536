"""The tokenizer that a checkpoint carries, so that it can be evaluated and exported with the corpus gone. No JAX."""

from dataclasses import asdict
from typing import Any

from longstride.data.base.errors import InputError
from longstride.data.corpus.tokenizer import BYTES, HuggingFaceTokenizer, Tokenizer, TokenizerRecord
from longstride.trainer.checkpoint.context import CONTEXT_ITEM
from longstride.trainer.checkpoint.stored import StoredStep


def tokenizer_item(tokenizer: Tokenizer) -> dict[str, Any]:
    return asdict(tokenizer.record) | {"file": tokenizer.file_content and tokenizer.file_content.decode("utf-8-sig")}


def stored_record(stored: StoredStep) -> TokenizerRecord | None:
    item = stored.item("tokenizer")
    return None if item is None else TokenizerRecord(**{key: value for key, value in item.items() if key != "file"})


def stored_tokenizer(stored: StoredStep) -> Tokenizer | None:
    """None if the corpus did not hold its tokenizer."""
    if (record := stored_record(stored)) is None:
        return None
    if (text := stored.item("tokenizer")["file"]) is None:
        return record.load() if record.location == BYTES else None
    tokenizer = HuggingFaceTokenizer(record.name, stored.location, text.encode(), {})
    tokenizer.eos_id, tokenizer.bos_id = record.eos_id, record.bos_id
    return tokenizer


def prompting_tokenizer(stored: StoredStep) -> Tokenizer | None:
    """Like a corpus's, it has a `bos_id` only if the model's documents start with that."""
    tokenizer = stored_tokenizer(stored)
    if tokenizer and stored.optional_item("origin").get("adds_bos") is False:
        tokenizer.bos_id = None
    return tokenizer


def prompt_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """A text as the start of a document. With no BOS, an empty one is the end of the document before."""
    ids = [tokenizer.bos_id] * (tokenizer.bos_id is not None) + tokenizer.encode(text).tolist()
    if not ids and tokenizer.eos_id is None:
        raise InputError(f"A prompt or context is empty, and {tokenizer.name} has no BOS or EOS to start from.")
    return ids or [tokenizer.eos_id]


def inherited_tokens(stored: StoredStep) -> dict[str, Any]:
    """What the files of the imported model that these weights go back to said of its special tokens."""
    known = stored.optional_item("origin") or stored.optional_item(CONTEXT_ITEM)
    return {key: known[key] for key in ("token_ids", "generation_ids", "token_roles") if key in known}
