"""Decides which token separates a model's documents, from all of the files that name one."""

from collections.abc import Mapping, Sequence
from typing import Any

USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>")
USUAL_BOS = ("<|begin_of_text|>", "<s>", "<bos>", "[BOS]", "<|bos|>")
_OTHER_ROLES = ("bos_token", "unk_token", "pad_token")


def named_token(settings: Mapping[str, Any], role: str) -> str | None:
    """A tokenizer_config.json gives a token as its text, or as a group of keys that holds the text."""
    token = stated.get("content") if isinstance(stated := settings.get(role), dict) else stated
    return token if isinstance(token, str) else None


def listed_ids(value: Any) -> list[int]:
    """A config.json gives an id, a list of them, or null."""
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is int and each >= 0]


def choose_eos(
    own: int | None, settings: Mapping[str, Any], configs: Sequence[Mapping[str, Any]], special: Mapping[int, str]
) -> int | None:
    """Chooses the EOS from `own`, which is the tokenizer's, and the model's config.json and generation_config.json.

    Either side can be wrong. Base models ship with a chat's end of turn as the tokenizer's EOS, and a config.json may
    keep its class's default id, which in another vocabulary is an ordinary token or has another role.
    """
    by_file = [ids for config in configs if (ids := listed_ids(config.get("eos_token_id")))]
    if not by_file or own in by_file[0]:
        return own
    listed, taken = [each for ids in by_file for each in ids], {named_token(settings, role) for role in _OTHER_ROLES}
    own_is_likely = own in listed or (named_token(settings, "eos_token") in USUAL_EOS)
    ranked = [
        *(each for each in listed if special.get(each) in USUAL_EOS),
        *[own] * own_is_likely,
        *(each for each in listed if each in special and special[each] not in {*taken, *USUAL_BOS, "<unk>", "<pad>"}),
        own,
    ]
    return next((each for each in ranked if each is not None), None)
