"""`divergence.replay_every`: a job replays its own steps, to catch silent data corruption (SDC).

A step is repeated in place, which finds a transient fault if it struck this step. It is also run with its rows moved to
other devices, which finds a permanent fault, unless that touches only the weights' gradients or the update.
"""

import logging
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from longstride.data.base.errors import FaultError, InputError
from longstride.data.batch import Batch
from longstride.trainer.checkpoint.format.device_fingerprints import DeviceFingerprints, Findings, named_arrays
from longstride.trainer.config import Config
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.parallel.axes import AXES, BATCH_AXES
from longstride.trainer.parallel.mesh import batch_sharding
from longstride.trainer.parallel.setup import NOT_DETERMINISTIC
from longstride.trainer.state import TrainState
from longstride.trainer.step import StepMetrics

log = logging.getLogger(__name__)
Step = Callable[[TrainState, Batch], tuple[TrainState, StepMetrics]]
_ALIKE = ("data", "fsdp")
"""Devices that differ only along these axes do the same sums for a row, so their results must agree in every bit."""
_REMEMBERED_STEPS = 1000
_MOST_NAMED = 8


class WrongResultsError(FaultError):
    def __init__(self, step: int, trusted: int, ranks: list[int], evidence: str) -> None:
        named = ", ".join(map(str, ranks[:_MOST_NAMED])) + " and others" * (len(ranks) > _MOST_NAMED)
        who = f"Rank {named}" if len(ranks) == 1 else f"One of ranks {named}"  # The supervisor reads these words.
        super().__init__(f"{who} computes wrong results: step {step} came out differently {evidence}.")
        self.step, self.ranks = step, ranks
        self.trusted = trusted
        """The last step that was replayed with no mismatch."""


class SpotChecks:
    """Every rank makes the same calls, and all raise together."""

    def __init__(self, config: Config, mesh: Mesh, peers: Peers) -> None:
        self._every, self._mesh, self._peers = config.divergence.replay_every, mesh, peers
        if self._every and jax.default_backend() != "cpu" and not config.xla.deterministic:
            raise InputError(
                f"divergence.replay_every could check nothing. {NOT_DETERMINISTIC}\nSet that, or turn replays off."
            )
        ranks = np.vectorize(lambda device: device.process_index)(mesh.devices)
        self._ranks_of_group = [set(group.tolist()) for group in self._by_group(ranks, AXES)]
        self._moves_rows = len(self._ranks_of_group) > 1 and not config.model.dropout
        if self._every and not self._moves_rows:
            self._warn(
                "Steps are replayed only on the devices that ran them, which shows no fault that repeats itself. "
                "Moving the work needs mesh.data or mesh.fsdp above 1, and no dropout."
            )
        self._witnesses: OrderedDict[int, np.ndarray] = OrderedDict()
        self._spike: int | None = None
        self._last_step: int | None = None
        self._began_at = 0
        self._sound = deque([0], maxlen=_REMEMBERED_STEPS)

    def begin(self, step: int, trusted: int, last_step: int) -> None:
        """Starts from `step`, whose checkpoint says that replays confirmed up to `trusted`. This job may know more."""
        if step < self._began_at:  # Another job took the steps between, perhaps with another mesh or config.
            self._witnesses.clear()
        self._began_at, self._last_step = step, last_step
        known = max(trusted, min(self._sound[-1], step))
        self._sound.clear()
        self._sound.append(known)

    def end_at(self, step: int) -> None:
        self._last_step = step

    def is_due(self, step: int) -> bool:
        return bool(self._every) and (step % self._every == 0 or step in (self._spike, self._last_step))

    def trusted(self, step: int) -> int:
        """The newest step up to `step` that a replay has confirmed. With replays off, every step is trusted."""
        return max((sound for sound in self._sound if sound <= step), default=0) if self._every else step

    def is_replaying(self, spike: int) -> bool:
        return spike == self._spike

    def wants_to_replay(self, spike: int) -> bool:
        """True the first time that a divergence begins at this step. The caller then goes back and skips nothing."""
        self._spike = spike if self._every and spike != self._spike else None
        if self._spike is None:
            self._witnesses.clear()  # The same steps will get other data.
        return self._spike is not None

    def observe(self, step: int, metrics: StepMetrics) -> None:
        """Compare a step that is run for the second time with the first."""
        if self._every:
            first = self._witnesses.setdefault(step, found := np.asarray(metrics.row_witnesses))
            if len(self._witnesses) > _REMEMBERED_STEPS:
                self._witnesses.popitem(last=False)
            self._check(step, self._suspects(first != found), "when a loss spike was replayed")

    def replay(self, step: int, run: Step, state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]:
        """Runs the step up to three times, compares, and returns its result. A copy of the state waits on the host."""
        again, order = _kept_on_host(state), self._other_places(len(batch.tokens))
        moved = None
        if self._moves_rows:
            move = jax.jit(_take_rows, out_shardings=batch_sharding(self._mesh))
            moved = _evidence(*run(state, move(batch, order)), keep=False)[1]
            state = again()
        first_state, first = _evidence(*run(state, batch), keep=False)
        result = run(again(), batch)
        second_state, second = _evidence(*result, keep=True)

        self._check(step, self._suspects(first != second), "when it was repeated")
        changed = self._peers.decide("compare the replayed states", lambda: first_state != second_state, _true_ranks)
        self._check(step, [set(changed)] if changed else [], "when it was repeated")
        if moved is not None:
            self._check(step, self._suspects(moved != second[order], order), "on other devices")
        self._sound.append(step)
        return result

    def _suspects(self, differs: np.ndarray, order: np.ndarray | None = None) -> list[set[int]]:
        """For each group of devices whose rows differ, the ranks that had a part in either result."""
        group_of = np.empty(len(differs), int)
        for group, rows in enumerate(self._rows_of_groups(len(differs))):
            group_of[rows] = group
        others = group_of if order is None else group_of[order]
        pairs = set(zip(group_of[differs].tolist(), others[differs].tolist(), strict=True))
        return [self._ranks_of_group[one] | self._ranks_of_group[other] for one, other in pairs]

    def _check(self, step: int, suspects: list[set[int]], evidence: str) -> None:
        counts = Counter(rank for ranks in suspects for rank in ranks)
        if most := max(counts.values(), default=0):
            ranks = sorted(rank for rank, count in counts.items() if count == most)
            raise WrongResultsError(step, self.trusted(step - 1), ranks, evidence)

    def _other_places(self, rows: int) -> np.ndarray:
        """A permutation of the rows that sends each device group's rows to a distant group. Groups do not swap with
        each other, so a faulty group is the only one that takes part in two mismatches."""
        places, order = self._rows_of_groups(rows), np.empty(rows, np.int32)
        order[places] = np.roll(places, max((len(places) - 1) // 2, 1), axis=0)
        return order

    def _rows_of_groups(self, rows: int) -> np.ndarray:
        return self._by_group(np.arange(rows).reshape(*(self._mesh.shape[a] for a in BATCH_AXES), -1), BATCH_AXES)

    def _by_group(self, array: np.ndarray, axes: tuple[str, ...]) -> np.ndarray:
        array = np.moveaxis(array, [axes.index(axis) for axis in _ALIKE], (0, 1))
        return array.reshape(array.shape[0] * array.shape[1], -1)

    def _warn(self, message: str) -> None:
        if self._peers.is_leader:
            log.warning("%s", message)


def _take_rows(batch: Batch, order: jax.Array) -> Batch:
    return Batch(*(array[order] for array in batch))


def _true_ranks(answers: Iterable[bool]) -> list[int]:
    return [rank for rank, answer in enumerate(answers) if answer]


def _evidence(state: TrainState, metrics: StepMetrics, keep: bool) -> tuple[Findings, np.ndarray]:
    found = DeviceFingerprints(named_arrays(state)).findings(), np.array(metrics.row_witnesses)
    for array in [] if keep else jax.tree.leaves(state):  # The devices may have no room for two states.
        array.delete()
    return found


def _kept_on_host(state: TrainState) -> Callable[[], TrainState]:
    """Copies the state to host memory, and returns a function that puts it on the devices again."""

    def keep(array: jax.Array) -> Callable[[], jax.Array]:
        shape, sharding = array.shape, array.sharding
        shards = [(np.array(shard.data), shard.device) for shard in array.addressable_shards]
        return lambda: jax.make_array_from_single_device_arrays(
            shape, sharding, [jax.device_put(data, device, may_alias=False) for data, device in shards]
        )

    kept: Any = jax.tree.map(keep, state)
    return lambda: jax.tree.map(lambda put: put(), kept)
