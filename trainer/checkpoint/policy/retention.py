"""Which steps to delete, and in which order to try them on resume. Pure functions."""

from collections.abc import Collection, Iterable

from longstride.data.base.units import Span
from longstride.trainer.checkpoint.tiers import Listed
from longstride.trainer.checkpoint.tiers.base import is_multiple


def steps_to_prune(
    verified: Iterable[int], *, keep: int, keep_every: int | Span = 0, held: Collection[int] = ()
) -> list[int]:
    """The verified steps to delete: all but the newest `keep`, the multiples of `keep_every`, and those `held`."""
    older = sorted(verified)[:-keep]
    return [step for step in older if step not in held and not is_multiple(step, keep_every)]


def steps_to_go_back_to(verified: Collection[int], sound: Iterable[int]) -> set[int]:
    """For each known good step, the newest verified checkpoint up to it, or else the oldest checkpoint."""
    return {max((step for step in verified if step <= last), default=min(verified, default=0)) for last in sound}


def resume_order(steps: Iterable[Listed]) -> list[Listed]:
    """Newest first. Copies of one step keep their order, which is that of the tiers. Half-copied ones are left out."""
    usable = [listed for listed in steps if listed.is_whole or listed.verified or listed.problem]
    return sorted(usable, key=lambda listed: -listed.step)
