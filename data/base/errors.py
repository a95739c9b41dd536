"""The failures that Longstride explains, each with the exit code that tells a supervisor what to do next."""

import importlib
from enum import IntEnum
from types import ModuleType

from longstride.data.base.redaction import redact


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    CRASH = 70
    PREEMPTED = 75


class LongstrideError(Exception):
    """A failure whose message says what is wrong, where, and what to do. `exit_code` is the command's exit code."""

    exit_code = Exit.CRASH

    def __str__(self) -> str:
        return redact(super().__str__())


class InputError(LongstrideError):
    """Bad input. Trying again, on this host or another, cannot help."""

    exit_code = Exit.BAD_INPUT


class MissingPathError(InputError):
    """A path does not exist. In a new run that is a typing mistake; on resume it may be a lost mount."""


class CheckFailedError(LongstrideError):
    """A check failed, a comparison differs or the loss diverged. Starting again would give the same result."""

    exit_code = Exit.FAILED


class FaultError(LongstrideError):
    """A device, mount, store or peer failed. Another attempt may succeed."""

    exit_code = Exit.CRASH


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a library that only an extra installs, or give the line that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(f"This needs {what}, which is not installed.\nIn Longstride's folder: pip install '.[{extra}]'")
