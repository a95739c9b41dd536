"""Carries a chat template from a tokenizer to a corpus, a checkpoint and an export. Nothing here runs the template."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longstride.data.base.errors import InputError
from longstride.data.corpus.special_tokens import named_token

TEMPLATE_FILE = "chat_template.jinja"
MAX_TEMPLATE_BYTES = 2**20
TOKEN_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")


@dataclass(frozen=True)
class Chat:
    template: str
    tokens: dict[str, str]
    """The values of template variables such as `eos_token`."""
    end_of_turn: int | None = None
    """The special token that follows a reply. It is known once the template has been run."""


def chat_in(settings: Mapping[str, Any]) -> Chat | None:
    """Reads the template from a tokenizer_config.json. Of several named templates, it takes the default."""
    template = settings.get("chat_template")
    if isinstance(template, list):
        named = (each for each in template if isinstance(each, dict) and each.get("name") == "default")
        template = next(named, {}).get("template")
    tokens = {role: token for role in TOKEN_ROLES if (token := named_token(settings, role)) is not None}
    return Chat(template, tokens) if isinstance(template, str) and template else None


def read_template(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            template = file.read(MAX_TEMPLATE_BYTES + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"The chat template {path} cannot be read: {error}") from error
    if len(template) > MAX_TEMPLATE_BYTES:
        raise InputError(f"{path} is too large for a chat template: the limit is {MAX_TEMPLATE_BYTES >> 20} MiB.")
    return template
