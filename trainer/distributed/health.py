"""Runs a few matmuls on this process's own devices, to detect silent data corruption and to measure their speed."""

import functools
import time
from collections import deque

import jax
import jax.numpy as jnp
import numpy as np

from longstride.data.base.errors import FaultError
from longstride.data.base.lock import machine_name
from longstride.trainer.distributed.peers import Peers

PROBE_EVERY = 16
"""Steps between two timings. Counting steps makes all ranks pause together."""
_REMEMBERED = 10


class DeviceProbe:
    def __init__(self) -> None:
        size, self._repeats, dtype = (128, 8, "float32") if jax.default_backend() == "cpu" else (2048, 100, "bfloat16")
        self._matrix = np.random.default_rng(0).integers(-4, 5, (size, size), np.int8)
        self._operands = [jax.device_put(self._matrix.astype(dtype), device) for device in jax.local_devices()]
        self._seconds: deque[float] = deque(maxlen=_REMEMBERED)

    def check(self, peers: Peers) -> None:
        """Raises FaultError on all ranks if a device of any computes wrongly."""

        def judge(ranks: list[str | None]) -> None:
            for rank, fault in enumerate(ranks):
                if fault:
                    raise FaultError(f"Rank {rank} computes wrong results: {fault}.")

        peers.decide("the health check", self._find_fault, judge)

    def measure(self) -> tuple[float, float] | None:
        """Time the idle devices once. Returns the best and the second worst of the last ten times, once it has ten."""
        started = time.perf_counter()
        jax.block_until_ready([sum_products(operand, self._repeats) for operand in self._operands])
        self._seconds.append(round(time.perf_counter() - started, 6))
        return (min(self._seconds), sorted(self._seconds)[-2]) if len(self._seconds) == _REMEMBERED else None

    def _find_fault(self) -> str | None:
        """Small whole numbers make the matmuls exact, and Freivalds' test checks them with one vector."""
        vector = np.random.default_rng(1).integers(1, 1000, len(self._matrix)).astype(np.float64)
        once = self._matrix @ vector
        expected = self._repeats * (self._matrix @ once) + self._repeats // 2 * once.sum()
        for operand in self._operands:
            if not np.array_equal(np.asarray(sum_products(operand, self._repeats)) @ vector, expected):
                return f"{operand.device} on {machine_name()} got a matmul wrong in the health check"
        return None


@functools.partial(jax.jit, static_argnums=1)
def sum_products(matrix: jax.Array, repeats: int) -> jax.Array:
    def add(turn: jax.Array, total: jax.Array) -> jax.Array:
        varied = matrix + (turn % 2).astype(matrix.dtype)  # Or the compiler would multiply only once.
        return total + jnp.matmul(varied, matrix, preferred_element_type=jnp.float32)

    return jnp.asarray(jax.lax.fori_loop(0, repeats, add, jnp.zeros(matrix.shape, jnp.float32)))
