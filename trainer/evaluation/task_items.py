"""Finds the context, the choices and the answer in a task's rows, under the names that benchmarks give them.

A benchmark's own fields get the zero-shot prompt of lm-evaluation-harness: `ctx` is HellaSwag's, `question` is ARC's,
MMLU's and CMMLU's, `goal` is PIQA's, and `text` is LAMBADA's. A field that the config names is used as it is.
"""

import ast
import contextlib
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from longstride.data.base.errors import InputError
from longstride.trainer.config.evaluation import TaskConfig
from longstride.trainer.evaluation.task_files import Row, read_rows

_CONTEXTS = ("context", "ctx", "goal", "question", "text")
_CHOICES = ("choices", "endings", "ending_options", "options", "question.choices")
_ANSWERS = ("answer", "answerkey", "label", "gold")
_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_LIST = rf"\[(?:{_QUOTED}|[\s,])*+\]"
_CHINESE = re.compile(r"\A(?=[^\u3040-\u30ff]*\Z).*[\u4e00-\u9fff]", re.DOTALL)  # Han characters, and no kana.


class Item(NamedTuple):
    where: str
    context: str
    choices: list[str]
    """A completion has only its answer."""
    answer: int


class _Question(NamedTuple):
    """An item whose answer is still ambiguous: "2" could be a choice's label, index or text."""

    context: str
    choices: list[str]
    readings: dict[str, int]
    """For each way of reading the answer that fits, the choice that it means. The likeliest way comes first."""


def read_items(task: TaskConfig) -> list[Item]:
    named = {task.context.lower(), task.context.lower().partition(".")[0]}
    rows = read_rows(Path(task.path), _CONTEXTS if task.context == "context" else named, not task.delimiter)
    questions = []
    for row in rows:
        with refusing(row.where):
            questions.append(_question(row, task))
            if (len(questions[0].choices) == 1) != (len(questions[-1].choices) == 1):
                raise ValueError(f"examples must be either all with {task.choices!r} or all without")
    if all(len(each.choices) == 1 and re.fullmatch("[A-J]", each.choices[0]) for each in questions):
        # Letters can be completions only of a context that lists the choices itself.
        first = rows[0]
        has_list = any(isinstance(_unpacked(value), list | dict) for value in first.fields.values())
        if has_list or not (_find(first.fields, ["context"])[0] or re.search(r"\bB\b", questions[0].context)):
            raise InputError(
                f"{first.where}: the answers are letters, but no choices were found in {_names(first)}. "
                "Name their field with eval.tasks.NAME.choices."
            )
    answers = _answers(rows, questions)
    found = zip(rows, questions, answers, strict=True)
    return [Item(row.where, question.context, question.choices, answer) for row, question, answer in found]


@contextlib.contextmanager
def refusing(where: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, SyntaxError, RecursionError) as error:
        raise InputError(f"{where}: {error}.") from error


def _question(row: Row, task: TaskConfig) -> _Question:
    """Parses one row. A key of the task that is left at its default matches all of that field's usual names."""
    name, context = _find(row.fields, _CONTEXTS if task.context == "context" else [task.context])
    answer_name, answer = _find(row.fields, _ANSWERS if task.answer == "answer" else [task.answer])
    is_published, is_letter = task.context == "context" and name != "context", re.fullmatch("[A-J]", str(answer))
    answer = _as_text(answer) if isinstance(answer, str) else answer
    choices, labels = _choices(row, task, may_look=bool(is_published or is_letter))
    context = _as_text(context.get("stem") if isinstance(context, dict) else context)
    if name == "text" and is_published and context and not (answer_name or choices):  # LAMBADA asks for the last word.
        context, _, answer = context.strip().rpartition(" ")
        if not context:
            raise ValueError("the last word of 'text' is the answer, so it needs words with spaces between them")
    elif (
        context is None
        or (is_published and not context.strip())
        or not answer_name
        or (name == "text" and is_published and not choices)
    ):
        raise ValueError(
            f"an example needs the text {task.context!r}, and {task.answer!r}, but this has {_names(row)}. Name its "
            "fields in eval.tasks. A test split often has no answers, and PIQA's are in a -labels.lst beside it"
        )
    if not choices and answer_name == "answerkey":
        context, choices, labels = _cut_out_choices(context)
    if is_published:
        context, choices = _prompt(name, context, choices, row.fields)
    if choices:
        if not (readings := _readings(answer, choices, labels, is_published, row.is_table)):
            raise ValueError(
                f"{answer_name!r} must be one of the choices, its letter, or its place as a number from 0, but it is "
                f"{answer!r:.80}{'. Is this a test split, which has no answers?' * (answer in ('', -1, '-1', None))}"
            )
        return _Question(context, choices, readings)
    if not isinstance(answer, str) or not answer:
        raise ValueError(f"there are no {task.choices!r}, so {answer_name!r} must be a text that is not empty")
    return _Question(context, [answer], {"text": 0})


def _choices(row: Row, task: TaskConfig, may_look: bool) -> tuple[list[str], list[str]]:
    """Returns the choices' texts, and their labels if there are any. `may_look` tries other usual fields too."""
    name, found = _find(row.fields, _CHOICES if task.choices == "choices" and may_look else [task.choices])
    labels = _find(row.fields, [f"{name.rpartition('.')[0]}.label"])[1]
    if not name and task.choices != "choices":
        raise ValueError(f"there is no field {task.choices!r} with the choices, only {_names(row)}")
    if found is None:
        cells = {key: _find(row.fields, [key]) for key in (*ascii_uppercase[:10], "sol1", "sol2")}
        if columns := [key for key, (there, _) in cells.items() if there and may_look]:
            # In a table, a question with fewer choices than another leaves its last cells empty.
            found = [cells[key][1] for key in columns]
            while len(found) > 4 and found[-1] in ("", None):
                found.pop()
            labels = list(takewhile(columns.__contains__, ascii_uppercase))
            if labels != columns and columns != ["sol1", "sol2"]:
                raise ValueError(f"the choices are in {', '.join(columns)}, so a column of them is missing")
        elif task.choices == "choices":
            return [], []
    found = _unpacked(found)
    if isinstance(found, list) and found and all(isinstance(choice, dict) for choice in found):
        found = {key: [choice.get(key) for choice in found] for key in ("text", "label")}
    if isinstance(found, dict):
        found, labels = (found["text"], found.get("label")) if "text" in found else ([*found.values()], [*found])
    if not isinstance(found, list) or len(found) < 2:
        raise ValueError(f"{name or task.choices!r} must be a list of two texts or more")
    if not all(texts := [_as_text(choice) or "" for choice in found]):
        raise ValueError(f"each of {name or task.choices!r} must be a text that is not empty")
    return texts, list(map(str, labels[: len(texts)])) if isinstance(labels, list) and None not in labels else []


def _cut_out_choices(question: str) -> tuple[str, list[str], list[str]]:
    """ARC's own CSV files have the choices in the question, after (A), (B) or (1), (2)."""
    first = question.rfind(" (A) " if " (A) " in question else " (1) ")
    parts = re.split(r" \(([A-E])\) " if question[first:].startswith(" (A)") else r" \(([1-5])\) ", question[first:])
    if first < 0 or len(parts) < 5 or "".join(parts[1::2]) not in "ABCDE 12345":
        raise ValueError("this has an answer key, but no choices, in a field or after (A), (B) in its question")
    return question[:first], parts[2::2], parts[1::2]


def _prompt(name: str, context: str, choices: list[str], fields: Mapping[str, Any]) -> tuple[str, list[str]]:
    if name == "ctx":
        start, end, topic = (_as_text(_find(fields, [key])[1]) or "" for key in ("ctx_a", "ctx_b", "activity_label"))
        context = f"{start} {end.strip().capitalize()}" if start else context
        return _without_markup(f"{topic}: {context}" if topic else context), list(map(_without_markup, choices))
    if name in ("question", "goal"):
        context = ("题目：{}\n答案：" if _CHINESE.search(context) else "Question: {}\nAnswer:").format(context.strip())
    return context, choices


def _without_markup(text: str) -> str:
    """HellaSwag's texts from wikiHow have tags such as [title] and [step]."""
    return re.sub(r"\[[^\]\n]{0,999}\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _readings(answer: Any, choices: list[str], labels: list[str], is_published: bool, is_table: bool) -> dict[str, int]:
    if type(answer) in (int, float):
        as_label = {"label": labels.index(str(answer))} if str(answer) in labels else {}
        return as_label or ({"number": int(answer)} if answer in range(len(choices)) else {})
    if not isinstance(answer, str):
        return {}
    short, places = answer.strip().upper(), range(len(choices))
    with contextlib.suppress(ValueError):
        short = f"{float(short):g}"  # A spreadsheet may write 2 as 2.0.
    ways = {
        "label": [label.upper() == short for label in labels],
        "letter": [letter == short for letter in ascii_uppercase[: len(choices)]],
        "place": [str(place) == short for place in places],
        "text": [choice == answer for choice in choices],
    }
    order = ways if is_published or is_table or labels else ("text", "letter", "place")
    return {way: ways[way].index(True) for way in order if any(ways[way])}


def _answers(rows: Sequence[Row], questions: Sequence[_Question]) -> list[int]:
    """An answer such as "2" or "B" may also be the text of another choice, so a task's answers are all read one way."""
    ways: list[str] | None = None
    for row, question in zip(rows, questions, strict=True):
        if "number" not in question.readings:
            before, ways = ways, [way for way in ways or question.readings if way in question.readings]
            if before and not ways:
                found = next(iter(question.readings))
                raise InputError(
                    f"{row.where}: this answer is a choice's {found}, but those above are its {before[0]}."
                )
    for row, question in zip(rows, questions, strict=True):
        meanings = {question.readings.get(way) for way in ways or ()}
        if row.is_table and "context" in row.fields and "label" not in question.readings and len(meanings) > 1:
            raise InputError(f"{row.where}: the answer is one choice's text and another's place or letter. Use JSON.")
    return [each.readings["number" if "number" in each.readings or not ways else ways[0]] for each in questions]


def _find(fields: Mapping[str, Any], names: Sequence[str]) -> tuple[str, Any]:
    """Returns the first of these fields that exists, ignoring case, and its value. `a.b` means `b` within `a`."""
    lower = {key.lower(): value for key, value in fields.items()}
    for name in names:
        outer, _, inner = name.partition(".")
        if name in fields or name.lower() in lower:
            return name, fields.get(name, lower[name.lower()])
        if inner and isinstance(group := _unpacked(lower.get(outer.lower())), dict | list):
            members = group if isinstance(group, list) else [group]
            found = [_find(each, [inner]) if isinstance(each, dict) else ("", None) for each in members]
            if found and all(there for there, _ in found):
                return name, [value for _, value in found] if isinstance(group, list) else found[0][1]
    return "", None


def _unpacked(value: Any) -> Any:
    """Parses a list that a table's cell holds as JSON, or as Python or NumPy prints it."""
    if not isinstance(value, str) or not value.startswith(("[", "{")):
        return value
    with contextlib.suppress(ValueError):
        return json.loads(value)
    if re.fullmatch(_LIST, value):
        return [ast.literal_eval(text) for text in re.findall(_QUOTED, value)]
    lists = re.findall(rf"[{{ ]'(text|label)': (?:array\()?({_LIST})", value)
    return {key: _unpacked(texts) for key, texts in lists} or value


def _as_text(value: Any) -> str | None:
    """Normalizes accents (NFC) and no-break spaces, and turns a number back into text, as pandas saves "12" as 12."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).replace("\N{NO-BREAK SPACE}", " ")
    return str(value) if type(value) in (int, float) and abs(value) < math.inf else None


def _names(row: Row) -> str:
    return f"{', '.join(map(repr, row.fields)) or 'no field':.200}"
