"""The result of one check."""

from typing import NamedTuple


class Verdict(NamedTuple):
    passed: bool | None
    """None if the check does not apply to this config."""
    detail: str
