"""Reads the tokenizer in a checkpoint, so that `eval`, `sample` and `export` need no corpus. Imports no JAX."""

from dataclasses import asdict
from typing import Any

from longstride.data.base.errors import InputError
from longstride.data.corpus.catalog import Catalog
from longstride.data.corpus.chat import Chat
from longstride.data.corpus.larger_tokenizer import extends
from longstride.data.corpus.special_tokens import USUAL_BOS, USUAL_EOS, listed_ids
from longstride.data.corpus.tokenizer import BYTES, HuggingFaceTokenizer, Tokenizer, TokenizerRecord, load_tokenizer
from longstride.data.sampling.recipe import Recipe
from longstride.trainer.checkpoint.format.context import CONTEXT_ITEM
from longstride.trainer.checkpoint.format.stored import StoredStep


def tokenizer_item(tokenizer: Tokenizer) -> dict[str, Any]:
    return asdict(tokenizer.record) | {"file": tokenizer.file_content and tokenizer.file_content.decode("utf-8-sig")}


def stored_record(stored: StoredStep) -> TokenizerRecord | None:
    item = stored.item("tokenizer")
    return (
        None
        if item is None
        else TokenizerRecord(**{key: value for key, value in item.items() if key not in ("file", "chat")})
    )


def stored_tokenizer(stored: StoredStep) -> Tokenizer | None:
    """Returns the checkpoint's tokenizer, or None if the training corpus did not hold one."""
    if (record := stored_record(stored)) is None:
        return None
    if (text := stored.item("tokenizer")["file"]) is None:
        return record.load() if record.location == BYTES else None
    tokenizer = HuggingFaceTokenizer(record.name, stored.location, text.encode(), {})
    tokenizer.eos_id, tokenizer.bos_id = record.eos_id, record.bos_id
    return tokenizer


def has_more_tokens(weights: StoredStep, catalog: Catalog) -> bool:
    """Whether the corpus's tokenizer keeps every id that the weights know, and adds to them."""
    known, used = stored_record(weights) if "tokenizer" in weights.item_hashes else None, catalog.tokenizer
    return bool(known and used and not known.matches(used) and extends(catalog.load_tokenizer(), known))


def prompting_tokenizer(stored: StoredStep) -> Tokenizer | None:
    """Returns the tokenizer for tasks. It has a `bos_id` only if the model's documents start with BOS."""
    tokenizer = stored_tokenizer(stored)
    if tokenizer and stored.optional_item("origin").get("adds_bos") is False:
        tokenizer.bos_id = None
    return tokenizer


def trained_tokenizer(stored: StoredStep, named: str | None = None, bos: bool | None = None) -> Tokenizer | None:
    """Returns the checkpoint's or the named tokenizer, with the BOS and EOS of training. `bos` overrides the BOS."""
    if (tokenizer := stored_tokenizer(stored) if named is None else load_tokenizer(named)) is None:
        return None
    record = stored_record(stored)
    if named and record and record.identity and not record.matches(tokenizer.record):
        raise InputError(f"{named} is not the tokenizer that this model was trained with, which is {record.name}.")
    if (start := tokenizer.template_start) is not None:
        tokenizer.bos_id, tokenizer.wants_bos = start, True
    usual = tokenizer.bos_id
    if "recipe" in stored.item_hashes:
        _follow_training(tokenizer, stored, record)
    if bos is not None:
        tokenizer.bos_id, tokenizer.wants_bos = tokenizer.bos_id if tokenizer.wants_bos else usual, bos
        if bos and tokenizer.bos_id is None:
            raise InputError(f"--bos: {tokenizer.name} has no BOS token.")
    return tokenizer


def _follow_training(tokenizer: Tokenizer, stored: StoredStep, record: TokenizerRecord | None) -> None:
    """Sets BOS and EOS to the document separators of the source that the model has read most, if they are known."""
    recipe = Recipe.from_json(stored.item("recipe"))
    drawn = recipe.drawn(stored.step)
    name = max(drawn, key=lambda name: drawn[name].tokens)
    stock, (kind, _, stated) = recipe.stocks[name], recipe.stocks[name].boundaries.partition(" ")
    if kind == "none" and not (record and record.identity):
        return  # Nothing is known of the source's separators.
    declared = stored.item("config")["data"]["sources"].get(name, {}).get("tokenizer")
    # A recipe that does not record its BOS has it in its boundaries, or in the manifest's record of the tokenizer.
    recorded = record.bos_id if record and not (declared and record.bos_id == record.eos_id) else None
    bos = stock.bos_id if stock.bos_id is not None else int(stated) if kind == "bos_id" else recorded
    in_text = stock.in_text or ()
    if not in_text and kind == "index" and stock.loss and stock.loss.masks and stock.loss.stop_id is not None:
        # Masked documents that do not end with EOS are chats, also in a recipe that does not record `in_text`.
        is_usual = tokenizer.token(stock.loss.stop_id) in USUAL_BOS + USUAL_EOS
        in_text = () if is_usual else tuple(listed_ids([stock.loss.stop_id, tokenizer.eos_id]))
    if bos in in_text and not tokenizer.wants_bos:
        bos = None  # This token starts every turn of a chat, so the prompt includes it.
    # A separator that starts each document also serves as EOS, unless the documents hold the tokenizer's own EOS.
    first = stock.loss.stop_id if stock.loss and tokenizer.eos_id not in in_text else None
    eos = int(stated) if kind == "eos_id" else first
    if isinstance(tokenizer, HuggingFaceTokenizer):
        special = {*tokenizer.added_tokens, tokenizer.eos_id, tokenizer.bos_id, recorded}
        tokenizer.eos_id = eos if eos is not None and eos in special else tokenizer.eos_id
        tokenizer.bos_id = bos if bos in special else None
    else:
        tokenizer.bos_id = bos if bos in (256, 257) else None
    tokenizer.wants_bos = tokenizer.bos_id is not None


def prompt_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return as_start(tokenizer, tokenizer.encode(text).tolist())


def as_start(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Prepends BOS if the model uses it. Without BOS, an empty text becomes EOS, the end of a previous document."""
    if tokenizer.bos_id is not None and ids[:1] != [tokenizer.bos_id]:
        ids = [tokenizer.bos_id, *ids]
    if ids:
        return ids
    if tokenizer.eos_id is None:
        raise InputError(f"A prompt or context is empty, and {tokenizer.name} has no BOS or EOS to start from.")
    return [tokenizer.eos_id]


def inherited_tokens(stored: StoredStep) -> dict[str, Any]:
    """Returns the special tokens and chat settings of the imported model that these weights descend from."""
    known = stored.optional_item("origin") or stored.optional_item(CONTEXT_ITEM)
    keys = ("tokens_of", "token_count", "token_ids", "generation_ids", "generation", "token_roles", "chat_template")
    return {key: known[key] for key in keys if key in known}


def is_tokenizer_of(known: dict[str, Any], tokenizer: Tokenizer) -> bool:
    """Whether this is the imported model's tokenizer, perhaps extended. `known` is from `inherited_tokens`."""
    record = TokenizerRecord("", known.get("tokens_of"), known.get("token_count"))
    return record.identity == tokenizer.identity or extends(tokenizer, record)


def trained_chat(stored: StoredStep) -> Chat | None:
    """Returns the chat template of the conversations that the checkpoint was trained on."""
    chat = (stored.optional_item("tokenizer") or {}).get("chat")
    return Chat(**chat) if chat else None


def other_stops(stored: StoredStep, tokenizer: Tokenizer) -> list[int]:
    """Returns further stop tokens: the imported model's EOS ids, and the end-of-turn token of the run's chats."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return []
    known, chat = inherited_tokens(stored), trained_chat(stored)
    ids = listed_ids(chat and chat.end_of_turn)
    if is_tokenizer_of(known, tokenizer):
        ids = listed_ids(known["generation_ids"].get("eos_token_id") or known["token_ids"].get("eos_token_id")) + ids
    return [each for each in ids if each in tokenizer.added_tokens]
