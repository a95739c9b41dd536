"""Benchmarks in the shapes in which they are published. The items are made up."""

import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longstride.data.base.errors import InputError
from longstride.trainer.config.evaluation import TaskConfig
from longstride.trainer.evaluation.task_items import read_items

QUESTIONS = [("What is 1 + 1?", ["2", "0", "1", "None"], 0), ('Who said "it\'s hot",\nand left?', list("BADC"), 2)]
ASKED = [(f"Question: {question}\nAnswer:", choices, answer) for question, choices, answer in QUESTIONS]
NATIVE = {"context": "Ice is", "choices": ["hot", "cold"], "answer": 1}
LETTERS = "ABCD"


def as_csv(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def as_printed(value):
    """As pandas, and so `Dataset.to_csv`, writes a cell."""
    if isinstance(value, dict):
        return str({key: as_array(each) for key, each in value.items()})
    return str(as_array(value)) if isinstance(value, list) else value


def as_array(value):
    return np.array(value, object) if isinstance(value, list) else value


def save(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".arrow":
        with pa.ipc.new_stream(path, (table := pa.Table.from_pylist(rows)).schema) as writer:
            writer.write_table(table)
    elif path.suffix == ".csv":
        path.write_text(as_csv([rows[0], *(map(as_printed, row.values()) for row in rows)]), "utf-8")
    else:
        text = json.dumps(rows, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


def items(path, **keys):
    return [item[1:] for item in read_items(TaskConfig(path=str(path), **keys))]


def arc(labels):
    return [
        {"question": q, "choices": {"text": c, "label": [*labels]}, "answerKey": labels[a]} for q, c, a in QUESTIONS
    ]


def hellaswag(label):
    texts = {"activity_label": "Tea", "ctx_a": "[header] How to brew [title] Boil water.", "ctx_b": "then it"}
    row = texts | {"ctx": "unused", "endings": ["steams. [step] Pour it.", "sings."], "label": label}
    return [row], [("Tea: How to brew. Boil water. Then it", ["steams. Pour it.", "sings."], 1)]


SHAPES = {
    "hellaswag": hellaswag(1),
    "hellaswag-hub": hellaswag("1"),
    "arc-hub": (arc(LETTERS), ASKED),
    "arc-hub-numbers": (arc("1234"), ASKED),
    "piqa-hub": (
        [{"goal": "Dry it", "sol1": "sun", "sol2": "rain", "label": 0}],
        [("Question: Dry it\nAnswer:", ["sun", "rain"], 0)],
    ),
    "mmlu-hub": ([{"question": q, "subject": "s", "choices": c, "answer": a} for q, c, a in QUESTIONS], ASKED),
    "mmlu-pro": ([{"question": q, "options": c, "answer": LETTERS[a]} for q, c, a in QUESTIONS], ASKED),
    "lambada": ([{"text": '"Go,"\n\nsaid Ann to Tom'}], [('"Go,"\n\nsaid Ann to', ["Tom"], 0)]),
    "cmmlu": (
        [{"": 0, "Question": "冰是", "A": "火", "B": "水", "C": 1, "D": "B", "Answer": "B"}],
        [("题目：冰是\n答案：", ["火", "水", "1", "B"], 1)],
    ),
    "own": ([NATIVE], [("Ice is", ["hot", "cold"], 1)]),
}


@pytest.mark.parametrize("ending", ["jsonl", "json", "jsonl.gz", "csv", "parquet", "arrow"])
def test_each_benchmark_is_read_in_each_format(tmp_path, ending):
    for name, (rows, expected) in SHAPES.items():
        assert items(save(tmp_path / f"{name}.{ending}", rows)) == expected, name


def test_the_makers_own_downloads(tmp_path):
    nested = [
        {"question": {"stem": q, "choices": [{"text": t, "label": n} for t, n in zip(c, LETTERS, strict=True)]}}
        | {"answerKey": LETTERS[a]}
        for q, c, a in QUESTIONS
    ]
    assert items(path := save(tmp_path / "ARC-Easy-Test.jsonl", nested)) == ASKED
    assert items(path, context="question.stem", choices="question.choices.text", answer="answerKey") == QUESTIONS
    inline = [
        {"AnswerKey": n[a], "question": q + "".join(f" ({n[at]}) {text}" for at, text in enumerate(c))}
        for (q, c, a), n in zip(QUESTIONS, (LETTERS, "1234"), strict=True)
    ]
    assert items(save(tmp_path / "ARC-Easy-Test.csv", inline)) == ASKED

    piqa = save(tmp_path / "dev.jsonl", [{"goal": "Dry it", "sol1": "sun", "sol2": "rain"}] * 2)
    with pytest.raises(InputError, match=r"-labels\.lst"):
        items(piqa)
    (tmp_path / "dev-labels.lst").write_text("1\n0\n")
    assert [answer for *_, answer in items(piqa)] == [1, 0]
    (tmp_path / "dev-labels.lst").write_text("1\n")
    with pytest.raises(InputError, match="has 1 answers, but"):
        items(piqa)

    (tmp_path / "lambada.txt").write_text("`` go , '' said ann\n[ she ] left\n")
    assert items(tmp_path / "lambada.txt") == [("`` go , '' said", ["ann"], 0), ("[ she ]", ["left"], 0)]


def test_a_folder_of_mmlus_files_is_one_task_unless_it_mixes_splits(tmp_path):
    for name, (question, choices, answer) in zip(("algebra", "law"), QUESTIONS, strict=True):
        (tmp_path / f"{name}_test.csv").write_text(as_csv([[question, *choices, LETTERS[answer]]]))
    (tmp_path / "README.txt").write_text("What this is")
    assert items(tmp_path) == ASKED
    (tmp_path / "law_dev.csv").write_text("q,a,b,c,d,A")
    with pytest.raises(InputError, match="several splits"):
        items(tmp_path)


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
def test_named_fields_get_no_prompt_and_must_be_there(tmp_path, ending):
    path, keys = save(tmp_path / f"arc.{ending}", arc("1234")), {"context": "question", "answer": "answerKey"}
    assert items(path, **keys, choices="choices.text") == items(path, **keys) == QUESTIONS
    with pytest.raises(InputError, match=r"no field 'choices\.txt'"):
        items(path, **keys, choices="choices.txt")


@pytest.mark.parametrize("header", [[["Question ", *LETTERS, "ANSWER"]], []])
@pytest.mark.parametrize(
    "saved",
    [
        lambda rows: as_csv(rows, delimiter=";").encode("utf-8-sig"),
        lambda rows: as_csv(rows, delimiter="\t").encode("utf-16"),
        lambda rows: as_csv([["Quiz"], [], *([*row, ""] for row in rows), [""] * 7], lineterminator="\n").encode(),
    ],
)
def test_a_table_as_a_spreadsheet_saves_it(tmp_path, header, saved):
    (tmp_path / "t.CSV").write_bytes(saved([*header, *([q, *c, LETTERS[a]] for q, c, a in QUESTIONS)]))
    assert items(tmp_path / "t.CSV") == ASKED


def test_accents_spaces_and_numbers_as_other_programs_save_them(tmp_path):
    rows = [{"context": "A\xa0cafe\u0301 is", "choices": ["warm", "a cafe\u0301"], "answer": "1.0E+00"}]
    assert items(save(tmp_path / "t.csv", rows)) == [("A café is", ["warm", "a café"], 1)]


def test_completions_stay_completions_whatever_else_a_line_holds(tmp_path):
    rows = [{"context": "2+3=", "a": 2, "b": 3, "options": ["5", "6"], "answer": "5"}]
    assert items(save(tmp_path / "sums.jsonl", rows)) == [("2+3=", ["5"], 0)]
    rows = [{"prompt": "A. hot B. cold. Ice is", "answer": "B"}]
    assert items(save(tmp_path / "letters.jsonl", rows), context="prompt") == [(rows[0]["prompt"], ["B"], 0)]


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("t.jsonl", [{"context": "Ice is", "candidates": ["hot", "cold"], "answer": "B"}], "answers are letters"),
        ("t.csv", [{"question": "Ice is", "one": "hot", "two": "cold", "answer": "B"}], "answers are letters"),
        ("t.csv", [{"question": "q", "A": "a", "B": "b", "D": "d", "answer": "B"}], "column of them is missing"),
        ("t.csv", [{"context": "1+1=", "choices": ["2", "1", "0"], "answer": "2"}], "one choice's text and another's"),
        ("t.csv", [{"prompt": "Ice is", "answer": "cold"}], "no header row"),
        ("t.jsonl", [NATIVE | {"answer": "cold"}, NATIVE | {"answer": "1"}], "line 2: .* place, but those above"),
        ("t.parquet", hellaswag("")[0], "row 1: .*test split"),
        ("t.jsonl", [{"text": "A fine film", "label": "good"}], "Name its fields"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, name, rows, message):
    with pytest.raises(InputError, match=message):
        items(save(tmp_path / name, rows))
