"""Hides secrets in text as it leaves the process. Imports only the standard library.

A secret is recognized by its value, if the environment, a flag or the config gave it under a name like `API_KEY`, or by
its position in a URL, a header or a connection string. Users' data is searched only for known values.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r".*(secret|passw|passphrase|webhook|credential|connection_string|access_key)"
    r"|.*(token|authorization|signature)$|(.*_)?((api)?key|auth|pass|sig|pat|sas|dsn|jwt|cookie|headers)$|.+_pwd$"
)
_NOT_SECRET_NAME = re.compile(r"_(file|path|dir)$|(^|_)(eos|bos|pad|unk|sep|mask)_token$")
# Hiding these everywhere would garble ordinary text: a short word or number, a snake_case name, a special token.
_ORDINARY = re.compile(r".{0,7}|[a-z]{,15}|[\d.]{,15}|[a-z]+(_[a-z]+)+|<.*>", re.DOTALL)
_VALUE = r"(?P<secret>[^\s&;'\"]+)"
_IN_URLS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # Digits before a slash are a port, as in http://host:9000/run@100.
        r"://(?P<secret>[^\s/@:\[]{0,512}:(?!\d+[/,?#'\")])[^\s@]{0,4096}(@[^\s/@]{0,512})*)@",
        # Elsewhere a lone name is no secret: ssh://user@host, abfs://container@account.
        r"https?://(?P<secret>[^\s/?#'\",]{1,4096})@",
        r"[?&](?:[\w.-]{0,64}(?:token|key|secret|pass|password|passwd|pwd|credentials?|auth|authorization|sig|signature"
        rf"|jwt)(?:[_-]?id)?|code|odbc_connect)={_VALUE}",
    )
]
_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?:authorization|x-[\w-]{0,32}(?:key|token))['\"]?: *b?['\"]?(?:bearer |basic )?(?P<secret>[^\n'\"]+)",
        r"\bbearer (?P<secret>[\w.~+/=-]{16,})",
        r"(?:passw(?:or)?d|;pwd|secret|(?:api|access|account|secret)[_-]?key|(?:access|auth|session|sas)[_-]?token"
        rf"|credential|signature)(?:=|['\"]: *(?=['\"]))['\"]?{_VALUE}",
    )
]
_remembered: set[tuple[str, str]] = set()


def redact(text: str) -> str:
    """Hides secrets in a message or a library's error. Call it before truncating, which could cut a secret in two."""
    return str(redact_values(text))


def redact_values(value: Any) -> Any:
    """`redact` for each text in a JSON value. Keys and numbers stay as they are."""
    known = _known()
    return map_texts(value, lambda text: _hide_places(_hide_values(text, known), _IN_URLS + _IN_TEXT))


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def hide_known(text: str, others: Iterable[str] = ()) -> str:
    """Hides only the known values of secrets, so it is safe for output that holds users' data."""
    return _hide_values(text, {*_known(), *others})


def without_credentials(url: str) -> str:
    return _hide_places(url, _IN_URLS)


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, a flag or an option may hold a secret, by its name or by what is in its value."""
    return _is_secret_name(name) or _hide_places(value, _IN_URLS + _IN_TEXT) != value


def remember(name: str, value: str) -> None:
    """Records a flag or an option, so that any secret in it is hidden from now on, like one in the environment."""
    if is_secret(name, value):
        _remembered.add((name, value))


def _is_secret_name(name: str) -> bool:
    words = re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2][-100:]).lower()
    return bool(_SECRET_NAME.match(words)) and not _NOT_SECRET_NAME.search(words)


def _known() -> set[str]:
    return _spellings(frozenset((name, os.environ.get(name, "")) for name in os.environ) | _remembered)


@functools.lru_cache(maxsize=1)
def _spellings(named: frozenset[tuple[str, str]]) -> set[str]:
    """Returns each secret as it was given, and as it would be escaped in a URL, JSON or `repr`."""
    found = {value.strip() for name, value in named if _is_secret_name(name) and not os.path.exists(value)}
    for _, value in named:
        for place in (match["secret"] for pattern in _IN_URLS + _IN_TEXT for match in pattern.finditer(value)):
            found |= {place, unquote(place.partition(":")[2] or place)}
    secrets = [secret for secret in found if not _ORDINARY.fullmatch(secret)]
    encoded = [spell(os.fsencode(s), safe) for s in secrets for spell in (quote, quote_plus) for safe in ("", "/")]
    quoted = [spell(secret)[1:-1] for secret in secrets for spell in (json.dumps, repr)]
    return {*secrets, *quoted, *encoded}


def _hide_values(text: str, secrets: set[str]) -> str:
    for secret in sorted(filter(text.__contains__, secrets), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def _hide_places(text: str, patterns: list[re.Pattern[str]]) -> str:
    for pattern in patterns:
        text = pattern.sub(_hide_match, text)
    return text


def _hide_match(match: re.Match[str]) -> str:
    start, end = match.span("secret")
    return match.string[match.start() : start] + HIDDEN + match.string[end : match.end()]
