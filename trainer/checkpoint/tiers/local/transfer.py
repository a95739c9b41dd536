"""Cuts the state into pieces, moves pieces between hosts by collectives, and puts the state together again.

It goes by each array's sharding alone. The replicas of a shard each take an equal slice of it, so a device copies no
more to its host than it must. A piece is a device's slices of all arrays, end to end. Call all of this on every
process, from the training thread.
"""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longstride.trainer.checkpoint.format import records
from longstride.trainer.checkpoint.restore import Wanted, abstract, in_groups, replica_axes
from longstride.trainer.checkpoint.tiers.local.placement import Keepers, Transfer

PIECE_FORMAT = 1
_CHUNK_BYTES = 256 << 20
Group = tuple[jax.ShapeDtypeStruct, ...]


def mesh_of(arrays: Mapping[str, Any]) -> Mesh:
    [mesh] = {array.sharding.mesh for array in arrays.values()}
    assert isinstance(mesh, Mesh)
    return mesh


def layout_of(arrays: Mapping[str, Any]) -> str:
    """A hash of all that decides what a piece holds."""
    sizes = mesh_of(arrays).shape

    def splits(array: Any) -> list[tuple[int, str]]:
        by_dimension = enumerate(array.sharding.spec)
        return [(dim, axis) for dim, axes in by_dimension for axis in jax.tree.leaves(axes) if sizes[axis] > 1]

    described = [(name, array.shape, array.dtype.name, splits(array)) for name, array in arrays.items()]
    axes = [(axis, size) for axis, size in sizes.items() if size > 1]
    return records.sha256(json.dumps([PIECE_FORMAT, axes, described]).encode())


def piece_bytes(wanted: Wanted) -> int:
    return sum(_slice_length(like) * int(like.dtype.itemsize) for like in wanted.values())


def cut(state: Mapping[str, jax.Array], keepers: Keepers) -> dict[int, list[np.ndarray]]:
    """Returns the pieces that this rank keeps, in host memory. The devices copy only one group of arrays at a time."""
    devices, pieces = mesh_of(state).devices.ravel(), defaultdict(list)
    kept = [{devices[keeper]: piece for piece, keeper in enumerate(copy)} for copy in keepers]
    for group in in_groups({name: abstract(array) for name, array in state.items()}):
        copies = _cutter(tuple(group.values()), keepers)(*(state[name] for name in group))
        found = [
            (piece_on[shard.device], shard.data)
            for piece_on, slices in zip(kept, copies, strict=True)
            for array in slices
            for shard in array.addressable_shards
        ]
        for _, data in found:
            data.copy_to_host_async()
        for piece, data in found:
            pieces[piece].append(np.asarray(data))
    return pieces


def assemble(pieces: Mapping[int, np.ndarray], wanted: Wanted) -> dict[str, jax.Array]:
    """`pieces` has at least those of this process's devices, as bytes."""
    mesh, restored, end = mesh_of(wanted), dict[str, jax.Array](), 0
    for group in in_groups(wanted):
        slices = []
        for like in group.values():
            start, end = end, end + _slice_length(like) * like.dtype.itemsize
            slices.append(_on_devices(mesh, {n: piece[start:end].view(like.dtype) for n, piece in pieces.items()}))
        restored |= dict(zip(group, jax.block_until_ready(_gatherer(tuple(group.values()))(*slices)), strict=True))
    return restored


def exchange(
    mesh: Mesh, transfers: Sequence[Transfer], pieces: Mapping[int, np.ndarray], size: int
) -> dict[int, np.ndarray]:
    """Carry out one round, and return the pieces that this process has received. Each has `size` bytes."""
    own, blank = _own_devices(mesh), np.zeros(size, np.uint8)
    outgoing = dict.fromkeys(own, blank) | {t.source: pieces[t.piece] for t in transfers if t.source in own}
    incoming = {own[t.target]: t.piece for t in transfers if t.target in own}
    received = {piece: np.empty(size, np.uint8) for piece in incoming.values()}
    pairs, rows = [(t.source, t.target) for t in transfers], PartitionSpec(mesh.axis_names)
    send = jax.jit(_per_device(lambda chunk: lax.ppermute(chunk, mesh.axis_names, pairs), mesh, rows, rows))
    for start in range(0, size, _CHUNK_BYTES):
        span = slice(start, start + _CHUNK_BYTES)
        arrived = send(_on_devices(mesh, {device: piece[span] for device, piece in outgoing.items()}))
        for shard in jax.block_until_ready(arrived).addressable_shards:
            if shard.device in incoming:
                received[incoming[shard.device]][span] = shard.data
    return received


@functools.cache
def _cutter(group: Group, keepers: Keepers) -> Any:
    mesh = group[0].sharding.mesh

    def own_slice(shard: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        if not (axes := replica_axes(like.sharding)):
            return shard.ravel()
        padded = jnp.pad(shard.ravel(), (0, -shard.size % _replicas(like)))
        parts = padded.reshape(_replicas(like), -1)
        return jnp.asarray(lax.dynamic_index_in_dim(parts, lax.axis_index(axes), keepdims=False))

    def copies(*shards: jax.Array) -> list[list[jax.Array]]:
        slices = list(map(own_slice, shards, group))
        return [slices, *(lax.ppermute(slices, mesh.axis_names, list(enumerate(copy))) for copy in keepers[1:])]

    specs = tuple(like.sharding.spec for like in group)
    return jax.jit(_per_device(copies, mesh, specs, PartitionSpec(mesh.axis_names)))


@functools.cache
def _gatherer(group: Group) -> Any:
    mesh = group[0].sharding.mesh

    def whole_shard(part: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        shape, axes = like.sharding.shard_shape(like.shape), replica_axes(like.sharding)
        return (lax.all_gather(part, axes, tiled=True) if axes else part)[: math.prod(shape)].reshape(shape)

    specs = tuple(like.sharding.spec for like in group)
    program = _per_device(
        lambda *parts: tuple(map(whole_shard, parts, group)), mesh, PartitionSpec(mesh.axis_names), specs
    )
    return jax.jit(program, out_shardings=tuple(like.sharding for like in group))


def _per_device(function: Any, mesh: Mesh, in_specs: Any, out_specs: Any) -> Any:
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def _replicas(like: jax.ShapeDtypeStruct) -> int:
    return math.prod(int(like.sharding.mesh.shape[axis]) for axis in replica_axes(like.sharding))


def _slice_length(like: jax.ShapeDtypeStruct) -> int:
    return -(-math.prod(map(int, like.sharding.shard_shape(like.shape))) // _replicas(like))


@functools.cache
def _own_devices(mesh: Mesh) -> dict[int, Any]:
    return {n: device for n, device in enumerate(mesh.devices.flat) if device.process_index == jax.process_index()}


def _on_devices(mesh: Mesh, vectors: Mapping[int, np.ndarray]) -> jax.Array:
    """One array, of which each device holds its own vector."""
    parts = [jax.device_put(vectors[number], device) for number, device in _own_devices(mesh).items()]
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return jax.make_array_from_single_device_arrays((mesh.size * parts[0].size,), sharding, parts)
