"""Renders a chat template in Jinja's sandbox, as transformers does. It runs as a process of its own, with limits on CPU
time and memory, since the sandbox stops neither a loop nor a string that doubles.

Its first line of input is the template with its variables. Each further line is a conversation, and gets one answer.
"""

import json
import re
import resource
import signal
import sys
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

SECONDS, MEMORY = 2, 2**30
"""CPU time for one rendering, and bytes for the process."""
_TODAY = datetime(2024, 7, 26)
"""For a template that prints the date, since the same input must give the same corpus."""
_MARK = "\ufdd4"
Messages = list[dict[str, Any]]


class _Sandbox(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        """Raises, where Jinja's default would silently print nothing."""
        raise SecurityError(f"it asks for the attribute {attribute!r}, which is outside the sandbox")

    def _load_template(self, *_: Any) -> NoReturn:
        raise SecurityError("it asks for another file")


def _fail(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compile(source: str, tokens: dict[str, str]) -> Any:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(tokens, raise_exception=_fail, strftime_now=_TODAY.strftime, documents=None)
    # transformers' own tag, which changes no text.
    source = re.sub(r"({%[-+]?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    return sandbox.from_string(source)


def _turn(
    render: Callable[[Messages, bool], str], messages: Messages, text: str, number: int
) -> tuple[int, int | None, int | None]:
    """Locates a reply in `text`. Returns its start; its end, if `text` begins with the rendering of the conversation up
    to the reply; and otherwise the end of its content, unless tool calls follow."""
    reply = messages[number]

    def place_of_mark(content: str) -> int | None:
        marked = [*messages[:number], reply | {"content": content}, *messages[number + 1 :]]
        before, mark, _ = render(marked, False).partition(_MARK)
        return len(before) if mark and text.startswith(before) else None

    prompt = render(messages[:number], True) if number else None
    # Some templates move the system prompt, or add to the last turn.
    start = len(prompt) if prompt is not None and text.startswith(prompt) else place_of_mark(_MARK + reply["content"])
    if start is None:
        raise ValueError(f"the template does not show where message {number + 1} starts")
    if text.startswith(through := text if number + 1 == len(messages) else render(messages[: number + 1], False)):
        return start, len(through), None
    return start, None, None if reply.get("tool_calls") else place_of_mark(reply["content"].rstrip() + _MARK)


def _answer(template: Any, messages: Messages, tools: Any, replies: list[int], longest: int) -> dict[str, Any]:
    def render(some: Messages, prompting: bool) -> str:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        return str(template.render(messages=some, tools=tools, add_generation_prompt=prompting))

    if len(text := render(messages, False)) > longest:
        raise ValueError(f"the template makes {len(text):,} characters of it, which is over input.max_document_size")
    return {"text": text, "turns": [_turn(render, messages, text, number) for number in replies]}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It ends the process, even within a long operation in C.
    setup, template = json.loads(sys.stdin.buffer.readline()), None
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            template = template or _compile(setup["source"], setup["tokens"])
            answer = _answer(template, longest=setup["longest"], **json.loads(line))
        except (SecurityError, MemoryError, RecursionError, OverflowError) as error:
            answer = {"refused": str(error)[:300] or f"it needs more than {MEMORY >> 30} GiB of memory"}
        except Exception as error:  # A template can cause any error.
            answer = {"problem": str(error)[:300].rstrip(".")}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
