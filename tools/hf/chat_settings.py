"""Carries a model's chat template, generation settings and special tokens' roles from import to export."""

import re
from collections.abc import Mapping
from typing import Any

from longstride.data.corpus.chat import TOKEN_ROLES, Chat, chat_in
from longstride.data.corpus.special_tokens import listed_ids, named_token
from longstride.data.corpus.tokenizer import HuggingFaceTokenizer, Tokenizer

_GENERATION_KEYS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "suppress_tokens", "begin_suppress_tokens"),
    *("num_beams", "length_penalty", "early_stopping"),
)
_LISTED, _NAMED = "additional_special_tokens", "extra_special_tokens"


def generation_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps only known numbers and flags, since other keys could make transformers load or run something."""
    known = {key: values[key] for key in _GENERATION_KEYS if key in values}
    return {key: value for key, value in known.items() if isinstance(value, int | float) or listed_ids(value) == value}


def token_roles(settings: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """Keeps only roles of added tokens. transformers would add any other token, and so tokenize differently."""
    added = set(tokenizer.added_tokens.values() if isinstance(tokenizer, HuggingFaceTokenizer) else ())

    def among(tokens: Mapping[Any, Any]) -> dict[Any, Any]:
        return {role: token for role in tokens if (token := named_token(tokens, role)) in added}

    # transformers 5 also saves a list under the key that is a mapping for transformers 4.
    listed = [each for key in (_LISTED, _NAMED) if isinstance(settings.get(key), list) for each in settings[key]]
    named = settings[_NAMED] if isinstance(settings.get(_NAMED), dict) else {}
    others = {
        _LISTED: list(among(dict(enumerate(listed))).values()),
        _NAMED: among({role: token for role, token in named.items() if re.fullmatch(r"\w+_token", role)}),
    }
    return among({role: settings.get(role) for role in TOKEN_ROLES}) | {k: v for k, v in others.items() if v}


def templates_in(settings: Mapping[str, Any]) -> str | list[dict[str, str]] | None:
    """Returns the chat template of a tokenizer_config.json, or the list of its named templates."""
    if isinstance(stated := settings.get("chat_template"), list):
        pairs = ((each.get("name"), each.get("template")) for each in stated if isinstance(each, dict))
        return [
            {"name": name, "template": text} for name, text in pairs if isinstance(name, str) and isinstance(text, str)
        ]
    return stated if isinstance(stated, str) else None


def kept_settings(
    known: Mapping[str, Any], tokenizer: Tokenizer, *, keeps_eos: bool = False, trained: Chat | None = None
) -> dict[str, Any]:
    """Returns the special tokens' roles and the chat template for tokenizer_config.json.

    They come from the imported model (`known`), but a template that the run was `trained` on wins. If training gave the
    role of BOS or EOS to another token, a line at the top of the template makes it still print the old one.
    """
    roles = token_roles(known.get("token_roles", {}), tokenizer)
    own = {"bos_token": tokenizer.bos_id, "eos_token": None if keeps_eos and "eos_token" in roles else tokenizer.eos_id}
    moved = {role: tokenizer.token(token_id) for role, token_id in own.items() if token_id is not None}
    templates, meant = templates_in(known), {role: roles[role] for role in TOKEN_ROLES if role in roles}
    if trained and trained.template != (chat_in(known) or Chat("", {})).template:
        templates, meant = trained.template, trained.tokens
    elif not templates and isinstance(tokenizer, HuggingFaceTokenizer) and (chat := chat_in(tokenizer.settings)):
        templates, meant = templates_in(tokenizer.settings), chat.tokens
    roles |= moved

    def pinned(text: str) -> str:
        changed = {role: token for role, token in meant.items() if roles.get(role) != token and role in text}
        return "".join(f"{{% set {role} = {token!r} %}}\n" for role, token in changed.items()) + text

    if isinstance(templates, list):
        return roles | {"chat_template": [each | {"template": pinned(each["template"])} for each in templates]}
    return roles | ({"chat_template": pinned(templates)} if templates else {})
