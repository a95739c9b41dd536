"""Copies are found in any script, and never lie on both sides of the split."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longstride.data.prepare import minhash, split
from longstride.data.prepare.config import ShardsConfig
from longstride.data.prepare.parts import cut
from support.texts import chinese, edited, prepare, prepare_records, prose, rows_of, write_jsonl

FAMILIES = 60
IN_PARTS = "shards.size=80 kB"


def planted():
    """Families of an original, an exact copy and two near copies, shuffled among unrelated documents."""
    records = [{"id": f"single{n}/0", "text": prose(1000 + n, 100)} for n in range(40)]
    for n in range(FAMILIES):
        text = chinese(n, 200) if n % 2 else prose(n, 200)
        versions = [text, text, edited(text, n, 3), edited(text, -n - 1, 2).upper() + "!"]
        records += [{"id": f"family{n}/{k}", "text": version} for k, version in enumerate(versions)]
    random.Random(0).shuffle(records)
    return records


def families(folder):
    return {row["id"].partition("/")[0] for row in rows_of(folder)}


def test_no_planted_cluster_crosses_the_split(tmp_path):
    report = prepare_records(tmp_path, planted(), "--validation", 0.3, IN_PARTS)
    train, validation = tmp_path / "out/train", tmp_path / "out/validation"
    assert report["dropped_by_reason"] == {"exact_duplicate": FAMILIES}
    assert report["clusters"] == {"count": FAMILIES, "documents": 3 * FAMILIES, "largest": 3}
    assert abs(report["validation"] - 0.3 * report["kept"]) <= 1 and len(list(train.glob("*.bin"))) > 3
    assert not families(train) & families(validation)
    clusters = {(row["id"].partition("/")[0], row["cluster"]) for row in rows_of(train) + rows_of(validation)}
    assert len(clusters) == len({cluster for _, cluster in clusters}) == FAMILIES + 40


def test_without_minhash_near_copies_do_cross_but_exact_ones_never(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", planted())
    result = prepare(tmp_path / "out", path, "--validation", 0.3, "dedup={near: off, exact: false}").expect(0)
    train, validation = tmp_path / "out/train", tmp_path / "out/validation"
    assert result.json["dropped"] == 0 and "both sides" in result.err
    assert families(train) & families(validation)
    assert not {row["sha256"] for row in rows_of(train)} & {row["sha256"] for row in rows_of(validation)}


def test_removal_keeps_the_first_of_each_family_however_the_work_is_cut(tmp_path):
    records = planted()
    first = {record["id"].partition("/")[0]: record["id"] for record in reversed(records)}
    for name, size in (("whole", "shards.size=1 GB"), ("parts", IN_PARTS)):
        report = prepare_records(tmp_path / name, records, "dedup.near=remove", size)
        assert {row["id"] for row in rows_of(tmp_path / name / "out/train")} == set(first.values())
        assert report["dropped_by_reason"] == {"exact_duplicate": FAMILIES, "near_duplicate": 2 * FAMILIES}


def test_a_loose_likeness_joins_a_cluster_but_is_not_removed(tmp_path):
    texts = [text for n in range(20) for text in (prose(n, 400), edited(prose(n, 400), n, 26))]
    report = prepare_records(tmp_path, texts, "dedup.near=remove")
    assert report["dropped"] == 0 and report["clusters"]["count"] >= 10


def test_signatures_estimate_jaccard_similarity(tmp_path):
    words = [f"w{n}" for n in range(200_000)]
    texts = [
        " ".join(words[start + shift : start + shift + 900]) for start in range(0, 100_000, 2000) for shift in (0, 300)
    ]
    minhash.sign(texts, tmp_path, 0, 1)
    estimates = minhash.similarities(tmp_path, [0, len(texts)], np.arange(len(texts)).reshape(-1, 2))
    assert estimates.mean() == pytest.approx(0.5, abs=0.02)
    assert estimates.std() == pytest.approx((0.25 / 120) ** 0.5, rel=0.3)


def test_a_dropped_document_does_not_take_its_copy_along(tmp_path):
    records = [{"id": name, "text": "same", "license": name} for name in ("closed", "open")]
    prepare_records(tmp_path, records, "filters.licenses=[open]")
    assert [row["id"] for row in rows_of(tmp_path / "out/train")] == ["open"]


def test_near_copies_stay_linked_through_one_that_is_taken_down(tmp_path):
    texts = {"first": "one two", "mirror": "One two", "last": "one two!", "listed": "One two", "other": "three"}
    (tmp_path / "list").write_text("listed")
    records = [{"id": name, "text": text} for name, text in texts.items()]
    report = prepare_records(tmp_path, records, f"filters.takedown={tmp_path / 'list'}")
    assert report["clusters"] == {"count": 1, "documents": 2, "largest": 2}


def test_split_by_source_holds_out_whole_sources_without_their_copies(tmp_path):
    records = [{"text": prose(10 * s + n), "source": f"site{s}"} for s in range(5) for n in range(9)]
    records += [{"text": edited(prose(99, 200), s, 1), "source": f"site{s}"} for s in range(5)]
    report = prepare_records(tmp_path, records, "--validation", 0.2, "--split-by", "source")
    train, validation = (
        {row["source"] for row in rows_of(tmp_path / "out" / name)} for name in ("train", "validation")
    )
    assert len(validation) == 1 and not train & validation
    assert (report["validation"], report["dropped_by_reason"]) == (9, {"copy_in_train": 1})


def test_split_by_time_holds_out_the_latest_without_their_copies(tmp_path):
    records = [{"id": day, "text": prose(day, 200), "date": f"2024-01-{day:02d}"} for day in range(20, 0, -1)]
    records[0]["text"] = edited(prose(1, 200), 0, 1)
    report = prepare_records(tmp_path, records, "--validation", 0.2, "--split-by", "time")
    assert [row["id"] for row in rows_of(tmp_path / "out/validation")] == ["19", "18", "17"]
    assert report["dropped_by_reason"] == {"copy_in_train": 1}


@pytest.mark.parametrize(
    ("by", "records", "message"),
    [
        ("source", ["a", "b"], "the same source"),
        ("cluster", ["a", "A!"], "the same cluster"),
        ("time", [{"text": "a", "date": "2024"}, "b"], "in.jsonl, line 2: this document has no time"),
        ("time", [{"text": "a", "date": "01/02/2024"}], "'01/02/2024' is not a time"),
        ("source", [{"text": "a", "source": "x"}, {"text": "A!", "source": "y"}], "has a copy in training"),
    ],
)
def test_an_impossible_split_is_refused(by, records, message, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", records)
    assert message in prepare(tmp_path / "out", path, "--validation", 0.5, "--split-by", by).expect(2).err


@given(st.lists(st.integers(0, 12), min_size=1, max_size=60), st.floats(0.001, 0.999), st.integers(0, 2**62))
def test_groups_are_held_out_whole_and_both_sides_get_some(keys, fraction, seed):
    keys = np.array(keys, np.uint64)
    held_out = split.hold_out_groups(keys, fraction, seed)
    assert not set(keys[held_out]) & set(keys[~held_out])
    assert not held_out.all() and held_out.any() == (len(set(keys)) > 1)


def test_the_seed_draws_another_split_and_a_giant_cluster_stays_in_training():
    keys = np.concatenate([np.zeros(500), np.arange(1, 501)]).astype(np.uint64)
    draws = [split.hold_out_groups(keys, 0.1, seed) for seed in range(20)]
    assert all(draw.sum() == 100 and not draw[0] for draw in draws)
    assert len({draw.tobytes() for draw in draws}) == 20


@given(
    st.lists(st.integers(0, 100), min_size=1, max_size=40), st.integers(0, 40), st.integers(1, 300), st.integers(1, 9)
)
def test_cuts_cover_everything_whatever_the_batches(sizes, gap, size, max_count):
    sizes, config = np.array(sizes), ShardsConfig(size=size, max_count=max_count)
    cuts = cut([sizes], int(sizes.sum()), config)
    assert cuts == cut([sizes[:gap], sizes[gap:]], int(sizes.sum()), config)
    assert (cuts[0], cuts[-1]) == (0, len(sizes)) and len(cuts) - 1 <= max_count
    assert max(np.add.reduceat(sizes, cuts[:-1])) <= max(size, sizes.sum() / max_count + 1) + sizes.max()
