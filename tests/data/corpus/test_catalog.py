import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from longstride.data.base.errors import InputError, MissingPathError
from longstride.data.corpus import opening, sample
from longstride.data.corpus.catalog import Catalog
from longstride.data.corpus.manifest import mark_unfinished, write_corpus
from longstride.data.corpus.tokenizer import load_tokenizer
from longstride.data.formats.megatron import ShardWriter
from longstride.data.sampling.recipe import continue_recipe
from support import shards
from support.shards import EOS, as_lists, assert_reads_as, documents, open_data, patch, write_source

DOCS = documents(200)


def refused(sources, message, **data):
    with pytest.raises(InputError, match=message):
        open_data(sources, **data)


def shard_names(path):
    return [shard.name for shard in open_data({"path": str(path)}).catalog.sources["only"].shards]


def word_tokenizer(folder, words, added=()):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<|endoftext|>", *added])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def test_a_path_is_a_folder_a_file_a_glob_or_a_prefix(tmp_path):
    write_source(tmp_path, DOCS, shards=2)
    for path in ("", "*", "*.bin", "*.idx", "0000?", "**/*.bin"):
        assert shard_names(tmp_path / path) == ["00000.bin", "00001.bin"], path
    for path in ("00001", "00001.bin", "00001.idx", "*1.bin"):
        assert shard_names(tmp_path / path) == ["00001.bin"], path


def test_shards_are_in_the_order_of_their_paths_bytes_and_links_are_followed(tmp_path):
    corpus = tmp_path / "corpus [v2]"
    names = ["B", "a-b/x", "a.1", "a/10", "a/9", "é"]
    for name in names:
        (corpus / name).parent.mkdir(parents=True, exist_ok=True)
        shards.write_megatron(corpus / name, DOCS[:5])
    shutil.move(corpus / "a", tmp_path / "elsewhere")
    (corpus / "a").symlink_to(tmp_path / "elsewhere")
    np.save(corpus / "B_train_indexmap_80ns_2048sl_1234s_shuffle_idx.npy", np.arange(80))
    (corpus / "._B.bin").write_bytes(b"left by another system")
    assert shard_names(corpus) == [f"{name}.bin" for name in names]
    (corpus / "circle").symlink_to(corpus)
    refused({"path": str(corpus)}, "in a circle")


@pytest.mark.parametrize("path", ["absent", "absent/*.bin", "absent/deeper/file.bin"])
def test_an_absent_path_is_told_from_other_faults(tmp_path, path):
    with pytest.raises(MissingPathError, match=r"Source only: .*absent"):
        open_data({"path": str(tmp_path / path)})


def test_an_incomplete_copy_is_refused(tmp_path):
    source = write_source(tmp_path, DOCS, shards=2)
    (tmp_path / "00001.bin").rename(tmp_path / "aside")
    refused(source, "00001.bin is missing")
    (tmp_path / "00001.idx").unlink()
    (tmp_path / "aside").rename(tmp_path / "00001.bin")
    refused(source | {"dtype": "uint16"}, "00001.bin is raw uint16.* Is an index missing")


def test_a_link_that_leads_nowhere_is_not_left_out(tmp_path):
    source = write_source(tmp_path, DOCS, "raw")
    (tmp_path / "lost.bin").symlink_to(tmp_path / "absent")
    for path in (tmp_path, tmp_path / "*.bin"):
        refused(source | {"path": str(path)}, "lost.bin is a link that leads nowhere")


def test_signs_of_a_second_tokenizer_are_warned_of_where_none_is_recorded(tmp_path, caplog):
    source = write_source(tmp_path, DOCS, "raw")
    open_data({"a": source, "b": source})
    assert not caplog.records
    open_data({"a": source, "b": source | {"eos_id": DOCS[0][0]}}, vocab_size=100_000)
    assert f"end their documents differently: a with 999, b with {DOCS[0][0]}" in caplog.text
    assert "uint16 tokens, too narrow for model.vocab_size (100000)" in caplog.text


def test_signs_of_a_second_tokenizer_put_in_doubt_every_source_that_may_be_the_odd_one(tmp_path):
    def doubted(sources, **options):
        return [name for name, source in open_data(sources, **options).catalog.sources.items() if source.doubts]

    source = write_source(tmp_path / "raw", DOCS, "raw")
    assert doubted({"a": source, "b": source}, vocab_size=65_536) == []
    assert doubted({"a": source, "b": source, "c": source | {"eos_id": DOCS[0][0]}}) == ["a", "b", "c"]
    assert doubted({"a": source}, vocab_size=65_537) == ["a"]
    assert doubted({"a": {"path": "builtin:prose"}}, vocab_size=65_537) == []


def test_a_host_that_is_sent_the_catalog_builds_the_sample_corpus_for_itself(tmp_path, monkeypatch):
    opened = open_data({"path": "builtin:prose"})
    expected = as_lists(opened.batch(1))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert as_lists(opened.batch(1)) == expected
    assert list(tmp_path.glob("longstride/*/prose/00000.bin"))


def test_a_folder_without_tokens_is_refused(tmp_path):
    refused({"path": str(tmp_path)}, "holds no token files")
    refused(write_source(tmp_path, []), "holds no tokens")


def test_a_folder_must_match_its_manifest(tmp_path):
    source = {"path": str(write_corpus(tmp_path, DOCS, dtype="uint16", shard_tokens=1500))}
    assert_reads_as(open_data(source, batch_size=64), DOCS)
    shards.write_megatron(tmp_path / "extra", DOCS[:3])
    refused(source, "extra.bin is not in the manifest")
    for suffix in (".bin", ".idx"):
        (tmp_path / f"extra{suffix}").rename(tmp_path / f"00001{suffix}")
    refused(source, "00001.bin holds .* but its manifest says")
    for suffix in (".bin", ".idx"):
        (tmp_path / f"00001{suffix}").unlink()
    refused(source, "00001.bin is missing, though its manifest lists it")


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 2}, "has version 2"), ({"shards": [{}]}, "is damaged: shards.0.name")]
)
def test_a_newer_or_damaged_manifest_is_refused(tmp_path, change, message):
    path = write_corpus(tmp_path, DOCS) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    refused({"path": str(tmp_path)}, message)


def test_an_unfinished_corpus_is_refused_however_it_is_named(tmp_path):
    write_source(tmp_path / "train", DOCS)
    mark_unfinished(tmp_path / "train")
    for path in ("", "train", "train/00000", "train/*.bin"):
        refused({"path": str(tmp_path / path)}, "train/? is unfinished")


def test_held_out_shards_do_not_slip_into_training(tmp_path, caplog):
    for split in ("train", "validation"):
        write_corpus(tmp_path / "ours" / split, DOCS)
    refused({"path": str(tmp_path / "ours")}, "Did you mean .*ours/train")
    source = write_source(tmp_path / "theirs", DOCS, "raw")
    shards.write_raw(tmp_path / "theirs" / "val", DOCS)
    open_data(source)
    assert "val.bin, which looks held out" in caplog.text


def test_a_separator_inside_a_document_of_our_own_corpus_is_no_boundary(tmp_path):
    docs = [[1, 2, 256], [3, 256, 4, 256]] * 20
    opened = open_data({"path": str(write_corpus(tmp_path, docs, tokenizer="bytes"))})
    assert not opened.catalog.sources["only"].indexed_by_separator
    assert_reads_as(opened, docs)


def test_document_packing_needs_boundaries(tmp_path):
    source = write_source(tmp_path, DOCS, "raw")
    refused(source | {"eos_id": None}, "Source only has no document boundaries.*eos_id")
    refused(source | {"eos_id": 5}, "eos_id 5 does not occur")
    refused(source | {"eos_id": 70_000}, "uint16 tokens cannot hold", vocab_size=100_000)
    assert open_data(source | {"eos_id": None}, packing="stream").batch(1).loss_mask.all()


def test_sources_from_different_tokenizers_are_refused(tmp_path):
    sources = {}
    for name, words in (("one", ["a", "b"]), ("copy", ["a", "b"]), ("other", ["b", "a"])):
        tokenizer = word_tokenizer(tmp_path / f"{name}-tokenizer", words)
        sources[name] = {"path": str(write_corpus(tmp_path / name, ["a b " * 20], tokenizer=tokenizer))}
    refused(sources, "Sources one and other were written with different tokenizers")
    refused(sources["one"] | {"tokenizer": "bytes"}, "two different tokenizers")
    before = open_data({name: sources[name] for name in ("one", "copy")})
    assert before.catalog.load_tokenizer().decode([1, 0, 2]) == "b a <|endoftext|>"
    with pytest.raises(InputError, match="Source other was written with another tokenizer"):
        continue_recipe(before.recipe, open_data({"other": sources["other"]}).recipe, 1, accept_changes=True)


def test_a_declared_tokenizer_is_found_again_from_another_folder(tmp_path, monkeypatch):
    word_tokenizer(tmp_path / "words", ["a", "b"])
    (tmp_path / "bytes").mkdir()
    source = write_source(tmp_path / "corpus", DOCS)
    monkeypatch.chdir(tmp_path)
    assert open_data(source | {"tokenizer": "bytes"}).catalog.tokenizer.name == "bytes"
    saved = open_data(source | {"tokenizer": "words/tokenizer.json"}).config.model_dump()["sources"]
    monkeypatch.chdir(tmp_path / "corpus")
    assert open_data(saved).catalog.load_tokenizer().decode([1, 0]) == "b a"


def test_tokenizers_that_are_only_named_are_compared_by_name(tmp_path):
    def sources(*names):
        return {n: write_source(tmp_path / n, DOCS, "datatrove", tokenizer=n) for n in names}

    assert open_data(sources("gpt2", "openai-community/gpt2")).catalog.tokenizer.name == "gpt2"
    refused(sources("gpt2", "llama"), "different tokenizers, gpt2 and llama")
    declared = {name: source | {"tokenizer": "bytes"} for name, source in sources("gpt2", "llama").items()}
    assert open_data(declared).catalog.tokenizer.name == "bytes"


def test_ids_either_side_of_65536_and_added_tokens_round_trip(tmp_path):
    words = [f"w{number}" for number in range(65_535)]
    for added, dtype in (((), "uint16"), (("<added>",), "int32")):
        tokenizer = load_tokenizer(word_tokenizer(tmp_path / dtype, words, added))
        top = tokenizer.vocab_size - 1
        assert (tokenizer.eos_id, top) == (65_535, 65_535 + len(added))
        docs = [[0, 65_534, top, 65_535]] * 9
        source = {"path": str(write_corpus(tmp_path / f"{dtype}-corpus", docs, tokenizer=tokenizer))}
        opened = open_data(source, vocab_size=top + 1)
        assert opened.catalog.sources["only"].dtype == dtype
        assert_reads_as(opened, docs)
        refused(source, f"outside model.vocab_size \\({top:,}\\)", vocab_size=top)


def test_a_tokenizer_larger_than_the_model_is_refused_though_no_such_id_is_seen(tmp_path):
    source = {"path": str(write_corpus(tmp_path, [[1] * 50], tokenizer="bytes"))}
    refused(source, "needs a vocabulary of 257, but model.vocab_size is 256", vocab_size=256)


@pytest.mark.parametrize("token", [65_536, -1, 1.5])
def test_the_writer_refuses_what_its_width_cannot_hold_and_leaves_nothing(tmp_path, token):
    with pytest.raises(InputError), ShardWriter(tmp_path / "shard", "uint16") as writer:
        writer.add([1, 2])
        writer.add([token])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_the_writer_follows_megatrons_layout(tmp_path, dtype):
    docs = [*DOCS[:5], [], *DOCS[5:]]
    shards.write_megatron(tmp_path / "theirs", docs, dtype)
    with ShardWriter(tmp_path / "ours", dtype) as writer:
        writer.add_many(shards.flat(docs), list(map(len, docs)))
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"ours{suffix}").read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()


def test_a_catalog_that_was_sent_as_json_reads_the_same(tmp_path):
    opened = open_data({kind: write_source(tmp_path / kind, DOCS, kind) for kind in shards.FORMATS}, batch_size=12)
    expected = as_lists(opened.batch(3))
    opened.catalog = Catalog.from_json(json.loads(json.dumps(opened.catalog.to_json())))
    assert as_lists(opened.batch(3)) == expected


def resume(before, source):
    return continue_recipe(before.recipe, open_data(source).recipe, 5, accept_changes=True)


def test_a_corpus_that_has_moved_resumes(tmp_path):
    before = open_data(write_source(tmp_path / "old", DOCS, shards=2))
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    assert resume(before, {"path": str(tmp_path / "new")}) == before.recipe
    assert resume(before, {"path": str(tmp_path / "n*" / "*.bin")}) == before.recipe


def test_a_corpus_whose_content_changed_is_refused(tmp_path):
    before = open_data(source := write_source(tmp_path, DOCS))
    patch(tmp_path / "00000.bin", 1000, b"\1\0")
    with pytest.raises(InputError, match=r"not the corpus .* 00000\.bin now holds other tokens"):
        resume(before, source)
    with pytest.raises(InputError, match=r"had 1 shards and now has 2 \(00001\.bin is new\)"):
        resume(before, write_source(tmp_path, DOCS, shards=2))


@pytest.mark.parametrize(("place", "seen"), [(0, True), (0.5, True), (1, True), (0.25, False)])
def test_in_a_large_source_the_cheap_check_sees_the_start_middle_and_end(tmp_path, monkeypatch, place, seen):
    monkeypatch.setattr(opening, "SMALL_SOURCE_BYTES", 0)
    before = open_data(source := write_source(tmp_path, DOCS))
    patch(tmp_path / "00000.bin", 2 * int(place * (len(shards.flat(DOCS)) - 1)), b"\1\0")
    assert bool(before.recipe.stocks["only"].change_to(open_data(source).recipe.stocks["only"])) == seen


def test_a_changed_separator_must_be_accepted(tmp_path, caplog):
    source = write_source(tmp_path, DOCS, "raw")
    before, after = open_data(source), open_data(source | {"eos_id": None, "bos_id": EOS})
    with pytest.raises(InputError, match="boundaries of only: eos_id 999 -> bos_id 999"):
        continue_recipe(before.recipe, after.recipe, 5, accept_changes=False)
    with caplog.at_level(logging.WARNING):
        assert continue_recipe(before.recipe, after.recipe, 5, accept_changes=True) == after.recipe
    assert "The data changes from step 6 on" in caplog.text


def test_racing_builders_leave_one_whole_sample_corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(sample.corpus_folder, ["builtin:prose"] * 4))
    assert [path.name for path in folder.parent.iterdir()] == ["prose"]
    opened = open_data({"path": "builtin:prose"}, seq_len=256, batch_size=64)
    batch = opened.batch(1)
    assert " the " in opened.catalog.load_tokenizer().decode(batch.tokens.ravel())
    assert (batch.segment_ids[:, -1] > 1).mean() > 0.2
    assert 2.5 < sample.unigram_entropy("builtin:prose") < 3.6
    refused({"path": "builtin:poetry"}, "The sample corpus has builtin:code, builtin:prose")


@pytest.mark.parametrize("domain", ["code", "prose"])
def test_no_held_out_sample_document_is_trained_on(domain):
    def texts(name):
        return set((sample.corpus_folder(name) / "00000.bin").read_bytes().split(b"\0\0\1")) - {b""}

    trained, held_out = texts(domain), texts(f"{domain}-validation")
    assert len(held_out) > 10
    assert not trained & held_out
