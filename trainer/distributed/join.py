"""Makes this process one of a job's ranks, and checks that all ranks have the same versions, config and devices."""

import contextlib
import json
import logging
import math
import os
import platform
import re
import threading
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from longstride.data.base.errors import CheckFailedError, FaultError, InputError
from longstride.data.base.lock import ADVICE, can_lock, machine_name, try_lock
from longstride.data.base.redaction import redact
from longstride.trainer.config import Config
from longstride.trainer.config.changes import flatten
from longstride.trainer.distributed import cuda_libraries, numa, shared_files
from longstride.trainer.distributed.gpus import own_gpus, pci_addresses, visible_gpus
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.distributed.rank_info import RankInfo, find_rank_info, is_loopback, unused_slurm_tasks
from longstride.trainer.distributed.rendezvous import LocalRank, Member, connect, rendezvous
from longstride.trainer.parallel.install import PLUGINS, check_install, installed
from longstride.trainer.parallel.setup import expects_gpu

log = logging.getLogger(__name__)

_PACKAGES = ("longstride", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tensorstore", "grain", "numpy")
_MAY_DIFFER = ("data.cache.", "checkpoint.local.dir")
_JAX_HEARTBEAT_MARGIN = 70  # JAX aborts without saying who is at fault, so the supervisor must notice first.
_WAITED_FOR_A_PEER = re.compile(r"DEADLINE_EXCEEDED|timed out with key|Getting local topologies failed")


@contextlib.contextmanager
def joined(config: Config) -> Iterator[Peers]:
    """Join the job, and leave it in step with the others: a rank aborts if rank 0 exits before it has left."""
    peers = join(config)
    try:
        yield peers
    except (InputError, CheckFailedError):
        leave(peers, patience=3)  # The others usually have the same error, and should live to report it.
        raise
    leave(peers)


def join(config: Config) -> Peers:
    info, wanted = find_rank_info(os.environ), config.launch.devices_per_process
    if (tasks := unused_slurm_tasks(os.environ)) > 1:
        log.warning("SLURM_NTASKS is %d, but srun did not start this process, so it runs alone.", tasks)
    local = LocalRank()
    if info.size > 1:
        log.info("Rank %d of %d (%s), joining at %s", info.rank, info.size, info.origin, info.coordinator)
        local = rendezvous(info, _describe(info, config), config.launch.deadlines.join)
    check_install(needs_plugin=expects_gpu())  # After the rendezvous, which blames a host whose versions differ.
    gpus = visible_gpus(os.environ)
    own = own_gpus(os.environ, gpus, local, wanted)
    _prepare_for_gpus(range(gpus) if own is None else own)
    peers = _start_jax(info, config, own)
    try:
        # JAX gives the ranks only two minutes to meet once the first has started its devices.
        peers.together("loading CUDA", cuda_libraries.load_plugin if gpus else lambda: None)
        needs_gpus = gpus > 0 and (wanted is not None or expects_gpu())
        peers.decide("counting devices", _local_devices, lambda found: check_devices(found, wanted, needs_gpus))
        _check_cuda_libraries(config, peers)
    except (FaultError, InputError):
        leave(peers, patience=3)
        raise
    return peers


def leave(peers: Peers, patience: float = 60.0) -> None:
    """Disconnect once all ranks are ready to, or give up waiting for them."""
    if peers.size > 1:
        import jax

        farewell = threading.Thread(target=jax.distributed.shutdown, name="leave", daemon=True)
        farewell.start()
        farewell.join(patience)


def check_devices(found: list[tuple[str, int, str]], wanted: int | None, expect_gpus: bool) -> None:
    """`found` has each rank's host, number of devices and their kind; or 0, and the error with which JAX failed.

    JAX starts its devices on all ranks together. When it fails on one, the others fail too, from waiting for it.
    """
    if failed := [(rank, host, error) for rank, (host, count, error) in enumerate(found) if count == 0]:
        # One that waited in the CPU's backend has passed over its GPUs.
        rank, host, error = min(failed, key=lambda f: (bool(_WAITED_FOR_A_PEER.search(f[2])), "'cpu'" not in f[2]))
        raise FaultError(f"Rank {rank} on {host} cannot start its devices: {error}")
    seen = Counter((count, kind) for _, count, kind in found)
    usual_count, usual_kind = max(seen, key=lambda devices: (devices[1] != "cpu", seen[devices], devices[0]))
    for rank, (host, count, kind) in enumerate(found):
        has = f"Rank {rank} on {host} has {count} {kind} devices"
        if wanted and count != wanted:
            raise FaultError(f"{has}, but {wanted} were expected (launch.devices_per_process).")
        if expect_gpus and kind == "cpu":
            raise FaultError(f"{has}: JAX cannot use its GPUs. To run on the CPU, set JAX_PLATFORMS=cpu.")
        if (count, kind) != (wanted or usual_count, usual_kind):
            raise FaultError(f"{has}, but {usual_count} {usual_kind} were expected, as on the other ranks.")


def check_shared_folder(peers: Peers, folder: Path) -> None:
    """Fail on all ranks unless each sees a file that rank 0 has just made in `folder`, and cannot take its lock."""
    if peers.size == 1:
        return

    def mark() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        marker = folder / f"{shared_files.PREFIX}{uuid.uuid4().hex[:12]}"
        cleanup.callback(marker.unlink, missing_ok=True)
        cleanup.enter_context(try_lock(marker) or contextlib.nullcontext())
        return marker.name

    def look(marker: Path) -> None:
        shared_files.await_file(marker)
        # Whether ranks fill one host after another or go round them, one of these two is on a second host.
        if peers.rank in (1, peers.size - 1) and can_lock(marker):
            raise InputError(
                f"{machine_name()} could lock a file in {folder} that rank 0 has locked. Locks on that file "
                f"system hold within one host only, so two jobs could write one run. {ADVICE}"
            )

    with contextlib.ExitStack() as cleanup:
        name = peers.from_leader("marking the run folder", mark)
        peers.together("checking the run folder", lambda: look(folder / name))


def bypass_proxy(host: str) -> None:
    """Keep gRPC from reaching the coordinator through the site's `https_proxy`. Other clients still use the proxy."""
    others = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112  gRPC's own spelling.
    os.environ["no_grpc_proxy"] = ",".join(filter(None, (host, others)))  # noqa: SIM112


def _prepare_for_gpus(own: Sequence[int]) -> None:
    """Bind this process to the cores beside its GPUs. An agent has done so already; `srun` and `mpirun` have not."""
    if own and (cores := numa.cores_beside(pci_addresses(os.environ, own))):
        numa.bind(cores)
    if len(own) > 1:  # NVIDIA's advice: one thread's cudaFree can otherwise deadlock with another's collective.
        os.environ.setdefault("NCCL_LAUNCH_MODE", "GROUP")


def _check_cuda_libraries(config: Config, peers: Peers) -> None:
    import jax

    def check(ranks: list[Any]) -> None:
        found = [cuda_libraries.Libraries(*rank) for rank in ranks]
        cuda_libraries.check_libraries(found, config, jax.device_count(), float(device.compute_capability))

    if hasattr(device := jax.local_devices()[0], "compute_capability") and expects_gpu():
        peers.decide("checking cuDNN and NCCL", lambda: cuda_libraries.loaded_libraries(machine_name()), check)


def _start_jax(info: RankInfo, config: Config, gpus: list[int] | None) -> Peers:
    import jax
    from jax._src.distributed import global_state

    from longstride.trainer.distributed.checked_cache import check_cached_programs

    check_cached_programs()  # JAX_COMPILATION_CACHE_DIR turns the cache on for any command.
    if gpus is not None:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, gpus)))
    if info.size == 1:
        return Peers()
    deadlines = config.launch.deadlines
    jax.config.update("jax_enable_preemption_service", False)
    bypass_proxy(info.host)
    jax.config.update("jax_check_proxy_envs", False)
    if info.rank > 0:
        connect(info, deadlines.start).close()  # JAX's own client would back off for a second or more.
    jax.distributed.initialize(
        info.coordinator,
        info.size,
        info.rank,
        cluster_detection_method="deactivate",
        initialization_timeout=math.ceil(deadlines.start),
        heartbeat_timeout_seconds=math.ceil(config.launch.heartbeat_timeout) + _JAX_HEARTBEAT_MARGIN,
        coordinator_bind_address=info.coordinator if is_loopback(info.host) else None,
    )
    # Longer than the deadlines, since a missed deadline is reported with stacks.
    return Peers(info.rank, info.size, global_state.client, max(deadlines.save, deadlines.restore) + 60)


def _local_devices() -> tuple[str, int, str]:
    import jax

    try:
        devices = jax.local_devices()
    except RuntimeError as error:
        return machine_name(), 0, redact(str(error))[:1000]
    except AssertionError:  # JAX has passed over the only platform that it was allowed.
        return machine_name(), 0, "JAX_PLATFORMS asks for GPUs, but the driver shows none."
    return machine_name(), len(devices), devices[0].device_kind


def _describe(info: RankInfo, config: Config) -> Member:
    host = machine_name()
    versions = installed((*_PACKAGES, *PLUGINS))
    versions["Python"] = ".".join(platform.python_version_tuple()[:2])
    values = flatten(config.model_dump(mode="json"))
    settings = {key: json.dumps(value) for key, value in values if not key.startswith(_MAY_DIFFER)}
    boot = Path("/proc/sys/kernel/random/boot_id")
    machine = [host, boot.read_text() if boot.exists() else None, os.environ.get("CUDA_VISIBLE_DEVICES")]
    return Member(info.rank, host, json.dumps(machine), versions, settings | {"number of processes": str(info.size)})
