"""Cleaning, filters and benchmarks drop what they are asked to, and the report accounts for every record."""

import hashlib

from support.texts import chinese, json_lines, prepare, prepare_records, prose, rows_of, texts_of, write_jsonl

MOJIBAKE = "the café was naïve".encode().decode("cp1252")
SPAM = "buy cheap pills now\n" * 40
PAGE = f"""<html><body><nav><a href="/">Home</a> <a href="/login">Sign in</a></nav>
<article><h1>Title</h1><p>{prose(1)}.</p><p>{prose(2)}.</p></article>
<footer>All rights reserved</footer></body></html>"""


def reasons(out):
    return {row["id"]: row["reason"] for row in rows_of(out / "dropped")}


def test_by_default_only_empty_documents_are_filtered(tmp_path):
    texts = ["x", MOJIBAKE, SPAM, PAGE, "  padded \n"]
    report = prepare_records(tmp_path, [*texts, "", " \n\u3000"])
    assert texts_of(tmp_path / "out/train") == texts
    assert (report["kept"], report["dropped"], report["validation"]) == (5, 2, 0)
    assert not (tmp_path / "out/validation").exists()


def test_each_filter_and_the_report(tmp_path):
    records = [
        {"id": "good", "text": prose(0), "source": "a", "lang": "en"},
        {"id": "good-zh", "text": chinese(0), "source": "b", "lang": "zh"},
        {"id": "too_short", "text": "brief\x1b[2J", "source": "a", "lang": "en"},
        {"id": "too_long", "text": prose(1, 1000), "source": "a", "lang": "en"},
        {"id": "broken_encoding", "text": MOJIBAKE, "source": "b", "lang": "en"},
        {"id": "repetition", "text": chinese(1, 10) * 30, "source": "b", "lang": "zh"},
        {"id": "license", "text": prose(2), "source": "b", "license": "proprietary"},
    ]
    filters = "filters={min_chars: 12, max_chars: 2000, broken_encoding: true, repetition: true, licenses: [mit]}"
    report = prepare_records(tmp_path, records, filters, "defaults.license=MIT")
    assert reasons(tmp_path / "out") == {record["id"]: record["id"] for record in records[2:]}
    assert report["dropped_by_reason"] == {record["id"]: 1 for record in records[2:]}
    assert report["by_source"]["a"] == {
        "train": 1,
        "validation": 0,
        "tokens": len(prose(0)) + 1,
        "dropped": {"too_short": 1, "too_long": 1},
    }
    assert report["by_language"]["zh"]["dropped"] == {"repetition": 1}
    assert report["by_language"]["unknown"]["dropped"] == {"license": 1}
    assert report["samples"]["broken_encoding"][0]["text"] == MOJIBAKE
    text = (tmp_path / "out/report.txt").read_text()
    assert prose(0) in text and MOJIBAKE in text and "brief\\x1b[2J" in text


def test_a_document_without_a_licence_passes_only_as_unknown(tmp_path):
    records = ["bare", {"text": "stated", "license": "MIT"}]
    assert prepare_records(tmp_path / "a", records, "filters.licenses=[MIT]")["kept"] == 1
    assert prepare_records(tmp_path / "b", records, "filters.licenses=[MIT, unknown]")["kept"] == 2


def test_cleaning(tmp_path):
    prepare_records(tmp_path / "markup", [PAGE], "clean.html=true")
    prepare_records(tmp_path / "main", [PAGE], "clean.html=true", "clean.boilerplate=true")
    (whole,), (main,) = (texts_of(tmp_path / name / "out/train") for name in ("markup", "main"))
    assert prose(1) in whole and "Sign in" in whole and "<" not in whole
    assert prose(1) in main and "Sign in" not in main and "rights" not in main

    prepare_records(tmp_path, [MOJIBAKE, "“中文，” &amp;"], "clean.fix_encoding=true", "filters.broken_encoding=true")
    assert texts_of(tmp_path / "out/train") == ["the café was naïve", "“中文，” &amp;"]


def test_a_takedown_removes_the_content_under_every_id_and_keeps_it_out_of_the_report(tmp_path):
    records = [
        {"id": "mirror", "text": "secret one"},
        {"id": "by-id", "text": "secret one"},
        {"id": "by-url", "url": "https://example.org/a#b", "text": "secret two"},
        {"id": "by-hash", "text": "secret three"},
        {"id": "stays", "text": "public"},
    ]
    entries = ["# requests", "by-id ", "https://example.org/a#b", hashlib.sha256(b"secret three").hexdigest().upper()]
    (tmp_path / "list").write_bytes("\r\n".join([*entries, "", "typo"]).encode("utf-16"))
    report = prepare_records(tmp_path, records, f"filters.takedown={tmp_path / 'list'}")
    assert reasons(tmp_path / "out") == dict.fromkeys(["mirror", "by-id", "by-url", "by-hash"], "takedown")
    assert report["unmatched_takedowns"] == {"count": 1, "first": ["typo"]}
    assert not any("secret" in (tmp_path / "out" / name).read_text() for name in ("report.json", "report.txt"))


def test_a_takedown_that_leaves_nothing_is_refused_and_keeps_the_old_corpus(tmp_path):
    prepare_records(tmp_path, [{"id": name, "text": "same"} for name in ("mirror", "listed")])
    (tmp_path / "list").write_text("listed")
    again = prepare(tmp_path / "out", tmp_path / "in.jsonl", "--overwrite", f"filters.takedown={tmp_path / 'list'}")
    assert "No document is left" in again.expect(2).err
    assert texts_of(tmp_path / "out/train") == ["same"]


def test_overlap_with_benchmarks_is_reported_or_dropped(tmp_path):
    question, short, translated = prose(10, 30), prose(11, 9), chinese(12, 40)
    words = question.split()
    quiz = write_jsonl(tmp_path / "quiz.jsonl", [{"q": question}, {"q": {"choices": [short]}}, {"q": "too short"}])
    (tmp_path / "exam.csv").write_text(f"1,{translated},A\n")
    records = [
        {"id": "13 words", "text": f"{prose(1)} {', '.join(words[5:18]).upper()}! {prose(2)}"},
        {"id": "12 words", "text": f"{prose(3)} {' '.join(words[5:17])} {prose(4)}"},
        {"id": "short item", "text": f"{prose(5)} {short}"},
        {"id": "chinese", "text": chinese(6) + translated[10:30] + chinese(7)},
        {"id": "reworded", "text": " ".join(reversed(words))},
    ]
    arguments = (write_jsonl(tmp_path / "in.jsonl", records), "--benchmark", quiz, "--benchmark", tmp_path / "exam.csv")
    result = prepare(tmp_path / "marked", *arguments).expect(0)
    marks = {row["id"]: row["benchmark"] for row in rows_of(tmp_path / "marked/train") if row["benchmark"]}
    assert marks == {"13 words": "quiz.jsonl", "short item": "quiz.jsonl", "chinese": "exam.csv"}
    assert result.json["kept"] == 5 and result.json["contamination"]["documents"] == {"quiz.jsonl": 2, "exam.csv": 1}
    assert " ".join(words[5:18]) in [sample["detail"] for sample in result.json["samples"]["contaminated"]]
    assert "1 items have fewer than 8 words" in result.err
    assert "paraphrase" in (tmp_path / "marked/report.txt").read_text()

    prepare(tmp_path / "dropped", *arguments, "contamination.action=drop").expect(0)
    assert reasons(tmp_path / "dropped") == dict.fromkeys(marks, "contaminated")


def test_a_name_or_a_stock_phrase_of_a_chinese_exam_is_no_overlap(tmp_path):
    name, phrase, question = "中华人民共和国全国人民代表大会", "下列说法中不正确的一项是", chinese(1, 16)
    items = [{"q": phrase, "a": name}, {"q": question}, {"q": chinese(2, 9) + name + chinese(3, 9)}]
    texts = {"name": name, "phrase": phrase, "question": question, "item": f"{phrase}: {name}"}
    records = [{"id": key, "text": chinese(4) + text + chinese(5)} for key, text in texts.items()]
    prepare_records(tmp_path, records, "--benchmark", write_jsonl(tmp_path / "exam.jsonl", items))
    assert [row["id"] for row in rows_of(tmp_path / "out/train") if row["benchmark"]] == ["question", "item"]


def test_a_benchmark_that_could_match_nothing_is_refused(tmp_path):
    path, quiz = write_jsonl(tmp_path / "in.jsonl", ["a"]), write_jsonl(tmp_path / "quiz.jsonl", [{"q": prose(0)}])
    refusal = prepare(tmp_path / "out", path, "--benchmark", quiz, "contamination.fields=[question]").expect(2)
    assert "no item of 8 words" in refusal.err
    quiz.write_text(json_lines([prose(0)]) + "{broken\n")
    assert "quiz.jsonl, line 2" in prepare(tmp_path / "out", path, "--benchmark", quiz).expect(2).err
