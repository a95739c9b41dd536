"""Keeps possible secrets out of a batch script or a manifest, which others can read, and passes them as variables.

The text has `<hidden>` in their place. Slurm keeps a job's variables across requeues, and Kubernetes in a Secret.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from longstride.data.base.errors import InputError
from longstride.data.base.redaction import HIDDEN, is_secret, remember
from longstride.tools.launch.options import LaunchOptions

_VARIABLE_PREFIX, OVERRIDE_PREFIX = "LONGSTRIDE_ENV_", "LONGSTRIDE_OVERRIDE_"
_SETTINGS = ("JAX_", "XLA_", "NCCL_", "CUDA_")
_FREE_TEXT = ("alert_command", "extensions")
"""Keys whose values can hold a secret of any shape."""


@dataclass(frozen=True)
class Handover:
    options: LaunchOptions
    overrides: list[str]
    variables: dict[str, str]
    """The values that were hidden in `options` and `overrides`, by the variable that carries each."""


def may_show(name: str, value: str) -> bool:
    """Whether a script or manifest may show this environment variable's value."""
    return name.startswith(_SETTINGS) and not is_secret(name, value)


def hand_over(options: LaunchOptions, overrides: Sequence[str]) -> Handover:
    """Hide possible secrets. Variables get our prefix, so that a `PATH` meant for the ranks does not affect sbatch."""
    shown_env, shown, variables = [], [], {}
    for item in {item.partition("=")[0]: item for item in options.env or ()}.values():
        name, equals, value = item.partition("=")
        if equals and not may_show(name, value):
            variables[_VARIABLE_PREFIX + name], item = value, f"{name}={HIDDEN}"
        shown_env.append(item)
    for number, override in enumerate(overrides, 1):
        key, _, value = override.partition("=")
        if is_secret(key, value) or any(word in override for word in _FREE_TEXT):
            variables[f"{OVERRIDE_PREFIX}{number}"], override = value, f"{key}={HIDDEN}"
        shown.append(override)
    return Handover(replace(options, env=shown_env), shown, variables)


def take_over(options: LaunchOptions, overrides: Sequence[str]) -> tuple[LaunchOptions, list[str]]:
    """In the job, puts back what `hand_over` has left out."""
    env = [_filled(item, _VARIABLE_PREFIX + item.partition("=")[0]) for item in options.env or ()]
    filled = [_filled(override, f"{OVERRIDE_PREFIX}{number}") for number, override in enumerate(overrides, 1)]
    return replace(options, env=env or None), filled


def _filled(item: str, variable: str) -> str:
    name, _, value = item.partition("=")
    if value != HIDDEN:
        return item
    if variable not in os.environ:
        raise InputError(f"The value of {name} was left out of the script. Export it as {variable} before sbatch.")
    remember(name, os.environ[variable])
    return f"{name}={os.environ[variable]}"
