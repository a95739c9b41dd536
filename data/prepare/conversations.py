"""Encodes conversations for SFT through the tokenizer's chat template, with a loss mask on the assistant's turns.

The tokenizer.json is used as it is. transformers 5 rebuilds some, and splits spaces before digits otherwise in SmolLM2.
"""

import json
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from longstride.data.base.errors import FaultError, InputError, import_extra
from longstride.data.corpus.chat import Chat, chat_in, read_template
from longstride.data.corpus.tokenizer import HuggingFaceTokenizer, Tokenizer
from longstride.data.prepare.config import PrepareConfig
from longstride.data.prepare.encoding import PlainText
from longstride.data.prepare.messages import Conversation
from longstride.data.prepare.records import Bad, too_large
from longstride.data.prepare.streams import find_undecodable
from longstride.data.prepare.tables import Row
from longstride.data.prepare.token_rows import document_row

# Unicode keeps these for a program's own use. In a conversation, text that spells a special token stands between the
# first two while the template runs. The template's own special tokens stand between the next two while it is encoded.
_RESERVED = re.compile("[\ufdd0-\ufdd4]")
_SPELT, _MEANT = "\ufdd0{}\ufdd1", "\ufdd2{}\ufdd3"
_PROBE = Conversation([{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Goodbye."}], None, [1])


def choose_chat(config: PrepareConfig, tokenizer: Tokenizer) -> Chat:
    """Tries the template, and finds the token with which it ends a reply."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise InputError(
            "`bytes` cannot encode conversations. For a model that was trained on it, give --tokenizer the folder of "
            "that model's export, and name a template with tokenizer.chat_template=FILE."
        )
    own = {"eos_token": tokenizer.eos_id, "bos_token": tokenizer.bos_id}
    settings = {role: tokenizer.token(each) for role, each in own.items() if each is not None} | dict(
        tokenizer.settings
    )
    if named := config.tokenizer.chat_template:
        settings["chat_template"] = read_template(Path(named))
    if (chat := chat_in(settings)) is None:
        raise InputError(
            f"The input holds conversations, and {tokenizer.name} has no chat template. Give --tokenizer the folder of "
            "a chat model, or name a template with tokenizer.chat_template=FILE."
        )
    template = _Template(chat, config.input.max_document_size)
    try:
        rendered = template.render(_as_line(_PROBE))
    finally:
        template.close()
    if isinstance(rendered, Bad) or "Goodbye." not in rendered["text"]:
        problem = rendered.detail if isinstance(rendered, Bad) else "it leaves the reply out"
        raise InputError(f"The chat template cannot be used, even on a question and its answer: {problem}.")
    special, after = _special_tokens(tokenizer), rendered["text"].rpartition("Goodbye.")[2]
    end = _any_of(special).search(after)
    return Chat(chat.template, chat.tokens, special[end[0]] if end else None)


class ConversationEncoder:
    def __init__(self, chat: Chat, tokenizer: Tokenizer, config: PrepareConfig) -> None:
        """This adds tokens to `tokenizer`, so the caller must not share it."""
        assert isinstance(tokenizer, HuggingFaceTokenizer)
        self._tokenizer, self._config, self._plain = tokenizer, config, PlainText(tokenizer)
        special, backend = _special_tokens(tokenizer), tokenizer.backend
        self._end = next((token for token, each in special.items() if each == chat.end_of_turn), None)
        self._hide = {json.dumps(token, ensure_ascii=False)[1:-1]: _SPELT.format(i) for token, i in special.items()}
        self._show = {_SPELT.format(i): token for token, i in special.items()}
        self._show |= {token: _MEANT.format(i) for token, i in special.items()}
        self._hidden, self._shown, self._special = _any_of(self._hide), _any_of(self._show), _any_of(special)
        added, alias = backend.get_added_tokens_decoder(), import_extra("tokenizers", "hf").AddedToken
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [
                alias(_MEANT.format(i), **{flag: i in added and getattr(added[i], flag) for flag in flags})
                for i in special.values()
            ]
        )
        self._meant = {backend.token_to_id(_MEANT.format(i)): [i] for i in special.values()}
        if min(self._meant) < tokenizer.vocab_size:
            raise InputError(f"{tokenizer.name} has gaps among its ids, so conversations cannot be encoded with it.")
        backend.post_processor = None  # It may trim the tokens' offsets.
        self._template = _Template(chat, config.input.max_document_size)

    def row(self, conversation: Conversation) -> Row | Bad:
        try:
            line = _as_line(conversation)
        except RecursionError:
            return Bad("bad_conversation", "it is nested too deeply")
        if len(line) > self._config.input.max_document_size:
            return too_large(self._config.input)
        if find_undecodable(line) is not None or _RESERVED.search(line):
            return Bad(
                "undecodable", "it holds half of a surrogate pair, or one of U+FDD0 to U+FDD4, which are no text"
            )
        if isinstance(rendered := self._template.render(self._hidden.sub(lambda m: self._hide[m[0]], line)), Bad):
            return rendered
        text, edges = rendered["text"], [0]
        for start, stop, said in rendered["turns"]:
            if self._end and said is not None and (closing := self._special.search(text, said)):
                stop = closing.end()  # The last reply may end with another token than the earlier ones.
            end = text.find(self._end, start, stop) if self._end else -1
            if start < edges[-1] or (stop := end + len(self._end or "") if end >= 0 else stop) is None or stop < start:
                return Bad("bad_conversation", "the template does not show where each of its replies ends")
            edges += [start, stop]
        parts = [
            self._shown.sub(lambda m: self._show[m[0]], text[first:stop])
            for first, stop in zip(edges, [*edges[1:], None], strict=True)
        ]
        encoding = self._tokenizer.backend.encode("".join(parts), add_special_tokens=False)
        groups = [self._meant.get(each) or self._plain.as_text(each) for each in encoding.ids]
        # A token is scored if any of its characters is. Every second part is a reply.
        replied = np.cumsum(np.r_[0, np.repeat(np.arange(len(parts)) % 2, list(map(len, parts)))])
        scored = np.repeat(np.diff(replied[np.array(encoding.offsets)])[:, 0] > 0, list(map(len, groups)))
        row = document_row(np.array([i for group in groups for i in group]), scored, self._tokenizer, self._config)
        return row | {"text": "\n\n".join(message["content"] for message in conversation.messages)}

    def close(self) -> None:
        self._template.close()


class _Template:
    """Talks to `template_process`."""

    def __init__(self, chat: Chat, longest: int) -> None:
        import_extra("jinja2", "prepare")
        command = [sys.executable, "-P", str(Path(__file__).with_name("template_process.py"))]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._setup = json.dumps({"source": chat.template, "tokens": chat.tokens, "longest": longest}) + "\n"

    def render(self, line: str) -> dict[str, Any] | Bad:
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{self._setup}{line}\n".encode())
            self._process.stdin.flush()
        self._setup, answer = "", self._process.stdout.readline()
        if not answer.endswith(b"\n") and (code := self._process.wait()) != -signal.SIGPROF:
            raise FaultError(f"The process that renders the chat template ended with code {code}.")
        found: dict[str, Any] = json.loads(answer) if answer.endswith(b"\n") else {"refused": "it does not finish"}
        if "refused" in found:
            raise InputError(f"The chat template is refused: {found['refused']}.")
        return Bad("bad_conversation", found["problem"]) if "problem" in found else found

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


def _as_line(conversation: Conversation) -> str:
    return json.dumps(conversation._asdict(), ensure_ascii=False, default=str)


def _special_tokens(tokenizer: HuggingFaceTokenizer) -> dict[str, int]:
    added = tokenizer.backend.get_added_tokens_decoder().items()
    own = {tokenizer.token(each): each for each in (tokenizer.eos_id, tokenizer.bos_id) if each is not None}
    return {token.content: each for each, token in added if token.special} | own


def _any_of(texts: dict[str, Any]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))
