"""Random sequences of saves and faults. After each start the run is on its true history, or has stopped with the cause.

`make chaos` runs 10,000 of them, in pieces with a seed each.
"""

import logging
import os
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import hypothesis
import pytest
from hypothesis.internal.conjecture import providers
from hypothesis.stateful import run_state_machine_as_test

from longstride.trainer.checkpoint import registry
from longstride.trainer.checkpoint.format.lineage import Lineage
from support.faulty_storage import FaultyStorage, use_plain_arrays
from support.histories import Histories


@pytest.fixture
def run_sequences(monkeypatch):
    # Hypothesis also draws the constants of whatever modules are loaded, so a seed's sequences would depend on which
    # tests ran before.
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)
    providers.CONSTANTS_CACHE.cache.clear()

    def run(sequences, seed, orbax=False, shrink=False):
        if not orbax:
            use_plain_arrays(monkeypatch)
        machine = hypothesis.seed(seed)(type("Machine", (Histories,), {"storage": storage, "counts": Counter()}))
        phases = [hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink]
        settings = hypothesis.settings(
            max_examples=sequences, stateful_step_count=16, phases=phases, report_multiple_bugs=False
        )
        run_state_machine_as_test(machine, settings=settings)
        print(f"\nseed {seed}: {dict(sorted(machine.counts.items()))}")
        return machine.counts

    logging.disable(logging.ERROR)
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as home:
        storage = FaultyStorage(Path(home), monkeypatch)
        yield run
    logging.disable(logging.NOTSET)


def test_a_run_stays_on_its_true_history(run_sequences):
    counts = run_sequences(100, seed=0)
    assert counts["fall-backs"] and counts["stops: crash"] and counts["stops: FaultError"] and counts["folders: copy"]


@pytest.mark.chaos
@pytest.mark.parametrize("seed", range(1, 21))
def test_10000_sequences(run_sequences, seed):
    assert run_sequences(500, seed)["sequences"] >= 500


@pytest.mark.chaos
def test_sequences_with_orbax_writing_the_arrays(run_sequences):
    assert run_sequences(200, seed=0, orbax=True)["sequences"] >= 200


def falling_back_starts_no_generation(monkeypatch):
    monkeypatch.setattr(Lineage, "resumed_at", lambda lineage, step: lineage)


def copies_of_a_folder_share_the_archive(monkeypatch):
    monkeypatch.setattr(Lineage, "changed_by", lambda lineage, start, **fields: replace(lineage, **fields))


def a_torn_lineage_is_guessed_and_written_over_the_archives(monkeypatch):
    find = registry.CheckpointRegistry._find_lineage
    monkeypatch.setattr(registry.CheckpointRegistry, "_find_lineage", lambda self, is_recorded: find(self, True))
    monkeypatch.setattr(registry, "check_owner", lambda *_: None)


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("put_back", "symptom"),
    [
        (falling_back_starts_no_generation, "was abandoned, and has come back"),
        (copies_of_a_folder_share_the_archive, "is another copy's|went too early|was pinned"),
        (a_torn_lineage_is_guessed_and_written_over_the_archives, "has lost a generation|belongs to another copy"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_sequences_find_a_fault_that_is_put_back(run_sequences, monkeypatch, put_back, symptom):
    put_back(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        run_sequences(5000, seed=0)
