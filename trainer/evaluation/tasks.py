"""Tokenizes downstream tasks, packs them into rows, and turns log-likelihoods into scores. Imports no JAX."""

import hashlib
import json
import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from longstride.data.batch import Batch
from longstride.data.corpus.tokenizer import Tokenizer
from longstride.trainer.config.evaluation import TaskConfig
from longstride.trainer.evaluation.stored_tokenizer import as_start
from longstride.trainer.evaluation.task_items import Item, read_items, refusing
from longstride.trainer.metrics.events import Record

TEXTS_A_ROW = 32
Text = tuple[list[int], int]
"""The ids of a context and a continuation, and how many of them are the continuation's."""


class Example(NamedTuple):
    texts: list[Text]
    """One for each choice. A completion has only its answer."""
    characters: list[int]
    """The length of each choice, in characters."""
    answer: int
    answer_bytes: int


def read_task(task: TaskConfig, tokenizer: Tokenizer, seq_len: int) -> list[Example]:
    examples, sizes = [], tokenizer.byte_lengths()
    for item in read_items(task):
        with refusing(item.where):
            examples.append(_example(item, task.delimiter, tokenizer, sizes, seq_len))
    return examples


def _example(item: Item, delimiter: str, tokenizer: Tokenizer, sizes: np.ndarray, seq_len: int) -> Example:
    """Tokenizes the context and each choice as one text, as lm-eval does. A long context loses its start.

    A token may span the two, as is common in Chinese. So all choices are scored from the first token that any changes.
    """
    if not all(item.choices):
        raise ValueError("a choice is empty")
    context = item.context.rstrip()
    endings = [item.context[len(context) :] + delimiter + choice for choice in item.choices]
    "".join([context, *endings]).encode()  # Refuses half of a surrogate pair, which JSON can spell.
    own, *wholes = (tokenizer.encode(context + ending).tolist() for ending in ("", *endings))
    shared = len(list(takewhile(lambda ids: len(set(ids)) == 1, zip(own, *wholes, strict=False))))
    known, tail, texts = as_start(tokenizer, own[:shared]), own[shared:], list[Text]()
    for scored in (whole[shared:] for whole in wholes):
        if not 0 < len(scored) <= seq_len:
            raise ValueError(f"a continuation has {len(scored):,} tokens, and may have 1 to {seq_len:,} (eval.seq_len)")
        texts.append(((known + scored)[-seq_len - 1 :], len(scored)))
    characters = [len(choice) + len(tokenizer.decode(tail)) for choice in item.choices]
    return Example(texts, characters, item.answer, len(endings[item.answer].encode()) + int(sizes[tail].sum()))


def pack_texts(examples: Sequence[Example], seq_len: int) -> list[list[Text]]:
    """Packs the texts into rows in order, with as many whole texts in each row as fit."""
    rows: list[list[Text]] = []
    room = 0
    for text in (text for example in examples for text in example.texts):
        if len(text[0]) - 1 > room or len(rows[-1]) == TEXTS_A_ROW:
            rows.append([])
            room = seq_len
        rows[-1].append(text)
        room -= len(text[0]) - 1
    return rows


def as_batch(rows: Sequence[Sequence[Text]], seq_len: int) -> Batch:
    """Each text is a segment, so it sees none of its neighbours."""
    batch = Batch._make([*np.zeros((4, len(rows), seq_len), np.int32), np.zeros((len(rows), seq_len), bool)])
    for row, texts in enumerate(rows):
        end = 0
        for segment, (ids, scored) in enumerate(texts, 1):
            start, end = end, end + len(ids) - 1
            batch.tokens[row, start:end], batch.labels[row, start:end] = ids[:-1], ids[1:]
            batch.positions[row, start:end], batch.segment_ids[row, start:end] = np.arange(end - start), segment
            batch.loss_mask[row, end - scored : end] = True
    return batch


def scores(examples: Sequence[Example], results: np.ndarray) -> Record:
    """`results` has a row for each text: its nats, and how many of its targets were not the likeliest token."""
    right = right_by_length = 0
    answer_nats, ends = [], np.cumsum([len(example.texts) for example in examples])
    for example, found in zip(examples, np.split(results.astype(float), ends[:-1]), strict=True):
        nats, missed = found.T
        right += missed[0] == 0 if len(nats) == 1 else nats.argmin() == example.answer
        right_by_length += (nats / example.characters).argmin() == example.answer
        answer_nats.append(nats[example.answer])
    return {
        "accuracy": float(right / len(examples)),
        "normalized_accuracy": float(right_by_length / len(examples)) if len(results) > len(examples) else None,
        "bits_per_byte": math.fsum(answer_nats) / math.log(2) / sum(example.answer_bytes for example in examples),
        "examples": len(examples),
        "content": hashlib.sha256(json.dumps(examples).encode()).hexdigest()[:16],
    }
