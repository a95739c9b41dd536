"""Counts the devices, and tests a matmul on each and an all-reduce over all."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longstride.data.base.units import format_bytes
from longstride.tools.doctor.findings import Finding, verdict, who
from longstride.tools.doctor.survey import Record, survey
from longstride.tools.planner.figures import format_flop_rate, format_rate
from longstride.tools.planner.machine import same_device
from longstride.trainer.config.cluster import ClusterConfig
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.parallel.gpu_specs import peak_flops
from longstride.trainer.parallel.setup import gpu_memory_fraction

SLOW_SHARE = 0.8
"""A GPU below this share of the median FLOP/s fails, since every step waits for the slowest device."""
LOW_SHARE = 0.4
"""A median below this share of the data sheet's FLOP/s gets a warning."""
_ROUNDS = 3


def count_devices(peers: Peers, cluster: ClusterConfig) -> Finding:
    def measure() -> Record:
        devices = jax.local_devices()
        limit = (devices[0].memory_stats() or {}).get("bytes_limit")
        return {
            "count": len(devices),
            "kind": devices[0].device_kind,
            "memory": limit and limit / gpu_memory_fraction(),
            "host_memory": psutil.virtual_memory().total,
        }

    return survey(peers, "counting devices", measure, partial(judge_count, cluster))


def judge_count(cluster: ClusterConfig, records: list[Record]) -> Finding:
    on_host = Counter[str]()
    for record in records:
        on_host[record["host"]] += record["count"]
    kind, failures = records[0]["kind"], []
    if cluster.gpu and not same_device(kind, cluster.gpu):
        failures.append(f"cluster.gpu is {cluster.gpu}, but the devices are {kind}.")
    if cluster.hosts and cluster.hosts != len(on_host):
        failures.append(f"cluster.hosts is {cluster.hosts:,}, but the job has {len(on_host):,}.")
    failures += [
        f"cluster.gpus_per_host is {cluster.gpus_per_host}, but {host} has {count}."
        for host, count in on_host.items()
        if cluster.gpus_per_host not in (None, count)
    ]
    memory = int(min(record["memory"] or record["host_memory"] / on_host[record["host"]] for record in records))
    return verdict(
        "devices",
        f"{on_host.total():,} x {kind} with {format_bytes(memory)}; "
        f"processes: {len(records):,}; hosts: {len(on_host):,}.",
        failures=failures,
        device_kind=kind,
        devices=on_host.total(),
        hosts=len(on_host),
        device_memory=memory,
    )


def check_products(peers: Peers, dtype: str) -> Finding:
    kind = jax.local_devices()[0].device_kind
    judge = partial(judge_products, peak=peak_flops(kind, dtype), shared_cores=_on_cpu())
    return survey(peers, "multiplying matrices", lambda: {"devices": _multiply_on_each(dtype)}, judge)


def judge_products(records: list[Record], peak: float | None, shared_cores: bool) -> Finding:
    """CPU devices share their cores with everything else, so a slow one is only worth a warning."""
    devices = [{"rank": r["rank"], "host": r["host"], **device} for r in records for device in r["devices"]]
    usual, slowest = statistics.median_high(d["flops"] for d in devices), min(d["flops"] for d in devices)
    wrong = [f"{who(d)}: device {d['id']} gave a wrong product." for d in devices if not d["right"]]
    slow = [
        f"{who(d)}: device {d['id']} is slow, at {format_flop_rate(d['flops'])}."
        for d in devices
        if d["flops"] < SLOW_SHARE * usual
    ]
    low = []
    if peak and usual < LOW_SHARE * peak:
        low.append(f"The data sheet gives {format_flop_rate(peak)}. Look at the power limit and the clocks.")
    return verdict(
        "matrix product",
        f"Median {format_flop_rate(usual)}, slowest {format_flop_rate(slowest)}.",
        failures=wrong if shared_cores else wrong + slow,
        warnings=slow if shared_cores else low,
        matmul_flops=slowest,
        each_device=devices,
    )


def multiply(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision="highest", preferred_element_type=jnp.float32)


def check_collective(peers: Peers) -> Finding:
    """Sum small whole numbers over all devices, and look at every device's own copy of the result."""
    count, length = jax.device_count(), 2**18 if _on_cpu() else 2**26
    if count == 1:
        return Finding("collective", "skipped", "There is one device.")

    def measure() -> Record:
        mesh, split = Mesh(np.array(jax.devices()), ("all",)), PartitionSpec("all")
        pattern = (np.arange(length, dtype=np.int32) % 7).astype(np.float32)[None]
        own = [jax.device_put(pattern + device.id % 5, device) for device in jax.local_devices()]
        parts = jax.make_array_from_single_device_arrays((count, length), NamedSharding(mesh, split), own)
        total = jax.jit(jax.shard_map(add_up, mesh=mesh, in_specs=split, out_specs=split))
        seconds, sums = _best_time(lambda: total(parts), repeats=1)
        expected = count * pattern + sum(device.id % 5 for device in jax.devices())
        wrong = [shard.device.id for shard in sums.addressable_shards if not np.array_equal(shard.data, expected)]
        return {"seconds": seconds, "wrong": wrong}

    def judge(records: list[Record]) -> Finding:
        seconds = max(record["seconds"] for record in records)
        rate = 2 * (count - 1) / count * 4 * length / seconds
        summary = f"An all-reduce of {format_bytes(4 * length)} a device: {format_rate(rate)} of bus bandwidth."
        wrong = [f"{who(record)}: device {i} got a wrong sum." for record in records for i in record["wrong"]]
        return verdict("collective", summary, failures=wrong, seconds=seconds, bus_bandwidth=rate)

    return survey(peers, "an all-reduce", measure, judge)


def add_up(part: jax.Array) -> jax.Array:
    return jax.lax.psum(part, "all")  # type: ignore[no-any-return]


def _multiply_on_each(dtype: str) -> list[Record]:
    """Small whole numbers make the matmul exact in any precision, so Freivalds' test needs no tolerance."""
    size, repeats = (512, 4) if _on_cpu() else (4096, 200)
    random = np.random.default_rng(0)
    left, right = random.integers(-4, 5, (2, size, size), np.int8)
    probe = random.integers(1, 1000, size).astype(np.float64)
    expected, product = left @ (right @ probe), jax.jit(multiply)
    results = []
    for device in jax.local_devices():
        operands = [jax.device_put(matrix.astype(jnp.dtype(dtype)), device) for matrix in (left, right)]
        seconds, result = _best_time(partial(product, *operands), repeats)
        is_right = bool(np.array_equal(np.asarray(result) @ probe, expected))
        results.append({"id": device.id, "flops": 2 * size**3 / seconds, "right": is_right})
    return results


def _best_time(compute: Callable[[], jax.Array], repeats: int) -> tuple[float, Any]:
    """Returns the seconds of one call in the fastest of a few rounds after a warm-up, and the last result."""
    result, times = compute().block_until_ready(), []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(repeats):
            result = compute()
        result.block_until_ready()
        times.append((time.perf_counter() - start) / repeats)
    return min(times), result


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"
