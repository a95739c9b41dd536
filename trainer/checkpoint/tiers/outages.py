"""Calls a tier that may be out of reach, and decides whether to wait, go on without it, or fail. Imports no JAX."""

import errno
import logging
from collections.abc import Callable
from typing import TypeVar

from longstride.data.base.errors import FaultError, InputError, LongstrideError
from longstride.data.base.retry import retrying
from longstride.trainer.checkpoint.tiers import Tier

log = logging.getLogger(__name__)
T = TypeVar("T")
_UNWRITABLE = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, NotImplementedError)


class Outages:
    def __init__(self) -> None:
        self.answered: set[Tier] = set()
        """The tiers whose last call succeeded."""
        self.has_served: set[Tier] = set()
        """The tiers that the run has used. If any other tier refuses a call, its config is wrong."""

    def consult(self, tier: Tier, action: Callable[[Tier], T], needed: bool = False) -> T | None:
        """Like `ask`, but a tier that was out of reach is tried again only if it is needed."""
        return self.ask(tier, action, needed=needed) if needed or tier in self.answered else None

    def ask(self, tier: Tier, action: Callable[[Tier], T], *, needed: bool) -> T | None:
        """If the answer is `needed`, wait for a tier that is out of reach. Else warn, and go on without it."""

        def attempt() -> T:
            try:
                return action(tier)
            except Exception as error:
                if tier not in self.has_served and _is_refusal(error):
                    message = f"checkpoint.{tier.name}.path: {tier.root} cannot be used: {_describe(error)}"
                    raise InputError(message) from error
                raise

        which = f"{tier.title} {tier.root}"
        self.answered.discard(tier)
        try:
            answer = retrying(f"Reaching the {which}", attempt, patience=tier.patience if needed else 0)
        except LongstrideError:
            raise
        except Exception as error:
            if needed:
                raise FaultError(
                    f"The {which} is out of reach, and without it the job cannot tell where this run stands: "
                    + _describe(error)
                ) from error
            log.warning("The %s is out of reach; training goes on: %s", which, _describe(error))
            return None
        self.answered.add(tier)
        return answer


def _is_refusal(error: Exception) -> bool:
    """Whether the storage answered and refused. Any other error may be temporary."""
    read_only = isinstance(error, OSError) and error.errno == errno.EROFS
    return isinstance(error, _UNWRITABLE) or read_only or type(error).__name__ == "NoCredentialsError"


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
