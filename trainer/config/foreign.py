"""Decides what may be taken from a run folder or a checkpoint, since anyone may have written it. It may say what the
model and the data were, but never what to run, load, write or contact. All stored configs are read through here."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from longstride.data.base.errors import InputError
from longstride.data.base.extensions import import_extensions
from longstride.data.base.schema import is_url
from longstride.data.config import SourceConfig
from longstride.trainer.config import Config
from longstride.trainer.config.loader import apply_overrides, validate, validate_stored
from longstride.trainer.config.yaml_text import read_yaml

Reads = Literal["data", "eval"]
"""Which sources a command goes on to open: `data.sources` or `eval.sets`."""
_DESCRIBES: dict[str, Any] = {
    **dict.fromkeys(("model", "data", "train", "optimizer", "mesh", "eval", "divergence"), True),
    "run": {"seed"},
    "xla": {"deterministic", "overlap"},
}
"""The keys that are taken from a stored config, except `data.cache`. A new section is ignored until it is listed."""


class Place(NamedTuple):
    """A location that a stored file names. Contacting a remote one would use the user's credentials."""

    location: str
    options: Mapping[str, Any] = {}
    run_dir: str = ""
    """Set for an archive, which is trusted for one run folder and not for copies of it."""

    @property
    def is_remote(self) -> bool:
        """A tokenizer's name on the hub is neither a URL nor an absolute path."""
        if self.location == "bytes" or self.location.startswith("builtin:"):
            return False
        return is_url(self.location) or not os.path.isabs(self.location)

    @property
    def is_trusted(self) -> bool:
        return os.path.exists(self._mark)

    def trust(self) -> None:
        """Records that the user has named this place. The record is in their home, where no run folder can write."""
        with contextlib.suppress(OSError):  # Then they are asked to name it again.
            self._mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._mark.touch()

    def require(self, named_by: object, or_else: str) -> None:
        if self.is_remote and not self.is_trusted:
            raise InputError(self.refusal(named_by, or_else))

    def refusal(self, named_by: object, or_else: str) -> str:
        return (
            f"{named_by} names {self}. No job of yours has used that from here, so it is not contacted.\n"
            f"If you trust the run, allow that with `longstride checkpoint trust RUN`. Or {or_else}."
        )

    def __str__(self) -> str:
        return self.location + "".join(f", {name}={value}" for name, value in self.options.items())

    @property
    def _mark(self) -> Path:
        key = json.dumps(
            [self.location, dict(self.options), self.run_dir and os.path.realpath(self.run_dir)], sort_keys=True
        )
        home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return Path(home, "longstride", "trusted-1", hashlib.sha256(key.encode()).hexdigest()[:32])


def as_recorded(values: Any, where: str) -> Config:
    """Reads a whole stored config with the meaning that it had then. Use it only to compare, and never act on it."""
    config = validate_stored(Config, values, where)
    experts = config.model.experts
    if experts and experts.has_constant_gate and "straight_through" not in experts.model_fields_set:
        # It was stored before there was such a key.
        model = config.model.model_copy(update={"experts": experts.model_copy(update={"straight_through": False})})
        return config.model_copy(update={"model": model})
    return config


def described(recorded: Config) -> dict[str, Any]:
    """The part of a stored config that may be acted on."""
    return recorded.model_dump(mode="json", include=_DESCRIBES, exclude={"data": {"cache"}})


def stored_config(values: Any, where: str, overrides: Sequence[str] = (), reads: Reads | None = None) -> Config:
    """A stored config that is safe to act on, with the user's own overrides. Only those can cause an import."""
    recorded = as_recorded(values, where)
    config = validate(Config, apply_overrides(described(recorded), overrides), where)
    if reads:
        check_sources(recorded, config, reads, overrides, where)
    import_extensions(config.extensions.modules)
    return config


def saved_config(path: Path, overrides: Sequence[str] = (), reads: Reads | None = None) -> Config:
    """`stored_config` of a run folder's `config.yaml`."""
    return stored_config(read_yaml(path), str(path), overrides, reads)


def check_sources(recorded: Config, config: Config, reads: Reads, typed: Sequence[str], where: str) -> None:
    """Refuses a remote source of `config` whose location or options came from `recorded`, and not from the user."""

    def is_typed(text: object) -> bool:
        return any(str(text).lower() in argument.lower() for argument in typed)

    named = list(remote_places(_sources(recorded, reads)))
    for place in remote_places(_sources(config, reads)):
        its_location = any(place.location == each.location for each in named) and not is_typed(place.location)
        its_options = any(place.options == each.options for each in named) and not all(
            map(is_typed, place.options.values())
        )
        if its_location or its_options:
            place.require(where, "give that on the command line")


def remote_places(sources: Iterable[SourceConfig]) -> Iterator[Place]:
    for source in sources:
        places = (Place(location, source.storage_options) for location in (source.path, source.tokenizer) if location)
        yield from (place for place in places if place.is_remote)


def data_places(config: Config) -> list[Place]:
    """The remote places that training with this config contacts, other than the archive."""
    weights = [Place(config.model.init_from)] if config.model.init_from and is_url(config.model.init_from) else []
    return [*remote_places([*_sources(config, "data"), *_sources(config, "eval")]), *weights]


def _sources(config: Config, reads: Reads) -> Iterable[SourceConfig]:
    return (config.data.sources if reads == "data" else config.eval.sets).values()
