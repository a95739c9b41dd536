"""Which labels are scored: where the separator comes first, and where the corpus has masks."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from longstride.data.base.errors import InputError
from longstride.data.sampling.checksums import with_files
from longstride.data.sampling.recipe import Recipe, continue_recipe
from support import shards
from support.commands import call
from support.samples import write_with_datatrove
from support.shards import EOS, as_lists, assert_reads_as, documents, flat, open_data, patch, write_source

BOS = 1
DOCS = documents(60)
OPENED = [[BOS, *document[:-1]] for document in DOCS]
ENCLOSED = [[BOS, *document] for document in DOCS]
MASKS = [[int(place >= len(document) // 2) for place in range(len(document))] for document in DOCS]


def refused(source, message):
    with pytest.raises(InputError, match=message):
        open_data(source)


@pytest.mark.parametrize(
    ("kind", "settings"), [("raw", {"bos_id": BOS}), ("megatron", {"bos_id": BOS}), ("megatron", {}), ("dolma", {})]
)
def test_a_separator_that_comes_first_is_scored_unless_an_eos_is_before_it(tmp_path, kind, settings):
    opened, enclosed = (
        open_data(write_source(tmp_path / name, docs, kind, shards=2) | {"eos_id": None} | settings, batch_size=32)
        for name, docs in (("opened", OPENED), ("enclosed", ENCLOSED))
    )
    assert_reads_as(opened, OPENED, stop_id=BOS)
    assert_reads_as(enclosed, ENCLOSED)


@pytest.mark.parametrize("docs", [[[BOS, 7, *text[:-1], 7] for text in DOCS], [[BOS, 5, 6, 7]] * 40])
def test_a_token_that_merely_ends_every_document_is_no_eos(tmp_path, docs):
    source = write_source(tmp_path, docs, "raw") | {"eos_id": None, "bos_id": BOS}
    assert_reads_as(open_data(source, batch_size=32), docs, stop_id=BOS)


def write_olmo(folder, tokens, mask, write=np.ndarray.tofile, dtype=bool):
    for name, array, save in (
        (tokens, np.uint16(flat(DOCS)), np.ndarray.tofile),
        (mask, np.array(flat(MASKS), dtype), write),
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        save(array, folder / name)
    return {"path": str(folder), "dtype": "uint16", "eos_id": EOS}


def saved(array, path):
    np.save(path, array)


@pytest.mark.parametrize(
    "layout",
    [
        ("input_ids.npy", "label_mask.npy"),
        ("token_ids_part_0000.npy", "labels_mask_part_0000.npy"),
        ("input_ids/part-0.npy", "label_mask/part-0.npy"),
        ("tokens/input_ids.npy", "tokens/label_mask.npy", saved),
        ("part-0.npy", "part-0-label_mask.npy", saved, "int64"),
    ],
)
def test_olmos_label_masks_reach_the_batch(tmp_path, layout):
    source = write_olmo(tmp_path, *layout)
    for path in ("", "**/*.npy", *layout[:1] * (layout[0] != "input_ids/part-0.npy")):
        assert_reads_as(open_data(source | {"path": str(tmp_path / path)}, batch_size=32), DOCS, masks=MASKS)


def datatrove_source(folder):
    for task, part in enumerate((slice(25), slice(0), slice(25, None))):
        write_with_datatrove(folder, f"{task:05d}.ds", DOCS[part], MASKS[part])
    return {"path": str(folder)}


def test_datatroves_masks_reach_the_batch_through_the_cache_and_in_a_mixture(tmp_path):
    masked = datatrove_source(tmp_path / "masked")
    assert_reads_as(open_data(masked, batch_size=32), DOCS, masks=MASKS)
    sources = {"masked": masked, "plain": write_source(tmp_path / "plain", DOCS)}
    for packing in ("stream", "document"):
        direct = open_data(sources, packing=packing, batch_size=5)
        cached = open_data(sources, packing=packing, batch_size=5, cache={"dir": str(tmp_path / "cache")})
        assert cached.batches(3) == direct.batches(3) == cached.batches(3)
    stream = open_data(sources, packing="stream")
    for row, scored in zip(stream.recipe.rows(1), stream.batch(1).loss_mask.tolist(), strict=True):
        assert scored == (flat(MASKS)[row.start + 1 : row.start + 17] if row.source == "masked" else [1] * 16)


def test_show_and_inspect_tell_of_masks(tmp_path):
    source = datatrove_source(tmp_path / "corpus")
    config = shards.config_file(tmp_path, {"only": source}, seq_len=100)
    expected = open_data(source, seq_len=100).batch(1).loss_mask
    assert [
        row["loss_mask"] for row in call("data", "show", config, "--json").expect(0).json["rows"]
    ] == expected.tolist()
    assert f"{expected[0].sum()} labels are scored" in call("data", "show", config).expect(0).out
    assert call("data", "inspect", source["path"], "--verify", "--json").expect(0).json["loss_masks"] == 2


def test_a_mask_that_cannot_be_honoured_is_refused(tmp_path):
    refused(write_olmo(tmp_path / "", "a.npy", "b_label_mask.npy"), "b_label_mask.npy is a loss mask, and its tokens")
    source = datatrove_source(tmp_path / "corpus")
    patch(tmp_path / "corpus/00000.ds.loss", 0, b"\7")
    refused(source, "holds more than 0 and 1")
    (tmp_path / "corpus/00000.ds.loss").unlink()
    refused(source, "00000.ds has no loss mask")


def test_a_run_whose_masks_change_or_go_does_not_resume_unasked(tmp_path):
    source = write_olmo(tmp_path, "input_ids.npy", "label_mask.npy")
    before = open_data(source).recipe
    for change in (lambda path: patch(path, 0, b"\1"), lambda path: path.unlink()):
        change(tmp_path / "label_mask.npy")
        with pytest.raises(InputError, match="loss mask of only"):
            continue_recipe(before, open_data(source).recipe, 5, accept_changes=False)


def test_masks_that_appear_between_two_jobs_must_be_accepted(tmp_path):
    source = datatrove_source(tmp_path / "corpus")
    (tmp_path / "aside").mkdir()
    masks = [mask.rename(tmp_path / "aside" / mask.name) for mask in tmp_path.glob("corpus/*.loss")]
    plain = open_data(source)
    before = replace(
        plain.recipe, stocks=with_files(plain.recipe.stocks, plain.catalog.sources, {}, accept_changes=False)
    )
    for mask in masks:
        mask.rename(tmp_path / "corpus" / mask.name)
    wanted = open_data(source).recipe
    with pytest.raises(InputError, match="loss mask of only: by boundaries alone -> the loss masks"):
        continue_recipe(before, wanted, 5, accept_changes=False)
    assert continue_recipe(before, wanted, 5, accept_changes=True).stocks["only"].loss.first_step == 6


def test_a_run_of_the_first_release_on_llmc_shards_scores_their_separator_from_its_next_step():
    release = Path(__file__).parents[1] / "released/0.1.0"
    stored = json.loads((release / "llmc.json").read_text())
    opened = open_data({"path": str(release / "llmc")}, vocab_size=50257)

    def hashes():
        batches = {step: json.dumps(as_lists(opened.batch(int(step)))) for step in stored["batches"]}
        return {step: hashlib.sha256(batch.encode()).hexdigest()[:16] for step, batch in batches.items()}

    wanted, right, wrong = opened.recipe, hashes(), stored["batches"]
    last_wrong, *later = sorted(int(step) for step in wrong if right[step] != wrong[step])
    opened.recipe = continue_recipe(Recipe.from_json(stored["recipe"]), wanted, last_wrong, accept_changes=False)
    opened.recipe = continue_recipe(Recipe.from_json(opened.recipe.to_json()), wanted, 99, accept_changes=False)
    assert later and hashes() == right | {str(last_wrong): wrong[str(last_wrong)]}


@pytest.fixture
def tokenizer(tmp_path):
    names = {0: "|||IP_ADDRESS|||", BOS: "<s>", 2: "<pad>", 3: "<|im_end|>", EOS: "<|endoftext|>"}
    tokenizer = Tokenizer(models.WordLevel({names.get(n, f"w{n}"): n for n in range(1000)}, "w5"))
    tokenizer.add_special_tokens(list(names.values())[1:])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return str(tmp_path / "tokenizer.json")


@pytest.mark.parametrize("kind", ["raw", "megatron"])
@pytest.mark.parametrize("separator", [{"eos_id": 0}, {"eos_id": 2}, {"eos_id": BOS}, {"bos_id": DOCS[0][0]}])
def test_a_separator_that_contradicts_the_tokenizer_is_refused(tmp_path, tokenizer, kind, separator):
    source = write_source(tmp_path / "corpus", [[BOS, 0, 2, *text] for text in DOCS], kind) | {"eos_id": None}
    refused(source | separator | {"tokenizer": tokenizer}, "That tokenizer's separator is (1|999), and occurs")


def test_another_separator_than_llmcs_own_gets_a_warning(tmp_path, caplog):
    open_data(write_source(tmp_path, [[50256, *document] for document in DOCS], "llmc"), vocab_size=50257)
    assert "eos_id 999, but its shards start with their usual separator, 50256" in caplog.text


def test_the_separator_of_a_chat_models_pretraining_is_no_contradiction(tmp_path, tokenizer, caplog):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    docs = [[3, 3, *document] for document in DOCS]
    open_data(write_source(tmp_path / "corpus", docs, "raw") | {"tokenizer": tokenizer})
    assert not caplog.records


@pytest.mark.parametrize("kind", ["megatron", "datatrove", "dolma", "llmc"])
@pytest.mark.parametrize("name", ["c_loss_mask_document", "c_attention_mask_document", "c_weights"])
def test_a_mask_in_a_format_for_tokens_is_not_trained_on(tmp_path, kind, name):
    write, settings = shards.FORMATS[kind]
    write(tmp_path / "c_text_document", DOCS)
    write(tmp_path / name, [[0] * 99] if "attention" in name and kind != "dolma" else MASKS)
    refused({"path": str(tmp_path), **settings}, f"{name}.* is a (loss )?mask")


def test_the_newline_of_one_line_documents_is_not_silently_taken_as_eos(tmp_path, tokenizer, caplog):
    docs, opener = [[*document, 10] for document in OPENED], {"eos_id": None, "bos_id": BOS}
    llmc, raw = (write_source(tmp_path / kind, docs, kind) | opener for kind in ("llmc", "raw"))
    for source in (llmc, raw | {"tokenizer": tokenizer}):
        assert_reads_as(open_data(source, batch_size=32), docs, stop_id=BOS)
    assert not caplog.records
    open_data(raw)
    assert "10 ends each of its first documents" in caplog.text and "declare the source's `tokenizer`" in caplog.text


@pytest.mark.parametrize("path", ["input_ids", "input_ids/", "input_ids/*.npy", "input_ids/part-0.npy"])
def test_masks_in_a_folder_beside_the_source_get_a_warning(tmp_path, caplog, path):
    source = write_olmo(tmp_path, "input_ids/part-0.npy", "label_mask/part-0.npy")
    open_data(source)
    assert not caplog.records
    open_data(source | {"path": f"{tmp_path}/{path}"})
    assert f"masks in {tmp_path}/label_mask are not used. To use them, read {tmp_path}/." in caplog.text
