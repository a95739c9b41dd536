"""Whether a mesh divides a model and its batches, and which meshes do. Imports no JAX."""

import itertools
import math
from collections.abc import Iterable, Iterator

from longstride.trainer.config import Config
from longstride.trainer.parallel.axes import AXES, BATCH_AXES, GATHERED_AXES, Sizes, devices_along, passes, shown

Shapes = Iterable[tuple[int, int]]
"""A run's (batch size, seq_len)."""
_MOST_DEVICES, _MOST_MESHES = 2**20, 200_000
"""The limits of a search for meshes. 5,120 devices have 18,018 meshes."""


def fit_problems(config: Config, sizes: Sizes, shapes: Shapes) -> list[str]:
    """Why a mesh does not fit, as messages. The last message names the nearest layout that fits, if there is one."""
    shapes = list(shapes)
    if not (problems := list(_problems(config, sizes, shapes, copies=config.mesh.fsdp == "auto"))):
        return []

    turns = passes(sizes, config.train.microbatches)
    for fewer in range(min(turns - 1, min(shapes)[0] // devices_along(sizes, BATCH_AXES), _MOST_MESHES), 0, -1):
        train = config.train.model_copy(update={"microbatches": fewer * sizes["pipeline"]})
        if not any(_problems(config.model_copy(update={"train": train}), sizes, shapes, config.mesh.fsdp == "auto")):
            return [*problems, f"It fits this mesh with: train.microbatches={train.microbatches}"]

    def distance(other: Sizes) -> float:
        return sum(abs(math.log(other[axis] / sizes[axis])) for axis in AXES)

    if nearest := min(fitting_meshes(config, devices_along(sizes, AXES), shapes), key=distance, default=None):
        problems.append(f"The nearest mesh that fits: {' '.join(overrides(nearest, sizes))}")
    return problems


def config_shapes(config: Config) -> list[tuple[int, int]]:
    """The (batch size, seq_len) of each of the config's phases. A batch-size ramp has further shapes between those."""
    shapes = [(config.train.batch_size, config.data.seq_len)]
    for phase in config.data.phases:
        shapes.append((phase.batch_size or shapes[-1][0], phase.seq_len or shapes[-1][1]))
    return shapes


def largest_shape(shapes: Shapes) -> tuple[int, int]:
    return max(shapes, key=lambda shape: (math.prod(shape), shape[1]))


def fitting_meshes(config: Config, devices: int, shapes: Shapes) -> Iterator[dict[str, int]]:
    """All the meshes that divide the model and the batches, and that shard the state."""
    meshes = itertools.islice(_meshes(devices, AXES), _MOST_MESHES * (devices <= _MOST_DEVICES))
    return (sizes for sizes in meshes if not any(_problems(config, sizes, shapes, copies=False)))


def replica_problem(config: Config, sizes: Sizes, shapes: Shapes) -> str | None:
    """Why the job could not go on with `launch.min_replicas` copies of the state, if it could not."""
    least, rows = config.launch.min_replicas, math.gcd(*(rows for rows, _ in shapes))
    if least is None:
        return None
    if least > sizes["data"]:
        return f"launch.min_replicas is {least}, but mesh.data is only {sizes['data']}."
    each = devices_along(sizes, BATCH_AXES) // sizes["data"] * passes(sizes, config.train.microbatches)
    if least == sizes["data"] or rows % (least * each) == 0:
        return None
    possible = " or ".join(str(count) for count in range(sizes["data"] - 1, 0, -1) if rows % (count * each) == 0)
    return (
        f"launch.min_replicas is {least}, but a batch of {rows:,} rows does not divide among {least} replicas that "
        f"each take a multiple of {each:,}. "
        + (f"Set it to {possible}, or make" if possible else "Make")
        + f" train.batch_size a multiple of {math.lcm(least, sizes['data']) * each:,}."
    )


def overrides(sizes: Sizes, now: Sizes) -> list[str]:
    """The command-line overrides that turn the mesh `now` into the mesh `sizes`."""
    return [f"mesh.{axis}={sizes[axis]}" for axis in AXES if axis in shown(sizes) or axis in shown(now)]


def _meshes(devices: int, axes: tuple[str, ...]) -> Iterator[dict[str, int]]:
    small = [size for size in range(1, math.isqrt(devices) + 1) if devices % size == 0]
    for size in sorted({*small, *(devices // size for size in small)}) if axes[1:] else [devices]:
        yield from ({axes[0]: size} | rest for rest in (_meshes(devices // size, axes[1:]) if axes[1:] else [{}]))


def _problems(config: Config, sizes: Sizes, shapes: Shapes, copies: bool) -> Iterator[str]:
    """With `copies`, devices that cannot split the state may each hold all of it."""
    model, experts = config.model, config.model.experts
    split = [
        ("model.heads", model.heads, ("tensor", "context")),
        ("model.delta_net.key_heads", model.delta_net.key_heads if model.delta_net else 0, ("tensor", "context")),
        ("model.kv_heads", model.kv_heads, ("tensor",)),
        ("model.mlp_dim", model.mlp_dim if not experts or experts.dense_layers or model.kinds else 0, ("tensor",)),
        ("model.experts.mlp_dim", experts.mlp_dim if experts else 0, ("tensor",)),
        ("the shared experts' width", experts.shared_width if experts and experts.shared_mlp_dim else 0, ("tensor",)),
        ("model.experts.count", experts.count if experts else 0, ("expert",)),
        ("model.vocab_size, once padded", model.padded_vocab, ("tensor",)),
        *((key, 0 if copies else size, GATHERED_AXES) for key, size in model.split_dims.items()),
    ]
    for name, size, axes in split:
        if size % devices_along(sizes, axes):
            yield f"{name} ({size:,}) is not a multiple of {_named(sizes, axes)} ({devices_along(sizes, axes)})."
    if sizes["expert"] > 1 and not experts:
        yield f"mesh.expert is {sizes['expert']}, but the model has no model.experts."
    turns = passes(sizes, config.train.microbatches)
    parts = devices_along(sizes, BATCH_AXES) * turns
    if uneven := sorted({rows for rows, _ in shapes if rows % parts}):
        each = "train.microbatches" + ", in whole passes of the pipeline" * (sizes["pipeline"] > 1)
        yield (
            f"A batch of {uneven[0]:,} rows does not divide into {parts:,} equal parts, for "
            f"{' and '.join(filter(None, [_named(sizes, BATCH_AXES), each * (turns > 1)]))}. "
            f"Make train.batch_size a multiple of {parts:,}, or use another mesh."
        )


def _named(sizes: Sizes, axes: tuple[str, ...]) -> str:
    return " x ".join(f"mesh.{axis}" for axis in axes if sizes[axis] > 1)
