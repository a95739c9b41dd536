"""Times the save and the restore of a checkpoint of the real size.

No training step runs, so the measured stall is only the time for which a save blocks.
"""

import time
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from longstride.data.base.units import format_bytes, format_seconds
from longstride.tools.doctor import page_cache
from longstride.tools.doctor.findings import Finding, verdict
from longstride.tools.doctor.places import TEST_SAVES
from longstride.tools.doctor.survey import Record, survey
from longstride.tools.planner.figures import format_rate
from longstride.tools.planner.plan import Plan
from longstride.trainer.checkpoint.format.stored import ARRAYS_FOLDER
from longstride.trainer.checkpoint.manager import Checkpointer
from longstride.trainer.config import Config
from longstride.trainer.config.checkpoint import CheckpointConfig
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.metrics.events import read_events
from longstride.trainer.state import TrainState, abstract_state, apply_gradients, init_state, state_shardings


def filled_state(config: Config, mesh: Mesh) -> TrainState:
    """The state after one update. A new optimizer holds zeros, which a compressing store writes too quickly."""

    def fill(state: TrainState) -> TrainState:
        return apply_gradients(config, mesh, state, state.params, jnp.float32(1), jnp.float32(0))

    filled = jax.jit(fill, donate_argnums=0, out_shardings=state_shardings(config, mesh))(init_state(config, mesh))
    return jax.block_until_ready(filled)  # type: ignore[no-any-return]


def check_save(peers: Peers, config: Config, plan: Plan, state: TrainState, folder: Path) -> Finding:
    """Only the last save is timed, since the first also compiles the fingerprints."""
    with Checkpointer(folder, _settings(config), peers) as checkpointer:
        for step in range(1, TEST_SAVES + 1):
            peers.together("starting a save")
            started = time.monotonic()
            checkpointer.save(step, state, prune=False)
            stall = time.monotonic() - started
            checkpointer.wait()

    def judge(records: list[Record]) -> Finding:
        sealed = [event for event in read_events(folder) if event["event"] == "sealed"][-1]
        return judge_save(config, plan, sealed, max(record["stall"] for record in records))

    return survey(peers, "timing the save", lambda: {"stall": stall}, judge)


def judge_save(config: Config, plan: Plan, sealed: Record, stall: float) -> Finding:
    rate, target, deadline = (
        sealed["bytes"] / sealed["written_seconds"],
        plan.ours.target_rate,
        config.checkpoint.deadline,
    )
    failures = []
    if rate < target:
        failures.append(f"The store writes too slowly: the target is {format_rate(target)} (cluster.targets.write).")
    if sealed["seconds"] > deadline:
        failures.append(f"It was usable too late: checkpoint.deadline is {format_seconds(deadline)}.")
    return verdict(
        "save",
        f"{format_bytes(sealed['bytes'])} at {format_rate(rate)}, for a target of {format_rate(target)}; "
        f"stall {format_seconds(stall)}; verified and usable after {format_seconds(sealed['seconds'])}.",
        failures=failures,
        checkpoint_bytes=sealed["bytes"],
        write_rate=rate,
        target_rate=target,
        save_stall_seconds=stall,
        write_seconds=sealed["written_seconds"],
        save_seconds=sealed["seconds"],
    )


def check_restore(peers: Peers, config: Config, mesh: Mesh, folder: Path) -> Finding:
    """Times the restore of what `check_save` left in the folder, with every array checked."""
    own_files = folder.glob(f"checkpoints/*/{ARRAYS_FOLDER}/ocdbt.process_{peers.rank}/**/*")
    peers.together("emptying the page cache", lambda: page_cache.forget(path for path in own_files if path.is_file()))
    target, limit = abstract_state(config, mesh), config.cluster.targets.load
    with Checkpointer(folder, _settings(config), peers) as checkpointer:
        started = time.monotonic()
        restored = checkpointer.restore_latest(target)
        seconds = time.monotonic() - started

    def judge(records: list[Record]) -> Finding:
        slowest, failures = max(record["seconds"] for record in records), []
        if restored is None or restored.step != TEST_SAVES:
            failures.append("The newest checkpoint was damaged, though it had been verified. Suspect the store.")
        if slowest > limit:
            failures.append(f"That is too slow: cluster.targets.load is {format_seconds(limit)}.")
        summary = f"Read and checked on the devices in {format_seconds(slowest)}."
        return verdict("restore", summary, failures=failures, restore_seconds=slowest)

    return survey(peers, "timing the restore", lambda: {"seconds": seconds}, judge)


def _settings(config: Config) -> CheckpointConfig:
    """Settings without an archive, since the test's checkpoints must not reach the real one."""
    return CheckpointConfig(deadline=config.checkpoint.deadline)
