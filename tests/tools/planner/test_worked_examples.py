"""Two runs whose figures were worked out by hand: 500B on 5,120 B200s, and the price of a save for Llama 3 405B."""

import re

import pytest
import yaml

from support.commands import call
from support.plans import plan, warnings_about

TB, GB, MINUTE = 1e12, 1e9, 60
LLAMA_405B = {
    "model": {"layers": 126, "dim": 16384, "heads": 128, "kv_heads": 8, "mlp_dim": 53248, "vocab_size": 128256},
    "data": {"seq_len": 8192, "sources": {"web": {"path": "absent", "stock": "15T"}}},
    "train": {"batch_size": 2048, "length": "15T tokens"},
    "mesh": {"data": 2, "fsdp": 1024, "tensor": 8},
    "cluster": {"gpu": "H100", "hosts": 2048, "gpus_per_host": 8, "price": 2.5, "deadline": "54 days", "mfu": 0.4}
    | {"failures": {"count": 419, "time": "54 days"}},
}


def at_the_deadline(*arguments):
    """At the pace that just meets it, which is how both runs were worked out."""
    needed = plan(*arguments, "cluster.mfu=1")["compute"]["mfu_for_deadline"]
    return plan(*arguments, f"cluster.mfu={needed * (1 + 1e-9)}")


@pytest.fixture(scope="module")
def run_500b():
    return at_the_deadline("500b", "--ignore-measured")


@pytest.fixture
def llama(tmp_path):
    path = tmp_path / "405b.yaml"
    path.write_text(yaml.safe_dump(LLAMA_405B))
    return path


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("parameters", 500e9),
        ("corpus_bytes", 20 * TB),
        ("reading.with_indexes", 30 * TB),
        ("customary.checkpoint_bytes", 7 * TB),
        ("checkpoint_bytes", 6 * TB),
        ("compute.customary_state_bytes", 8 * TB),
        ("customary.kept", 28 * TB),
        ("customary.with_headroom", 35 * TB),
        ("customary.workspace", 65 * TB),
        ("customary.archive_copies", 76),
        ("customary.archive", 570 * TB),
        ("reading.mean_rate", 6.1e6),
        ("reading.cold_start_rate", 33.3 * GB),
        ("reading.target_rate", 40 * GB),
        ("customary.needed_rate", 23.3 * GB),
        ("customary.target_rate", 25 * GB),
        ("ours.target_rate", 25 * GB),
        ("customary.written_a_day", 168 * TB),
        ("reading.cache_total", 640 * TB),
        ("compute.flops_6nd", 3e25),
        ("compute.device_flops_for_deadline", 892e12),
        ("compute.tokens_per_parameter", 20),
        ("compute.days", 76),
        ("compute.cost", 5120 * 2.5 * 24 * 76),
    ],
)
def test_the_500b_run(run_500b, key, expected):
    section, _, name = key.rpartition(".")
    assert (run_500b[section] if section else run_500b)[name] == pytest.approx(expected, rel=0.005)


def test_the_500b_run_fits_what_was_bought(run_500b):
    assert run_500b["memory"]["fits"]
    assert run_500b["machine"]["mesh"] == [5, 128, 8]
    assert run_500b["saving"]["times"]["write"] + run_500b["saving"]["times"]["verify"] < 10 * MINUTE
    assert run_500b["warnings"] == warnings_about(run_500b, "checkpoint.every")


def test_the_500b_run_meets_its_deadline_even_at_the_slow_end_of_the_estimate():
    report = plan("500b", "--ignore-measured")
    best, worst = report["timing"]["wall_seconds_range"]
    assert best < report["timing"]["wall_seconds"] < worst < 76 * 86400
    assert report["compute"]["mfu"] > 0.48
    assert report["warnings"] == warnings_about(report, "checkpoint.every")


def test_both_checkpoint_sizes_are_printed_side_by_side():
    out = call("plan", "500b", "--ignore-measured").expect(0).out
    assert re.search(r"One checkpoint +6 TB +7 TB", out)
    assert re.search(r"Shared store, with the corpus, of 120 TB +60 TB +65 TB", out)
    assert "892 TFLOP/s" in out


@pytest.mark.parametrize(("rate", "seconds"), [("10 GB/s", 9.5 * MINUTE), ("100 GB/s", 57)])
def test_the_time_to_write_a_405b_checkpoint(llama, rate, seconds):
    report = plan(llama, f"cluster.storage.write={rate}")
    assert report["customary"]["checkpoint_bytes"] == pytest.approx(5.67 * TB, rel=0.005)
    assert report["customary"]["write_seconds"] == pytest.approx(seconds, rel=0.005)


def test_the_price_of_a_save(llama):
    size = plan(llama)["checkpoint_bytes"]
    slow, fast = (
        at_the_deadline(llama, f"cluster.storage.write={size // (minutes * MINUTE)} B/s") for minutes in (10, 1)
    )
    assert round(slow["saving"]["times"]["mtbf"] / MINUTE) == 186
    assert slow["machine"]["hourly_cost"] == 40_960

    saves = [report["saving"]["synchronous"] for report in (slow, fast)]
    table = [
        (round(s["stall"] / MINUTE), round(s["interval"] / MINUTE), round(s["first_order_waste"], 2)) for s in saves
    ]
    assert table == [(10, 51, 0.33), (1, 18, 0.10)]
    assert round((saves[0]["first_order_cost"] - saves[1]["first_order_cost"]) / 1e6) == 12


def test_a_faster_store_is_worth_what_its_own_plan_would_save(llama):
    stores = (f"cluster.storage={{read: {rate} GB/s, write: {rate} GB/s}}" for rate in (10, 100))
    slow, fast = (at_the_deadline(llama, store)["saving"] for store in stores)
    [tenfold] = [store for store in slow["faster_stores"] if store["factor"] == 10]
    for way in ("synchronous", "asynchronous"):
        assert tenfold[way] == pytest.approx(slow[way]["cost"] - fast[way]["cost"])
    assert tenfold["synchronous"] > tenfold["asynchronous"] > 0


def test_an_asynchronous_save_costs_its_stall_but_cannot_come_before_the_last_is_usable(llama):
    saving = plan(llama, "cluster.storage={read: 10 GB/s, write: 10 GB/s}", "cluster.save_stall=5s")["saving"]
    assert saving["asynchronous"]["stall"] == 5
    assert saving["asynchronous"]["interval"] == pytest.approx(saving["times"]["write"] + saving["times"]["verify"])
    assert (
        saving["asynchronous"]["first_order_waste"] < saving["asynchronous"]["waste"] < saving["synchronous"]["waste"]
    )
