"""Carries a model's special token ids from its import to the export of any run that began from it.

When an import is exported unchanged, each file has the ids that it had. The export of a run has the BOS and EOS that
training used, and keeps the imported model's PAD and other EOS ids.
"""

from collections.abc import Mapping
from typing import Any

from longstride.data.corpus.special_tokens import listed_ids
from longstride.data.corpus.tokenizer import HuggingFaceTokenizer, Tokenizer
from longstride.tools.hf.chat_settings import generation_settings, kept_settings, templates_in, token_roles
from longstride.tools.hf.source import ModelFiles
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.evaluation.stored_tokenizer import inherited_tokens, is_tokenizer_of, other_stops, trained_chat

GENERATION_FILE = "generation_config.json"
Ids = dict[str, Any]


def stated_tokens(
    files: ModelFiles, config: Mapping[str, Any], tokenizer: HuggingFaceTokenizer | None
) -> dict[str, Any]:
    """Returns fields for an import's `origin` item. The model's files may disagree, so each file's ids are kept."""
    generation = files.read_json(GENERATION_FILE) or {}
    return {
        "tokens_of": tokenizer and tokenizer.identity,
        "token_count": tokenizer and tokenizer.vocab_size,
        "token_ids": _ids(config),
        "generation_ids": _ids(generation),
        "generation": generation_settings(generation),
        "token_roles": token_roles(tokenizer.settings, tokenizer) if tokenizer else {},
        "chat_template": templates_in(tokenizer.settings) if tokenizer else None,
    }


def exported_tokens(stored: StoredStep, tokenizer: Tokenizer | None) -> tuple[Ids, Ids, dict[str, Any]]:
    """Returns the ids for config.json, the content of generation_config.json, and keys for tokenizer_config.json."""
    # Left out, the ids would default to those of Llama's own tokenizer.
    own: Ids = {"bos_token_id": tokenizer and tokenizer.bos_id, "eos_token_id": tokenizer and tokenizer.eos_id}
    known, has_trained = inherited_tokens(stored), "recipe" in stored.item_hashes
    known = known if not has_trained or (tokenizer and is_tokenizer_of(known, tokenizer)) else {}
    config, generation = (_ids(known.get(key, {})) for key in ("token_ids", "generation_ids"))
    generation |= generation_settings(known.get("generation", {}))
    kept = kept_settings(known, tokenizer, keeps_eos=not has_trained, trained=trained_chat(stored)) if tokenizer else {}
    if not has_trained or tokenizer is None:
        return own | config, own | config | generation, kept
    stops = listed_ids(list(dict.fromkeys([tokenizer.eos_id, *other_stops(stored, tokenizer)])))
    listed = {"eos_token_id": stops} if len(stops) > 1 else {}
    return config | own | listed, config | generation | own | listed, kept


def _ids(values: Mapping[str, Any]) -> Ids:
    """Nothing but ids is passed on, since other keys could make transformers load or run something."""
    found = {key: values[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in values}
    return {key: ids for key, ids in found.items() if ids is None or listed_ids(ids) in (ids, [ids])}
