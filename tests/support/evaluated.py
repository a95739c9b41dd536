"""One tiny run with evaluation, stopped once on its way, which several test files read and none changes."""

import pytest

from support.commands import call
from support.runs import tiny_config

SETS = "eval.sets={code: {path: 'builtin:code-validation'}, prose: {path: 'builtin:prose-validation'}}"
SHORT = ("train.length=12 steps", "checkpoint.every=4 steps")
EVALUATING = (*SHORT, SETS, "eval.every=5 steps", "eval.max_tokens=1000")
_made = []


@pytest.fixture
def evaluated_run(tmp_path_factory):
    if not _made:
        config = tiny_config(tmp_path_factory.mktemp("evaluated"))
        call("train", config, *EVALUATING, "--stop-at", 5).expect(0)
        call("train", config, *EVALUATING).expect(0)
        _made.append(config.with_suffix(""))
    return _made[0]
