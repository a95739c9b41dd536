"""Resolves a source's `path` to its token files and the files beside them.

Hidden files, dataset cards and other trainers' index caches are ignored. An array with no index and a name like
`labels` or `attention_mask` is ignored with a warning, if it lies beside `input_ids` or does not look like tokens.
"""

import logging
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from longstride.data.base.errors import InputError, MissingPathError
from longstride.data.base.files import Files, ShardStore
from longstride.data.base.paths import WILDCARD, split_glob, split_location, walk
from longstride.data.base.storage import BROKEN_LINK, Entry
from longstride.data.config import SourceConfig
from longstride.data.formats.masks import MASK_WORDS, NAMED_AS_MASK, mask_names
from longstride.data.formats.masks import SUFFIX as MASK_SUFFIX
from longstride.data.formats.not_tokens import refuse_other_formats, refuse_other_values
from longstride.data.formats.registry import formats, probe, sidecars, token_suffixes
from longstride.data.formats.shard import REDACTED_SUFFIX, Candidate, sample_spans, sidecar

log = logging.getLogger(__name__)

MAX_DEPTH = 16
MANIFEST_FILE = "manifest.json"
UNFINISHED_FILE = "UNFINISHED"
_NEVER_TOKENS: tuple[str, ...] = (MASK_SUFFIX, UNFINISHED_FILE, "README", "LICENSE", "_SUCCESS", "tokenizer.model")
_NEVER_TOKENS += (".json", ".parquet", ".pkl", ".md", ".txt", ".yaml", ".yml", ".log", ".py", ".sh", ".sha256", ".lock")
_CACHE = re.compile(
    r"(cache/.*|[_-](doc|document|sample|shuffle|dataset)_|global_|\.)(idx|index|indices)\.npy$"
    r"|_indexmap_[^/]*\.npy$|(^|/)__MACOSX/"
)
"""The cached sample orders that Megatron, GPT-NeoX, NeMo and OLMo leave beside a corpus."""
_OTHER_ARRAY = re.compile(
    r"(^|[/_.-])(attention_mask|(position|segment|doc)_ids|labels|offsets|lengths|lens|sizes|indices|index|idx)"
    r"([_.-](part_)?\d+)?\.\w+$"
)
_TOKEN_COLUMN = re.compile(r"input_ids|token_ids|(^|/)tokens")
_TOKEN_FOLDER = re.compile(r"(.*[^/]/)(input_ids|token_ids|tokens)(/.*)?")
_HELD_OUT = re.compile(r"(^|[/_.-])(val|valid|validation|test)([/_.-]|$)")


@dataclass(frozen=True)
class Listing:
    store: ShardStore
    shards: list[str]
    """The token files, in the order of the bytes of their relative paths."""
    entries: Mapping[str, Entry]
    """The token files and the files beside them."""
    whole_folders: bool
    masks: Mapping[str, str] = field(default_factory=dict)
    """The loss mask of each token file that has one."""
    doubts: tuple[str, ...] = ()


def list_source(path: str, files: Files, config: SourceConfig) -> Listing:
    """Lists a source. A path that exists is taken literally, even if it contains glob characters."""
    options, (parent, name) = config.storage_options, split_location(path.rstrip("/"))
    listing = None
    if (entry := (store := files.store(path, options)).entry("")) and entry.is_folder:
        entries = _walk(store, "")
        _refuse_orphans(store, entries)
        listing = Listing(store, _in_order(filter(_is_token_file, entries)), entries, True)
    if listing is None or not listing.shards:  # Megatron keeps its cache in a folder that is named as the prefix is.
        listing = _list_file(files.store(parent, options), name) or listing
    if listing is None and WILDCARD.search(path):
        listing = _list_glob(path, files, options)
    if listing is None:
        raise MissingPathError(f"{path}: there is no such folder, file or Megatron prefix.")
    listing = _without_companions(listing, config)
    _check_selection(path, listing, config)
    return replace(listing, doubts=tuple(_doubts(path, listing, files, options)))


def _doubts(path: str, listing: Listing, files: Files, options: Mapping[str, str | bool]) -> Iterator[str]:
    held_out = [name for name in listing.shards if _HELD_OUT.search(name)]
    if 0 < len(held_out) < len(listing.shards):
        yield f"{path} includes {held_out[0]}, which looks held out. A glob can leave it out."
    if not listing.masks and (inside := _TOKEN_FOLDER.fullmatch(listing.store.root)):
        with suppress(InputError, OSError):  # What lies outside the source need not be readable.
            for folder in (inside[1] + word for word in MASK_WORDS):
                if files.store(folder, options).entry(""):
                    yield f"The loss masks in {folder} are not used. To use them, read {inside[1]}."


def _list_file(store: ShardStore, name: str) -> Listing | None:
    descriptions = [MANIFEST_FILE, UNFINISHED_FILE, *(n for kind in formats().values() for n in kind.descriptions)]
    stem_names = [name.removesuffix(suffix) + tokens for suffix, tokens in sidecars().items() if name.endswith(suffix)]
    for shard in (*stem_names, name, *(name + suffix for suffix in token_suffixes())):
        if (entry := store.entry(shard)) and not entry.is_folder:
            neighbours = [*(sidecar(shard, suffix) for suffix in sidecars()), *mask_names(shard), *descriptions]
            neighbours.append(shard + REDACTED_SUFFIX)
            entries = {other: found for other in neighbours if (found := store.entry(other))}
            return Listing(store, [shard], entries | {shard: entry}, False)
    return None


def _without_companions(listing: Listing, config: SourceConfig) -> Listing:
    """Pair token files with their masks, and pass over the other arrays that are saved beside tokens."""
    store, entries, masks = listing.store, listing.entries, {}
    if any(name.endswith(MASK_SUFFIX) or NAMED_AS_MASK.search(name) for name in entries):
        masks = {shard: name for shard in listing.shards for name in mask_names(shard) if name in entries}
    shards = _in_order({*listing.shards} - {*masks.values()})
    indexed = {name.removesuffix(end) for end in sidecars() for name in entries if name.endswith(end)}
    bare = [name for name in shards if sidecar(name, "") not in indexed]
    if stray := next((name for name in bare if NAMED_AS_MASK.search(posixpath.basename(name))), None):
        raise InputError(
            f"{store.location(stray)} is a loss mask, and its tokens are not among the source's files. "
            "A mask is named as its token file is, with label_mask in place of input_ids, or added to the name."
        )
    if (others := set(filter(_OTHER_ARRAY.search, bare))) and len(others) < len(shards):
        # Beside input_ids, the name is enough: labels and lengths can look just as tokens do.
        columns = any(_TOKEN_COLUMN.search(name) for name in {*shards} - others)
        kept = {n for n in others if not columns and _may_be_tokens(Candidate(store, n, entries, config))}
        if kept:
            log.warning("%s is read as tokens despite its name. A glob can leave it out.", store.location(min(kept)))
        if dropped := others - kept:
            log.warning("%s is passed over, since it seems to hold no tokens.", store.location(min(dropped)))
        shards = [name for name in shards if name not in dropped]
    return replace(listing, shards=shards, masks=masks)


def _may_be_tokens(file: Candidate) -> bool:
    """Whether values look like tokens. Positions and segment ids rise by 0 or 1, and sample orders never repeat."""
    try:
        refuse_other_values(spans := sample_spans(file.store, file.name, probe(file)[1]), file.where, None)
    except InputError:
        return False
    values = np.array([*{first + i: v for first, span in spans.items() for i, v in enumerate(span.tolist())}.values()])
    counting = np.isin(np.diff(values), (0, 1)).sum() > len(values) // 2
    return len(set(values)) < len(values) and values.min() >= 0 and not counting


def _list_glob(path: str, files: Files, options: Mapping[str, str | bool]) -> Listing:
    root, pattern = split_glob(path, lambda folder: files.store(folder, options).entry("") is not None)
    store = files.store(root, options)
    matches = store.glob(pattern) or store.glob(f"{pattern}.bin")
    if not matches:
        raise MissingPathError(f"{path}: no file matches.")
    entries: dict[str, Entry] = {}
    for folder in {posixpath.dirname(match) for match in matches}:
        entries |= store.entries(folder)
    shards = set()
    for match in filter(entries.__contains__, matches):
        if entries[match].is_folder:
            entries |= (inside := _walk(store, match))
            shards |= set(filter(_is_token_file, inside))
        elif match.endswith(".idx"):
            _refuse_orphan(store, match, entries)
            shards.add(sidecar(match, ".bin"))
        elif not match.endswith((*sidecars(), *_NEVER_TOKENS)) and not _CACHE.search(match):
            shards.add(match)
    return Listing(store, _in_order(shards), entries, False)


def _walk(store: ShardStore, folder: str) -> dict[str, Entry]:
    return dict(walk(folder, store.entries, lambda _, entry, __: entry.is_folder, MAX_DEPTH, store.location))


def _is_token_file(name: str) -> bool:
    return name.endswith(token_suffixes()) and not _CACHE.search(name)


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=os.fsencode)


def _refuse_orphans(store: ShardStore, entries: Mapping[str, Entry]) -> None:
    for name in entries:
        if name.endswith((".idx", ".ds.index")):
            _refuse_orphan(store, name, entries)


def _refuse_orphan(store: ShardStore, index: str, entries: Mapping[str, Entry]) -> None:
    tokens = sidecar(index, ".bin") if index.endswith(".idx") else index.removesuffix(".index")
    if tokens not in entries:
        raise InputError(f"{store.location(tokens)} is missing, though its index is there. Is the copy complete?")


def _check_selection(path: str, listing: Listing, config: SourceConfig) -> None:
    store = listing.store
    folders = {posixpath.dirname(name) for name in listing.shards}
    chosen = {posixpath.splitext(name)[0] for name in listing.shards}
    for name, entry in listing.entries.items():
        folder, base = posixpath.split(name)
        if entry is BROKEN_LINK and (listing.whole_folders or posixpath.splitext(name)[0] in chosen):
            raise MissingPathError(f"{store.location(name)} is a link that leads nowhere.")
        if base == UNFINISHED_FILE and (listing.whole_folders or folder in folders):
            raise InputError(
                f"{store.location(folder)} is unfinished: it is still being written, or its writer was stopped. "
                "Run the same `longstride data prepare` again to finish it."
            )
    if not listing.shards:
        others = (name for name, entry in listing.entries.items() if entry.size and not entry.is_folder)
        for name in sorted(others, key=lambda name: -listing.entries[name].size)[:8]:
            if not name.endswith((".json", ".md")):
                refuse_other_formats(Candidate(store, name, listing.entries, config))
        raise (InputError if listing.entries else MissingPathError)(  # An empty folder may be a bare mount point.
            f"{path} holds no token files ({', '.join(token_suffixes())}). Name files with another extension by a "
            "glob, like folder/*.tokens. Text becomes tokens with: longstride data prepare"
        )
    if listing.whole_folders and {f"{split}/{MANIFEST_FILE}" for split in ("train", "validation")} <= {
        *listing.entries
    }:
        raise InputError(f"{path} holds both train and validation shards. Did you mean {store.location('train')}?")
