"""Token ids in Parquet, Arrow and ArrayRecord become shards as they are, with their masks and without their padding."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from tokenizers import Tokenizer, models

from longstride.data.base.errors import InputError
from longstride.data.corpus.tokenizer import load_tokenizer
from support.commands import call
from support.shards import assert_reads_as, open_data, patch
from support.texts import documents_of, prepare, write_jsonl

WRITTEN = Path(__file__).parents[1] / "formats/written"
TEXTS = json.loads((WRITTEN / "texts.json").read_text())
EOS = 256
DOCS = [[*text, EOS] for text in TEXTS]
QUICK = "dedup.near=off"


def field(number, content):
    """One field of a protocol buffer."""
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def example(key, value):
    """A tf.train.Example, as MaxText's ArrayRecord files hold them."""
    feature = (
        field(1, field(1, value)) if isinstance(value, bytes) else field(3, field(1, b"".join(map(varint, value))))
    )
    return field(1, field(1, field(1, key.encode()) + field(2, feature)))


def array_record(path, records):
    writer = ArrayRecordWriter(str(path), "group_size:5")
    for record in records:
        writer.write(record)
    writer.close()
    return path


def parquet(folder, **columns):
    pq.write_table(pa.table(columns), folder / "in.parquet", row_group_size=5)
    return folder / "in.parquet"


def jsonl(folder, **columns):
    write_jsonl(folder / "in.jsonl", pa.table(columns).to_pylist())
    return folder / "in.jsonl"


def feather(folder):
    pyarrow.feather.write_feather(pa.table({"ids": pa.array(DOCS, pa.large_list(pa.uint16()))}), folder / "a.arrow")
    return folder / "a.arrow", "--text-field", "ids"


INPUTS = {
    "save_to_disk": lambda _: [WRITTEN / "datasets-arrow"],
    "to_parquet": lambda _: [WRITTEN / "datasets.parquet"],
    "feather": feather,
    "padded": lambda folder: [
        parquet(
            folder,
            input_ids=[[EOS] * (40 - len(doc)) + doc for doc in DOCS],
            attention_mask=[[0] * (40 - len(doc)) + [1] * len(doc) for doc in DOCS],
        )
    ],
    "json": lambda folder: [write_jsonl(folder / "a.jsonl", [{"input_ids": doc, "labels": doc} for doc in DOCS])],
    "examples": lambda folder: [
        array_record(folder / "a.array_record-00000-of-00001", (example("text", t) for t in TEXTS))
    ],
    "bare records": lambda folder: [
        array_record(folder / "a.array_record", (np.int32(text).tobytes() for text in TEXTS)),
        "input.dtype=int32",
    ],
}


@pytest.mark.parametrize("name", INPUTS)
def test_ids_are_kept_and_each_document_ends_once(tmp_path, name):
    prepare(tmp_path / "out", *INPUTS[name](tmp_path), QUICK).expect(0)
    assert documents_of(tmp_path / "out/train") == DOCS
    assert_reads_as(open_data({"path": str(tmp_path / "out/train")}), DOCS)


def test_array_record_holds_text_too_and_is_read_from_s3(tmp_path, s3):
    bucket, path = s3.new_bucket(), array_record(tmp_path / "a.array_record", [example("text", b"a"), b'{"text": "b"}'])
    s3.filesystem.put(str(path), f"{bucket}/{path.name}")
    prepare(tmp_path / "out", bucket, f"input.storage_options.endpoint_url={s3.endpoint}", QUICK).expect(0)
    assert documents_of(tmp_path / "out/train") == [[*b"a", EOS], [*b"b", EOS]]


MASKS = [[int(place > 2 or number < 7) for place in range(len(doc))] for number, doc in enumerate(DOCS)]
LABELS = [np.where(mask, doc, -100).tolist() for doc, mask in zip(DOCS, MASKS, strict=True)]


@pytest.mark.parametrize(
    ("column", "values", "settings"),
    [
        ("labels", LABELS, ()),
        ("loss_mask", [list(map(bool, mask)) for mask in MASKS], ("shards.size=300 B",)),
        ("answer", [list(map(float, mask)) for mask in MASKS], ("fields.mask=answer",)),
    ],
)
def test_a_column_of_masks_reaches_the_batch(tmp_path, column, values, settings):
    prepare(tmp_path / "out", parquet(tmp_path, input_ids=DOCS, **{column: values}), QUICK, *settings).expect(0)
    source = {"path": str(tmp_path / "out/train")}
    assert_reads_as(open_data(source), DOCS, masks=MASKS)
    mask = max((tmp_path / "out/train").glob("*.loss"))
    patch(mask, mask.stat().st_size - 1, b"\0")
    assert "does not match its checksum" in call("data", "inspect", source["path"], "--verify").expect(1).err
    mask.unlink()
    with pytest.raises(InputError, match="has no loss mask"):
        open_data(source)


def test_rows_that_start_with_bos_say_so_and_packed_rows_get_no_eos(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "a": 2, "b": 3}, "a"))
    tokenizer.save(path := str(tmp_path / "tokenizer.json"))
    rows = [[0, 2, 1, 0], [3, 3, 2, 2]]
    arguments = (parquet(tmp_path, input_ids=rows), "--tokenizer", path, QUICK)
    prepare(tmp_path / "a", *arguments).expect(0)
    assert documents_of(tmp_path / "a/train") == [rows[0], [0, *rows[1], 1]]
    prepare(tmp_path / "b", *arguments, "tokenizer.add_eos=false", "tokenizer.add_bos=false").expect(0)
    assert documents_of(tmp_path / "b/train") == rows
    assert load_tokenizer(tmp_path / "b/train").vocab_size == 4


def test_ids_that_are_passed_over_get_a_warning_if_they_have_no_loss_mask(tmp_path):
    table = parquet(tmp_path, input_ids=[[5]], text=["a"], attention_mask=[[1]], special_tokens_mask=[[0]])
    assert "--text-field input_ids" in prepare(tmp_path / "text", table, QUICK).expect(0).err
    assert "warning" not in prepare(tmp_path / "ids", table, QUICK, "--text-field", "input_ids").expect(0).err


@pytest.mark.parametrize("write", [parquet, jsonl])
@pytest.mark.parametrize(
    ("columns", "masked", "unmasked"),
    [
        ({"assistant_mask": [[0, 1]]}, "fields.mask=assistant_mask", "fields.mask=null"),
        ({"text": ["ab"], "labels": [[-100, 6]]}, "--text-field input_ids", "--text-field text"),
    ],
)
def test_a_loss_mask_is_left_unread_only_when_asked(tmp_path, write, columns, masked, unmasked):
    table = write(tmp_path, input_ids=[[5, 6]], **columns)
    refusal = prepare(tmp_path / "out", table, QUICK).expect(2).err
    for number, choice in enumerate((unmasked, masked)):
        assert choice in refusal
        prepare(tmp_path / str(number), table, QUICK, *choice.split()).expect(0)
        assert len(list(tmp_path.glob(f"{number}/train/*.loss"))) == number


def test_ids_that_spell_the_same_text_are_no_copies(tmp_path):
    report = prepare(tmp_path / "out", parquet(tmp_path, input_ids=[[200], [201], [200]]), QUICK).expect(0).json
    assert (report["kept"], report["dropped_by_reason"]) == (2, {"exact_duplicate": 1})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"input_ids": [[5, 50256]]}, "not all ids of bytes"),
        ({"input_ids": [[5, -100]]}, "not all ids of bytes"),
        ({"input_ids": [[5, None]]}, "not all ids of bytes"),
        ({"input_ids": [[5, 6]], "loss_mask": [[1]]}, "a number for each of the 2 tokens"),
        ({"input_ids": [[5, 6]], "loss_mask": [[1, 0.5]]}, "a number for each of the 2 tokens"),
        ({"input_ids": [[5, 6]], "labels": [[6, -100]]}, "the token itself or -100"),
    ],
)
def test_ids_and_masks_that_cannot_be_right_are_refused(tmp_path, columns, message):
    refusal = prepare(tmp_path / "out", parquet(tmp_path, **columns), QUICK).expect(2).err
    assert "row 1" in refusal and message in refusal


def test_damaged_and_unknown_records_are_refused(tmp_path):
    path = array_record(tmp_path / "a.array_record", [np.int32(TEXTS[0]).tobytes()])
    assert "set input.dtype" in prepare(tmp_path / "out", path, QUICK).expect(2).err
    assert "an ArrayRecord file" in call("data", "inspect", path).expect(2).err
    for whole, name in ((path, path.name), (WRITTEN / "datasets-arrow/data-00000-of-00002.arrow", "a.arrow")):
        (tmp_path / name).write_bytes(whole.read_bytes()[:-100])
        assert "cannot be read from here on" in prepare(tmp_path / "out", tmp_path / name, QUICK).expect(2).err


BLOCKS = np.arange(40, 120).reshape(4, 20).tolist()
PADDED = [[*block, *[0] * 12] for block in BLOCKS]


@pytest.mark.parametrize(
    ("columns", "settings", "expected"),
    [
        ({"input_ids": BLOCKS, "labels": BLOCKS, "attention_mask": [[1] * 20] * 4}, (), ["add_eos=false"]),
        ({"input_ids": BLOCKS}, ("tokenizer.add_eos=false",), []),
        ({"input_ids": PADDED}, (), ["look padded"]),
        ({"input_ids": [[EOS] * 12 + block for block in BLOCKS]}, (), ["look padded"]),
        ({"input_ids": PADDED, "attention_mask": [[1] * 20 + [0] * 12] * 4}, (), []),
        ({"input_ids": TEXTS}, (), []),
    ],
)
def test_packed_blocks_get_a_warning_and_unmarked_padding_is_refused(tmp_path, columns, settings, expected):
    code = 2 if "look padded" in expected else 0
    said = prepare(tmp_path / "out", parquet(tmp_path, **columns), QUICK, *settings).expect(code).err
    assert [words for words in ("add_eos=false", "look padded") if words in said] == expected
