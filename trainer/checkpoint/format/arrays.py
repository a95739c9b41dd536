"""Writes and reads the arrays with Orbax's handler. Orbax's checkpointers are not used, because their barriers would
turn one process's full disk into a timeout on all the others, and hide the real error."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp
from etils import epath

from longstride.trainer.checkpoint.format.stored import stored_name

CHUNK_BYTES = 16 << 20
_FILE_BYTES = 64 << 20
T = TypeVar("T")


def start_writing(folder: Path, arrays: Mapping[str, jax.Array]) -> Callable[[], None]:
    """Return once the arrays are off the devices. The function returned waits until this process's part is written."""
    arguments = ocp.args.PyTreeSave(
        {stored_name(name): array for name, array in arrays.items()},
        save_args={stored_name(name): ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES) for name in arrays},
        ocdbt_target_data_file_size=_FILE_BYTES,
    )
    futures = list(_own_thread(lambda: asyncio.run(_handler().async_save(epath.Path(folder), args=arguments))) or [])

    def wait() -> None:
        while futures:
            futures.pop().result()  # Popped, since a future keeps the host's copy of the state alive.

    return wait


def finish_writing(folder: Path) -> None:
    """Merge the processes' indexes. One process does this, after all have written."""
    _handler().finalize(folder)  # Not an epath, whose glob finds nothing below a name with brackets in it.


def read(folder: Path, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """Read some of the arrays onto this process's devices. Nothing is checked here."""
    arguments = ocp.args.PyTreeRestore(
        {stored_name(name): like for name, like in wanted.items()},
        restore_args={
            stored_name(name): ocp.ArrayRestoreArgs(sharding=like.sharding, global_shape=like.shape)
            for name, like in wanted.items()
        },
        partial_restore=True,
    )
    restored = _handler().restore(epath.Path(folder), args=arguments)
    return {name: restored[stored_name(name)] for name in wanted}


def _own_thread(action: Callable[[], T]) -> T:
    """Runs `action` in a new thread, since the caller's may already run an event loop, as a notebook's does."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(action).result()


def _handler() -> Any:
    # No store of array metadata: with one, each process opens every process's file at a restore.
    # No compression: it saves 7.5% of the bytes, for four times the time and a second copy in memory.
    arrays = ocp.type_handlers.ArrayHandler(
        use_replica_parallel=False, array_metadata_store=None, enable_write_sharding_file=False
    )
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    return ocp.PyTreeCheckpointHandler(use_compression=False, type_handler_registry=registry)
