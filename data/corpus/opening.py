"""Opens a source: lists it, probes each shard with a few small reads, and checks that they belong together."""

import hashlib
import logging
import posixpath
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

from longstride.data.base.errors import InputError, MissingPathError
from longstride.data.base.files import FIRST_PATIENCE, Files, ShardStore
from longstride.data.base.schema import is_url
from longstride.data.config import SourceConfig
from longstride.data.corpus import sample
from longstride.data.corpus.ids import check_ids
from longstride.data.corpus.manifest import Manifest, ShardRecord, parse_manifest, parse_redaction, shard_records
from longstride.data.corpus.separators import with_separators
from longstride.data.corpus.source import Separator, Source
from longstride.data.corpus.tokenizer import Tokenizer, TokenizerRecord, load_tokenizer
from longstride.data.formats import registry
from longstride.data.formats.listing import MANIFEST_FILE, Listing, list_source
from longstride.data.formats.masks import probe_mask
from longstride.data.formats.not_tokens import refuse_mask, refuse_other_values
from longstride.data.formats.shard import REDACTED_SUFFIX, Candidate, Layout, Shard, sample_hash, sample_spans

log = logging.getLogger(__name__)

SMALL_SOURCE_BYTES = 32 * 2**20
"""A local source up to this size is hashed whole."""
_PROBING_THREADS = 8


class _Probed(NamedTuple):
    shard: Shard
    format: str
    layout: Layout
    record: ShardRecord | None


def open_source(
    name: str, config: SourceConfig, vocab_size: int | None = None, *, patience: float = FIRST_PATIENCE
) -> Source:
    builtin = config.path if config.path.startswith(sample.SCHEME) else None
    path = str(sample.corpus_folder(builtin)) if builtin else config.path
    files = Files(patience=patience)
    try:
        listing = list_source(path, files, config)
        manifests = _read_manifests(listing)
        probed = _probe_all(listing, manifests, config, vocab_size)
    except MissingPathError as error:
        raise MissingPathError(f"Source {name}: {error}") from error
    finally:
        files.close()
    if not probed:
        raise InputError(f"Source {name}: {path} holds no tokens.")
    _check_alike(listing.store, probed)
    first, exact_ends = probed[0].layout, {found.record.eos_id if found.record else None for found in probed}
    exact_end = exact_ends.pop() if len(exact_ends) == 1 else None
    separator = _separator(config, exact_end, first.bos_id)
    doubts = listing.doubts
    if separator and first.bos_id not in (None, separator.id):
        doubts += (f"Source {name} has {separator}, but its shards start with their usual separator, {first.bos_id}.",)
    for doubt in doubts:
        log.warning("%s", doubt)
    indexed = config.boundaries == "auto" and all(found.shard.documents is not None for found in probed)
    declared = load_tokenizer(config.tokenizer) if config.tokenizer else None
    source = Source(
        name=name,
        root=listing.store.root,
        storage_options=config.storage_options,
        format=probed[0].format,
        dtype=first.dtype,
        shards=tuple(found.shard for found in probed),
        boundaries="index" if indexed else "separator" if separator else None,
        separator=separator,
        indexed_by_separator=exact_end is not None and separator == Separator("eos", exact_end),
        tokenizer=_tokenizer(name, declared, manifests, probed),
        builtin=builtin,
        doubts=doubts,
        row_length=max((manifest.row_length for manifest in manifests.values()), default=0) or None,
        chat=next(filter(None, (manifest.chat for manifest in manifests.values())), None),
    )
    if declared is None and source.tokenizer and separator and not source.indexed_by_separator:
        declared = source.load_tokenizer()
    return with_separators(source, declared, patience)


def _read_manifests(listing: Listing) -> dict[str, Manifest]:
    """Returns the source's manifests, by folder."""
    store, manifests = listing.store, {}
    folders = {posixpath.dirname(name) for name in listing.shards}
    for name, entry in listing.entries.items():
        folder, base = posixpath.split(name)
        if base == MANIFEST_FILE and (listing.whole_folders or folder in folders):
            content = bytes(store.read(name, 0, entry.size))
            if manifest := parse_manifest(content, store.location(folder).rstrip("/")):
                manifests[folder] = manifest
    return manifests


def _probe_all(
    listing: Listing, manifests: dict[str, Manifest], config: SourceConfig, vocab_size: int | None
) -> list[_Probed]:
    store, entries, records = listing.store, listing.entries, shard_records(manifests)
    _check_manifests(listing, manifests, records)
    for check in filter(None, (kind.check for kind in registry.formats().values())):
        check([Candidate(store, shard, entries, config) for shard in listing.shards])
    small = not is_url(store.root) and sum(entries[shard].size for shard in listing.shards) <= SMALL_SOURCE_BYTES

    def probe(shard: str) -> _Probed:
        kind, layout = registry.probe(file := Candidate(store, shard, entries, config))
        record, entry = records.get(shard), entries[shard]
        if record:
            _check_record(store.location(shard), kind.name, layout, record)
        note, redaction = shard + REDACTED_SUFFIX, None
        if note in entries:
            redaction = parse_redaction(bytes(store.read(note, 0, entries[note].size)), store.location(note))
        sampled = _sample(store, shard, layout, vocab_size, ours=bool(record or redaction))
        if redaction and redaction.sample != sampled:
            raise InputError(f"{file.where} is not the redacted shard that {note} beside it describes.")
        sha256 = record.sha256 if record else None
        if small:
            sha256 = hashlib.sha256(store.read(shard, 0, entry.size)).hexdigest()
        index = entries.get(kind.index_of(shard)) if layout.documents else None
        mask = probe_mask(file, layout, listing.masks[shard]) if layout.tokens and shard in listing.masks else None
        if layout.tokens and not mask and (record.mask_sha256 if record else listing.masks):
            raise InputError(f"{file.where} has no loss mask, though its corpus has them. Is the copy complete?")
        stamp = entry.stamp + (index.stamp if index else "") + (entries[mask.name].stamp if mask else "")
        sizes = (entry.size, layout.offset, layout.tokens, layout.documents, layout.sequences)
        return _Probed(Shard(shard, *sizes, sampled, sha256, stamp, mask, redaction), kind.name, layout, record)

    # Each thread takes a run of shards, since a task for each would cost more than a local probe.
    run = -(-len(listing.shards) // _PROBING_THREADS)
    runs = [listing.shards[first : first + run] for first in range(0, len(listing.shards), run)]
    with ThreadPoolExecutor(_PROBING_THREADS) as pool, closing(store.files):  # After an error, the rest stop early.
        results = pool.map(lambda shards: [probe(shard) for shard in shards if not store.files.closed], runs)
        return [found for result in results for found in result if found.shard.tokens]


def _sample(store: ShardStore, name: str, layout: Layout, vocab_size: int | None, *, ours: bool) -> str:
    spans = sample_spans(store, name, layout)
    if layout.bare and not ours:
        refuse_other_values(spans, store.location(name), vocab_size)
    elif not ours and ("mask" in name or any(ids.any() for ids in spans.values())):  # Sparse stand-ins are all zeros.
        refuse_mask(spans, store.location(name))
    if vocab_size is not None:
        for first, ids in spans.items():
            check_ids(ids, vocab_size, store.location(name), first)
    return sample_hash(spans)


def _check_manifests(listing: Listing, manifests: dict[str, Manifest], records: dict[str, ShardRecord]) -> None:
    store = listing.store
    for shard in listing.shards:
        if posixpath.dirname(shard) in manifests and shard not in records:
            raise InputError(f"{store.location(shard)} is not in the {MANIFEST_FILE} beside it. Move it elsewhere.")
    if listing.whole_folders and (missing := sorted(set(records) - set(listing.shards))):
        raise InputError(
            f"{store.location(missing[0])} is missing, though its manifest lists it. Is the copy complete?"
        )


def _check_record(where: str, kind: str, layout: Layout, record: ShardRecord) -> None:
    if kind != "megatron":
        raise InputError(f"{where} has no .idx beside it, though its manifest lists one. Is the copy complete?")
    if (layout.tokens, layout.dtype, layout.documents) != (record.tokens, record.dtype, record.documents):
        raise InputError(
            f"{where} holds {layout.tokens:,} {layout.dtype} tokens in {layout.documents} documents, but its "
            f"manifest says {record.tokens:,} {record.dtype} tokens in {record.documents}."
        )


def _check_alike(store: ShardStore, probed: Sequence[_Probed]) -> None:
    first = probed[0]
    for other in probed:
        if (other.format, other.layout.dtype) != (first.format, first.layout.dtype):
            one, two = (f"{store.location(p.shard.name)} is {p.format} {p.layout.dtype}" for p in (first, other))
            raise InputError(f"{one}, but {two}. A source has one format and one width. Is an index missing?")


def _separator(config: SourceConfig, known_eos: int | None, known_bos: int | None) -> Separator | None:
    for eos_id, bos_id in ((config.eos_id, config.bos_id), (known_eos, known_bos)):
        if eos_id is not None:
            return Separator("eos", eos_id)
        if bos_id is not None:
            return Separator("bos", bos_id)
    return None


def _tokenizer(
    name: str, declared: Tokenizer | None, manifests: dict[str, Manifest], probed: Sequence[_Probed]
) -> TokenizerRecord | None:
    """The config's tokenizer overrides one that the files only name, but must match one that the corpus holds."""
    records = [manifest.tokenizer for manifest in manifests.values() if manifest.tokenizer]
    if declared:
        records.append(declared.record)
    else:
        records += [TokenizerRecord(named) for named in sorted({p.layout.tokenizer or "" for p in probed}) if named]
    for other in records:
        if not other.matches(records[0]):
            raise InputError(f"Source {name} has two different tokenizers: {records[0].name} and {other.name}.")
    return records[0] if records else None
