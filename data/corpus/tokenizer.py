"""Tokenizers: the built-in `bytes`, and any tokenizer.json, vocab.json, SentencePiece model or tiktoken file."""

import contextlib
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstride.data.base.errors import InputError, import_extra
from longstride.data.base.files import Files
from longstride.data.base.paths import split_location
from longstride.data.corpus.chat import TEMPLATE_FILE, read_template
from longstride.data.corpus.conversion import (
    SPACE_MARK,
    TIKTOKEN_NAMES,
    as_tokenizer_json,
    byte_spellings,
    from_merges,
    from_ranks,
    with_added_tokens,
)
from longstride.data.corpus.special_tokens import USUAL_BOS, USUAL_EOS, choose_eos, named_token

BYTES = "bytes"
TOKENIZER_FILE = "tokenizer.json"
_VOCAB_FILE, _MERGES_FILE, _ADDED_FILE = "vocab.json", "merges.txt", "added_tokens.json"
TOKENIZER_FILES = (TOKENIZER_FILE, "tokenizer.model", "spiece.model", _VOCAB_FILE)
SETTINGS_FILE, _ROLES_FILE = "tokenizer_config.json", "special_tokens_map.json"
MODEL_FILES = ("config.json", "generation_config.json")
MAX_FILE_BYTES = 256 << 20
ADD_BOS_KEY = "longstride_add_bos"
"""In the settings that `import` and `export` write: whether the model's documents start with BOS."""
_FILE_SUFFIXES = (".json", ".model", ".tiktoken")


@dataclass(frozen=True)
class TokenizerRecord:
    """What a corpus records about its tokenizer. Some formats record only a name."""

    name: str
    identity: str | None = None
    vocab_size: int | None = None
    eos_id: int | None = None
    bos_id: int | None = None
    location: str | None = None
    """The path or URL of its tokenizer.json, or `bytes`."""

    def matches(self, other: "TokenizerRecord") -> bool:
        if self.identity and other.identity:
            return canonical_identity(self.identity) == canonical_identity(other.identity)
        return _short_name(self.name) == _short_name(other.name)

    def load(self, storage_options: Mapping[str, str | bool] | None = None) -> "Tokenizer":
        if self.location is None:
            raise InputError(f"The corpus names its tokenizer, {self.name}, but does not hold it.")
        folder, name = split_location(self.location)
        if not name.endswith(".json"):  # Only a tokenizer.json is ever kept in a corpus, and so perhaps behind a URL.
            tokenizer = load_tokenizer(self.location)
            tokenizer.vocab_size = self.vocab_size or tokenizer.vocab_size
        elif (content := Files().store(folder, storage_options or {}).read_all(name)) is None:
            raise InputError(f"{self.location}, the tokenizer that the corpus was written with, is missing.")
        else:
            tokenizer = HuggingFaceTokenizer(self.name, self.location, content, {})
        if self.identity not in (None, tokenizer.identity):
            raise InputError(f"{self.location} is not the tokenizer that the corpus was written with.")
        tokenizer.eos_id, tokenizer.bos_id = self.eos_id, self.bos_id
        return tokenizer


class Tokenizer(ABC):
    name: str
    location: str
    identity: str
    """Equal for two tokenizers if every id means the same token in both."""
    vocab_size: int
    """The largest id plus one, added tokens included."""
    eos_id: int | None
    bos_id: int | None
    file_content: bytes | None = None
    """The content of its tokenizer.json."""
    wants_bos = False
    """Whether the tokenizer comes from a model whose documents start with BOS."""

    @abstractmethod
    def encode(self, text: str) -> NDArray[Any]:
        """The ids of a text, with no separator added."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of the ids, including special tokens."""

    @abstractmethod
    def byte_lengths(self) -> NDArray[np.int32]:
        """How many bytes of text each id stands for; 0 for a special token."""

    def token(self, token_id: int) -> str:
        return self.decode([token_id])

    @property
    def needed_vocab_size(self) -> int:
        """The vocabulary size without trailing special tokens that no document holds. Gemma 3's embedding lacks one."""
        return self.vocab_size

    @property
    def template_start(self) -> int | None:
        """The id that its tokenizer.json puts before every text."""
        return None

    @property
    def record(self) -> TokenizerRecord:
        return TokenizerRecord(self.name, self.identity, self.vocab_size, self.eos_id, self.bos_id, self.location)


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    name = location = identity = BYTES
    vocab_size, eos_id, bos_id = 257, 256, None

    def encode(self, text: str) -> NDArray[Any]:
        return np.frombuffer(text.encode(errors="replace"), np.uint8).astype(np.uint16)

    def decode(self, ids: Iterable[int]) -> str:
        special = {256: b"<eos>", self.bos_id: b"<bos>"}
        spelt = (bytes([i]) if 0 <= i < 256 else special.get(i, b"<%d>" % i) for i in map(int, ids))
        return b"".join(spelt).decode(errors="replace")

    def byte_lengths(self) -> NDArray[np.int32]:
        return (np.arange(self.vocab_size) < 256).astype(np.int32)


class HuggingFaceTokenizer(Tokenizer):
    def __init__(
        self,
        name: str,
        location: str,
        content: bytes,
        settings: Mapping[str, Any],
        configs: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """`settings` is its tokenizer_config.json, and `configs` are its model's `MODEL_FILES`."""
        tokenizers = import_extra("tokenizers", "hf")
        content = as_tokenizer_json(content, location, settings)
        try:
            self.backend = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        except Exception as error:  # The library raises a bare Exception.
            kinds = "a Hugging Face tokenizer.json, a SentencePiece model or a tiktoken file"
            raise InputError(f"{location} is not {kinds}: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.vocabulary: dict[str, int] = self.backend.get_vocab(with_added_tokens=True)
        if not self.vocabulary:
            raise InputError(f"{location}: this tokenizer has an empty vocabulary.")
        self.name, self.location, self.file_content = name, location, content
        self.identity = identity_of(self.vocabulary)
        self.vocab_size = max(self.vocabulary.values()) + 1
        self.settings = settings
        self.added_tokens = {i: added.content for i, added in self.backend.get_added_tokens_decoder().items()}
        self.eos_id = choose_eos(self._special_id("eos_token", USUAL_EOS), settings, configs, self.added_tokens)
        has_none = settings.get("bos_token", "") is None  # Qwen's has none, and an ordinary token spelt <s>.
        self.bos_id = None if has_none else self._special_id("bos_token", USUAL_BOS)
        self.wants_bos = settings.get(ADD_BOS_KEY) is True

    def encode(self, text: str) -> NDArray[Any]:
        return np.array(self.backend.encode(text, add_special_tokens=False).ids, np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        known = [i for i in map(int, ids) if 0 <= i < self.vocab_size]
        return str(self.backend.decode(known, skip_special_tokens=False))

    def token(self, token_id: int) -> str:
        """Returns the token as the vocabulary spells it. The library's `id_to_token` normalizes special tokens."""
        return next((token for token, found in self.vocabulary.items() if found == token_id), "")

    @property
    def needed_vocab_size(self) -> int:
        special = {i for i, added in self.backend.get_added_tokens_decoder().items() if added.special}
        return max(set(self.vocabulary.values()) - (special - {self.eos_id, self.bos_id}), default=0) + 1

    @property
    def template_start(self) -> int | None:
        return int(encoded.ids[0]) if (encoded := templated(self.backend)).special_tokens_mask[0] else None

    def byte_lengths(self) -> NDArray[np.int32]:
        layout = json.loads(self.backend.to_str())
        byte_level = "ByteLevel" in json.dumps([layout["pre_tokenizer"], layout["decoder"]])
        lengths = np.zeros(self.vocab_size, np.int32)
        for token, token_id in self.vocabulary.items():
            if byte_level:
                lengths[token_id] = len(token)  # Each character stands for one byte.
            elif re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                lengths[token_id] = 1
            else:
                lengths[token_id] = len(token.replace(SPACE_MARK, " ").encode())
        for token_id, added in self.backend.get_added_tokens_decoder().items():
            lengths[token_id] = 0 if added.special else len(added.content.encode())
        return lengths

    def _special_id(self, role: str, usual: tuple[str, ...]) -> int | None:
        names = usual if (token := named_token(self.settings, role)) is None else (token,)
        return next((self.vocabulary[name] for name in names if name in self.vocabulary), None)


def load_tokenizer(name_or_path: str | Path) -> Tokenizer:
    """`bytes`, a tokenizer's file, a folder that holds one, a tiktoken encoding, or a name on the Hugging Face hub."""
    name = str(name_or_path)
    if name == BYTES:
        return ByteTokenizer()
    path = Path(name).expanduser()
    if name in TIKTOKEN_NAMES and not path.exists():
        return HuggingFaceTokenizer(name, name, from_ranks(_tiktoken_ranks(name), name), {})
    try:
        if path.is_dir():
            files = [*(path / file for file in TOKENIZER_FILES), *sorted(path.glob("*.tiktoken"))]
            path = next(filter(Path.exists, files), files[0])
        elif not path.exists() and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and path.suffix not in _FILE_SUFFIXES:
            path = _download(name)
        elif path.name.endswith(_MERGES_FILE):
            path = path.with_name(path.name.removesuffix(_MERGES_FILE) + _VOCAB_FILE)
        return read_tokenizer(name, path, lambda file: beside if (beside := path.with_name(file)).is_file() else None)
    except (OSError, ValueError) as error:
        raise InputError(f"The tokenizer {name} cannot be read: {error}") from error


def read_tokenizer(
    name: str, path: Path, find: Callable[[str], Path | None], *, of_a_model: bool = False
) -> HuggingFaceTokenizer:
    """Loads the tokenizer at `path`. `find` locates its side files, none of which can make it open another file.

    Set `of_a_model` if weights depend on it. It then gets the tokens that transformers adds, and nothing is guessed.
    """

    def described(file: str) -> dict[str, Any]:
        try:
            values = json.loads(_read(found)) if (found := find(file)) else {}
        except (ValueError, RecursionError) as error:
            raise InputError(f"The tokenizer {name} cannot be read: its {file} is not JSON: {error}") from error
        return values if isinstance(values, dict) else {}

    location, content = str(path.absolute()), _read(path)
    settings = described(_ROLES_FILE) | described(SETTINGS_FILE)
    if template := find(TEMPLATE_FILE):
        settings["chat_template"] = read_template(template)
    merges = find(path.name.removesuffix(_VOCAB_FILE) + _MERGES_FILE) if path.name.endswith(_VOCAB_FILE) else None
    if merges:
        content = from_merges(content, _read(merges), location, settings)
    elif path.name == _VOCAB_FILE:
        raise InputError(f"{location} is only half of a tokenizer. Put its {_MERGES_FILE} beside it.")
    if merges or of_a_model:
        content = as_tokenizer_json(content, location, settings, may_guess=False)
        content = with_added_tokens(content, location, settings, described(_ADDED_FILE))
    return HuggingFaceTokenizer(name, location, content, settings, [described(file) for file in MODEL_FILES])


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"The tokenizer's file {path} cannot be read: {error.strerror}.") from error
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is too large for a tokenizer's file: the limit is {MAX_FILE_BYTES >> 20} MiB.")
    return content


def _download(name: str) -> Path:
    hub, errors = import_extra("huggingface_hub", "hf"), import_extra("huggingface_hub.errors", "hf")
    try:
        for file in TOKENIZER_FILES[:-1]:
            with contextlib.suppress(errors.EntryNotFoundError):
                path = Path(hub.hf_hub_download(name, file))
                break
        else:
            path = Path(hub.hf_hub_download(name, TOKENIZER_FILES[-1]))
    except Exception as error:  # The hub's errors share no base class with its HTTP client's.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The tokenizer {name} is not `bytes` or a path, and the Hugging Face hub did not give it: {reason}"
        ) from error
    halves = [_MERGES_FILE, _ADDED_FILE] * (path.name == _VOCAB_FILE)
    for file in (SETTINGS_FILE, _ROLES_FILE, TEMPLATE_FILE, *MODEL_FILES, *halves):
        with contextlib.suppress(errors.EntryNotFoundError):
            hub.hf_hub_download(name, file)
    return path


def _tiktoken_ranks(name: str) -> dict[bytes, int]:
    tiktoken = import_extra("tiktoken", "hf")
    try:
        encoding = tiktoken.get_encoding(name)
    except (OSError, ValueError) as error:
        raise InputError(f"tiktoken cannot fetch {name}. Name its .tiktoken file instead. {error}") from error
    return {token: encoding.encode_single_token(token) for token in encoding.token_byte_values()}


def templated(backend: Any) -> Any:
    """Encodes a one-token text with the post-processor of a tokenizer.json, to show which tokens that adds."""
    tokenizers = import_extra("tokenizers", "hf")
    return backend.post_process(tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0})).encode("a"))


def bytes_vocabulary(with_bos: bool) -> dict[str, int]:
    """The vocabulary of `bytes`, as a tokenizer.json spells it."""
    return {token: number for number, token in enumerate([*byte_spellings(), "<eos>", *["<bos>"] * with_bos])}


def canonical_identity(identity: str) -> str:
    """Maps the identity of an exported `bytes` tokenizer back to `bytes`."""
    return BYTES if identity in (identity_of(bytes_vocabulary(with_bos)) for with_bos in (False, True)) else identity


def identity_of(vocabulary: Mapping[str, int]) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode()).hexdigest()


def _short_name(name: str) -> str:
    return name.removesuffix(TOKENIZER_FILE).rstrip("/").rpartition("/")[2].lower()
