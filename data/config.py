"""The `data:` section: the sources, the data mixture, and how batches are read."""

import os
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from longstride.data.base.schema import (
    ByEffect,
    Bytes,
    Count,
    Length,
    LocalPath,
    Location,
    MayChange,
    Positive,
    Seconds,
    Section,
    Size,
    StorageOptions,
)

MAX_SEQ_LEN = 2**24
MAX_CHANGES = 2000
"""The most phases, skips, or sizes in a ramp."""

TokenType = Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
Weight = Annotated[float, Field(ge=0)]
Epochs = Annotated[float, Field(gt=0)]


def _resolve_tokenizer(name: str) -> str:
    """A path is made absolute, so that a run's saved config works from any folder."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if name != "bytes" and os.path.exists(path) else name


class SourceConfig(Section):
    path: Location
    """The token shards: a folder, a file, a glob, a Megatron prefix, an fsspec URL of any of those, or
    `builtin:NAME`."""
    weight: Weight = 1.0
    """The source's share of the tokens in the data mixture, relative to the other sources. It may be 0."""
    dtype: TokenType | None = None
    """The integer type of the tokens. It is needed only where the files do not state it."""
    eos_id: Count | None = Field(default=None, lt=2**31)
    """The token that ends each document, for shards with no index. Give at most one of `eos_id` and `bos_id`."""
    bos_id: Count | None = Field(default=None, lt=2**31)
    """The token that starts each document, for shards with no index whose separator comes first."""
    boundaries: Literal["auto", "separator"] = "auto"
    """Where document boundaries come from. `auto` uses the index, or else `eos_id` or `bos_id`. `separator` never reads
    the index, which saves requests to a remote store."""
    tokenizer: Annotated[str, AfterValidator(_resolve_tokenizer)] | None = None
    """The tokenizer, for shards that do not hold theirs: `bytes`, a tokenizer's file or folder, or a name on the
    Hugging Face hub. It is used for checks, for decoding and by `export`."""
    max_epochs: Epochs | None = None
    """A run that would read the source for more epochs is refused before its first step. Skipped data counts. The limit
    holds through resumes and stages, until a config states another."""
    exclude: LocalPath | None = None
    """A file, under 1 GiB, of documents to leave out from the next step on, one a line: ids, URLs or SHA-256s. For a
    source without provenance, list document numbers, counted from 0. A line that starts with # is a comment."""
    stock: Positive | None = None
    """The number of tokens in the source. Only `longstride plan` reads this, so that it can work without the corpus."""
    storage_options: StorageOptions = {}
    """Arguments for fsspec, such as `endpoint_url` or `profile`. Credentials go in the environment."""

    @model_validator(mode="after")
    def _one_separator(self) -> Self:
        if self.eos_id is not None and self.bos_id is not None:
            raise ValueError("give eos_id or bos_id, not both. Where documents have both, either one divides them")
        if self.boundaries == "separator" and self.eos_id is None and self.bos_id is None:
            raise ValueError("boundaries: separator needs eos_id or bos_id")
        return self


class PhaseConfig(Section):
    """A change to the data mixture or the batch shape, from some step on. Whatever it does not name is unchanged."""

    after: Length
    """The steps or tokens after which the phase begins. In a stage they count from the start of the stage."""
    weights: dict[str, Weight] = {}
    """New weights, by source. List a source that joins later in `data.sources`, with `weight: 0`."""
    batch_size: Size | None = None
    """The batch size from then on, in place of `train.batch_size`."""
    seq_len: Size | None = Field(default=None, le=MAX_SEQ_LEN)
    """The sequence length from then on, in place of `data.seq_len`."""


class RampConfig(Section):
    """Batch size warmup from `start` to `train.batch_size`, in equal increments. Each size compiles the step again."""

    start: Size
    """The first batch size."""
    over: Length
    """The steps or tokens that it takes to reach the full batch size."""
    increment: Size | None = None
    """The rows that each increment adds. The default is `start`."""


class SkipConfig(Section):
    """Data to skip: step `first` reads what step `last + 1` would have read. The run keeps its length and phases."""

    first: Positive
    """The first step whose data is skipped, as the run numbers its steps, with earlier skips applied."""
    last: Positive
    """The last step whose data is skipped."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.last < self.first:
            raise ValueError(f"last ({self.last}) comes before first ({self.first})")
        return self


class CacheConfig(Section):
    dir: LocalPath | None = None
    """A folder on each host's own disk for the node cache, which fetches rows ahead. Unset, there is no cache."""
    size: Bytes = 10 * 10**9
    """The disk quota, shared by all processes of a host. Half is for reading ahead, and half keeps recent steps
    for a restart."""
    ahead: Positive = 10_000
    """The most steps that are fetched ahead. As many consumed steps are kept for a restart, while there is room."""


class DataConfig(Section):
    """The `data:` section of a config. It takes the same keys and values as the YAML."""

    seq_len: ByEffect[Size] = Field(default=256, le=MAX_SEQ_LEN)
    """The sequence length: the number of tokens in each row of a batch."""
    packing: ByEffect[Literal["document", "stream"]] = "document"
    """`document` keeps attention, positions and the loss within each document. `stream` ignores document boundaries."""
    mask_attention: ByEffect[bool | None] = None
    """Whether attention stays within a document (document masking). Unset, it follows `packing`."""
    reset_positions: ByEffect[bool | None] = None
    """Whether positions restart at 0 in each document. Unset, it follows `packing`."""
    mask_loss: ByEffect[bool | None] = None
    """Whether the loss leaves out the prediction of each document's first token. Unset, it follows `packing`."""
    seed: ByEffect[Annotated[Count, Field(lt=2**32)] | None] = None
    """The seed of the data order. The default is `run.seed`."""
    sources: ByEffect[dict[str, SourceConfig]] = {}
    """The datasets to train on. A source's name is part of the seed of its shuffle, so renaming it changes its
    order."""
    phases: ByEffect[list[PhaseConfig]] = Field(default=[], max_length=MAX_CHANGES)
    ramp: ByEffect[RampConfig | None] = None
    skip: ByEffect[list[SkipConfig]] = Field(default=[], max_length=MAX_CHANGES)
    max_epochs: ByEffect[Epochs | None] = None
    """The limit on epochs for each source that has no `max_epochs` of its own."""
    cache: MayChange[CacheConfig] = Field(default_factory=CacheConfig)
    prefetch: MayChange[Count] = Field(default=4, le=1024)
    """The number of batches that are prepared ahead of the step, in host memory."""
    read: MayChange[Literal["mmap", "plain"]] = "mmap"
    """How local shards are read when there is no node cache. Prefer `plain` on a network file system: a failed read is
    retried, whereas a failed page of a memory map kills the process."""
    max_open_files: MayChange[Positive] = 64
    """The most shard files that one process keeps open or mapped."""
    connections: MayChange[Positive] = Field(default=16, le=1024)
    """The most requests that one process has open to a remote store."""
    patience: MayChange[Seconds] = 300.0
    """How long a failing read is retried before the job exits 70. At start-up the limit is at most 20 s."""

    @model_validator(mode="after")
    def _phases_name_sources(self) -> Self:
        for number, phase in enumerate(self.phases):
            if unknown := sorted(set(phase.weights) - set(self.sources)):
                raise ValueError(
                    f"phases.{number}.weights names {unknown[0]}, which is not among the sources "
                    f"({', '.join(self.sources)}). List a source that joins later there, with weight: 0"
                )
        return self
