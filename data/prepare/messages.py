"""Reads a record's conversation, in the form of OpenAI's `messages` or ShareGPT's `conversations`."""

from typing import Any, NamedTuple

import orjson

from longstride.data.prepare.records import Bad, Record

MAX_MESSAGES = 1000
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    "human": "user",
    "observation": "tool",
}


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    tools: Any
    replies: list[int]
    """The indexes of the messages that count in the loss."""


def read_conversation(turns: list[Any], record: Record) -> Conversation | Bad:
    try:
        if len(turns) > MAX_MESSAGES:
            raise ValueError(f"a conversation has at most {MAX_MESSAGES:,} messages")
        messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
        tools = orjson.loads(tools) if isinstance(tools := record.get("tools") or None, str) else tools
    except orjson.JSONDecodeError:
        return Bad("bad_conversation", "its tools are text, and not JSON")
    except ValueError as error:
        return Bad("bad_conversation", str(error))
    if isinstance(system := record.get("system"), str) and system and all(m["role"] != "system" for m in messages):
        messages.insert(0, {"role": "system", "content": system})
    replies = [n for n, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight") != 0]
    if not replies:
        return Bad("bad_conversation", "it has no turn of the assistant to train on")
    return Conversation(messages, tools, replies)


def _message(turn: Any, number: int) -> dict[str, Any]:
    """Normalizes one message. Nulls are removed: Parquet adds them, and templates test whether a key is present."""
    message = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    role, content = message.pop("from", message.get("role")), message.pop("value", message.get("content"))
    if str(role).lower() not in _ROLES:
        raise ValueError(f"message {number} has the role {str(role)[:50]!r}, and not system, user, assistant or tool")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise ValueError(f"the content of message {number} is missing, or is not text")
    return message | {"role": _ROLES[str(role).lower()], "content": content or ""}
