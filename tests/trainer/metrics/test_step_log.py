import json
import resource
import tracemalloc

import pytest

from longstride.trainer.metrics.events import append_record, read_records
from longstride.trainer.metrics.step_log import StepLog


@pytest.mark.parametrize("step", [0, 1, 2500, 5000, 9000])
def test_opening_cuts_off_later_steps_and_a_torn_line(tmp_path, step):
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(json.dumps({"step": n, "pad": "x" * 80}) + "\n" for n in range(1, 5001)) + '{"step": 50')
    log = StepLog(path, step)
    log.append({"step": step + 1, "loss": float("nan")})
    log.close()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [line["step"] for line in lines] == [*range(1, min(step, 5000) + 1), step + 1]
    assert lines[-1]["loss"] is None


def test_a_long_cut_is_kept_without_being_held_in_memory(tmp_path):
    lines = [json.dumps({"step": n, "pad": "x" * (200_000 if n == 900 else 9000)}) + "\n" for n in range(1, 1001)]
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    tracemalloc.start()
    StepLog(tmp_path / "metrics.jsonl", 2, tmp_path / "aside/kept").close()
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (tmp_path / "aside/kept").read_text() == "".join(lines[2:]) and most < 2_000_000


def test_records_wait_while_they_cannot_be_written(tmp_path):
    log, limits = StepLog(tmp_path / "metrics.jsonl", 0), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        for step in range(1, 5):
            log.append({"step": step, "pad": "x" * 400_000})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [record["step"] for record in read_records(tmp_path / "metrics.jsonl")] == [1, 2]
    log.append({"step": 5})
    assert [record["step"] for record in read_records(tmp_path / "metrics.jsonl")] == [1, 2, 3, 4, 5]


def test_a_torn_event_spoils_no_other(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"a": 1}\n{"b"')
    append_record(tmp_path / "events.jsonl", {"c": 3})
    assert list(read_records(tmp_path / "events.jsonl")) == [{"a": 1}, {"c": 3}]
