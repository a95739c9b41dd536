"""The text that the histories read. Each document repeats a letter of its own, so a batch shows what is in it."""

import functools
import json

import numpy as np

from longstride.data.corpus.catalog import open_catalog
from longstride.data.sampling.recipe import build_recipe
from support.commands import call
from support.whole_runs.configs import data_of

SEPARATOR = 256
LETTERS = {"first": "abcdefg", "second": "hijklmn", "purged": "hijlmn", "held": "xyz"}
"""By source. `purged` is `second` after a takedown."""


class Corpus:
    def __init__(self, home):
        self.home, self.tokens, self._recipes = home, {}, {}
        for name, letters in LETTERS.items():
            documents = [{"id": letter, "text": letter * (11 + ord(letter) * 7 % 23)} for letter in letters]
            (raw := home / f"{name}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in documents))
            settings = ("dedup.near=off", "executor.workers=1")
            call("data", "prepare", raw, "--tokenizer", "bytes", *settings, "--out", home / name).expect(0)
            self.tokens[name] = np.fromfile(home / name / "train/00000.bin", np.uint16)
        (home / "quiz.jsonl").write_text(json.dumps({"context": "x", "choices": ["y", "z"], "answer": 0}) + "\n")
        (home / "idle.py").touch()

    def sources(self, *names):
        return json.dumps({name: {"path": str(self.home / name / "train")} for name in names})

    def recipe(self, config):
        """Of a new run with this config's data."""
        if (key := data_of(config)) not in self._recipes:
            catalog = open_catalog(config.data, config.model.vocab_size)
            build = functools.partial(build_recipe, seed=config.run.seed, batch_size=config.train.batch_size)
            self._recipes[key] = build(config.data, catalog)
        return self._recipes[key]

    def windows(self, recipe, step):
        """Each row's tokens, and the last one's label."""
        length = recipe.shape(step)[1] + 1
        return np.stack([self.tokens[row.source][row.start : row.start + length] for row in recipe.rows(step)])
