"""What a model's files say of its special tokens, from its import to the export of any run that began from it."""

from collections.abc import Mapping
from typing import Any

from longstride.data.corpus.special_tokens import listed_ids, named_token
from longstride.data.corpus.tokenizer import HuggingFaceTokenizer, Tokenizer
from longstride.tools.hf.source import ModelFiles
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.evaluation.stored_tokenizer import inherited_tokens, other_stops

GENERATION_FILE = "generation_config.json"
Ids = dict[str, Any]


def stated_tokens(
    files: ModelFiles, config: Mapping[str, Any], tokenizer: HuggingFaceTokenizer | None
) -> dict[str, Any]:
    """For an import's `origin`. The files may disagree, so what each of them says is kept."""
    return {
        "tokens_of": tokenizer and tokenizer.identity,
        "token_ids": _ids(config),
        "generation_ids": _ids(files.read_json(GENERATION_FILE) or {}),
        "token_roles": _roles(tokenizer.settings, tokenizer) if tokenizer else {},
    }


def exported_tokens(stored: StoredStep, tokenizer: Tokenizer | None) -> tuple[Ids, Ids, dict[str, str]]:
    """The ids for config.json and for generation_config.json, and the tokens for tokenizer_config.json."""
    # Left out, the ids would default to those of Llama's own tokenizer.
    own: Ids = {"bos_token_id": tokenizer and tokenizer.bos_id, "eos_token_id": tokenizer and tokenizer.eos_id}
    known = inherited_tokens(stored)
    config, generation = (_ids(known.get(key, {})) for key in ("token_ids", "generation_ids"))
    roles = _roles(known.get("token_roles", {}), tokenizer)
    if "recipe" not in stored.item_hashes:
        return own | config, own | config | generation, roles
    if tokenizer is None or known.get("tokens_of") != tokenizer.identity:
        return own, own, {}
    roles.pop("eos_token", None)  # Training has settled that.
    stops = listed_ids(list(dict.fromkeys([tokenizer.eos_id, *other_stops(stored, tokenizer)])))
    listed = {"eos_token_id": stops} if len(stops) > 1 else {}
    return config | own | listed, config | generation | own | listed, roles


def _ids(values: Mapping[str, Any]) -> Ids:
    """Nothing but ids is passed on, since other keys could make transformers load or run something."""
    found = {key: values[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in values}
    return {key: ids for key, ids in found.items() if ids is None or listed_ids(ids) in (ids, [ids])}


def _roles(settings: Mapping[str, Any], tokenizer: Tokenizer | None) -> dict[str, str]:
    """Only added tokens: transformers would add any other, or cut it out of texts."""
    added = tokenizer.added_tokens.values() if isinstance(tokenizer, HuggingFaceTokenizer) else ()
    named = {role: named_token(settings, role) for role in ("eos_token", "pad_token", "unk_token")}
    return {role: token for role, token in named.items() if token is not None and token in added}
