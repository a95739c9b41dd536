"""The `eval:` section: validation sets and downstream tasks."""

from pydantic import Field, field_validator

from longstride.data.base.schema import LocalPath, Positive, Section, Size, StepInterval
from longstride.data.base.units import Span
from longstride.data.config import MAX_SEQ_LEN, SourceConfig

_ONLY_FOR_TRAINING = ("weight", "max_epochs")


class TaskConfig(Section):
    path: LocalPath
    """The task's file, or a folder of files from one split: JSON Lines, JSON, CSV, TSV, Parquet or Arrow, gzipped or
    not, of up to 64 MiB unpacked. Parquet and Arrow need the extra `prepare`."""
    context: str = "context"
    """The field that holds the prompt. With the default, the fields of known benchmarks are found too, and get their
    usual zero-shot prompt. A field that you name is used as it is."""
    choices: str = "choices"
    """The field that holds the choices; `a.b` means `b` within `a`. Examples without choices are completions."""
    answer: str = "answer"
    """The field that holds the answer: its text, its letter or label, or its index among the choices, from 0."""
    delimiter: str = " "
    """The text that is put between the context and a choice or completion."""


class EvalConfig(Section):
    sets: dict[str, SourceConfig] = {}
    """Validation sets by name. Each takes the keys of a data source, except `weight`, `max_epochs` and `exclude`."""
    tasks: dict[str, TaskConfig] = {}
    """Downstream tasks by name: multiple choice or completion, scored by log-likelihood."""
    every: StepInterval = Span(1000, "steps")
    """How often to evaluate. A run with sets or tasks is also evaluated at its last step."""
    max_tokens: Positive | None = None
    """Evaluate about this many tokens of each set. They are the same evenly spaced windows each time."""
    seq_len: Size | None = Field(default=None, le=MAX_SEQ_LEN)
    """The sequence length for evaluation. By default it is `data.seq_len`, even if later phases change that."""
    batch_size: Size | None = None
    """The batch size for evaluation, by default one training microbatch. It changes the speed, not the result."""

    @property
    def enabled(self) -> bool:
        return bool(self.sets or self.tasks)

    @field_validator("sets")
    @classmethod
    def _no_training_keys(cls, sets: dict[str, SourceConfig]) -> dict[str, SourceConfig]:
        for name, source in sets.items():
            if source.exclude:
                raise ValueError(f"{name}.exclude is for training. Take documents out of a set with `data redact`")
            for key in _ONLY_FOR_TRAINING:
                if getattr(source, key) != SourceConfig.model_fields[key].default:
                    raise ValueError(f"{name}.{key} means nothing here: each target of a validation set counts once")
        return sets
