"""Where each weight lives on the mesh, and every collective that the model launches.

The model runs under `shard_map`, so it sees one device's part of each array and nothing moves unless it is moved here.
Between sublayers the activations are [tokens, dim], and the devices along `context` and `tensor` hold different tokens.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from longstride.trainer.parallel.axes import AXES, GATHERED_AXES, MESH_AXES

Axes = tuple[str, ...]


@dataclass(frozen=True)
class Sharding:
    sizes: tuple[int, ...]
    """The size of each mesh axis."""
    splits_weights: bool
    """Whether `GATHERED_AXES` shard the weights. Otherwise each device along them holds a copy."""
    reduce_dtype: str

    def size(self, axis: str) -> int:
        return self.sizes[AXES.index(axis)]

    def spec(self, axes: Axes) -> PartitionSpec:
        """The partition spec of a weight with these logical axes."""
        used = self._in_use([*GATHERED_AXES * self.splits_weights, *(a for a in AXES if a not in GATHERED_AXES)])
        return PartitionSpec(*(tuple(name for name in used if axis in MESH_AXES[name].splits) or None for axis in axes))

    @property
    def gathers(self) -> bool:
        """Whether weights must be gathered before they are used."""
        return self.splits_weights and bool(self._in_use(GATHERED_AXES))

    def gathered_axis(self, axes: Axes) -> int | None:
        """Which of a weight's axes is split along the gathered axes."""
        return next((i for i, axis in enumerate(axes) if self.gathers and axis in MESH_AXES["fsdp"].splits), None)

    def gather_weight(self, shard: Array, axis: int = 0, along: Axes = GATHERED_AXES) -> Array:
        gather = partial(lax.all_gather, axis_name=self._in_use(along), axis=axis, tiled=True)
        return _as_bytes(gather, shard) if self._in_use(along) else shard

    @property
    def travel_dtype(self) -> str:
        """The dtype in which gradients are sent."""
        return "bfloat16" if self.reduce_dtype == "mixed" else self.reduce_dtype

    def scatter_gradient(self, whole: Array, axis: int = 0, along: Axes = GATHERED_AXES) -> Array:
        """Reduce-scatters a gradient. Returns this device's shard of the sum, in float32."""
        if not self._in_use(along):
            return whole
        return self.receive_gradient(self.send_gradient(whole, axis, along))

    def send_gradient(self, whole: Array, axis: int = 0, along: Axes = GATHERED_AXES) -> Array:
        """Starts a reduce-scatter. A ring rounds its sum at every hop, so `mixed` uses an all-to-all and sums later."""
        whole, along = whole.astype(self.travel_dtype), self._in_use(along)
        if self.reduce_dtype != "mixed":
            return lax.psum_scatter(whole, along, scatter_dimension=axis, tiled=True)  # type: ignore[no-any-return]
        parts = whole.reshape(*whole.shape[:axis], math.prod(map(self.size, along)), -1, *whole.shape[axis + 1 :])
        return lax.all_to_all(jnp.moveaxis(parts, axis, 0), along, 0, 0, tiled=True)  # type: ignore[no-any-return]

    def receive_gradient(self, sent: Array) -> Array:
        return sent.sum(axis=0, dtype=jnp.float32) if self.reduce_dtype == "mixed" else sent.astype(jnp.float32)

    def exchange(self, x: Array, along: str, split: int = 0, join: int = 0) -> Array:
        """An all-to-all: each device gets its part of every device's axis `split`, and joins them along axis `join`."""
        return _as_bytes(partial(lax.all_to_all, axis_name=along, split_axis=split, concat_axis=join, tiled=True), x)

    def shift(self, x: Array, hops: int) -> Array:
        """Sends `x` this many hops round the ring of pipeline stages."""
        stages = self.size("pipeline")
        pairs = [(stage, (stage + hops) % stages) for stage in range(stages)]
        return lax.ppermute(x, "pipeline", pairs) if hops % stages else x

    def whole_rows(self, x: Array) -> Array:
        """All-gathers the pieces of each row along `context`."""
        return x if self.size("context") == 1 else lax.all_gather(x, "context", axis=1, tiled=True)

    def trade_for_rows(self, x: Array) -> Array:
        """An all-to-all along `context`, from a piece of every row to some whole rows. To make the shares equal, rows
        are added: zeros for ids, which makes them padding, and otherwise copies of the last row."""
        padding = [(0, -len(x) % self.size("context"))] + [(0, 0)] * (x.ndim - 1)
        mode = "constant" if jnp.issubdtype(x.dtype, jnp.integer) else "edge"
        return self.exchange(jnp.pad(x, padding, mode), "context", split=0, join=1)

    def trade_rows_back(self, x: Array, rows: int) -> Array:
        return self.exchange(x, "context", split=1, join=0)[:rows]

    def gather_tokens(self, x: Array) -> Array:
        return x if self.size("tensor") == 1 else lax.all_gather(x, "tensor", tiled=True)

    def scatter_tokens(self, partial_sums: Array) -> Array:
        return partial_sums if self.size("tensor") == 1 else lax.psum_scatter(partial_sums, "tensor", tiled=True)

    def own_tokens(self, x: Array) -> Array:
        """The part that `scatter_tokens` leaves on this device."""
        return x.reshape(self.size("tensor"), -1, *x.shape[1:])[self.tensor_index()]

    def tensor_index(self) -> Array | int:
        return 0 if self.size("tensor") == 1 else lax.axis_index("tensor")

    def sum(self, x: Array, axes: Axes) -> Array:
        return lax.psum(x, self._in_use(axes)) if self._in_use(axes) else x

    def max(self, x: Array, axes: Axes) -> Array:
        return lax.pmax(x, self._in_use(axes)) if self._in_use(axes) else x

    def sum_copies(self, gradient: Array, spec: PartitionSpec, exactly: bool = False) -> Array:
        """Add up the gradients of all the devices that hold this same part of a weight."""
        copies = self._in_use([axis for axis in AXES if axis not in jax.tree.leaves(tuple(spec))])
        dtype = "float32" if exactly or self.reduce_dtype == "mixed" else self.reduce_dtype
        return lax.psum(gradient.astype(dtype), copies).astype(jnp.float32) if copies else gradient

    def map_whole_matrices(self, function: Callable[[Array], Array], shards: Array, axes: Axes) -> Array:
        """Apply a function of whole matrices to [count, rows, columns] shards of a weight with these logical axes.

        Devices that split the matrices trade shards for whole ones, and devices that hold copies each take a share.
        """
        *stacked, rows, columns = (tuple(jax.tree.leaves(entry)) for entry in self.spec(axes))
        copies = tuple(axis for axis in AXES if axis not in jax.tree.leaves((stacked, rows, columns)))
        trades = [(names, n) for n, names in ((1, rows), (2, columns)) if math.prod(map(self.size, names)) > 1]
        padding = -len(shards) % math.prod(map(self.size, (*copies, *rows, *columns)))
        x = jnp.pad(shards, [(0, padding), (0, 0), (0, 0)])
        x = x.reshape(math.prod(map(self.size, copies)), -1, *x.shape[1:])[lax.axis_index(copies) if copies else 0]
        x = lax.optimization_barrier(x)  # Or jax 0.10 gives the parts of one exchange different layouts, and fails.
        for names, n in trades:
            x = lax.all_to_all(x, names, 0, n, tiled=True)
        x = function(x)
        for names, n in reversed(trades):
            x = lax.all_to_all(x, names, n, 0, tiled=True)
        return (lax.all_gather(x, copies, tiled=True) if copies else x)[: len(shards)]

    def _in_use(self, axes: Iterable[str]) -> Axes:
        return tuple(axis for axis in axes if self.size(axis) > 1)


def _as_bytes(collective: Callable[[Array], Array], x: Array) -> Array:
    """XLA widens fp8 for a collective, but leaves bytes alone."""
    return collective(x) if x.dtype.itemsize > 1 else collective(x.view(jnp.uint8)).view(x.dtype)
