"""Takes fingerprints (checksums) of arrays in device memory, shard by shard, so that every replica is checked."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from longstride.data.base.errors import CheckFailedError, FaultError
from longstride.trainer.checkpoint.format.fingerprint import add, fingerprint, to_hex

Findings = dict[str, list[list[int]]]
"""By array, a row for each local shard: its replica, its fingerprint's two halves, and whether it is non-finite."""


class DriftError(FaultError):
    """Replicas of an array, which must be equal, are not."""


class NonFiniteError(CheckFailedError):
    """The state holds a NaN or an infinity."""


UNFIT = (DriftError, NonFiniteError)
"""The errors of a save which mean that the state itself is bad, so that training must not go on."""


def named_arrays(tree: Any) -> dict[str, Any]:
    """The leaves of a pytree by their paths, such as `params/layers/attention/q`."""
    leaves = jax.tree.flatten_with_path(tree)[0]
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
    if len(named) != len(leaves):
        raise ValueError("Two leaves of the tree have the same path once joined with '/'.")
    return named


def origin_of(index: tuple[slice, ...]) -> np.ndarray:
    return np.array([part.start or 0 for part in index], np.uint32)


class DeviceFingerprints:
    """Starts the work on the devices and returns at once, with no collective. The arrays may then be donated."""

    def __init__(self, arrays: Mapping[str, jax.Array]) -> None:
        with jax.set_mesh(None):  # Sorted, since ranks must compile in the same order.
            self._shards = {name: _inspect_shards(arrays[name]) for name in sorted(arrays)}

    def findings(self) -> Findings:
        return {
            name: [[replica, *np.asarray(found)[0].tolist()] for replica, found in shards]
            for name, shards in self._shards.items()
        }


def _inspect_shards(array: jax.Array) -> list[tuple[int, jax.Array]]:
    if not isinstance(array.sharding, NamedSharding):
        return [(s.replica_id, jax.jit(_inspect)(s.data, origin_of(s.index))) for s in array.addressable_shards]
    found = {shard.device: shard.data for shard in _inspect_on_mesh(array, array.sharding).addressable_shards}
    return [(shard.replica_id, found[shard.device]) for shard in array.addressable_shards]


@functools.partial(jax.jit, static_argnums=1)
def _inspect_on_mesh(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Gives a row for each device from one program, since separate calls would compile once for each device."""

    def on_one_device(piece: jax.Array) -> jax.Array:
        splits = itertools.zip_longest(piece.shape, tuple(sharding.spec)[: piece.ndim])
        return _inspect(piece, [jax.lax.axis_index(axes) * size if axes else 0 for size, axes in splits])

    rows = PartitionSpec(sharding.mesh.axis_names)
    program = jax.shard_map(on_one_device, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=rows, check_vma=False)
    return jnp.asarray(program(array))


def _inspect(piece: jax.Array, origin: Any) -> jax.Array:
    """One row: the fingerprint's two lanes, and whether a value is not finite."""
    not_finite = jnp.issubdtype(piece.dtype, jnp.floating) and ~jnp.isfinite(piece).all()
    return jnp.append(fingerprint(piece, origin), jnp.uint32(not_finite))[None]


def replica_fingerprints(ranks: list[Findings], name: str) -> dict[int, str]:
    lanes = defaultdict(list)
    for findings in ranks:
        for replica, first, second, _ in findings[name]:
            lanes[replica].append((first, second))
    return {replica: to_hex(add(parts)) for replica, parts in lanes.items()}


def fit_to_save(ranks: list[Findings]) -> dict[str, str]:
    """Returns each array's fingerprint. Raises if replicas differ, or if a value is not finite."""
    agreed = {}
    for name in ranks[0]:
        replicas = replica_fingerprints(ranks, name)
        agreed[name] = Counter(replicas.values()).most_common(1)[0][0]
        if odd := {replica for replica, value in replicas.items() if value != agreed[name]}:
            holders = [rank for rank, findings in enumerate(ranks) if any(row[0] in odd for row in findings[name])]
            raise DriftError(
                f"The replicas of {name} have drifted apart: replica {min(odd)}, on rank {holders[0]}"
                f"{' and others' if holders[1:] else ''}, differs. A device may be faulty. The state was not saved."
            )
        if any(row[3] for findings in ranks for row in findings[name]):
            raise NonFiniteError(f"{name} holds values that are not finite. The state was not saved.")
    return agreed
