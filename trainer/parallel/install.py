"""Refuses versions of JAX, Flax and the CUDA plugin that cannot work together, before any of them is imported."""

import functools
import logging
import sys
from collections.abc import Iterable, Mapping
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from longstride.data.base.errors import InputError

log = logging.getLogger(__name__)

OLDEST = {"jax": "0.10.2", "jaxlib": "0.10.1", "flax": "0.12.8"}
TESTED_JAX, TESTED_FLAX = ("0.12.1", "0.12.12") if sys.version_info >= (3, 12) else ("0.10.2", "0.12.8")
NEWEST_JAX = {"0.12.8": "0.11.0", "0.12.9": "0.11.1", "0.12.12": "0.12.1"}
"""The newest JAX that works with each Flax and those before it. Flax uses JAX's internals and sets no upper bound."""
PLUGINS = tuple(f"jax-cuda{cuda}-{part}" for cuda in (12, 13) for part in ("plugin", "pjrt"))


def check_install(needs_plugin: bool = False) -> None:
    """Refuses versions known to conflict. Without `needs_plugin`, a CUDA plugin of the wrong version is a warning."""
    found = installed((*OLDEST, *PLUGINS))
    if problem := _conflict(found):
        pins = [f"{name}=={TESTED_JAX}" for name in ("jax", "jaxlib", *PLUGINS) if name in found or name in OLDEST]
        raise InputError(f"{problem}. Run: pip install {' '.join(pins)} flax=={TESTED_FLAX}")
    if odd := [name for name in PLUGINS if name in found and _release(found[name]) != _release(found["jaxlib"])]:
        pins = [f"{name}=={found['jaxlib']}" for name in odd]
        problem = f"{odd[0]} {found[odd[0]]} does not work with jaxlib {found['jaxlib']}"
        if needs_plugin:
            raise InputError(f"{problem}. Run: pip install {' '.join(pins)}")
        log.warning(f"{problem}. For GPUs, run: pip install {' '.join(pins)}")


@functools.cache
def has_cuda_plugin() -> bool:
    return any("cuda" in plugin.name for plugin in metadata.entry_points(group="jax_plugins"))


def installed(names: Iterable[str]) -> dict[str, str]:
    """The versions of those of these packages that are installed."""
    return {name: found.version for name in names if (found := next(iter(metadata.distributions(name=name)), None))}


def _conflict(found: Mapping[str, str]) -> str | None:
    for name, oldest in OLDEST.items():
        if name not in found:
            return f"{name} is not installed"
        if _release(found[name]) < _release(oldest):
            return f"{name} {found[name]} is too old"
    newest = next((jax for flax, jax in NEWEST_JAX.items() if _release(found["flax"]) <= _release(flax)), None)
    if newest and _release(found["jax"]) > _release(newest):
        return f"jax {found['jax']} is too new for flax {found['flax']}"
    for needed in map(Requirement, metadata.requires("jax") or ()):
        if needed.name == "jaxlib" and not needed.marker and not needed.specifier.contains(found["jaxlib"], True):
            return f"jaxlib {found['jaxlib']} does not work with jax {found['jax']}"
    return None


def _release(version: str) -> Version:
    """A nightly or a vendor's build counts as the release that it is named for."""
    return Version(Version(version).base_version)
