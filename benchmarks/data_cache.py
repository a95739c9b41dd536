"""What the node cache fetches, and whether training waits when its store stops answering.

    python benchmarks/data_cache.py

The first part reads one epoch of a corpus 20 times the quota, as the last of 1, 2 and 8 hosts. The second trains from a
real S3 server on loopback (moto's, from the `test` extra), and stops that server's process for 30 s.
"""

import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from longstride.data.base.retry import retrying
from longstride.data.base.storage import open_location
from longstride.data.config import DataConfig
from longstride.data.corpus.catalog import open_catalog
from longstride.data.corpus.manifest import write_corpus
from longstride.data.pipeline import Loader
from longstride.data.sampling.recipe import build_recipe
from longstride.trainer.metrics.events import read_records

QUOTA, SEQ_LEN, ROWS, EOS, OUTAGE_SECONDS = 5 * 10**6, 4096, 16, 256, 30


def documents() -> Iterator[np.ndarray]:
    random, tokens = np.random.default_rng(0), 0
    while 2 * tokens < 20 * QUOTA:
        document = np.append(random.integers(0, EOS, int(random.lognormal(6.4, 1.0)) + 1), EOS)
        tokens += len(document)
        yield document


def disk_use(folder: Path) -> int:
    total = 0
    for path in list(folder.glob("*/*")):
        with suppress(FileNotFoundError):
            total += 512 * path.stat().st_blocks
    return total


def fetched_over_trained(corpus: Path, cache: Path, hosts: int) -> tuple[float, float]:
    """And the highest share of the quota in use."""
    values = {
        "seq_len": SEQ_LEN,
        "sources": {"web": {"path": str(corpus)}},
        "cache": {"dir": str(cache), "size": QUOTA},
    }
    config = DataConfig.model_validate(values)
    catalog = open_catalog(config, EOS + 1)
    recipe = build_recipe(config, catalog, seed=0, batch_size=ROWS)
    steps, rows = recipe.steps_for(catalog.sources["web"].tokens), range(ROWS - ROWS // hosts, ROWS)
    with Loader(recipe, catalog, config, vocab_size=EOS + 1, rows=lambda _: rows, last_step=steps) as loader:
        peak = max(disk_use(cache) for _ in loader)
        return loader.stats()["bytes_fetched"] / (2 * steps * len(rows) * SEQ_LEN), peak / QUOTA


@contextmanager
def running(*arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    process = subprocess.Popen([sys.executable, "-m", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for(condition: Callable[[], bool], process: subprocess.Popen[bytes]) -> None:
    while not condition():
        if process.poll() is not None:
            raise SystemExit(f"training ended with exit code {process.returncode}")
        time.sleep(0.5)


def outage(corpus: Path, folder: Path) -> None:
    os.environ.update(AWS_ACCESS_KEY_ID="none", AWS_SECRET_ACCESS_KEY="none", AWS_EC2_METADATA_DISABLED="true")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    source = f"{{path: 's3://corpus/web', storage_options: {{endpoint_url: '{endpoint}'}}}}"
    overrides = [f"data.sources={{web: {source}}}", f"data.cache.dir={folder / 'cache'}", f"run.dir={folder / 'run'}"]
    overrides += [
        "train.batch_size=2",
        "data.seq_len=1024",
        "train.length=1M steps",
        "eval=null",
        "checkpoint.every=never",
    ]

    def steps() -> list[dict[str, float]]:
        return list(read_records(folder / "run" / "metrics.jsonl"))

    def seconds_cached() -> float:
        done, cached = steps(), len(list(folder.glob("cache/*/*.rows")))
        pace = statistics.median(step["step_seconds"] for step in done) if len(done) > 20 else 0
        return (cached - len(done)) * pace

    with running("moto.server", "-H", "127.0.0.1", "-p", str(port)) as server:
        store, _ = open_location("s3://corpus", {"endpoint_url": endpoint})
        retrying("Reaching the S3 server", lambda: store.mkdir("corpus"), patience=60)
        store.put(f"{corpus}/", "corpus/web/", recursive=True)
        with running("longstride.tools", "train", "smoke", *overrides) as training:
            wait_for(lambda: seconds_cached() > 1.5 * OUTAGE_SECONDS, training)
            server.send_signal(signal.SIGSTOP)
            stopped, cached = time.time(), len(list(folder.glob("cache/*/*.rows")))
            time.sleep(OUTAGE_SECONDS)
            server.send_signal(signal.SIGCONT)
            wait_for(lambda: steps()[-1]["time"] > stopped + OUTAGE_SECONDS + 5, training)
    for label, start, end in (("before", -5, 0), ("during", 0, OUTAGE_SECONDS), ("after", OUTAGE_SECONDS, 99)):
        waits = [1000 * step["data_wait_seconds"] for step in steps() if start <= step["time"] - stopped < end]
        print(f"{label:7}{len(waits):5} steps waited {statistics.median(waits):.1f} ms, at most {max(waits):.1f} ms")
    worst = max((step for step in steps() if step["time"] > stopped), key=lambda step: step["data_wait_seconds"])
    print(f"The cache held the steps up to {cached} when the server stopped. Step {worst['step']} waited longest.")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ours = write_corpus(folder / "ours", documents(), tokenizer="bytes", shard_tokens=10**6)
        (folder / "others").mkdir()
        for file in ours.glob("0*"):
            (folder / "others" / file.name).hardlink_to(file)
        for shards in ("ours", "others"):
            for hosts in (1, 2, 8):
                ratio, peak = fetched_over_trained(folder / shards, folder / f"cache-{shards}-{hosts}", hosts)
                print(f"{shards:7}{hosts} hosts: fetched {ratio:.3f} times the rows; peak {peak:.1%} of the quota")
        outage(ours, folder)


if __name__ == "__main__":
    main()
