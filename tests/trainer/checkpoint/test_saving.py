import os
import shutil
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from longstride.data.base.errors import FaultError, InputError
from longstride.trainer.checkpoint import save
from longstride.trainer.checkpoint.format import arrays, files
from longstride.trainer.checkpoint.format.device_fingerprints import DriftError, NonFiniteError
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.checkpoint.restore import restore_tree
from support.commands import call, child_environment
from support.runs import events, snapshot, steps, wait_until
from support.states import bits, flip_array_data, mesh_of, opened, resume, save_steps, state_at


@pytest.fixture
def run(tmp_path):
    return tmp_path / "my run [训练]"


@pytest.fixture
def gate(monkeypatch):
    """Holds saves between writing and sealing until it is set."""
    gate, seal = threading.Event(), files.seal
    monkeypatch.setattr(files, "seal", lambda *arguments: gate.wait(300) and seal(*arguments))
    yield gate
    gate.set()


@pytest.mark.parametrize("shape", [(1, 1), (8, 1), (2, 2)])
def test_a_step_restores_onto_any_mesh(run, shape):
    save_steps(run, [1], mesh_of(2, 4))
    assert resume(run, mesh_of(*shape)) == 1


def test_arrays_larger_than_a_chunk_are_read_back_in_pieces(run, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 1024)
    monkeypatch.setattr("longstride.trainer.checkpoint.format.pieces._WORTH_COMPILING", 0)
    monkeypatch.setattr("longstride.trainer.checkpoint.format.pieces.PIECE_BYTES", 2048)
    save_steps(run, [1], mesh_of(2, 1))
    assert resume(run) == 1 and call("checkpoint", "verify", run).code == 0


def test_a_changed_shape_or_type_is_refused_by_name(run):
    save_steps(run, [1])
    with pytest.raises(InputError, match=r"params/wide: float32\[2, 32, 64\] in the checkpoint, but .*\[2, 16, 64\]"):
        restore_tree(locate(run), state_at(0, rows=16))
    with pytest.raises(InputError, match=r"step: int32\[\] in the checkpoint, but float32"):
        restore_tree(locate(run), {"step": jnp.float32(0)})


def test_retention_keeps_the_newest_the_multiples_and_the_pinned(run):
    save_steps(run, [1, 2, 3], keep=3)
    call("checkpoint", "pin", f"{run}@2").expect(0)
    save_steps(run, range(4, 13), keep=2, keep_every=5)
    assert steps(run) == [2, 5, 10, 11, 12]
    call("checkpoint", "pin", f"{run}@2", "--remove").expect(0)
    save_steps(run, [13], keep=1)
    assert sorted(os.listdir(run / "checkpoints"), key=int) == ["5", "10", "13"]


def test_nothing_is_pruned_before_the_seal_and_a_reader_writes_nothing(run, gate):
    gate.set()
    with opened(run, keep=1) as checkpointer:
        checkpointer.save(1, state_at(1))
        checkpointer.wait()
        gate.clear()
        checkpointer.save(2, state_at(2))
        wait_until((run / "checkpoints/2").exists, "step 2 to be written")
        before = snapshot(run)
        assert call("checkpoint", "verify", run, "--json").expect(0).json["step"] == 1
        assert "has no seal" in call("checkpoint", "verify", f"{run}@2").expect(1).out
        listed = call("checkpoint", "list", run, "--json").json["checkpoints"]
        assert [(step["step"], step["verified"]) for step in listed] == [(1, True), (2, False)]
        assert snapshot(run) == before
        gate.set()
    assert steps(run) == [2]


def test_a_slow_save_holds_the_state_of_its_own_step(run, gate):
    advance = jax.jit(lambda tree: jax.tree.map(lambda array: array + 1, tree), donate_argnums=0)
    state, note = state_at(1), {"step": 1}
    with opened(run, deadline="10ms") as checkpointer:
        checkpointer.save(1, state, {"note": note})
        for _ in range(5):
            state = advance(state)
            note["step"] += 1
        wait_until(lambda: events(run, "save_overdue"), "the warning")
        gate.set()
    assert resume(run) == 1


def test_100_saves_on_slow_storage_go_one_at_a_time_in_level_memory(run, monkeypatch):
    finish, in_flight, most, memory = save.Save.finish, [], [], []

    def slowly(self, *arguments):
        in_flight.append(self.step)
        most.append(len(in_flight))
        time.sleep(0.06 * (self.step % 10 == 0))
        try:
            return finish(self, *arguments)
        finally:
            in_flight.pop()

    monkeypatch.setattr(save.Save, "finish", slowly)
    size = 4 << 20
    with opened(run, keep=1) as checkpointer:
        for step in range(1, 101):
            checkpointer.save(step, {"weights": jnp.full(size // 4, step, jnp.float32)})
            memory.append(psutil.Process().memory_info().rss)
    assert len(events(run, "sealed")) == 100 and max(most) == 1
    assert min(memory[-10:]) - max(memory[10:30]) < 25 * size
    assert max(event["stalled_seconds"] for event in events(run, "save")) > 0.05


def test_bytes_that_change_on_their_way_to_storage_are_never_sealed(run, monkeypatch):
    save_steps(run, [1], keep=1)
    finish_writing = arrays.finish_writing
    monkeypatch.setattr(arrays, "finish_writing", lambda store: (finish_writing(store), flip_array_data(store.parent)))
    with pytest.raises(FaultError, match=r"array params/\w+ has fingerprint"):
        save_steps(run, [2], keep=1)
    assert os.listdir(run / "checkpoints") == ["1"] and resume(run) == 1


def test_the_read_back_evicts_every_file_from_the_page_cache(run, monkeypatch):
    evicted, advise = set(), os.posix_fadvise
    monkeypatch.setattr(os, "posix_fadvise", lambda fd, *rest: (evicted.add(os.fstat(fd).st_ino), advise(fd, *rest)))
    save_steps(run, [1])
    assert {path.stat().st_ino for path in (run / "checkpoints/1/arrays").rglob("*") if path.is_file()} <= evicted


def drifted():
    state = state_at(2, mesh_of(4, 2))
    good = state["params"]["half"]
    shards = [shard.data + (shard.device.id == 5) for shard in good.addressable_shards]
    state["params"]["half"] = jax.make_array_from_single_device_arrays(good.shape, good.sharding, shards)
    return state


def not_finite():
    state = state_at(2)
    state["params"]["wide"] = state["params"]["wide"].at[1, 3, 5].set(np.inf)
    return state


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [(drifted, DriftError, "params/half have drifted apart: replica 2"), (not_finite, NonFiniteError, "params/wide")],
)
def test_an_unfit_state_never_displaces_a_good_checkpoint(run, make, error, message):
    save_steps(run, [1], keep=1)
    with pytest.raises(error, match=message), opened(run, keep=1) as checkpointer:
        checkpointer.restore_latest(state_at(0))
        checkpointer.save(2, make())
    assert os.listdir(run / "checkpoints") == ["1"] and resume(run) == 1


FILL_THE_DISK = """
import os, pathlib, sys
from support.runs import steps
from support.states import opened, state_at
disk = pathlib.Path(sys.argv[1])
with opened(disk / "run", keep=1) as checkpointer:
    checkpointer.save(1, state_at(1, rows=1024))
    checkpointer.wait()
    free = os.statvfs(disk).f_bavail * os.statvfs(disk).f_frsize
    (disk / "filler").write_bytes(bytes(free - 100_000))
    checkpointer.save(2, state_at(2, rows=1024))
    checkpointer.join()
    print(checkpointer.failure, os.listdir(disk / "run/checkpoints"))
    (disk / "filler").unlink()
    checkpointer.save(3, state_at(3, rows=1024))
print(steps(disk / "run"))
"""


def test_a_full_disk_is_named_prunes_nothing_and_skips_no_later_save(tmp_path):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4m none "$0" && exec "$@"']
    if not shutil.which("unshare") or subprocess.run([*private, tmp_path, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system here")
    environment = child_environment(PYTHONPATH=os.pathsep.join(sys.path))
    command = [*private, tmp_path, sys.executable, "-c", FILL_THE_DISK, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "No space left on device" in done.stdout and done.stdout.endswith("['1']\n[3]\n")


def test_a_second_job_is_refused_until_the_first_is_gone(run, monkeypatch):
    monkeypatch.setattr("longstride.trainer.checkpoint.tiers.claim._SAME_HOST_WAIT", 0.1)
    with opened(run), pytest.raises(InputError, match=f"in use by another job .process {os.getpid()}"):
        opened(run)
    save_steps(run, [1])


def test_strangers_are_left_alone_and_our_leftovers_cleared(run):
    save_steps(run, [1])
    strangers = ["3/data.bin", "notes/todo.txt", "5.orbax-checkpoint-tmp/x", "007/x", ".hidden"]
    for name in [*strangers, ".longstride-writing-2-abc-1/arrays/x"]:
        (run / "checkpoints" / name).parent.mkdir(parents=True, exist_ok=True)
        (run / "checkpoints" / name).write_text("theirs")
    (run / "checkpoints/99").mkdir()
    assert resume(run) == 1
    with pytest.raises(FaultError, match="is in the way"):
        save_steps(run, [3], keep=1)
    save_steps(run, [4], keep=1)
    assert sorted(name for name in snapshot(run / "checkpoints") if not name.startswith("4/")) == sorted(strangers)


def test_saving_over_a_run_without_restoring_it_is_refused(run):
    save_steps(run, [5])
    with pytest.raises(InputError, match="Restore the latest"), opened(run) as checkpointer:
        checkpointer.save(1, state_at(1))


def test_odd_names_and_small_types_survive(run):
    tree = {"a.b": [jnp.array([True, False]), jnp.arange(3, dtype=jnp.int8)], "a": {"b": -jnp.zeros(2, jnp.float16)}}
    assert bits(restore_tree(save.write_checkpoint(run, tree, {}), tree)) == bits(tree)


def test_pruning_spares_what_others_put_into_a_step_and_what_a_link_points_to(run, tmp_path):
    save_steps(run, [1, 2])
    (run / "checkpoints/1/notes.txt").write_text("mine")
    shutil.move(run / "checkpoints/2", tmp_path / "elsewhere")
    (run / "checkpoints/2").symlink_to(tmp_path / "elsewhere")
    save_steps(run, [3], keep=1)
    assert os.listdir(run / "checkpoints") == ["3"] and list(snapshot(run / "set-aside").values()) == [b"mine"]
    call("checkpoint", "verify", tmp_path / "elsewhere").expect(0)
