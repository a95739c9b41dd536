"""CSV, JSON arrays, web archives and separated text give the documents that they hold, and nothing else does."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xopen
from warcio import StatusAndHeaders, WARCWriter

from longstride.data.prepare import json_records
from support.texts import json_lines, prepare, prepare_records, prose, rows_of, texts_of, write_jsonl

TEXTS = ['She said, "so; be\tit".', "two\nlines", "naïve 中文 🙂", "[1], {2}", prose(0, 30_000)]
RECORDS = [{"id": f"d{number}", "text": text} for number, text in enumerate(TEXTS)]
QUICK = ("dedup.near=off", "dedup.exact=false")


def table(rows=None, header=("id", "text"), **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows([header, *(rows or (row.values() for row in RECORDS))])
    return file.getvalue()


def long_window(content):
    zstd = xopen.zstd
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(content) + packer.flush()


def archive(*records, compress=True):
    """Each is a type, a body, and for a response its status and headers."""
    writer = WARCWriter(file := io.BytesIO(), gzip=compress)
    writer.write_record(writer.create_warcinfo_record("a.warc", {"software": "a test"}))
    for number, (kind, body, *http) in enumerate(records):
        options = {"http_headers": StatusAndHeaders(http[0], http[1:], "HTTP/1.1")} if http else {}
        options |= {"warc_content_type": "text/plain" if kind == "conversion" else ""}
        record = writer.create_warc_record(
            f"https://example.org/{number}", kind, io.BytesIO(body), len(body), **options
        )
        writer.write_record(record)
    return file.getvalue()


WET = [("conversion", text.encode()) for text in TEXTS]
SAME = {
    "a.csv": table().encode(),
    "excel.CSV": ("sep=;\r\n" + table(header=("ID", " Text "), delimiter=";") + ";\r\n").encode("utf-8-sig"),
    "titled.csv.gz": gzip.compress(("Harbour logs,\n,\n" + table(quoting=csv.QUOTE_ALL)).encode()),
    "one-column.csv": table([[text] for text in TEXTS], ["text"]).encode(),
    "joined.csv": b"".join(table([row.values()]).encode("utf-8-sig") for row in RECORDS),
    "spaced.csv": b'id, "text"\n' + table(header=(), quoting=csv.QUOTE_ALL).replace('","', '", "').encode(),
    "a.tsv": table(delimiter="\t").encode("utf-16"),
    "strings.json": json.dumps(TEXTS).encode(),
    "array.json": json.dumps(RECORDS).encode(),
    "indented.json": json.dumps([row | {"score": float("nan")} for row in RECORDS], indent=1).encode("utf-16"),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2, ensure_ascii=False) for row in RECORDS).encode(),
    "a.warc.wet.gz": archive(*WET),
    "a.wet": archive(*WET, compress=False),
    "whole.wet.gz": gzip.compress(archive(*WET, compress=False)),
    "stories.txt": "".join(f"{text}\n<|endoftext|> \n" for text in TEXTS).replace("\n", "\r\n").encode(),
    "inline.txt": ("<|endoftext|>" + "<|endoftext|>".join(TEXTS)).encode(),
    "long.jsonl.zst": long_window(json_lines(TEXTS).encode()),
}


def prepared(folder, name, content, *arguments, code=0):
    (folder / name).write_bytes(content)
    return prepare(folder / "out", folder / name, *QUICK, *arguments).expect(code)


@pytest.mark.parametrize("name", SAME)
def test_each_format_gives_its_documents(tmp_path, name):
    prepared(tmp_path, name, SAME[name])
    assert texts_of(tmp_path / "out/train") == TEXTS


def test_the_long_window_is_one_that_a_plain_reader_refuses():
    with pytest.raises(xopen.zstd.ZstdError, match="too much memory"):
        xopen.zstd.decompress(SAME["long.jsonl.zst"])


@pytest.mark.parametrize(
    ("name", "lines"), [("a.csv", [2, 3, 5]), ("indented.json", [2, 7, 12]), ("stories.txt", [1, 3, 6])]
)
def test_documents_keep_their_lines(tmp_path, monkeypatch, name, lines):
    monkeypatch.setattr(json_records, "_BLOCK", 7)
    prepared(tmp_path, name, SAME[name])
    assert [row["line"] for row in rows_of(tmp_path / "out/train")][:3] == lines


BAD = {
    "no-header.csv": (b"1,first\n2,text\n", "no header row names 'text'"),
    "unquoted.csv": (b"id,text\n1,fine\n2,one, two\n", "line 3: this row has 3 cells"),
    "broken-line.csv": (b"text,id\nfine,1\none\ntwo,2\n", "line 3: this row has 1 cells"),
    "open-quote.csv": (b'id,text\n1,"one\n2,two\n', "line 2: the file cannot be read from here on"),
    "stray-quote.tsv": (b'id\ttext\n1\t"Hi" she said\n', "input.quotes=false"),
    "twice.csv": (b"text,Text\na,b\n", "two columns are named"),
    "latin.csv": (b"text\nfine\ncaf\xe9\n", "line 3: this is not valid text"),
    "fenced.csv": (b"```csv\ntext\na\n```\n", "line 4: this is a Markdown fence"),
    "fenced.json": (b'```json\n[{"text": "a"}]\n```', "Remove the comment or the Markdown fence"),
    "comment.json": (b'[{"text": "a"},\n// Logs\n{"text": "b"}]', "Remove the comment or the Markdown fence"),
    "ids.csv": (b'text\n"[1, 2, 3]"\n"[4]"\n', "line 2: the field 'text' holds lists of numbers"),
    "numpy.tsv": (b"id\ttext\n1\t[ 1 22 ...  3]\n", "holds lists of numbers"),
    "latin.html": (b"<p>one\n<p>caf\xe9", "line 2: this is not valid text in utf-8"),
    "saved-again.html": ('<meta charset="gb2312">山里的学校'.encode(), "valid UTF-8, and would be other text in gbk"),
    "cut.json": (SAME["array.json"][:-9], "cannot be read from here on"),
    "unclosed.json": (SAME["array.json"][:-1], "cannot be read from here on"),
    "invalid.json": (b'[\n{"text": "a"},\n{"text":\n b}]', "line 4"),
    "rows.jsonl": (b'["a", "b"]\n["c", "d"]\n', "line 2: this is JSON, but not an object"),
    "deep.json": (b'[{"a":' * 100_000, "1,024 deep"),
    "cut.wet": (SAME["a.wet"][:-99], "record 6: the file cannot be read from here on"),
    "cut.wet.gz": (SAME["a.warc.wet.gz"][:-99], "cannot be read from here on"),
    "cut-in-a-header.wet": (SAME["a.wet"][: SAME["a.wet"].rindex(b"Content-Type")], "cannot be read from here on"),
    "text.warc": (b"not an archive\n", "no WARC record"),
    "large.txt": (b"a<|endoftext|>\n" + b"b\n" * 2_000_000 + b"<|endoftext|>c", "line 1: a document has at most"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_the_place(tmp_path, name):
    content, message = BAD[name]
    assert message in prepared(tmp_path, name, content, "input.max_document_size=1 MB", code=2).err


def test_text_goes_on_after_a_document_that_is_too_large(tmp_path):
    prepared(tmp_path, "a.txt", BAD["large.txt"][0], "input.max_document_size=1 kB", "--skip-bad")
    assert texts_of(tmp_path / "out/train") == ["a", "c"]
    assert [(row["id"], row["line"]) for row in rows_of(tmp_path / "out/train")][1] == ("a.txt#3", 2_000_002)


@pytest.mark.parametrize(
    ("name", "content", "setting", "texts"),
    [
        ("a.tsv", 'text\n"Hi" she said\n', "input.quotes=false", ['"Hi" she said']),
        ("a.csv", 'text\n"[1, 2]"\nis a list\n', "input.quotes=true", ["[1, 2]", "is a list"]),
        ("a.md", "one\n\n\ntwo\n", 'input.separator="\\n\\n"', ["one", "two"]),
        ("a.md", "GPT-2's <|endoftext|>\n", "input.separator=auto", ["GPT-2's <|endoftext|>\n"]),
        ("a.txt", "GPT-2's <|endoftext|>\n", "input.separator=null", ["GPT-2's <|endoftext|>\n"]),
        ("a.jsonl", '{"text": "cut \\ud83d \\ud83d\\ude42"}', "input.surrogates=replace", ["cut \ufffd 🙂"]),
    ],
)
def test_settings_settle_what_is_ambiguous(tmp_path, name, content, setting, texts):
    prepared(tmp_path, name, content.encode(), setting)
    assert texts_of(tmp_path / "out/train") == texts


def test_a_crawl_gives_the_text_of_its_pages_and_counts_the_rest(tmp_path):
    html = ("Content-Type", "text/html")
    crawl = archive(
        ("response", "<p>привет".encode("koi8-r"), "200 OK", ("Content-Type", "text/html; charset=KOI8-R")),
        ("request", b"GET / HTTP/1.1\r\n\r\n"),
        ("response", gzip.compress(b"<script>x</script>zipped"), "200 OK", html, ("Content-Encoding", "gzip")),
        ("response", b"2\r\nin\r\n7\r\n chunks\r\n0\r\n\r\n", "200 OK", html, ("Transfer-Encoding", "chunked")),
        ("response", '<meta charset="gb2312">中文'.encode("gbk"), "200 OK", html),
        ("response", b"\x89PNG", "200 OK", ("Content-Type", "image/png")),
        ("response", b"<p>Gone", "404 Not Found", html),
    )
    report = prepared(tmp_path, "crawl.warc.gz", crawl).json
    assert texts_of(tmp_path / "out/train") == ["привет", "zipped", "in chunks", "中文"]
    assert report["dropped_by_reason"] == {"not_a_page": 2}
    first = rows_of(tmp_path / "out/train")[0]
    assert first["url"] == "https://example.org/0" and first["collected"].endswith("Z") and "urn:uuid" in first["id"]


def test_no_page_stops_a_crawl_and_those_that_a_browser_shows_are_kept(tmp_path):
    text = "清晨的码头很安静，渔船还没有回来。王堃说今天的风太大了。"

    def page(body, charset=None, coding=None):
        kind = ("Content-Type", "text/html" + f"; charset={charset}" * bool(charset))
        return ("response", body, "200 OK", kind, *[("Content-Encoding", coding)] * bool(coding))

    shown = {
        page(text.encode()[:-1], "utf-8"): text[:-1],
        page(text.encode()[:-4]): text[:-2],
        page(text.encode("gbk")[:-1], "gbk"): text[:-1],
        page(text.encode("gbk") + b"\x80", "gb2312"): text + "€",
        page(text.encode("gbk")): text,
        page(b"\xff" + text.encode(), "utf-8"): "\ufffd" + text,
        page(b"\x93so\x94", "iso-8859-1"): "“so”",
        page(pa.compress(text.encode(), "zstd", asbytes=True), coding="zstd"): text,
        page(pa.compress(text.encode(), "brotli", asbytes=True), coding="br"): text,
        ("conversion", '<meta charset="gbk">中文'.encode()): '<meta charset="gbk">中文',
    }
    garbled = [page(text.encode("gbk"), "utf-8"), page(text.encode(), "gbk"), page(b"(\xb5/\xfd?", coding="zstd")]
    report = prepared(tmp_path, "crawl.warc.gz", archive(*garbled, *shown)).json
    assert texts_of(tmp_path / "out/train") == list(shown.values())
    assert report["dropped_by_reason"] == {"not_a_page": len(garbled)}


@pytest.mark.parametrize(
    ("label", "codec", "text"),
    [
        ("gb2312", "gbk", "王堃和陶喆"),
        ("x-gbk", "gbk", "王堃"),
        ("shift_jis", "cp932", "①番"),
        ("latin1", "cp1252", "“so”"),
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a.html"])
def test_an_encodings_name_means_what_it_does_on_the_web(tmp_path, name, label, codec, text):
    prepared(tmp_path, name, text.encode(codec), f"input.encoding={label}")
    assert texts_of(tmp_path / "out/train") == [text]


@pytest.mark.parametrize(("encoding", "text"), [("gb18030", "山里的学校今年来了两位新老师"), ("cp1252", "café")])
@pytest.mark.parametrize(
    ("name", "form"), [("a.txt", "%s"), ("a.html", "<p>%s"), ("a.csv", "text\n%s"), ("a.jsonl", '{"text": "%s"}')]
)
def test_utf8_is_not_read_as_another_encoding(tmp_path, name, form, encoding, text):
    error = prepared(tmp_path, name, (form % text).encode(), f"input.encoding={encoding}", code=2).err
    assert name in error and "this is valid UTF-8" in error
    prepared(tmp_path, name, (form % text).encode("utf-8-sig"), f"input.encoding={encoding}")
    assert texts_of(tmp_path / "out/train") == [text]


def test_ids_that_were_printed_into_a_string_are_not_taken_for_text(tmp_path):
    content = json_lines([{"input_ids": "[1, 2, 3]"}]).encode()
    assert "lists of numbers" in prepared(tmp_path, "a.jsonl", content, "--text-field", "input_ids", code=2).err


def test_several_text_fields_are_joined_in_the_order_given(tmp_path):
    records = [{"body": "b", "title": "t", "note": "n"}, {"body": "c", "title": None}, {"body": "d", "title": ""}]
    fields = ("--text-field", "title", "--text-field", "body")
    prepare_records(tmp_path, records, *fields, *QUICK)
    assert texts_of(tmp_path / "out/train") == ["t\n\nb", "c", "d"]
    typo = prepare(tmp_path / "other", tmp_path / "in.jsonl", *fields, "--text-field", "notes", *QUICK).expect(2)
    assert "fields.text is 'notes', but no record" in typo.err


@pytest.mark.parametrize("given", ["", "*", "**/*.*"])
def test_what_describes_a_dataset_is_not_data(tmp_path, given):
    (folder := tmp_path / "snapshot [1]").mkdir()
    pq.write_table(pa.table({"text": TEXTS[:2]}), folder / "a.parquet")
    (folder / "b.csv").write_text(table([["d2", TEXTS[2]]]))
    described = ["LICENSE.txt", "README.md", "counts.csv", "dataset_infos.json", "state.json"]
    for name in described:
        (folder / name).write_text('{"rows": 3}')
    report = prepare(tmp_path / "out [2]", folder / given).expect(0).json
    assert texts_of(tmp_path / "out [2]/train") == TEXTS[:3]
    assert sorted(name.rpartition("/")[2] for name in report["ignored_files"]["first"]) == described


def test_a_readme_is_data_among_its_like_or_when_it_is_named(tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", ["a"])
    (tmp_path / "in/README.md").write_text("b")
    assert prepare(tmp_path / "named", *sorted((tmp_path / "in").iterdir()), *QUICK).expect(0).json["kept"] == 2
    (tmp_path / "in/guide.md").write_text("c")
    assert prepare(tmp_path / "out", tmp_path / "in", *QUICK).expect(0).json["kept"] == 3
