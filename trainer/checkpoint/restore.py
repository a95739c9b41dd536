"""Brings a stored step onto any mesh, and checks it there against the fingerprints taken at the save."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from longstride.data.base.errors import InputError
from longstride.trainer.checkpoint.format import arrays
from longstride.trainer.checkpoint.format.device_fingerprints import (
    DeviceFingerprints,
    Findings,
    named_arrays,
    replica_fingerprints,
)
from longstride.trainer.checkpoint.format.files import on_disk
from longstride.trainer.checkpoint.format.pieces import check_fingerprint, root_cause
from longstride.trainer.checkpoint.format.records import DamageError
from longstride.trainer.checkpoint.format.stored import ARRAYS_FOLDER, StoredStep
from longstride.trainer.distributed.peers import Peers

Wanted = dict[str, jax.ShapeDtypeStruct]
_GROUP_BYTES = 256 << 20
T = TypeVar("T")


def restore_tree(stored: StoredStep, target: T, peers: Peers | None = None, scratch: Path | None = None) -> T:
    """Restores all or some of a checkpoint's arrays, and verifies them on the devices.

    `target` is a pytree that names the arrays, and whose leaves give their shape, dtype and sharding. Call it on every
    process, from the thread that launches collectives. A step behind a URL is first copied to `scratch`, which all
    processes must see.
    """
    peers = peers or Peers()
    wanted = {name: abstract(leaf) for name, leaf in named_arrays(target).items()}
    check_layout(stored, wanted)
    shared = {name: like for name, like in wanted.items() if peers.size > 1 and replica_axes(like.sharding)}
    to_read = wanted | {name: _one_replica(like, turn) for turn, (name, like) in enumerate(shared.items())}
    restored: dict[str, jax.Array] = {}
    with on_disk(stored, peers, scratch) as local:
        peers.together(f"read step {stored.step}", lambda: restored.update(_read(local, to_read)))
    restored |= _spread(restored, shared)
    check_restored(stored, restored, peers)
    tree: T = jax.tree.unflatten(jax.tree.structure(target), [restored[name] for name in wanted])
    return tree


def check_restored(stored: StoredStep, restored: Mapping[str, jax.Array], peers: Peers) -> None:
    """Raise on all processes unless every replica of every array has the fingerprint that was saved."""

    def check(ranks: list[Findings]) -> None:
        for name in restored:
            for found in replica_fingerprints(ranks, name).values():
                check_fingerprint(stored, name, found)

    peers.decide(f"check step {stored.step}", lambda: DeviceFingerprints(restored).findings(), check)


def check_layout(stored: StoredStep, wanted: Mapping[str, jax.ShapeDtypeStruct], complete: str | None = None) -> None:
    """Stored arrays whose names start with `complete` must all be wanted. Others may be left out."""
    problems = [
        f"  {name}: in the checkpoint, but not in the model"
        for name in stored.arrays
        if complete is not None and name.startswith(complete) and name not in wanted
    ]
    for name, like in wanted.items():
        record = stored.arrays.get(name)
        if record is None or (record.shape, record.dtype) != (like.shape, like.dtype.name):
            held = f"{record.dtype}{list(record.shape)}" if record else "absent"
            problems.append(f"  {name}: {held} in the checkpoint, but {like.dtype.name}{list(like.shape)} is needed")
    if problems:
        more = [f"  and {len(problems) - 8} more"] if len(problems) > 8 else []
        raise InputError("\n".join([f"{stored.location} does not fit this model:", *problems[:8], *more]))


def abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    sharding = getattr(leaf, "sharding", None) or jax.device_put(0, jax.local_devices()[0]).sharding
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


def _read(stored: StoredStep, wanted: Wanted) -> dict[str, jax.Array]:
    restored: dict[str, jax.Array] = {}
    for group in in_groups({name: like for name, like in wanted.items() if like.sharding.addressable_devices}):
        restored |= _read_group(stored, group)
    return restored


def in_groups(wanted: Wanted) -> Iterator[Wanted]:
    """Yields a few arrays at a time, to bound the memory of work that copies all its input, as Orbax does."""
    group: Wanted = {}
    size = 0
    for name, like in wanted.items():
        group[name] = like
        size += math.prod(like.sharding.shard_shape(like.shape)) * like.dtype.itemsize
        if size >= _GROUP_BYTES:
            yield group
            group, size = {}, 0
    if group:
        yield group


def _read_group(stored: StoredStep, group: Wanted) -> dict[str, jax.Array]:
    try:
        restored = arrays.read(stored.folder.path / ARRAYS_FOLDER, group)
        for name, like in group.items():
            array = restored[name]  # For an array that its metadata lacks, Orbax hands the request back.
            if not isinstance(array, jax.Array) or (array.shape, array.dtype) != (like.shape, like.dtype):
                raise ValueError("it is absent, or its stored shape or type has changed")
        return restored
    except Exception as error:  # Orbax raises a bare Exception, and does not say for which array.
        if len(group) == 1:
            [name] = group
            raise DamageError(f"{stored.location}: array {name} cannot be read: {root_cause(error)}") from error
    return {name: _read_group(stored, {name: like})[name] for name, like in group.items()}


def replica_axes(sharding: Any) -> tuple[str, ...]:
    """The mesh axes along which an array is repeated."""
    if not isinstance(sharding, NamedSharding):
        return ()
    used = jax.tree.leaves(tuple(sharding.spec))
    return tuple(axis for axis, size in sharding.mesh.shape.items() if size > 1 and axis not in used)


def _one_replica(like: jax.ShapeDtypeStruct, turn: int) -> jax.ShapeDtypeStruct:
    """Places the array on one of its replicas. The replicas take turns, so that all hosts share the reading."""
    mesh, repeated = like.sharding.mesh, replica_axes(like.sharding)
    devices = mesh.devices
    for position, axis in enumerate(mesh.axis_names):
        if axis in repeated:
            turn, chosen = divmod(turn, mesh.shape[axis])
            devices = np.take(devices, [chosen], axis=position)
    sharding = NamedSharding(Mesh(devices, mesh.axis_names), like.sharding.spec)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)


def _spread(read: Mapping[str, jax.Array], wanted: Wanted) -> dict[str, jax.Array]:
    """Send each array from the replica that read it to the others, as an integer sum with their zeros: that keeps
    every bit, which a sum of floats would not (-0.0 + 0.0 is 0.0)."""
    spread: dict[str, jax.Array] = {}
    for mesh in dict.fromkeys(like.sharding.mesh for like in wanted.values()):
        on_mesh = {name: like for name, like in wanted.items() if like.sharding.mesh == mesh}
        specs = {name: like.sharding.spec for name, like in on_mesh.items()}

        def total(parts: dict[str, jax.Array]) -> dict[str, jax.Array]:
            return {name: _sum_bits(part, replica_axes(wanted[name].sharding)) for name, part in parts.items()}

        program = jax.shard_map(total, mesh=mesh, in_specs=(specs,), out_specs=specs, check_vma=False)
        padded = {name: _with_zeros(read.get(name), like) for name, like in on_mesh.items()}
        shardings = {name: like.sharding for name, like in on_mesh.items()}
        spread |= jax.jit(program, donate_argnums=0, out_shardings=shardings)(padded)
    return spread


def _with_zeros(array: jax.Array | None, like: jax.ShapeDtypeStruct) -> jax.Array:
    held = {} if array is None else {shard.device: shard.data for shard in array.addressable_shards}
    zeros = np.zeros(like.sharding.shard_shape(like.shape), like.dtype)
    shards = [held[d] if d in held else jax.device_put(zeros, d) for d in like.sharding.addressable_devices]
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)


def _sum_bits(part: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    if part.dtype == jnp.bool_:
        return jnp.asarray(jax.lax.psum(part.astype(jnp.uint32), axes), jnp.bool_)
    bits = jax.lax.bitcast_convert_type(part, jnp.dtype(f"uint{8 * part.dtype.itemsize}"))
    return jax.lax.bitcast_convert_type(jax.lax.psum(bits.astype(jnp.uint32), axes).astype(bits.dtype), part.dtype)
