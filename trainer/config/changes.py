"""Compares a config with the one that a checkpoint was trained with, and says which differences alter the run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from longstride.data.base.schema import OnResume, sections_in
from longstride.trainer.config import Config


@dataclass(frozen=True)
class Change:
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key}: {self.before} -> {self.after}"

    @property
    def alters_trajectory(self) -> bool:
        return on_resume(self.key) is OnResume.FIXED


def on_resume(key: str) -> OnResume:
    """Whether a dotted key may change on resume, by the mark on its field or on a section around it."""
    section: Any = Config
    for name in key.split("."):
        if (field := getattr(section, "model_fields", {}).get(name)) is None:
            break
        if marks := [mark for mark in field.metadata if isinstance(mark, OnResume)]:
            return marks[0]
        section = next(sections_in(field.annotation), None)
    return OnResume.FIXED


def changes(before: Config, after: Config) -> list[Change]:
    return differences(before.model_dump(mode="json"), after.model_dump(mode="json"))


def code_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[Change]:
    """The extensions whose code has changed. One that was added or removed shows as a change of the config instead."""
    return [
        Change(f"the code of {name}", old, after[name]) for name, old in before.items() if after.get(name, old) != old
    ]


def differences(before: Any, after: Any) -> list[Change]:
    """The differences between two JSON values, by dotted key."""
    old, new = dict(flatten(before)), dict(flatten(after))
    return [Change(key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield key, value
        return
    for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from flatten(inner, f"{key}.{name}" if key else str(name))
