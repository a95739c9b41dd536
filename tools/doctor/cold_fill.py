"""Times the run's own loader on empty caches, with each rank reading the rows that it will train on."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

import grain  # noqa: F401  The loader imports it on first use, which would count as time to get ready.
import numpy as np

from longstride.data.base.units import format_bytes, format_count, format_seconds
from longstride.data.corpus.catalog import Catalog
from longstride.data.pipeline import Loader
from longstride.data.sampling.recipe import Recipe
from longstride.tools.doctor.findings import Finding, verdict, who
from longstride.tools.doctor.survey import Record, survey
from longstride.tools.planner.plan import Plan
from longstride.trainer.distributed.peers import Peers

OpenLoader = Callable[..., Loader]
MAX_FETCH_RATIO = 1.5
_STEPS = range(100, 10_001)


class Consumer:
    """Takes batches in a thread of its own, since a store may never answer. `pause` stands for the time of a step."""

    def __init__(self, loader: Loader, pause: float) -> None:
        self.steps = 0
        self.first_batch, self.finished = threading.Event(), threading.Event()
        self._loader, self._pause = loader, pause
        self._stop = threading.Event()
        self._error: Exception | None = None
        threading.Thread(target=self._consume, name="consume", daemon=True).start()

    def raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        self._stop.set()
        self._loader.close()

    def _consume(self) -> None:
        try:
            for _ in self._loader:
                self.steps += 1
                self.first_batch.set()
                if self._stop.wait(self._pause):
                    return
        except Exception as error:
            self._error = error
        finally:
            self.first_batch.set()
            self.finished.set()


def check_cold_fill(
    peers: Peers, open_loader: OpenLoader, recipe: Recipe, catalog: Catalog, plan: Plan, limit: float, seconds: float
) -> Finding:
    """Time the reading of about `seconds` of training data. Each rank must have a batch within `limit` seconds."""
    steps = min(max(math.ceil(seconds / plan.timing.step_seconds), _STEPS[0]), _STEPS[-1])

    def measure() -> Record:
        started = time.monotonic()
        loader = open_loader(last_step=steps)
        with contextlib.closing(Consumer(loader, pause=0)) as consumer:
            ready = time.monotonic() - started if consumer.first_batch.wait(limit) else None
            consumer.finished.wait(0 if ready is None else seconds)
            consumer.raise_if_failed()
            spent, fetched = time.monotonic() - started, loader.stats()["bytes_fetched"]
            return {"ready_seconds": ready, "steps": consumer.steps, "seconds": spent, "bytes_fetched": fetched}

    return survey(peers, "filling the caches", measure, partial(_judge, recipe, catalog, plan, limit, steps))


@contextlib.contextmanager
def reading_meanwhile(peers: Peers, open_loader: OpenLoader, plan: Plan) -> Iterator[None]:
    """During the block, keep reading batches as fast as the run would."""
    consumers: list[Consumer] = []
    try:
        peers.together("starting to read", lambda: consumers.append(Consumer(open_loader(), plan.timing.step_seconds)))
        yield
        peers.together("reading during the save", consumers[0].raise_if_failed)
    finally:
        for consumer in consumers:
            consumer.close()


def _judge(recipe: Recipe, catalog: Catalog, plan: Plan, limit: float, steps: int, records: list[Record]) -> Finding:
    """A step needs every rank's rows, so the slowest rank sets the rate."""
    rows = recipe.shape(1)[0]
    rate = rows * min(record["steps"] / record["seconds"] for record in records)
    needed = plan.compute.tokens_per_second / recipe.shape(1)[1]
    wanted = sum(
        drawn.tokens * np.dtype(catalog.sources[name].dtype).itemsize for name, drawn in recipe.drawn(steps).items()
    )
    fetched = sum(record["bytes_fetched"] for record in records)
    duplicate = max(fetched - wanted, 0)
    failures = [
        f"{who(record)} had no batch within {format_seconds(limit)} (cluster.targets.load)."
        for record in records
        if record["ready_seconds"] is None
    ]
    if rate < needed:
        slowest = min(records, key=lambda record: record["steps"] / record["seconds"])
        failures.append(f"Rows come too slowly, so the devices would wait. The slowest: {who(slowest)}.")
    warnings = []
    if fetched > MAX_FETCH_RATIO * wanted:
        warnings.append(f"The ranks fetched {fetched / wanted:,.1f} times the bytes that they train on.")
    ready = max(limit if record["ready_seconds"] is None else record["ready_seconds"] for record in records)
    return verdict(
        "cold fill",
        f"Last rank ready after {format_seconds(ready)}; {format_count(rate)} rows/s, for a need of "
        f"{format_count(needed)}; {format_bytes(duplicate)} duplicate of {format_bytes(fetched)} fetched.",
        failures=failures,
        warnings=warnings,
        ready_seconds=ready,
        rows_per_second=rate,
        rows_per_second_needed=needed,
        bytes_fetched=fetched,
        duplicate_bytes=duplicate,
        ranks=records,
    )
