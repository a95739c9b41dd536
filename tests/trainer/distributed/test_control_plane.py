"""`benchmarks/control_plane.py`, at a small size. It counts, and times nothing."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import child_environment

BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "control_plane.py"


@pytest.mark.slow
def test_a_start_a_restore_and_a_save_cost_each_rank_the_same_however_many_there_are():
    command = [sys.executable, BENCHMARK, "--ranks", "16", "64", "--shards", "1000", "--archived", "200"]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    lines = {(line["ranks"], line["phase"]): line for line in map(json.loads, done.stdout.splitlines())}
    few, many = lines[16, "in all"], lines[64, "in all"]

    assert 0 < many["bytes a rank"] < 20_000
    for figure in ("bytes a rank", "run folder calls a rank", "archive calls a rank"):
        assert 0 < many[figure] <= 1.05 * few[figure]
    assert 0 < many["items and file lists read"] == few["items and file lists read"]
    assert 0 < lines[64, "start and restore"]["archive calls"] < 100
