"""Small states for the tests of checkpoints, and the ways in which storage damages them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from longstride.trainer.checkpoint.manager import Checkpointer
from longstride.trainer.config.checkpoint import CheckpointConfig

DAMAGE = ("flip", "zero", "truncate", "delete", "swap")


def mesh_of(rows, columns):
    return Mesh(np.array(jax.devices()[: rows * columns]).reshape(rows, columns), ("a", "b"))


def state_at(step, mesh=None, rows=32):
    """Differs in every array from that of any other step."""
    random = np.random.default_rng(step)
    mesh = mesh or mesh_of(1, 1)

    def place(values, *spec):
        return jax.device_put(values, NamedSharding(mesh, P(*spec)))

    return {
        "params": {
            "wide": place(random.normal(size=(2, rows, 64)).astype(np.float32), None, "a", "b"),
            "half": place(random.normal(size=(rows, 64)).astype(jnp.bfloat16), "b"),
        },
        "step": place(np.int32(step)),
    }


def bits(tree):
    return jax.tree.map(lambda array: np.asarray(array).tobytes(), tree)


def opened(run, **settings):
    return Checkpointer(run, CheckpointConfig(**settings))


def save_steps(run, steps, mesh=None, **settings):
    with opened(run, **settings) as checkpointer:
        checkpointer.restore_latest(state_at(0, mesh))
        for step in steps:
            checkpointer.save(step, state_at(step, mesh), {"note": {"step": step}})


def resume(run, mesh=None, **settings):
    """The step that a new job would go on from, after checking that it gets what was saved."""
    checkpointer = opened(run, **settings)
    try:
        restored = checkpointer.restore_latest(state_at(0, mesh))
    finally:
        checkpointer.close()
    if restored is None:
        return None
    assert bits(restored.tree) == bits(state_at(restored.step))
    assert restored.items == {"note": {"step": restored.step}}
    return restored.step


def files_of(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def flip_array_data(step_folder):
    """Flip one bit in the middle of the largest file."""
    path = max(files_of(step_folder / "arrays"), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def damage(path, kind, other, random):
    content = bytearray(path.read_bytes())
    at = int(random.integers(len(content)))
    if kind == "flip":
        content[at] ^= 1 << int(random.integers(8))
    elif kind == "zero":
        start = at - at % 512
        content[start : start + 512] = bytes(len(content[start : start + 512]))
    elif kind == "truncate":
        del content[at:]
    elif kind == "swap":
        content, theirs = other.read_bytes(), bytes(content)
        other.write_bytes(theirs)
    if kind == "delete":
        path.unlink()
    else:
        path.write_bytes(content)
