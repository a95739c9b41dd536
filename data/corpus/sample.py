"""A small corpus of real text that needs no download: the Python library's source, and its documentation."""

import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from longstride.data.base.errors import InputError
from longstride.data.corpus.manifest import write_corpus
from longstride.data.corpus.tokenizer import BYTES
from longstride.data.formats.listing import MANIFEST_FILE

SCHEME = "builtin:"
_VERSION = 1
_HELD_OUT = "-validation"
_HOLD_OUT_EVERY = 20
_DOCUMENT_CHARACTERS = 400
"""A document ends at the first blank line after this many characters."""


def corpus_folder(name: str) -> Path:
    """Returns the folder of `builtin:NAME`, and builds it on first use."""
    name = name.removeprefix(SCHEME)
    domain = name.removesuffix(_HELD_OUT)
    if domain not in _DOMAINS:
        known = ", ".join(f"{SCHEME}{known}{split}" for split in ("", _HELD_OUT) for known in _DOMAINS)
        raise InputError(f"There is no {SCHEME}{name}. The sample corpus has {known}.")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    folder = cache / "longstride" / "sample-{}-python-{}.{}.{}".format(_VERSION, *sys.version_info) / name
    if not (folder / MANIFEST_FILE).exists():
        try:
            _build(folder, _DOMAINS[domain], held_out=name != domain)
        except OSError as error:
            raise InputError(
                f"The sample corpus cannot be written: {error}. Set XDG_CACHE_HOME to a folder."
            ) from error
    return folder


def unigram_entropy(*names: str) -> float:
    """The loss, in nats, of a model that knows only how often each token occurs in these sample corpora."""
    shards = [shard for name in names or _DOMAINS for shard in corpus_folder(name).glob("*.bin")]
    counts = np.bincount(np.concatenate([np.fromfile(shard, np.uint16) for shard in shards]))
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def _build(folder: Path, texts: Callable[[], Iterator[str]], *, held_out: bool) -> None:
    """Builds in a temporary folder and renames it into place, so that processes can safely race."""
    documents = list(dict.fromkeys(document for text in texts() for document in _split(text)))
    if len(documents) < _HOLD_OUT_EVERY:
        raise InputError("This Python was installed without its library's source, which the sample corpus is made of.")
    chosen = [document for number, document in enumerate(documents, 1) if (number % _HOLD_OUT_EVERY == 0) == held_out]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".building-") as scratch:
        built = write_corpus(Path(scratch) / folder.name, chosen, tokenizer=BYTES)
        try:
            built.rename(folder)
        except OSError:
            if not (folder / MANIFEST_FILE).exists():
                raise


def _split(text: str) -> Iterator[str]:
    document = ""
    for paragraph in re.split(r"(?<=\n\n)", text):
        document += paragraph
        if len(document) >= _DOCUMENT_CHARACTERS:
            yield document.strip("\n")
            document = ""
    if document.strip():
        yield document.strip("\n")


def _code() -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        yield path.read_text("utf-8", errors="replace")


def _prose() -> Iterator[str]:
    """The topics of `help()`."""
    from pydoc_data.topics import topics

    yield from (text for _, text in sorted(topics.items()))


_DOMAINS = {"code": _code, "prose": _prose}
