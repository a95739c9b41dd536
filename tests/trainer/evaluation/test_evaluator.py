import math
import shutil
from itertools import pairwise

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longstride.data.base.errors import InputError
from longstride.data.config import DataConfig, SourceConfig
from longstride.data.corpus.catalog import open_catalog, open_source
from longstride.data.corpus.manifest import write_corpus
from longstride.data.corpus.reader import RowReader
from longstride.data.corpus.tokenizer import TokenizerRecord
from longstride.data.packing import Packing
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.evaluation.evaluator import Evaluator
from longstride.trainer.evaluation.results import Totals, build_record, differences, figures, read_results
from longstride.trainer.evaluation.sets import TrainedOn, open_sets
from longstride.trainer.evaluation.split import Split
from longstride.trainer.model.slots import stored_shapes
from longstride.trainer.state import state_shardings
from support.models import tiny

EOS = 256
TEXTS = {"long": ["The quick brown fox " * 9, "a", "jumps over the lazy dog"], "short": ["中文 é", "x y"]}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for name, texts in (TEXTS | {"train": ["Something else altogether. " * 20]}).items():
        write_corpus(folder / name, texts, tokenizer="bytes", shard_tokens=100)
    return folder


def configured(corpus, *overrides):
    sets = [f"eval.sets.{name}.path={corpus / name}" for name in TEXTS]
    source = f"data.sources.web.path={corpus / 'train'}"
    return tiny("model.vocab_size=257", "model.layers=1", "data.seq_len=16", source, *sets, *overrides)


def bigram_model(config, mesh):
    """Weights whose layers add nothing, and the loss that they give each (token, label), worked out in NumPy."""
    random = np.random.default_rng(0)
    shapes = stored_shapes(config.model)
    embedding, head = random.normal(size=(2, *shapes["params/embedding"])).astype(np.float32)
    chosen = {"params/embedding": embedding, "params/head": head, "params/final_norm": np.ones(16, np.float32)}

    def weight(path, sharding):
        name = "/".join(["params", *(part.key for part in path)])
        return jax.device_put(chosen.get(name, np.zeros(shapes[name], np.float32)), sharding)

    hidden = embedding / np.sqrt((embedding.astype(float) ** 2).mean(axis=1, keepdims=True) + config.model.norm_eps)
    logits = hidden @ head[:257].T
    losses = np.log(np.exp(logits).sum(axis=1, keepdims=True)) - logits
    return jax.tree.map_with_path(weight, state_shardings(config, mesh).params), losses


@pytest.mark.parametrize(
    "overrides",
    [
        ("data.packing=stream", "eval.batch_size=3"),
        ("data.packing=document", "mesh.data=2", "mesh.fsdp=2", "mesh.tensor=2"),
    ],
)
def test_the_figures_are_those_of_every_target_once(corpus, overrides):
    config, mesh = configured(corpus, *overrides)
    params, losses = bigram_model(config, mesh)
    record = Evaluator(config, mesh, Peers(), open_catalog(config.data, 257)).measure(params, 7, 70)

    everything = []
    for name, texts in TEXTS.items():
        ids = [token for text in texts for token in (*text.encode(), EOS)]
        pairs = [pair for pair in pairwise(ids) if pair[0] != EOS or config.data.packing == "stream"]
        everything += pairs
        assert_figures(record["sets"][name], pairs, losses)
    assert_figures(record, everything, losses)
    assert (record["step"], record["tokens"], record["sets"]["long"]["tokenizer"]) == (7, 70, "bytes")


def assert_figures(result, pairs, losses):
    nats, size = sum(losses[pair] for pair in pairs), sum(label != EOS for _, label in pairs)
    assert (result["targets"], result["bytes"]) == (len(pairs), size)
    assert result["loss"] == pytest.approx(nats / len(pairs), rel=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(nats / len(pairs)), rel=1e-4)
    assert result["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """The tokens 0 to 96, in shards of one document each."""
    documents = np.split(np.arange(97), [10, 11, 64])
    folder = write_corpus(tmp_path_factory.mktemp("counting") / "set", documents, shard_tokens=1)
    return open_source("set", SourceConfig(path=str(folder)))


def scored_labels(source, split, batch_size, hosts):
    reader, labels = RowReader({"set": source}, DataConfig(), None), []
    for first in range(0, split.rows, batch_size):
        for rows in np.split(np.arange(first, first + batch_size), hosts):
            batch = split.read(reader, rows.tolist())
            assert not (batch.loss_mask & (batch.segment_ids == 0)).any()
            labels += batch.labels[batch.loss_mask].tolist()
    return labels


@given(seq_len=st.integers(1, 110), hosts=st.integers(1, 5), rows=st.integers(1, 4), documents=st.booleans())
def test_any_division_among_hosts_scores_each_target_once(counting, seq_len, hosts, rows, documents):
    split = Split(counting, seq_len, Packing(*[documents] * 3), None)
    expected = [label for label in range(1, 97) if not (documents and label in (10, 11, 64))]
    assert scored_labels(counting, split, hosts * rows, hosts) == expected


def test_a_sample_is_spread_over_the_set_and_ignores_the_batch_size(counting):
    split = Split(counting, 4, Packing(False, False, False), max_tokens=10)
    expected = [*range(1, 5), *range(33, 37), *range(65, 69)]
    assert scored_labels(counting, split, 2, 2) == scored_labels(counting, split, 7, 1) == expected


@pytest.mark.parametrize("disguise", ["itself", "one shard", "link", "copy"])
def test_a_training_shard_is_refused(corpus, tmp_path, disguise):
    train = corpus / "train"
    (tmp_path / "link").symlink_to(train)
    shutil.copytree(train, tmp_path / "copy")
    path = {"itself": train, "one shard": train / "00000.bin"}.get(disguise, tmp_path / disguise)
    config, _ = configured(corpus, f"eval.sets.leak.path={path}")
    with pytest.raises(InputError, match=r"leak is not held out: .*00000\.bin .* of training source web"):
        open_sets(config, TrainedOn.of(open_catalog(config.data, 257)))


def test_a_set_from_another_tokenizer_is_refused(corpus):
    config, _ = configured(corpus)
    with pytest.raises(InputError, match="tokenizer bytes, but the model's is gpt2"):
        open_sets(config, TrainedOn({}, TokenizerRecord("gpt2", "sha256:1"), lambda: None))


@pytest.mark.parametrize(
    ("override", "message"),
    [("eval.every=1h", "steps or tokens"), ("eval.sets.a={path: x, weight: 2}", "a.weight means nothing")],
)
def test_settings_that_cannot_be_honoured_are_refused(override, message):
    with pytest.raises(InputError, match=message):
        with_overrides(Config(), [override])


def test_the_overall_loss_weighs_targets_not_sets():
    record = build_record(1, 1, {"a": Totals(2.0, 2, 2), "b": Totals(24.0, 8, None)}, {"a": {}, "b": {}})
    assert (record["loss"], record["bits_per_byte"]) == (2.6, None)


def test_a_huge_loss_or_no_target_gives_no_exception():
    assert figures(Totals(1e6, 1, 1))["perplexity"] == math.inf
    assert math.isnan(figures(Totals(0.0, 0, 0))["loss"])


def test_each_condition_makes_results_incomparable(corpus):
    def record(name="long", seq_len=16, packing=(True, True, True), max_tokens=None, tokenizer="bytes"):
        source = open_source("set", SourceConfig(path=str(corpus / name)))
        return {
            "sets": {
                "set": Split(source, seq_len, Packing(*packing), max_tokens).conditions() | {"tokenizer": tokenizer}
            }
        }

    def flagged(**changes):
        return {reason.split()[2] for reason in differences(record(), record(**changes))}

    assert flagged() == flagged(max_tokens=10**6) == set()
    assert flagged(tokenizer="other") == {"tokenizer"}
    assert flagged(name="short") == flagged(max_tokens=20) == {"split"}
    assert flagged(packing=(True, False, True)) == {"packing"}
    assert "packing" in flagged(seq_len=8)
    assert flagged(packing=(False, True, True)) == flagged(packing=(True, True, False)) == {"mask"}


def test_results_of_a_newer_version_are_refused(tmp_path):
    (tmp_path / "eval.jsonl").write_text('{"version": 2, "sets": {}}\n')
    with pytest.raises(InputError, match="version 2"):
        read_results(tmp_path)
