"""Longstride's verified saves beside default Orbax and torch.distributed.checkpoint, neither of which verifies.

    python benchmarks/checkpoint_speed.py [--gib 1] [--rounds 3] [--folder DIR]

Each round runs every contender in a fresh process, in turn. A contender warms up with one save, then saves with the
machine otherwise idle, saves while steps rewrite the whole state, and restores from an evicted page cache. Each round
also times the least that a save could do: as many bytes into plain files, flushed, and then read back.
"""

import argparse
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil

ARRAYS = 32
COLUMNS = 2048
FIGURES = {
    "blocked": "blocked, s",
    "written": "to written, s",
    "verified": "to verified, s",
    "lost": "training time lost, s",
    "restore": "restore, s",
    "save_memory": "extra memory, idle save, states",
    "busy_memory": "extra memory, steps running, states",
    "restore_memory": "peak memory of a restore, states",
}


class OnJax:
    def __init__(self, folder: Path, rows: int) -> None:
        import jax

        self.jax, self.folder = jax, folder
        make = jax.jit(lambda seed: jax.random.uniform(jax.random.key(seed), (rows, COLUMNS)))
        self.state: Any = {f"w{i}": make(i).block_until_ready() for i in range(ARRAYS)}
        self.like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), self.state)
        self._step = jax.jit(lambda tree: jax.tree.map(lambda x: x * 0.999 + 0.001, tree), donate_argnums=0)

    def step(self) -> None:
        self.state = self.jax.block_until_ready(self._step(self.state))


class Longstride(OnJax):
    def __init__(self, folder: Path, rows: int) -> None:
        from longstride.trainer.api import CheckpointConfig, Checkpointer

        super().__init__(folder, rows)
        self.checkpointer = Checkpointer(folder, CheckpointConfig(keep=9))

    def save(self, number: int) -> None:
        self.checkpointer.save(number, self.state)

    def wait(self) -> float | None:
        self.checkpointer.wait()
        return float(json.loads((self.folder / "events.jsonl").read_text().splitlines()[-1])["written_seconds"])

    def restore(self, number: int) -> None:
        self.state = self.checkpointer.restore_latest(self.like)


class Orbax(OnJax):
    def __init__(self, folder: Path, rows: int) -> None:
        import orbax.checkpoint as ocp

        super().__init__(folder, rows)
        self.checkpointer = ocp.StandardCheckpointer()

    def save(self, number: int) -> None:
        self.checkpointer.save(self.folder / str(number), self.state)

    def wait(self) -> None:
        self.checkpointer.wait_until_finished()

    def restore(self, number: int) -> None:
        self.state = self.jax.block_until_ready(self.checkpointer.restore(self.folder / str(number), self.like))


class Torch:
    def __init__(self, folder: Path, rows: int) -> None:
        import torch
        import torch.distributed.checkpoint as dcp

        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        self.torch, self.dcp, self.folder, self.rows = torch, dcp, folder, rows
        self.state: Any = {f"w{i}": torch.rand(rows, COLUMNS) for i in range(ARRAYS)}

    def step(self) -> None:
        for tensor in self.state.values():
            tensor.mul_(0.999).add_(0.001)

    def save(self, number: int) -> None:
        self.pending = self.dcp.async_save(self.state, checkpoint_id=self.folder / str(number), no_dist=True)

    def wait(self) -> None:
        self.pending.result()
        self.pending = None

    def restore(self, number: int) -> None:
        self.state = {f"w{i}": self.torch.empty(self.rows, COLUMNS) for i in range(ARRAYS)}
        self.dcp.load(self.state, checkpoint_id=self.folder / str(number), no_dist=True)


CONTENDERS = {"longstride": Longstride, "orbax": Orbax, "torch": Torch}
PLAIN = "plain files"


class Peak:
    """The most resident memory that a block adds, by the kernel's own high-water mark."""

    def __enter__(self) -> "Peak":
        Path("/proc/self/clear_refs").write_text("5")
        self.before = psutil.Process().memory_info().rss
        return self

    def __exit__(self, *_: object) -> None:
        [line] = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")]
        self.bytes = int(line.split()[1]) * 1024 - self.before


def timed(action: Any, *arguments: Any) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def measure(name: str, folder: Path, size: int) -> dict[str, float | None]:
    contender: Any = CONTENDERS[name](folder, size // (4 * ARRAYS * COLUMNS))
    contender.save(1)
    contender.wait()
    step = statistics.median(timed(contender.step) for _ in range(7))
    os.sync()

    with Peak() as idle:
        started = time.perf_counter()
        blocked = timed(contender.save, 2)
        written = contender.wait()
        finished = time.perf_counter() - started
    contender.step()

    with Peak() as busy:
        started, steps = time.perf_counter(), 0
        contender.save(3)
        waiting = threading.Thread(target=contender.wait)
        waiting.start()
        while waiting.is_alive():
            contender.step()
            steps += 1
        lost = time.perf_counter() - started - steps * step

    contender.state = None
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with Peak() as restoring:
        restore = timed(contender.restore, 3)
    return {
        "blocked": blocked,
        "written": written or finished,
        "verified": written and finished,
        "lost": lost,
        "restore": restore,
        "save_memory": idle.bytes / size,
        "busy_memory": busy.bytes / size,
        "restore_memory": restoring.bytes / size,
    }


def measure_plain_files(folder: Path, size: int) -> dict[str, float | None]:
    block = os.urandom(size // ARRAYS)

    def write(path: Path) -> None:
        with path.open("wb") as file:
            file.write(block)
            file.flush()
            os.fsync(file.fileno())

    def read(path: Path) -> None:
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while file.read(1 << 20):
                pass

    def on_each_file(action: Any, number: int) -> None:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(action, (folder / f"{number}-{part}" for part in range(ARRAYS))))

    on_each_file(write, 1)
    os.sync()
    written, read_back = timed(on_each_file, write, 2), timed(on_each_file, read, 2)
    return dict.fromkeys(FIGURES) | {"written": written, "verified": written + read_back}


def in_a_new_process(name: str, options: argparse.Namespace) -> dict[str, float | None]:
    folder = tempfile.mkdtemp(dir=options.folder)
    command = [sys.executable, __file__, "--only", name, "--gib", str(options.gib), "--folder", folder]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    finally:
        shutil.rmtree(folder)
    return dict(json.loads(done.stdout))


def report(rounds: list[dict[str, Any]]) -> None:
    names = list(rounds[0])
    print(f"{'median':40}" + "".join(f"{name:>12}" for name in names))
    for key, label in FIGURES.items():
        values = [[found[name][key] for found in rounds] for name in names]
        print(
            f"{label:40}"
            + "".join(f"{statistics.median(v):12.2f}" if v[0] is not None else f"{'-':>12}" for v in values)
        )
    for key, aim in (("written", 0.5), ("verified", 1.0)):
        ratios = sorted(found["longstride"][key] / found["orbax"]["written"] for found in rounds)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{key}, over Orbax's time to written: {statistics.median(ratios):.2f} ({spread}; aim: {aim} or less)")
        floor = statistics.median(found["longstride"][key] / found[PLAIN][key] for found in rounds)
        print(f"{key}, over the same for plain files: {floor:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gib", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where to save; by default the temporary folder")
    parser.add_argument("--only", choices=[*CONTENDERS, PLAIN], help="measure one contender once, in this process")
    options = parser.parse_args()
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    if options.only:
        action = measure_plain_files if options.only == PLAIN else partial(measure, options.only)
        print(json.dumps(action(options.folder, int(options.gib * 2**30))))
        return
    names = [name for name in (PLAIN, *CONTENDERS) if name != "torch" or importlib.util.find_spec("torch")]
    if "torch" not in names:
        print("PyTorch is not installed, so it is left out.")
    report([{name: in_a_new_process(name, options) for name in names} for _ in range(options.rounds)])


if __name__ == "__main__":
    main()
