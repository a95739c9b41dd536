"""The settings of `data prepare`. With the defaults only empty documents and exact copies are dropped."""

import codecs
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from longstride.data.base.errors import import_extra
from longstride.data.base.schema import Bytes, Count, LocalPath, Location, Positive, Section, StorageOptions
from longstride.data.config import TokenType

Format = Literal["jsonl", "csv", "tsv", "parquet", "arrow", "array_record", "warc", "text", "html"]


def _encoding(name: str) -> str:
    """Accepts Python's names for encodings, and the labels that the web uses."""
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        if (codec := import_extra("w3lib.encoding", "prepare").resolve_encoding(name)) not in (None, "replacement"):
            return str(codec)
        raise ValueError(f"{name!r} is not a text encoding. Write it like utf-8, cp1252 or gb18030") from None


def _sbatch_options(options: dict[str, str]) -> dict[str, str]:
    for name, value in options.items():
        if not re.fullmatch(r"[a-z][a-z-]*", name) or not value.isprintable():
            raise ValueError(f"{name!r} must be a long option of sbatch without its dashes, with a value of one line")
        if name in ("array", "job-name"):
            raise ValueError(f"{name} cannot be set, since it is how the tasks of a stage are numbered and found")
    return options


class InputConfig(Section):
    format: Format | Literal["auto"] = "auto"
    """The format of every input file. With `auto`, each file's ending decides."""
    include: list[str] = []
    """Patterns for the paths to read within a folder. For source code, use `['*.py']` with `format: text`."""
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    """The encoding of files with no byte-order mark or declared charset. Names mean what they do on the web: `gb2312`
    is GBK and `latin1` is cp1252. If you name another encoding, text that is also valid UTF-8 is a bad record."""
    skip_bad: bool = False
    """Count bad records and list them in `dropped/`, instead of stopping at the first (`--skip-bad`)."""
    max_document_size: Annotated[Bytes, Field(ge=1, le=10**9)] = 32_000_000
    """A larger document is a bad record."""
    storage_options: StorageOptions = {}
    """Arguments for fsspec, such as `endpoint_url`. Credentials go in the environment."""
    separator: Annotated[str, Field(min_length=1)] | None = "auto"
    """What divides a text file into documents. `auto` is `<|endoftext|>` in .txt and .text files; `null` is nothing."""
    quotes: bool = True
    """Set this to false for CSV or TSV in which a quote is an ordinary character."""
    surrogates: Literal["refuse", "replace"] = "refuse"
    """Whether half of a UTF-16 surrogate pair makes a bad record, or is replaced by U+FFFD."""
    dtype: TokenType | None = None
    """The integer type of ArrayRecord records that hold nothing but token ids."""


class FieldsConfig(Section):
    """The fields of a record. `a.b` reaches into an object. The usual names are tried at the top of a record and then
    in its `metadata` or `meta`. A name that you give is refused if no record has it."""

    text: str | Annotated[list[str], Field(min_length=1)] = "text"
    """The field with the text, token ids or messages (`--text-field`). The texts of several fields are joined. Without
    a `text`, the default tries `input_ids`, `token_ids`, `tokens`, `messages` and `conversations`."""
    join: str = "\n\n"
    """What goes between the texts of several fields."""
    mask: str | None = None
    """The loss mask of token ids: 0 or 1 for each token, or unshifted labels with -100. Another field with `mask` in
    its name is refused until you name it here or set this to `null`."""
    id: str | None = None
    """The document's id. Without one it is the URL, the path of a text or HTML file, or the text's SHA-256."""
    url: str | None = None
    """The document's URL."""
    source: str | None = None
    """Where the document came from. Without one it is the name of the input file or folder."""
    collected: str | None = None
    """When it was collected. A date with the year first, an HTTP date or a Unix time is stored as ISO 8601 in UTC."""
    language: str | None = None
    """The document's language. Longstride does not detect languages."""
    license: str | None = None
    """The document's licence."""
    input_version: str | None = None
    """The version of the dataset, or of the processing that made the record."""


class DefaultsConfig(Section):
    """The provenance that is recorded for a document that lacks the field."""

    source: str | None = None
    """The source, in place of the name of the input file or folder."""
    collected: str | None = None
    """The time of collection, such as `2024-03-31`."""
    language: str | None = None
    """The language."""
    license: str | None = None
    """The licence, which `filters.licenses` also sees."""


class TokenizerConfig(Section):
    name: str
    """`bytes`; a tokenizer.json, a SentencePiece model, a tiktoken file or a vocab.json with its merges.txt; a folder
    with one of those; a tiktoken encoding such as `cl100k_base`; or a name on the Hugging Face hub (`--tokenizer`)."""
    eos: str | None = None
    """The token that ends a document, as text. The default is the tokenizer's own."""
    bos: str | None = None
    """The token that starts a document, as text. Naming one also adds it to every document."""
    add_bos: bool = False
    """Start each document with BOS (`--bos`). Unless you set it, it turns on for an imported or exported model that
    uses BOS, and for token ids whose first row starts with BOS."""
    add_eos: bool = True
    """Add EOS to token ids and conversations that have none. Text always gets one."""
    chat_template: LocalPath | None = None
    """A Jinja file to use in place of the tokenizer's chat template. A template that prints the date gets 26 July
    2024."""


class CleanConfig(Section):
    html: bool = False
    """Treat the text of every input as HTML, and keep what a browser would show."""
    boilerplate: bool = False
    """Remove boilerplate from HTML, and keep only the main text (Trafilatura)."""
    fix_encoding: bool = False
    """Repair mojibake and remove control characters (ftfy)."""


class FiltersConfig(Section):
    min_chars: Count = 0
    """Drop documents with fewer characters, as `too_short`."""
    max_chars: Positive | None = None
    """Drop documents with more characters, as `too_long`."""
    broken_encoding: bool = False
    """Drop documents that still contain U+FFFD or mojibake after cleaning."""
    repetition: bool = False
    """Apply Gopher's rules for repeated lines and n-grams. They were made for prose, not code."""
    licenses: list[str] | None = None
    """Keep only documents with these licences, ignoring case. `unknown` admits those that have none."""
    takedown: Location | None = None
    """A file of ids, URLs or SHA-256s, one a line. Those documents and their exact copies are dropped."""


class DedupConfig(Section):
    exact: bool = True
    """Of documents with the same text, keep only the first that passes the filters."""
    near: Literal["off", "cluster", "remove"] = "cluster"
    """Fuzzy deduplication by MinHash, with 24 bands of 5 hashes. `cluster` only groups near duplicates, so that they
    stay on one side of the validation split. `remove` also drops all but the first of those that reach `similarity`."""
    similarity: Annotated[float, Field(ge=0.5, le=1)] = 0.7
    """The estimated Jaccard similarity from which `near: remove` drops a document."""
    ngram: Annotated[int, Field(ge=1, le=64)] = 5
    """Words in a shingle, ignoring case and punctuation. In scripts without spaces, each character is a word."""


class ValidationConfig(Section):
    fraction: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share of the kept documents to hold out (`--validation`). At least one group is held out, and never all."""
    by: Literal["cluster", "source", "time"] = "cluster"
    """Hold out whole clusters of near duplicates, whole sources, or the latest documents (`--split-by`)."""
    seed: Count = 0
    """The seed for drawing clusters or sources."""

    @model_validator(mode="after")
    def _has_fraction(self) -> Self:
        if self.by != "cluster" and not self.fraction:
            raise ValueError(f"a split by {self.by} needs a fraction. Add --validation 0.01, say")
        return self


class ContaminationConfig(Section):
    benchmarks: list[Location] = []
    """Benchmark files (`--benchmark`). An item is a JSON, Parquet or Arrow record, or a line of any other file."""
    fields: list[str] = []
    """The fields of a benchmark's records to look for. Unset, every string counts, alone and joined with the rest."""
    ngram: Annotated[int, Field(ge=2, le=64)] = 13
    """How many consecutive words make an overlap. A shorter item must match whole, and one under 8 words is ignored. In
    scripts without spaces, the defaults come to 20 characters and 16 characters."""
    action: Literal["report", "drop"] = "report"
    """Whether a document that overlaps a benchmark is only marked in its provenance, or dropped."""

    @model_validator(mode="after")
    def _has_benchmarks(self) -> Self:
        if self.action == "drop" and not self.benchmarks:
            raise ValueError("there is no benchmark to drop documents by. Name one with --benchmark")
        return self


class ShardsConfig(Section):
    size: Annotated[Bytes, Field(ge=1)] = 8_000_000
    """The target size of the text in one shard. The number of shards is rounded up to a power of two."""
    max_count: Annotated[Positive, Field(le=99_999)] = 512
    """The most shards. With more text than fits in that many, the shards grow beyond `size`."""
    row_length: Annotated[int, Field(ge=2, le=2**24)] | None = None
    """Pack the training split into rows of this many tokens by best fit (`--row-length`), 16M tokens at a time."""


class ExecutorConfig(Section):
    """Where the work runs. Nothing here changes a byte of the corpus."""

    kind: Literal["local", "slurm", "ray"] = "local"
    """On Slurm each stage is a job array. Ray needs the extra `ray`, and a running cluster or `RAY_ADDRESS`."""
    workers: Positive | None = None
    """Tasks at a time (`--workers`). The default is one for each core, or no limit on a cluster."""
    memory: Annotated[Bytes, Field(ge=1)] = 4 * 2**30
    """The memory to ask of Slurm or Ray for each task."""
    sbatch: Annotated[dict[str, str], AfterValidator(_sbatch_options)] = {}
    """Long options of `sbatch`, without their dashes. An option that holds a secret is refused."""


class PrepareConfig(Section):
    tokenizer: TokenizerConfig
    input: InputConfig = InputConfig()
    fields: FieldsConfig = FieldsConfig()
    defaults: DefaultsConfig = DefaultsConfig()
    clean: CleanConfig = CleanConfig()
    filters: FiltersConfig = FiltersConfig()
    dedup: DedupConfig = DedupConfig()
    validation: ValidationConfig = ValidationConfig()
    contamination: ContaminationConfig = ContaminationConfig()
    shards: ShardsConfig = ShardsConfig()
    executor: ExecutorConfig = ExecutorConfig()

    @model_validator(mode="after")
    def _can_pad(self) -> Self:
        if self.shards.row_length and not self.tokenizer.add_eos:
            raise ValueError(
                "shards.row_length tells padding from text by the EOS before it. Leave tokenizer.add_eos on"
            )
        return self
